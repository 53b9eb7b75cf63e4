"""The loop's source of rollouts, which lets generation run a bounded number of steps ahead.

Asking for step `s`, when the engine has the weights after step `s - 1`, starts every step up to
`s + age`. So no token is older than `age`, at most `age + 1` rollouts are held, and a slow
completion is waited for. With an age of 0 that is synchronous training.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from nemo_rl_moe.errors import EngineError, EngineMismatch, InputError, RunError, WorkerError
from nemo_rl_moe.rollout.continuous import ContinuousEngine
from nemo_rl_moe.rollout.sampler import StepSampler
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.types import Rollout


class RolloutBuffer:
    """Yields the rollouts that follow step `after`, until the last step or the end of the data."""

    def __init__(self, sampler: StepSampler, after: int, pending: Sequence[Rollout] = ()) -> None:
        """`pending` holds the first rollouts, from a checkpoint. Sampling resumes after them."""
        settings, engine = sampler.collector.settings, sampler.collector.engine
        self.sampler = sampler
        self.staleness = staleness = MaxStaleness.of(settings)
        self.after, self.last = after, sampler.collector.algorithm.max_num_steps
        # The last checkpoint is like any other, so that a run that is extended goes on exactly.
        is_exact = settings["checkpointing"]["enabled"] and not staleness.in_flight
        self.last_sampled = self.last + (staleness.steps if is_exact else 0)

        self.futures: dict[int, Future[Rollout | None]] = {}  # by step
        for rollout in pending:
            self.futures[rollout.step] = Future()
            self.futures[rollout.step].set_result(rollout)
        self.begun = after + len(pending)
        self.busy_when_asked = 0.0

        # A colocated engine takes turns with training, on the loop's thread.
        self.continuous = engine if isinstance(engine, ContinuousEngine) else None
        at_once = staleness.steps + 1 if staleness.in_flight and sampler.jobs_may_overlap else 1
        self.threads = ThreadPoolExecutor(at_once, "rollout")

    def __iter__(self) -> Iterator[Rollout]:
        for step in range(self.after + 1, self.last + 1):
            asked, self.busy_when_asked = time.perf_counter(), self.sampler.collector.clock.busy()
            while self.begun < min(step + self.staleness.steps, self.last_sampled):
                self.begun += 1
                self.futures[self.begun] = self._start(self.begun)
            self._wait(self.futures[step])
            if (rollout := self.futures[step].result()) is None:
                return self.settle(for_validation=True)
            del self.futures[step]
            seconds = {**rollout.seconds, "exposed_generation": time.perf_counter() - asked}
            yield replace(self.sampler.resting.after(rollout), seconds=seconds, started=asked)

    def settle(self, for_validation: bool) -> None:
        """Wait for the rollouts that must finish before the next weight update."""
        if for_validation or not self.staleness.in_flight:
            for future in self.futures.values():
                self._wait(future)

    def generating_seconds(self) -> float:
        """How long the engine has had work since the loop last asked for a rollout."""
        return self.sampler.collector.clock.busy() - self.busy_when_asked

    def finished(self, after: int) -> list[Rollout]:
        """The consecutive finished rollouts that follow step `after`."""
        rollouts: list[Rollout] = []
        for step in itertools.count(after + 1):
            future = self.futures.get(step)
            if not (future and future.done()) or future.exception():
                break
            if (rollout := future.result()) is None:
                break
            rollouts.append(rollout)
        return rollouts

    def close(self) -> None:
        """Cancel the queued jobs. Running jobs end when their engine is closed."""
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, step: int) -> Future[Rollout | None]:
        future: Future[Rollout | None] = Future()
        with _held_until_its_step(future):
            job = self.sampler.begin(step)
            if self.continuous:
                return self.threads.submit(job)
            future.set_result(job())
        return future

    def _wait(self, future: Future[Rollout | None]) -> None:
        if self.continuous:
            self.continuous.wait(future)


@contextlib.contextmanager
def _held_until_its_step(future: Future[Rollout | None]) -> Iterator[None]:
    """Defer a data or reward error to its step, so that earlier steps are trained and saved."""
    try:
        yield
    except (WorkerError, EngineError, EngineMismatch):
        raise
    except (RunError, InputError) as error:
        future.set_exception(error)
