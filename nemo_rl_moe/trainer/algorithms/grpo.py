"""GRPO and DAPO: sample a group of episodes for each prompt, and train on their advantages."""

import logging

import numpy as np

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.algorithms.rewards import scored_mean, vary
from nemo_rl_moe.metrics.log import SAMPLES
from nemo_rl_moe.trainer.algorithms.on_policy import OnPolicy, TrainBatch, advantage_range
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.trainer.packing import has_advantage
from nemo_rl_moe.types import Rollout, TrainGroup

logger = logging.getLogger(__name__)

_FLAT_STEPS = 5  # warn after this many steps in a row in which no group's rewards vary


class GRPO(OnPolicy):
    """Takes an episode's advantage from its reward and those of its group."""

    flat_steps = 0

    def prepare(self, rollout: Rollout) -> TrainBatch:
        run = self.run
        grpo, longest = run.resolved.settings["grpo"], run.spec.longest_episode
        threshold = grpo["seq_logprob_error_threshold"]
        masked, errors = mismatched(self.policy.workers, rollout.groups, threshold)
        groups, mean_shaped_reward = with_advantages(rollout, grpo, longest, run.estimator, masked)
        rewards = np.array([group.rewards for group in rollout.generated])
        self._warn_of_flat_rewards(groups, scored_mean(rewards))
        metrics = {
            "shaped_reward": mean_shaped_reward,
            "groups_without_signal": float(1 - vary(rewards).mean()),
            **advantage_range(groups),
            **errors,
        }
        return TrainBatch(groups, metrics)

    def _warn_of_flat_rewards(self, groups: list[TrainGroup], mean: float) -> None:
        varied = any(map(has_advantage, groups))
        self.flat_steps = 0 if varied else self.flat_steps + 1
        if self.flat_steps == _FLAT_STEPS:
            logger.warning(
                f"rewards have not varied within any group for {_FLAT_STEPS} steps (the mean is "
                f"{mean:.3g}), so nothing is learned. The task is solved or too hard, completions "
                f"are cut off, or the reward is wrong: see {self.recorder.log.folder / SAMPLES}."
            )


ALGORITHM = GRPO
