"""From a rollout's raw rewards to its advantages."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.config.schema.algorithm import GRPOConfig, ScalingConfig
from nemo_rl_moe.types import Group, Rollout, TrainGroup

Floats = NDArray[np.float64]

# Rewards that differ by less than this share of their size are equal: 0.1 + 0.2 must not beat 0.3.
_ROUNDING = 1e-7


@dataclass(frozen=True)
class TrainBatch:
    groups: list[TrainGroup]
    mean_shaped_reward: float


def with_advantages(rollout: Rollout, cfg: GRPOConfig, longest_completion: int) -> TrainBatch:
    rewards = [shaped(group, cfg, longest_completion) for group in rollout.groups]
    groups = [
        TrainGroup(group.prompt.tokens, group.episodes, advantages(own, cfg).tolist())
        for group, own in zip(rollout.groups, rewards, strict=True)
    ]
    return TrainBatch(groups, float(np.mean(rewards)))


def scaled(rewards: Floats, cfg: ScalingConfig) -> Floats:
    if not cfg["enabled"]:
        return rewards
    source, target = (cfg["source_min"], cfg["source_max"]), (cfg["target_min"], cfg["target_max"])
    return np.interp(rewards, source, target)


def shaped(group: Group, cfg: GRPOConfig, longest_completion: int) -> Floats:
    """The rewards that advantages are taken from: scaled, then penalised for length."""
    rewards = scaled(group.rewards, cfg["reward_scaling"])
    shaping = cfg["reward_shaping"]
    if not shaping["enabled"]:
        return rewards
    factor = shaping["stop_properly_penalty_coef"]
    if factor is not None:
        truncated = [episode.truncated for episode in group.episodes]
        return np.where(truncated, rewards * factor, rewards)
    lengths = np.array([len(episode.tokens) for episode in group.episodes])
    buffer = shaping["overlong_buffer_length"]
    excess = lengths - ((shaping["max_response_length"] or longest_completion) - buffer)
    return rewards - np.maximum(excess, 0) / buffer * shaping["overlong_buffer_penalty"]


def _vary(rewards: Floats) -> NDArray[np.bool_]:
    return np.ptp(rewards, axis=-1) > _ROUNDING * np.abs(rewards).max(axis=-1)


def is_informative(group: Group, cfg: GRPOConfig) -> bool:
    """Whether dynamic sampling keeps a group.

    It looks before the length penalty, which would make almost any group vary.
    """
    return bool(_vary(scaled(group.rewards, cfg["reward_scaling"])))


def advantages(rewards: Floats, cfg: GRPOConfig) -> Floats:
    """Of one group: each reward less its baseline, normalised and clipped."""
    count, estimator = len(rewards), cfg["adv_estimator"]
    if not _vary(rewards):
        return np.zeros(count)
    peers = np.broadcast_to(rewards, (count, count))  # row i: what episode i is compared with
    if estimator.get("use_leave_one_out_baseline", cfg["use_leave_one_out_baseline"]):
        peers = peers[~np.eye(count, dtype=bool)].reshape(count, count - 1)
    result = rewards - peers.mean(axis=1)
    if estimator.get("normalize_rewards", cfg["normalize_rewards"]) and peers.shape[1] > 1:
        result /= np.where(_vary(peers), peers.std(axis=1, ddof=1) + 1e-6, 1.0)
    low, high = cfg["advantage_clip_low"], cfg["advantage_clip_high"]
    return result.clip(-np.inf if low is None else low, np.inf if high is None else high)
