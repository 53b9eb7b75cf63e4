"""Supervised training: cross-entropy on the assistant's turns of whole chats."""

import copy
import logging
import time
from collections.abc import Iterator

from nemo_rl_moe.trainer.loop import Algorithm, AlgorithmSetup, StepBatch
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import Episode, Metrics, Prompt, TrainGroup

logger = logging.getLogger(__name__)


class SFT(Algorithm[list[Prompt]]):
    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.rows = copy.copy(setup.run.prompts)
        self.rows.position = setup.progress.position

    def batches(self) -> Iterator[StepBatch[list[Prompt]]]:
        size, step = self.run.algorithm.rows_per_step, self.policy.version
        started = time.perf_counter()
        while len(chats := self.rows.draw(size)) == size:
            step += 1
            yield StepBatch(
                step, self.rows.position, list(map(as_train_group, chats)), started, chats
            )
            started = time.perf_counter()

    def measure(self, batch: StepBatch[list[Prompt]], result: TrainResult) -> Metrics:
        tokens = sum(len(chat.tokens) for chat in batch.source)
        episodes = (episode for group in batch.groups for episode in group.episodes)
        train = {
            **result.metrics,
            "tokens": tokens,
            "loss_tokens": sum(episode.num_loss_tokens for episode in episodes),
            "prompts_too_long": batch.position.too_long,
        }
        seconds = batch.seconds(result)
        speed = self.recorder.throughput.of_training(tokens, result.work, seconds)
        return self.recorder.measure(batch.step, train, seconds | speed, result)

    def validate(self, step: int) -> Metrics:
        chats = self.run.validation
        loss = self.policy.evaluate(list(map(as_train_group, chats)))["loss"]
        logger.info(f"validation after step {step}: loss {loss:.4g} on {len(chats)} chats")
        return {"loss": loss}


def as_train_group(chat: Prompt) -> TrainGroup:
    """A chat as a group of one episode. Its prompt is what precedes the first token with loss."""
    assert chat.loss_mask is not None
    first = int(chat.loss_mask.argmax())
    episode = Episode.given(chat.tokens[first:], chat.loss_mask[first:])
    return TrainGroup(chat.tokens[:first], [episode], [1.0])


ALGORITHM = SFT
