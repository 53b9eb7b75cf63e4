"""The base class of the pools that run user code, and their limits."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.usercode.process import UserProcess, Worker
from nemo_rl_moe.usercode.protocol import DIED, Call, IdleSeconds, LoadFailure, Outcome, never_waits

# A function that hangs or crashes this often in a row is broken, and waiting for the rest of its
# batch would waste the cluster. Exceptions cost no time, so the caller counts those by batch.
_FAILURES_IN_A_ROW, _FAILURES_FROM_THE_START = 64, 8


@dataclass(frozen=True)
class Limits:
    """How many processes a pool starts with, and how much it runs at once."""

    processes: int
    concurrency: int  # the most calls under way or, for a class, the most instances
    gives_up: bool = False  # whether too many timeouts and crashes in a row fail the pool
    # Whether a call that another may have harmed runs again, alone. If not, it is INTERRUPTED.
    reruns: bool = True


class Pool:
    """A thread-safe pool of processes that call one piece of user code.

    Each `submit` gets an `Outcome`, even if its process hangs or dies. A future raises RunError
    only if the whole pool has failed.
    """

    def __init__(self, title: str, first: UserProcess, limits: Limits) -> None:
        """`title` names the code at the start of messages, such as `The reward f.py:score`."""
        self.title, self.setup, self.limits = title, first.setup, limits
        self.changed = threading.Condition()  # guards all state, also a subclass's
        self.processes = {first}
        self.unfinished: set[Future[Any]] = set()
        self.error: RunError | None = None
        self.failures_in_a_row, self.has_worked = 0, False
        # Calls in the order of submission, from the oldest that has no outcome yet.
        self.uncounted: OrderedDict[Future[Outcome], Outcome | None] = OrderedDict()
        self.idle_seconds: dict[Future[Outcome], IdleSeconds] = {}  # of calls under way
        self.spawner = ThreadPoolExecutor(1)  # a process dies with the thread that started it

    def submit(self, call: Call) -> Future[Outcome]:
        raise NotImplementedError

    def close(self) -> None:
        self.fail(RunError(f"{self.title} was stopped."))
        for process in list(self.processes):
            process.end()
        self.spawner.shutdown()

    def fail(self, error: RunError) -> None:
        with self.changed:
            self.error = self.error or error
            unfinished, self.unfinished = self.unfinished, set()
            self.changed.notify_all()
            for process in self.processes:
                process.process.terminate()
        for future in unfinished:
            future.set_exception(self.error)

    def new_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        with self.changed:
            if self.error:
                future.set_exception(self.error)
            else:
                self.unfinished.add(future)
        return future

    def new_call(self) -> Future[Outcome]:
        """Create the future of a call, which `finish` will complete."""
        future = self.new_future()
        if self.limits.gives_up:
            with self.changed:
                self.uncounted[future] = None
        return future

    def idle_of(self, future: Future[Outcome]) -> IdleSeconds:
        return self.idle_seconds.get(future, never_waits)

    def resolve(self, future: Future[Any], result: Any) -> None:
        with self.changed:
            if future not in self.unfinished:
                return
            self.unfinished.remove(future)
        future.set_result(result)

    def finish(self, future: Future[Outcome], outcome: Outcome) -> None:
        if self.limits.gives_up and (error := self._count(future, outcome)):
            self.fail(error)
        self.resolve(future, outcome)

    def _count(self, future: Future[Outcome], outcome: Outcome) -> RunError | None:
        """Count timeouts and crashes in a row, and return an error if there are too many.

        They are counted in the order of submission. In the order of completion, a few calls that
        fail at once would all come before the many that take a while to succeed.
        """
        with self.changed:
            self.uncounted[future] = outcome
            while oldest := next(iter(self.uncounted.values()), None):
                self.uncounted.popitem(last=False)
                is_lost = oldest.failure == "timeout" or oldest == DIED
                self.has_worked |= not is_lost
                self.failures_in_a_row = count = self.failures_in_a_row + 1 if is_lost else 0
                if count >= (_FAILURES_IN_A_ROW if self.has_worked else _FAILURES_FROM_THE_START):
                    last = f"last with: {oldest.detail}"
                    return RunError(f"{self.title} failed {count} times in a row, {last}")
        return None

    def spawn(self) -> UserProcess:
        """Start another process. Raises RunError if that fails, or if the pool has failed."""
        with self.changed:
            if self.error:
                raise self.error
            try:
                process = self.spawner.submit(UserProcess, self.setup).result()
            except OSError as error:
                raise RunError(f"{self.title} could not be started: {error}") from None
            self.processes.add(process)
            return process

    def require_start(self, process: UserProcess) -> None:
        if isinstance(loaded := process.await_start(), LoadFailure):
            raise RunError(f"{self.title} could not be started: {loaded.reason}")

    def discard(self, process: Worker) -> None:
        process.end()
        with self.changed:
            self.processes -= {process}
