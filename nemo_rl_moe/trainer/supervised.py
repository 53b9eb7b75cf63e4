"""The loop of `sft`, and its validation."""

import logging
import time
from dataclasses import dataclass

from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.trainer.callbacks import Callbacks
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.recorder import Recorder
from nemo_rl_moe.trainer.stopping import Progress, Stopping
from nemo_rl_moe.trainer.validation import Validator
from nemo_rl_moe.types import Episode, Metrics, Prompt, TrainGroup

logger = logging.getLogger(__name__)


def as_train_group(chat: Prompt) -> TrainGroup:
    """What comes before its first token with loss is the prompt."""
    assert chat.loss_mask is not None
    first = int(chat.loss_mask.argmax())
    episode = Episode.given(chat.tokens[first:], chat.loss_mask[first:])
    return TrainGroup(chat.tokens[:first], [episode], [1.0])


def validation_loss(run: Prepared, policy: Policy, step: int) -> Metrics:
    loss = policy.loss(list(map(as_train_group, run.validation)))
    logger.info(f"validation after step {step}: loss {loss:.4g} on {len(run.validation)} chats")
    return {"loss": loss}


@dataclass
class SupervisedLoop:
    chats: PromptStream
    policy: Policy
    validator: Validator
    recorder: Recorder
    checkpoints: CheckpointManager
    stopping: Stopping
    callbacks: Callbacks

    def run(self, progress: Progress) -> Progress:
        """As `Loop.run`."""
        size = self.policy.spec.settings["grpo"]["num_prompts_per_step"]
        if self.stopping.is_due(progress):
            return progress

        self.chats.position = progress.position
        with self.checkpoints.saving_at_the_end(self.policy.workers):
            self.validator.before_training(progress)
            started = time.perf_counter()
            while len(chats := self.chats.draw(size)) == size:
                step, position = progress.step + 1, self.chats.position
                result = self.policy.train(list(map(as_train_group, chats)))
                metrics = self.recorder.measure_supervised(step, chats, position, result, started)
                progress = Progress(step, position, metrics)
                self.checkpoints.reach(progress)

                with self.recorder.writing(metrics):
                    self.validator.if_due(progress)
                    self.callbacks.after_step(metrics)
                self.checkpoints.save_if_due(self.policy.workers)
                if self.stopping.is_due(progress):
                    break
                started = time.perf_counter()
            else:
                self.validator.where_the_data_ended(progress)
        return progress
