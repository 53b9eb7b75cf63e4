"""PPO's advantages: generalised advantage estimation (GAE), and the raw reward.

Each array holds one episode's sampled tokens, in order. Observations are left out, so they carry
no advantage and do not discount what came before them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_rl_moe.algorithms.rewards import Floats
from nemo_rl_moe.config.schema.ppo import GAEConfig

_LEAST_VARIANCE = 1e-8


class Estimate(NamedTuple):
    advantages: list[Floats]
    returns: list[Floats]  # the critic's targets


def gae(rewards: Sequence[Floats], values: Sequence[Floats], cfg: GAEConfig) -> Estimate:
    """Estimate advantages and returns from each token's reward and the critic's value before it.

    As in VAPO, the two may use different lambdas, and the advantages' may grow with the length.
    """
    lengths = np.array([len(each) for each in values])
    is_token = np.arange(lengths.max(initial=0)) < lengths[:, None]
    reward, value = np.zeros((2, *is_token.shape))
    reward[is_token], value[is_token] = np.concatenate(rewards), np.concatenate(values)
    gamma = cfg["gae_gamma"]
    errors = reward - value
    errors[:, :-1] += gamma * value[:, 1:]

    of_value, of_policy = (
        cfg["gae_lambda"] if stated is None else stated
        for stated in (cfg["gae_lambda_value"], cfg["gae_lambda_policy"])
    )
    by_episode = np.full(len(lengths), float(of_policy))
    if alpha := cfg["length_adaptive_alpha"]:
        by_episode = 1 - 1 / np.maximum(alpha * lengths, 1)
    advantages = _discounted_sums(errors, gamma * by_episode)[is_token]
    returns = (_discounted_sums(errors, gamma * of_value) + value)[is_token]
    if cfg["normalize_advantages"] and advantages.size:
        variance = advantages.var(ddof=1) if advantages.size > 1 else 0.0
        advantages = (advantages - advantages.mean()) / np.sqrt(variance + _LEAST_VARIANCE)
    ends = np.cumsum(lengths)[:-1]
    return Estimate(np.split(advantages, ends), np.split(returns, ends))


def raw_reward(rewards: Floats, lengths: Sequence[int], cfg: GAEConfig) -> list[Floats]:
    """Give every token its episode's reward, standardised over the batch's tokens if asked."""
    advantages = np.repeat(rewards, lengths)
    if cfg["normalize_advantages"] and advantages.size:
        deviation = np.sqrt(max(advantages.var(), _LEAST_VARIANCE))
        advantages = (advantages - advantages.mean()) / deviation
    return np.split(advantages, np.cumsum(lengths)[:-1])


def explained_variance(returns: Floats, values: Floats) -> float:
    """The share of the returns' variance that the critic predicts: 1 is all, and 0 or less none."""
    return float(1 - (returns - values).var() / max(returns.var(), _LEAST_VARIANCE))


def _discounted_sums(errors: Floats, decay: Floats | float) -> Floats:
    """Add the later tokens' errors to each token's, discounted by `decay` for each step."""
    sums = errors.T.copy()
    for position in reversed(range(len(sums) - 1)):
        sums[position] += decay * sums[position + 1]
    return sums.T
