"""Training a reward model: its scalar head learns to score a pair's chosen chat higher."""

from nemo_rl_moe.trainer.algorithms.dpo import Pairwise
from nemo_rl_moe.types import Episode, Prompt


class RewardModelTraining(Pairwise):
    def whole_episode(self, chat: Prompt) -> Episode:
        return Episode.scored_at_its_end(chat.tokens)


ALGORITHM = RewardModelTraining
