"""The training loop, and the interface of the algorithms that it runs."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.errors import EngineError, WorkerError
from nemo_rl_moe.metrics.trace import span
from nemo_rl_moe.rollout.collector import Collector
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.trainer.callbacks import Callbacks
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.policy import Policy, TrainResult
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.profiling import Profiler
from nemo_rl_moe.trainer.recorder import Recorder
from nemo_rl_moe.trainer.stopping import Progress, Stopping
from nemo_rl_moe.types import DataPosition, Metrics, Rollout, TrainGroup

Source = TypeVar("Source")


@dataclass(frozen=True)
class StepBatch(Generic[Source]):
    """What one step trains on."""

    step: int
    position: DataPosition  # where the data stands after this step; a checkpoint stores it
    groups: list[TrainGroup]
    started: float  # when the step began, by `time.perf_counter`
    source: Source  # what the algorithm made it from, such as a rollout

    def seconds(self, result: TrainResult) -> dict[str, float]:
        total = time.perf_counter() - self.started
        return {"policy_training": result.seconds, "total_step_time": total}


@dataclass(frozen=True)
class AlgorithmSetup:
    """What an algorithm is given when its workers have started."""

    run: Prepared
    policy: Policy
    roles: Mapping[str, WorkerGroup]  # the workers of each of `run.roles`
    recorder: Recorder
    checkpoint: Checkpoint | None  # from which the run resumes
    progress: Progress
    cluster: Launcher  # starts any further ranks, such as an engine's
    collector: Callable[[Engine], Collector]
    # Is called with a failure before a restart, and raises it if no restart is left.
    allow_restart: Callable[[WorkerError | EngineError], None]
    stack: contextlib.ExitStack  # is closed with the workers


class Algorithm(ABC, Generic[Source]):
    """A training algorithm, which supplies each step's batch, metrics and validation.

    Its loss runs on the ranks, and is the `Loss` that its `AlgorithmConfig` names.
    """

    rows: PromptStream  # the stream that it draws from

    def __init__(self, setup: AlgorithmSetup) -> None:
        self.run, self.policy, self.recorder = setup.run, setup.policy, setup.recorder

    @abstractmethod
    def batches(self) -> Iterator[StepBatch[Source]]:
        """Yield each step's batch, until the data cannot fill another."""

    @abstractmethod
    def measure(self, batch: StepBatch[Source], result: TrainResult) -> Metrics:
        """The metrics of a step that has just been trained."""

    @abstractmethod
    def validate(self, step: int) -> Metrics:
        """The validation metrics, without their prefix."""

    def begin(self) -> None:
        """Prepare for the first batch."""

    def train(self, batch: StepBatch[Source]) -> TrainResult:
        return self.policy.train(batch.groups)

    def after_training(self, batch: StepBatch[Source], metrics: Metrics, validates: bool) -> None:
        """Act on the new weights, before any validation. It may add to the step's `metrics`."""

    def finished_rollouts(self, after: int) -> list[Rollout]:
        """Return the finished rollouts of the steps after `after`, for a checkpoint to keep."""
        return []


@dataclass
class Loop:
    """The training loop: train on a batch, validate, log and save, until the run ends."""

    algorithm: Algorithm
    checkpoints: CheckpointManager
    stopping: Stopping
    callbacks: Callbacks
    profiler: Profiler

    def run(self, progress: Progress) -> Progress:
        """Train from `progress` until the run ends.

        The last finished step is saved even after an error, provided that the ranks are alive.
        """
        algorithm, policy = self.algorithm, self.algorithm.policy
        validator = Validator(algorithm)
        algorithm.begin()
        if self.stopping.is_due(progress):
            return progress

        batches = self.profiler.over(algorithm.batches(), progress.step)
        with self.checkpoints.saving_at_the_end(policy.workers), contextlib.closing(batches):
            validator.before_training(progress)
            for batch in batches:
                with span("policy_training"):
                    result = algorithm.train(batch)
                metrics = algorithm.measure(batch, result)
                progress = Progress(batch.step, batch.position, metrics)
                self.checkpoints.reach(progress, algorithm.finished_rollouts)

                with algorithm.recorder.writing(metrics):
                    algorithm.after_training(batch, metrics, validator.is_due(progress))
                    validator.if_due(progress)
                    self.callbacks.after_step(metrics, algorithm.recorder)
                self.checkpoints.save_if_due(policy.workers)
                if self.stopping.is_due(progress):
                    break
            else:
                validator.where_the_data_ended(progress)
        return progress


class Validator:
    """Decides when a run validates, and adds the result to a step's metrics."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.run, self.config = algorithm, algorithm.run, algorithm.run.algorithm

    def before_training(self, progress: Progress) -> None:
        """Validate a new run's first weights. The result is logged with step 1."""
        if self.config.val_at_start and progress.step == 0:
            self.algorithm.recorder.with_next_step = self._validate(0, "validation_at_start")

    def is_due(self, progress: Progress) -> bool:
        """Whether the period or the end of the run asks for a validation after this step."""
        config, step = self.config, progress.step
        period = config.val_period
        is_periodic = period > 0 and step % period == 0 and step >= config.val_start_at
        has_more_data = self.run.prompts.has(config.rows_per_step, progress.position)
        is_last = step == config.max_num_steps or not has_more_data
        return bool(self.run.validation) and (is_periodic or (config.val_at_end and is_last))

    def if_due(self, progress: Progress) -> None:
        if self.is_due(progress):
            progress.metrics.update(self._validate(progress.step, "validation"))

    def where_the_data_ended(self, last: Progress) -> None:
        """Apply `val_at_end` to step `last`, after the data could not fill another batch.

        That step was not known to be the last when it was logged, so its metrics are amended.
        """
        is_validated = any(name.startswith("validation/") for name in last.metrics)
        if self.config.val_at_end and last.step and not is_validated:
            found = self._validate(last.step, "validation")
            last.metrics.update(found)
            self.algorithm.recorder.amend(last.metrics, found)

    def _validate(self, step: int, prefix: str) -> Metrics:
        if not self.run.validation:
            return {}
        with span("validation"):
            found = self.algorithm.validate(step) | {"rows": len(self.run.validation)}
        return {f"{prefix}/{name}": value for name, value in found.items()}
