"""PPO's advantages: generalised advantage estimation (GAE), and the raw reward.

An array holds the sampled tokens of one trajectory after another, and `lengths` says where they
end. Observations are left out, so they carry no advantage and do not discount what came before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.rewards import Floats
from nemo_rl_moe.config.schema.ppo import GAEConfig
from nemo_rl_moe.types import Episode

Lengths = NDArray[np.int64]
_LEAST_VARIANCE = 1e-8


class Estimate(NamedTuple):
    advantages: Floats
    returns: Floats  # the critic's targets


def trajectories(episodes: Sequence[Episode], rewards: Floats) -> tuple[Floats, Lengths]:
    """The reward and the number of loss tokens of each trajectory.

    Each branch of an agent's episode is a trajectory of its own, which ends in the episode's
    reward: the critic's value in one branch knows nothing of what was done in another.
    """
    by_episode = [
        np.add.reduceat(
            each.loss_mask, [branch.start for branch in each.branches] or [0], dtype=int
        )
        for each in episodes
    ]
    return np.repeat(rewards, list(map(len, by_episode))), np.concatenate(by_episode)


def gae(
    rewards: Floats, values: Floats, lengths: Lengths, cfg: GAEConfig, penalties: Floats | float = 0
) -> Estimate:
    """Estimate each token's advantage and return from the critic's value before it.

    A trajectory's reward falls on its last token, and each token pays its own penalty. As in VAPO,
    the two estimates may use different lambdas, and the advantages' may grow with the length.
    """
    positions = np.arange(lengths.max(initial=0))
    is_token = positions < lengths[:, None]
    reward = np.where(positions == lengths[:, None] - 1, rewards[:, None], 0.0)
    value = np.zeros_like(reward)
    reward[is_token], value[is_token] = reward[is_token] - penalties, values
    gamma = cfg["gae_gamma"]
    errors = reward - value
    errors[:, :-1] += gamma * value[:, 1:]

    of_value, of_policy = (
        cfg["gae_lambda"] if stated is None else stated
        for stated in (cfg["gae_lambda_value"], cfg["gae_lambda_policy"])
    )
    by_trajectory = np.full(len(lengths), float(of_policy))
    if alpha := cfg["length_adaptive_alpha"]:
        by_trajectory = 1 - 1 / np.maximum(alpha * lengths, 1)
    advantages = _discounted_sums(errors, gamma * by_trajectory)[is_token]
    returns = (_discounted_sums(errors, gamma * of_value) + value)[is_token]
    if cfg["normalize_advantages"] and advantages.size:
        variance = advantages.var(ddof=1) if advantages.size > 1 else 0.0
        advantages = (advantages - advantages.mean()) / np.sqrt(variance + _LEAST_VARIANCE)
    return Estimate(advantages, returns)


def raw_reward(rewards: Floats, lengths: Lengths, cfg: GAEConfig) -> Floats:
    """Give every token its trajectory's reward, standardised over the batch's tokens if asked."""
    advantages = np.repeat(rewards, lengths)
    if cfg["normalize_advantages"] and advantages.size:
        deviation = np.sqrt(max(advantages.var(), _LEAST_VARIANCE))
        advantages = (advantages - advantages.mean()) / deviation
    return advantages


def explained_variance(returns: Floats, values: Floats) -> float:
    """The share of the returns' variance that the critic predicts: 1 is all, and 0 or less none."""
    return float(1 - (returns - values).var() / max(returns.var(), _LEAST_VARIANCE))


def _discounted_sums(errors: Floats, decay: Floats | float) -> Floats:
    """Add the later tokens' errors to each token's, discounted by `decay` for each step."""
    sums = errors.T.copy()
    for position in reversed(range(len(sums) - 1)):
        sums[position] += decay * sums[position + 1]
    return sums.T
