"""Run an `async def` function in a few processes, each with many calls on one event loop.

Calls that share a process can harm each other: one may block the loop, use up the memory or kill
the process. A call that may have failed through another's fault is retried once, alone in a
process, and that outcome is final.
"""

import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.usercode.clock import Clock
from nemo_rl_moe.usercode.pool import Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import DIED, INTERRUPTED, Call, Outcome
from nemo_rl_moe.usercode.serial import SerialPool

# A process that takes longer than this to cancel an overdue call is stuck as a whole.
_GRACE_SECONDS = 0.5
_ISOLATION_LIMITS = Limits(processes=1, concurrency=16)


class AsyncHosts:
    """Keeps `limits.processes` processes running, and gives each call to the least busy."""

    def __init__(self, pool: Pool, first: UserProcess) -> None:
        self.pool = pool
        self.isolation: SerialPool | None = None  # started when a call first needs it
        self.hosts = [_Host(self, first)]
        self._replenish()

    def take(self) -> "_Host":
        self._replenish()
        host = min(self.hosts, key=lambda host: host.slots)
        host.slots += 1
        return host

    def close(self) -> None:
        if self.isolation:
            self.isolation.close()

    def run_alone(self, call: Call, future: Future[Outcome]) -> None:
        def finish(done: Future[Outcome]) -> None:
            try:
                self.pool.finish(future, done.result())
            except RunError as error:
                self.pool.fail(error)

        if not self.pool.limits.reruns:
            return self.pool.finish(future, INTERRUPTED)
        try:
            with self.pool.changed:
                self.isolation = self.isolation or SerialPool(
                    self.pool.title, self.pool.spawn(), _ISOLATION_LIMITS
                )
        except RunError as error:
            return self.pool.fail(error)
        self.isolation.submit(call).add_done_callback(finish)

    def _replenish(self) -> None:
        self.hosts = [host for host in self.hosts if not host.is_retired]
        while len(self.hosts) < min(self.pool.limits.processes, self.pool.limits.concurrency):
            self.hosts.append(_Host(self, self.pool.spawn()))


@dataclass
class _Pending:
    """A call that has been sent and has no answer yet."""

    call: Call
    future: Future[Outcome]
    sent_at: float = field(default_factory=time.monotonic)
    own_seconds: float = 0.0
    is_overdue: bool = False


class _Host:
    """One process, and the thread that reads its answers and times its calls.

    A call that times out or runs out of memory may leave threads, processes or garbage behind. Its
    process then retires: it gets no new calls, and is ended once it has answered the others.
    """

    def __init__(self, hosts: AsyncHosts, process: UserProcess) -> None:
        self.hosts, self.pool, self.process = hosts, hosts.pool, process
        self.timeout = self.pool.setup.timeout
        self.numbers = itertools.count()
        self.pending: dict[int, _Pending] = {}
        self.slots = 0
        self.is_retired = self.is_gone = False
        self.sender = ThreadPoolExecutor(1)  # a stuck process would block whoever sends to it
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, call: Call, future: Future[Outcome]) -> None:
        with self.pool.changed:
            if not self.is_gone:
                number = next(self.numbers)
                self.pending[number] = _Pending(call, future)
                self.sender.submit(self.process.send, [(number, call)])
                return
        self.hosts.run_alone(call, future)

    def release(self) -> None:
        self.slots -= 1

    def _serve(self) -> None:
        try:
            self.pool.require_start(self.process)
            self._watch()
        except RunError as error:
            self.pool.fail(error)
        except (EOFError, OSError):
            pass
        running = self.process.running.get()
        with self.pool.changed:
            self.is_retired = self.is_gone = True
        self.pool.discard(self.process)
        self.sender.shutdown()
        for number, pending in self.pending.items():
            if number == running and pending.is_overdue:
                self.pool.finish(pending.future, Outcome.timed_out(self.timeout))
            elif number == running and len(self.pending) == 1:
                self.pool.finish(pending.future, DIED)
            else:
                self.hosts.run_alone(pending.call, pending.future)

    def _watch(self) -> None:
        """Return when the process is stuck, or has retired and has nothing left to answer."""
        clock = Clock(self.process.pid, self.timeout, is_shared=True)
        longest = 0.0  # the longest own time (see `clock`) of any call, at the last sample
        while self.pending or not self.is_retired:
            if self.process.connection.poll(clock.seconds_to_next_sample(longest)):
                self._receive()
            if clock.seconds_to_next_sample(longest):
                continue
            if self.pending:
                longest = self._charge(clock.sample())
                if longest > self.timeout + _GRACE_SECONDS:
                    return
            else:
                clock, longest = Clock(self.process.pid, self.timeout, is_shared=True), 0.0

    def _receive(self) -> None:
        number, outcome, is_out_of_memory = self.process.receive()
        with self.pool.changed:
            pending = self.pending.pop(number)
            self.is_retired |= is_out_of_memory
        if pending.is_overdue:
            self.pool.finish(pending.future, Outcome.timed_out(self.timeout))
        elif is_out_of_memory:
            self.hosts.run_alone(pending.call, pending.future)
        else:
            self.pool.finish(pending.future, outcome)

    def _charge(self, seconds: float) -> float:
        """Add `seconds` to the calls' own times, cancel overdue ones, and return the longest.

        While one call's code holds the event loop, the others wait through no fault of theirs.
        """
        running, now = self.process.running.get(), time.monotonic()
        with self.pool.changed:
            for number in [running] if running in self.pending else self.pending:
                pending = self.pending[number]
                used = pending.own_seconds + min(seconds, now - pending.sent_at)
                pending.own_seconds = min(used, self.pool.idle_of(pending.future)())
                if pending.own_seconds > self.timeout and not pending.is_overdue:
                    pending.is_overdue = self.is_retired = True
                    self.sender.submit(self.process.send, [(number, None)])
            return max(pending.own_seconds for pending in self.pending.values())
