"""A pool for an `async def` function or a class. A process has many calls under way at once."""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.usercode.pool import TICK_SECONDS, Limits, Pool
from nemo_rl_moe.usercode.process import UserProcess
from nemo_rl_moe.usercode.protocol import DIED, Call, Outcome

# A process times its calls out itself. One that is this late with that is stuck as a whole.
_GRACE_SECONDS = 2.0


class Slot:
    """One of the pool's `limits.concurrency` places, and in a pool for a class, one instance."""

    def __init__(self, pool: "OverlappingPool", host: "_Host", number: int) -> None:
        self.pool, self.host, self.number = pool, host, number

    def call(self, call: Call) -> Future[Outcome]:
        future = self.pool.new_future()
        self.host.send(call._replace(instance=self.number), future)
        return future

    def release(self) -> None:
        with self.pool.changed:
            self.host.slots -= 1
            self.pool.free += 1
        self.pool.grant()


class OverlappingPool(Pool):
    def __init__(self, title: str, first: UserProcess, limits: Limits) -> None:
        super().__init__(title, first, limits)
        self.numbers = itertools.count()
        self.free = limits.concurrency
        self.waiting: deque[Future[Slot]] = deque()
        self.hosts = [_Host(self, first)]
        self._start_hosts()

    def submit(self, call: Call) -> Future[Outcome]:
        future = self.new_future()

        def send(granted: Future[Slot]) -> None:
            if not granted.exception():
                slot = granted.result()
                future.add_done_callback(lambda _: slot.release())
                slot.host.send(call, future)

        self.acquire().add_done_callback(send)
        return future

    def acquire(self) -> Future[Slot]:
        future = self.new_future()
        with self.changed:
            self.waiting.append(future)
        self.grant()
        return future

    def grant(self) -> None:
        granted = []
        try:
            with self.changed:
                while self.free and self.waiting:
                    self._start_hosts()
                    host = min(self.hosts, key=lambda host: host.slots)
                    host.slots += 1
                    self.free -= 1
                    granted.append((self.waiting.popleft(), Slot(self, host, next(self.numbers))))
        except RunError as error:
            self.fail(error)
        for future, slot in granted:
            self.resolve(future, slot)

    def _start_hosts(self) -> None:
        self.hosts = [host for host in self.hosts if not host.is_retired]
        while len(self.hosts) < min(self.limits.processes, self.limits.concurrency):
            self.hosts.append(_Host(self, self.spawn()))


class _Host:
    """One process. A method that times out cannot be stopped, so its process retires.

    It then gets no new slots, and is ended once its others are released.
    """

    def __init__(self, pool: OverlappingPool, process: UserProcess) -> None:
        self.pool, self.process = pool, process
        self.under_way: dict[int, tuple[Future[Outcome], Call, float]] = {}  # oldest first
        self.slots = 0
        self.is_retired = self.is_gone = False
        self.sender = ThreadPoolExecutor(1)  # a stuck process would block whoever sends to it
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, call: Call, future: Future[Outcome]) -> None:
        with self.pool.changed:
            if not self.is_gone:
                number = next(self.pool.numbers)
                self.under_way[number] = future, call, time.monotonic()
                self.sender.submit(self.process.send, [(number, call)])
                return
        self.pool.resolve(future, DIED)

    def _serve(self) -> None:
        outcome = DIED
        try:
            self.pool.require_start(self.process)
            outcome = self._receive()
        except RunError as error:
            self.pool.fail(error)
        except (EOFError, OSError):
            pass
        with self.pool.changed:
            self.is_retired = self.is_gone = True
        self.pool.discard(self.process)
        self.sender.shutdown()
        # They count as one failure, as one of them may have taken the others with it.
        for index, (future, _, _) in enumerate(self.under_way.values()):
            (self.pool.resolve if index else self.pool.finish)(future, outcome)

    def _receive(self) -> Outcome:
        """Until the process must end. Gives the outcome of the calls that are then under way."""
        started, timeout = time.monotonic(), self.pool.setup.timeout
        while True:
            if self.process.connection.poll(TICK_SECONDS):
                number, outcome = self.process.receive()
                with self.pool.changed:
                    future, call, _ = self.under_way.pop(number)
                    self.is_retired |= outcome.failure == "timeout" and call.method is not None
                self.pool.finish(future, outcome)
                continue
            with self.pool.changed:
                oldest = next((sent for _, _, sent in self.under_way.values()), time.monotonic())
                is_stuck = time.monotonic() > max(oldest, started) + timeout + _GRACE_SECONDS
                if is_stuck or (self.is_retired and not self.slots):
                    return Outcome.timed_out(timeout)
