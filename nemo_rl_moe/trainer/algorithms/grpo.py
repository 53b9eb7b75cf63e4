"""GRPO and DAPO: sample a group of episodes for each prompt, and train on their advantages."""

import numpy as np

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.algorithms.rewards import vary
from nemo_rl_moe.rewards.penalties import Penalties
from nemo_rl_moe.trainer.algorithms.on_policy import OnPolicy, TrainBatch, advantage_range
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.types import Rollout


class GRPO(OnPolicy):
    """Takes an episode's advantage from its reward and those of its group."""

    def prepare(self, rollout: Rollout) -> TrainBatch:
        run = self.run
        grpo, longest = run.resolved.settings["grpo"], run.spec.longest_episode
        threshold = grpo["seq_logprob_error_threshold"]
        masked, errors = mismatched(self.policy.workers, rollout.groups, threshold)
        groups, mean_shaped_reward = with_advantages(rollout, grpo, longest, run.estimator, masked)
        penalties = Penalties(run.chat_format, run.spec.stop_tokens)
        groups, faulty_turns = penalties.on_advantages(rollout.groups, groups)
        rewards = np.array([group.rewards for group in rollout.generated])
        metrics = {
            "shaped_reward": mean_shaped_reward,
            "groups_without_signal": float(1 - vary(rewards).mean()),
            **advantage_range(groups),
            **errors,
            **faulty_turns,
        }
        return TrainBatch(groups, metrics)


ALGORITHM = GRPO
