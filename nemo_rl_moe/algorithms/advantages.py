"""Compute advantages from a rollout's rewards: GRPO, REINFORCE++, GDPO or the user's function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.rewards import Floats, scaled, scored_mean, shaped, vary
from nemo_rl_moe.config.interactions import AGENT
from nemo_rl_moe.config.rewards import ENVIRONMENT
from nemo_rl_moe.config.schema.algorithm import GRPOConfig
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.types import Episode, Group, Rollout, TrainGroup
from nemo_rl_moe.usercode.loading import describe

Estimator = Callable[[Floats], Any]
Mask = NDArray[np.bool_]


class TrainBatch(NamedTuple):
    groups: list[TrainGroup]  # in the rollout's order
    mean_shaped_reward: float


def with_advantages(
    rollout: Rollout,
    cfg: GRPOConfig,
    longest_episode: int,
    own: Estimator | None = None,
    masked: Mask | None = None,
) -> TrainBatch:
    """Shape a rollout's rewards, and return its groups with their clipped advantages.

    The `masked` episodes, [group, episode], get no loss, but still count in their baselines.
    """
    groups, name = rollout.groups, cfg["adv_estimator"]["name"]
    rewards = np.array([shaped(group, cfg, longest_episode) for group in groups])
    compared = np.array([_compared(group) for group in groups])
    has_loss = np.array([group.is_scored for group in groups])
    if masked is not None:
        has_loss &= ~masked
    if name == "gdpo":
        found = gdpo(groups, compared, cfg)
    elif name == "reinforce_plus_plus":
        found = reinforce_plus_plus(rewards, compared, _loss_tokens(groups, cfg) * has_loss, cfg)
    else:
        found = np.zeros_like(rewards)
        for row, all_rewards, kept in zip(found, rewards, compared, strict=True):
            if kept.any():
                given = all_rewards[kept]
                row[kept] = _call_custom_estimator(own, name, given) if own else grpo(given, cfg)
    found = clipped(found, cfg)
    trained = [
        TrainGroup(group.prompt.tokens, with_loss_only_where(kept, group), advantages)
        for group, kept, advantages in zip(
            groups, has_loss, np.where(compared, found, 0.0).tolist(), strict=True
        )
    ]
    return TrainBatch(trained, scored_mean(rewards))


def clipped(advantages: NDArray[Any], cfg: GRPOConfig) -> NDArray[Any]:
    low, high = cfg["advantage_clip_low"], cfg["advantage_clip_high"]
    return advantages.clip(-np.inf if low is None else low, np.inf if high is None else high)


def _compared(group: Group) -> Mask:
    """Mask the episodes that an estimator sees: scored ones, or none if failures left only one."""
    scored = group.is_scored
    return scored if scored.all() or scored.sum() > 1 else np.zeros_like(scored)


def with_loss_only_where(kept: Mask, group: Group) -> list[Episode]:
    """Clear the other episodes' loss masks, so that they are neither trained on nor counted."""
    return [
        episode if is_kept else replace(episode, loss_mask=np.zeros_like(episode.loss_mask))
        for episode, is_kept in zip(group.episodes, kept, strict=True)
    ]


def grpo(rewards: Floats, cfg: GRPOConfig) -> Floats:
    """Return one group's GRPO advantages: reward minus baseline, optionally normalised."""
    count, estimator = len(rewards), cfg["adv_estimator"]
    if not (count and vary(rewards)):
        return np.zeros(count)
    peers = np.broadcast_to(rewards, (count, count))  # row i: what episode i is compared with
    if estimator["use_leave_one_out_baseline"]:
        peers = peers[~np.eye(count, dtype=bool)].reshape(count, count - 1)
    result = rewards - peers.mean(axis=1)
    if estimator["normalize_rewards"] and peers.shape[1] > 1:
        result /= np.where(vary(peers), peers.std(axis=1, ddof=1) + 1e-6, 1.0)
    return result


def reinforce_plus_plus(rewards: Floats, compared: Mask, tokens: Floats, cfg: GRPOConfig) -> Floats:
    """Return REINFORCE++ advantages [group, episode], standardised over the whole batch.

    Each `compared` episode is weighted by `tokens`, its number of loss tokens.
    """
    rewards, tokens = np.where(compared, rewards, np.nan), tokens * compared
    if cfg["adv_estimator"]["minus_baseline"]:
        baselines = np.array([[scored_mean(group)] for group in rewards])
        rewards = (rewards - baselines) * vary(rewards)[:, None]
    if not (tokens.any() and vary(rewards.ravel())):
        return np.zeros_like(rewards)
    rewards = np.nan_to_num(rewards)
    centred = rewards - np.average(rewards, weights=tokens)
    return centred / np.sqrt(max(np.average(centred**2, weights=tokens), 1e-8))


def _loss_tokens(groups: Sequence[Group], cfg: GRPOConfig) -> Floats:
    counts = np.array([[each.num_loss_tokens for each in g.episodes] for g in groups], float)
    if cfg["overlong_filtering"]:
        counts[np.array([[each.truncated for each in g.episodes] for g in groups])] = 0
    return counts


def gdpo(groups: Sequence[Group], compared: Mask, cfg: GRPOConfig) -> Floats:
    """Return GDPO advantages [group, episode].

    They are the weighted sum of each reward's own GRPO advantage, standardised over the batch.
    """
    summed = np.zeros((len(groups), len(groups[0].episodes)))
    for row, group in zip(summed, groups, strict=True):
        weights = {reward.name: reward.weight for reward in group.prompt.rewards}
        if group.prompt.interaction and group.prompt.interaction.environment:
            weights[ENVIRONMENT] = 1.0
        if stated := cfg["adv_estimator"]["reward_weights"]:
            weights = dict(zip(sorted(weights), stated, strict=True))
        if group.prompt.interaction and group.prompt.interaction.agent:
            weights.setdefault(AGENT, 1.0)
        for name, weight in weights.items():
            applies = [index for index, parts in enumerate(group.parts) if name in parts]
            rewards = np.array([group.parts[index][name] for index in applies])
            row[applies] += weight * grpo(scaled(rewards, cfg["reward_scaling"]), cfg)
    kept = summed[compared]
    if not kept.size or np.ptp(kept) < 1e-9:  # opposed rewards may cancel, up to rounding
        return np.zeros_like(summed)
    return (summed - kept.mean()) / kept.std(ddof=1)


def _call_custom_estimator(estimator: Estimator, name: str, rewards: Floats) -> Floats:
    where = f"grpo.adv_estimator.name = {name}, given the rewards {rewards.tolist()!r:.200},"
    try:
        found = np.asarray(estimator(rewards.copy()), np.float64)
    except Exception as error:
        raise RunError(f"{where} raised {describe(error)}") from error
    if found.shape != rewards.shape or not np.isfinite(found).all():
        raise RunError(
            f"{where} returned {found.tolist()!r:.200}. It must return a finite number for each."
        )
    return found
