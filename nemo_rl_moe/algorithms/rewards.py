"""Scale and shape a group's rewards, and tell whether they vary."""

import math

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.schema.algorithm import RewardedConfig, ScalingConfig
from nemo_rl_moe.types import Group

Floats = NDArray[np.float64]

# Rewards that differ by less than this share of their size are equal: 0.1 + 0.2 must not beat 0.3.
_ROUNDING = 1e-7


def scaled(rewards: Floats, cfg: ScalingConfig) -> Floats:
    if not cfg["enabled"]:
        return rewards
    source, target = (cfg["source_min"], cfg["source_max"]), (cfg["target_min"], cfg["target_max"])
    return np.where(np.isnan(rewards), np.nan, np.interp(rewards, source, target))


def shaped(group: Group, cfg: RewardedConfig, longest_episode: int) -> Floats:
    """Return a group's rewards after scaling and length penalties, as the estimator sees them."""
    rewards = scaled(group.rewards, cfg["reward_scaling"])
    shaping = cfg["reward_shaping"]
    if not shaping["enabled"]:
        return rewards
    factor = shaping["stop_properly_penalty_coef"]
    if factor is not None:
        truncated = [episode.truncated for episode in group.episodes]
        return np.where(truncated, rewards * factor, rewards)
    lengths = np.array([episode.num_loss_tokens for episode in group.episodes])
    buffer = shaping["overlong_buffer_length"]
    excess = lengths - ((shaping["max_response_length"] or longest_episode) - buffer)
    return rewards - np.maximum(excess, 0) / buffer * shaping["overlong_buffer_penalty"]


def vary(rewards: Floats) -> NDArray[np.bool_]:
    """Whether the rewards along the last axis differ. An unscored episode's NaN does not count."""
    high, low = np.fmax.reduce(rewards, axis=-1), np.fmin.reduce(rewards, axis=-1)
    return high - low > _ROUNDING * np.maximum(np.abs(high), np.abs(low))


def scored_mean(rewards: Floats) -> float:
    """The mean over the scored episodes, or NaN where there is none."""
    scored = rewards[~np.isnan(rewards)]
    return float(scored.mean()) if scored.size else math.nan


def is_informative(group: Group, cfg: RewardedConfig) -> bool:
    """Whether dynamic sampling keeps a group, which it does if the group's rewards vary.

    It compares them before the length penalty, which would make almost any group vary.
    """
    return bool(vary(scaled(group.rewards, cfg["reward_scaling"])))
