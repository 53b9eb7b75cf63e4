"""From a group's raw rewards to its advantages."""

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.schema.algorithm import GRPOConfig, ScalingConfig
from nemo_rl_moe.types import Group

Floats = NDArray[np.float64]

# Rewards that differ by less than this share of their size are equal: 0.1 + 0.2 must not beat 0.3.
_ROUNDING = 1e-7


def scaled(rewards: Floats, cfg: ScalingConfig) -> Floats:
    if not cfg["enabled"]:
        return rewards
    return np.interp(
        rewards, (cfg["source_min"], cfg["source_max"]), (cfg["target_min"], cfg["target_max"])
    )


def shaped(group: Group, cfg: GRPOConfig, longest_completion: int) -> Floats:
    """The rewards that advantages are taken from: scaled, then penalised for length."""
    rewards, shaping = scaled(group.rewards, cfg["reward_scaling"]), cfg["reward_shaping"]
    if not shaping["enabled"]:
        return rewards
    if (factor := shaping["stop_properly_penalty_coef"]) is not None:
        return np.where(
            [completion.truncated for completion in group.completions], rewards * factor, rewards
        )
    lengths, buffer = (
        np.array([len(c.tokens) for c in group.completions]),
        shaping["overlong_buffer_length"],
    )
    excess = lengths - ((shaping["max_response_length"] or longest_completion) - buffer)
    return rewards - np.maximum(excess, 0) / buffer * shaping["overlong_buffer_penalty"]


def _vary(rewards: Floats) -> NDArray[np.bool_]:
    return np.ptp(rewards, axis=-1) > _ROUNDING * np.abs(rewards).max(axis=-1)


def is_informative(group: Group, cfg: GRPOConfig) -> bool:
    """Dynamic sampling's test. It comes before the length penalty, which would make almost any group vary."""
    return bool(_vary(scaled(group.rewards, cfg["reward_scaling"])))


def advantages(rewards: Floats, cfg: GRPOConfig) -> Floats:
    count, estimator = len(rewards), cfg["adv_estimator"]
    if not _vary(rewards):
        return np.zeros(count)
    peers = np.broadcast_to(
        rewards, (count, count)
    )  # row i: the rewards that completion i is compared with
    if estimator.get("use_leave_one_out_baseline", cfg["use_leave_one_out_baseline"]):
        peers = peers[~np.eye(count, dtype=bool)].reshape(count, count - 1)
    result = rewards - peers.mean(axis=1)
    if estimator.get("normalize_rewards", cfg["normalize_rewards"]) and peers.shape[1] > 1:
        result /= np.where(_vary(peers), peers.std(axis=1, ddof=1) + 1e-6, 1.0)
    low, high = cfg["advantage_clip_low"], cfg["advantage_clip_high"]
    return result.clip(-np.inf if low is None else low, np.inf if high is None else high)
