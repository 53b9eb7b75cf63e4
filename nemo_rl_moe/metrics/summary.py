"""Summarise scored groups as means, counts, and pass@k with a confidence interval."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.types import Group

_COUNTS = ("tool_calls", "tool_errors", "tool_timeouts", "environment_errors")
_Z = 1.959964  # the z-score of a 95% interval


@dataclass(frozen=True)
class Estimate:
    """A mean over prompts, and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(
        cls, scores: NDArray[np.float64], weights: NDArray[np.int64] | None = None
    ) -> "Estimate":
        """Estimate a mean, with Wilson's interval for scores in [0, 1] and else the normal one.

        With `weights`, the number of prompts is Kish's effective sample size.
        """
        shares = np.ones(len(scores)) if weights is None else weights
        count = float(shares.sum() ** 2 / np.square(shares).sum())
        mean = float(np.average(scores, weights=shares))
        if scores.min() < 0 or scores.max() > 1:
            variance = float(np.average(np.square(scores - mean), weights=shares))
            margin = _Z * math.sqrt(variance / max(count - 1, 1))
            return cls(mean, mean - margin, mean + margin)
        pull = _Z**2 / count
        centre, margin = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        return cls(
            mean, max((centre - margin) / (1 + pull), 0.0), min((centre + margin) / (1 + pull), 1.0)
        )

    @classmethod
    def of_differences(cls, differences: NDArray[np.float64]) -> "Estimate":
        """Estimate the mean of paired differences, with Bonett and Price's interval.

        That is the normal interval after one more pair is added in each direction, so that a few
        pairs which all agree prove nothing. The added pairs are as large as the largest real one.
        """
        largest = float(np.abs(differences).max()) or 1.0
        padded = np.append(differences, [largest, -largest])
        centre, margin = float(padded.mean()), _Z * math.sqrt(padded.var() / len(padded))
        return cls(float(differences.mean()), centre - margin, centre + margin)


def mean_reward(rewards: NDArray[np.float64]) -> Estimate:
    """Average the scored rewards in a [prompt, sample] array, which must have at least one."""
    counts = np.count_nonzero(~np.isnan(rewards), axis=1)
    return Estimate.of(np.nanmean(rewards[counts > 0], axis=1), counts[counts > 0])


def best_of(rewards: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """Compute each prompt's expected best reward among k of its samples, drawn at random.

    For rewards of 0 or 1, that is pass@k. A prompt with fewer scored samples than k gives the best
    of those, and one with none is left out.
    """
    scored = [np.sort(row[~np.isnan(row)]) for row in rewards]
    return np.array(
        [np.clip(row @ _chances(len(row), k), row[0], row[-1]) for row in scored if len(row)]
    )


@functools.cache
def _chances(count: int, k: int) -> NDArray[np.float64]:
    """For each of `count` samples in rising order, the chance that it is the best of k."""
    k = min(k, count)
    return np.array([math.comb(below, k - 1) / math.comb(count, k) for below in range(count)])


def unscored_share(groups: Sequence[Group]) -> float:
    return float(np.mean([np.isnan(group.rewards) for group in groups])) if groups else 0.0


def first_unscored(groups: Sequence[Group]) -> str:
    """Describe the first unscored episode: where its prompt is, and why it has no reward."""
    return next(f"{g.prompt.place}: {why:.500}" for g in groups for why in g.unscored.values())


def mean_by_reward(groups: Sequence[Group]) -> dict[str, float]:
    """Return each reward's unweighted mean, or nothing if there is only one reward."""
    values = defaultdict(list)
    for parts in (parts for group in groups for parts in group.parts):
        for name, value in parts.items():
            values[name].append(value)
    return (
        {f"reward/{name}": float(np.mean(each)) for name, each in values.items()}
        if len(values) > 1
        else {}
    )


def by_source(groups: Sequence[Group]) -> dict[str, NDArray[np.float64]]:
    """Return each validation source's [prompt, sample] rewards, or nothing for a single source."""
    rewards = defaultdict(list)
    for group in groups:
        rewards[group.prompt.source].append(group.rewards)
    return {source: np.array(each) for source, each in rewards.items()} if len(rewards) > 1 else {}


def mean_length(groups: Sequence[Group]) -> float:
    return float(np.mean([each.num_loss_tokens for group in groups for each in group.episodes]))


def truncation_rate(groups: Sequence[Group]) -> float:
    return float(np.mean([episode.truncated for group in groups for episode in group.episodes]))


def turn_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Count turns, stop reasons and tool failures. Empty if no episode is multi-turn."""
    transcripts = [each for group in groups for each in group.transcripts]
    if not transcripts:
        return {}
    counted = dict.fromkeys([*_COUNTS, *(name for each in transcripts for name in each.counts)])
    reasons = [each.stop_reason for each in transcripts]
    return {
        "turns_mean": float(np.mean([each.turns for each in transcripts])),
        "turns_max": max(each.turns for each in transcripts),
        "out_of_turns": reasons.count("max_rollout_turns"),
        "out_of_tokens": reasons.count("max_total_sequence_length"),
        **{name: sum(each.counts.get(name, 0) for each in transcripts) for name in counted},
    }
