"""Run each instance of a user's class, such as an environment, in a process of its own.

An instance has state, so its calls cannot be retried after a crash. With its own process, it can be
killed without harm to the others. A process whose calls all succeeded is reused for a later
instance.
"""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.usercode.pool import Pool
from nemo_rl_moe.usercode.process import ForkedProcess, UserProcess, Worker, raise_descriptor_limit
from nemo_rl_moe.usercode.protocol import DIED, Call, Outcome

logger = logging.getLogger(__name__)

_MIN_AVAILABLE_MEMORY = 0.1  # the share of the machine's memory below which no process is added
_RETRY_SECONDS = 1.0


class _NoRoom(Exception):
    """The machine cannot take another process, so new instances wait for others to end."""


class InstanceHosts:
    """Starts `limits.processes` processes, and one more whenever an instance finds none idle."""

    def __init__(
        self, pool: Pool, first: UserProcess, can_fork: bool, grant: Callable[[], None]
    ) -> None:
        """With `can_fork`, `first` is the fork server. `grant` is called after each new process."""
        self.pool, self.grant = pool, grant
        self.fork_server = first if can_fork else None
        self.idle = [] if can_fork else [_Host(self, first)]
        self.count = len(self.idle)  # all hosts, idle or not
        # A fork costs the driver one descriptor, and a new interpreter three. Most stay free.
        self.max_count = raise_descriptor_limit() // (2 if can_fork else 6)
        self.is_host_wanted = self.has_warned = False
        self.callers = ThreadPoolExecutor(sys.maxsize)  # one thread for each call under way
        threading.Thread(target=self._add_hosts, daemon=True).start()

    def take(self) -> "_Host | None":
        while self.idle:
            host = self.idle.pop()
            # An idle process is readable only once it has died.
            if not host.process.connection.poll():
                return host
            self.remove(host)
        self.is_host_wanted = True
        self.pool.changed.notify_all()
        return None

    def remove(self, host: "_Host") -> None:
        self.count -= 1
        self.pool.changed.notify_all()
        if not self.pool.error:
            self.callers.submit(host.end)

    def close(self) -> None:
        self.callers.shutdown(wait=False)

    def _add_hosts(self) -> None:
        limits, changed = self.pool.limits, self.pool.changed
        minimum = min(limits.processes, limits.concurrency)
        try:
            while True:
                with changed:
                    changed.wait_for(
                        lambda: self.is_host_wanted or self.count < minimum or self.pool.error
                    )
                    if self.pool.error:
                        return
                    self.is_host_wanted = False
                try:
                    host = _Host(self, self._new_process())
                except _NoRoom as reason:
                    self._warn(reason)
                    time.sleep(_RETRY_SECONDS)
                else:
                    with changed:
                        self.count += 1
                        self.idle.append(host)
                self.grant()
        except RunError as error:
            self.pool.fail(error)

    def _new_process(self) -> Worker:
        memory = psutil.virtual_memory()
        if self.count and memory.available < _MIN_AVAILABLE_MEMORY * memory.total:
            raise _NoRoom("the machine is short of memory")
        if self.count >= self.max_count:
            raise _NoRoom("the limit on open files (ulimit -n) is reached")
        if self.fork_server is None:
            return self._started()
        if self.fork_server.connection.poll():  # it has died, and its forks with it
            self.pool.discard(self.fork_server)
            self.fork_server = self._started()
        try:
            return ForkedProcess(self.fork_server)
        except (EOFError, OSError):
            if self.count:
                raise _NoRoom("the machine refuses to fork") from None
            raise RunError(f"{self.pool.title} could not be started: forking failed.") from None

    def _started(self) -> UserProcess:
        process = self.pool.spawn()
        self.pool.require_start(process)
        return process

    def _warn(self, reason: _NoRoom) -> None:
        if not (self.has_warned or self.pool.error):
            self.has_warned = True
            logger.warning(
                f"{self.pool.title} has only {self.count} instances at a time, because each needs "
                f"a process and {reason}. Other episodes wait for their turn."
            )


class _Host:
    """One process, which runs the calls of its instance in the order in which they are sent."""

    def __init__(self, hosts: InstanceHosts, process: Worker) -> None:
        self.hosts, self.pool, self.process = hosts, hosts.pool, process
        self.calls: deque[tuple[Call, Future[Outcome]]] = deque()  # the first is under way
        self.has_failed = self.is_gone = False

    def send(self, call: Call, future: Future[Outcome]) -> None:
        with self.pool.changed:
            self.calls.append((call, future))
            if len(self.calls) == 1:
                self._start_next()

    def release(self) -> None:
        if self.has_failed or self.calls:
            self.hosts.remove(self)
        else:
            self.hosts.idle.append(self)

    def end(self) -> None:
        with self.pool.changed:
            was_gone, self.is_gone = self.is_gone, True
        if not was_gone:
            self.pool.discard(self.process)

    def _start_next(self) -> None:
        if self.calls and not self.pool.error:
            self.hosts.callers.submit(self._run, *self.calls[0])

    def _run(self, call: Call, future: Future[Outcome]) -> None:
        outcome, condition = DIED, "lost"
        if not self.is_gone:
            self.process.send([(0, call)])
            outcome, condition = self.process.await_outcome(idle=self.pool.idle_of(future))
            if condition == "lost":  # One that is out of memory may still close its instance.
                self.end()
        with self.pool.changed:
            self.has_failed |= condition != "usable" if call.may_raise else bool(outcome.failure)
            self.calls.popleft()
            self._start_next()
        self.pool.finish(future, outcome)
