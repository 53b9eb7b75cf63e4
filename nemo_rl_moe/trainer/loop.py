"""The RL loop. GRPO and DAPO are two recipes over it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nemo_rl_moe.algorithms.advantages import TrainBatch
from nemo_rl_moe.rollout.buffer import RolloutBuffer
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.trainer.callbacks import Callbacks
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.failures import FailureWatch
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.recorder import Recorder, idle_shares
from nemo_rl_moe.trainer.stopping import Progress, Stopping
from nemo_rl_moe.trainer.validation import Validator
from nemo_rl_moe.types import Rollout


@dataclass
class Loop:
    rollouts: RolloutBuffer
    with_advantages: Callable[[Rollout], TrainBatch]
    policy: Policy
    engine: Engine
    validator: Validator
    recorder: Recorder
    checkpoints: CheckpointManager
    stopping: Stopping
    callbacks: Callbacks
    failures: FailureWatch = field(default_factory=FailureWatch)

    def run(self, progress: Progress) -> Progress:
        """Train from `progress` on. However it ends, the last whole step is saved if ranks live."""
        self.engine.update_weights(self.policy)
        if self.stopping.is_due(progress):
            return progress

        with self.checkpoints.saving_at_the_end(self.policy.workers):
            self.validator.before_training(progress)
            for rollout in self.rollouts:
                batch = self.with_advantages(rollout)
                result = self.policy.train(batch.groups)
                metrics = self.recorder.measure(rollout, batch, result)
                progress = Progress(rollout.step, rollout.position, metrics)
                self.checkpoints.reach(progress, self.rollouts.finished)

                with self.recorder.writing(metrics):
                    self.failures.check(rollout.generated)
                    self._update_engine(progress)
                    self.validator.if_due(progress)
                    self.callbacks.after_step(metrics)
                self.checkpoints.save_if_due(self.policy.workers)
                if self.stopping.is_due(progress):
                    break
            else:
                self.validator.where_the_data_ended(progress)
        return progress

    def _update_engine(self, progress: Progress) -> None:
        """Give the engine the step's weights, and add the time that took to the step's metrics."""
        metrics = progress.metrics
        with self.recorder.timing(metrics, "exposed_generation"):
            self.rollouts.settle(for_validation=self.validator.is_due(progress))
        generating = self.rollouts.generating_seconds()
        with self.recorder.timing(metrics, "weight_update"):
            self.engine.update_weights(self.policy)
        metrics.update(idle_shares(metrics, generating))
