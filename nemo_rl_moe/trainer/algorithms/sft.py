"""Supervised training: cross-entropy on the assistant's turns of whole chats."""

import copy
import logging
import time
from collections.abc import Iterator

from nemo_rl_moe.data.pairs import shared_length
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
                step, self.rows.position, list(map(self.group_of, chats)), started, chats
            )
            started = time.perf_counter()

    def measure(self, batch: StepBatch[list[Prompt]], result: TrainResult) -> Metrics:
        tokens = sum(len(chat.tokens) for row in batch.source for chat in row.chats)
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
        loss = self.policy.evaluate(list(map(self.group_of, chats)))["loss"]
        logger.info(f"validation after step {step}: loss {loss:.4g} on {len(chats)} chats")
        return {"loss": loss}

    def whole_episode(self, chat: Prompt) -> Episode:
        """A chat from its first token on, with the tokens that the loss reads."""
        assert chat.loss_mask is not None
        return Episode.given(chat.tokens, chat.loss_mask)

    def group_of(self, row: Prompt) -> TrainGroup:
        """A row's chats as one group. Its prompt is what they share before the loss begins."""
        whole = list(map(self.whole_episode, row.chats))
        first_with_loss = min(int(each.loss_mask.argmax()) for each in whole)
        shared = shared_length(whole[0].tokens[:first_with_loss], whole[-1].tokens)
        episodes = [Episode.given(each.tokens[shared:], each.loss_mask[shared:]) for each in whole]
        return TrainGroup(
            row.tokens[:shared], episodes, [1.0] * len(whole), is_indivisible=len(whole) > 1
        )


ALGORITHM = SFT
