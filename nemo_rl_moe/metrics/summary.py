"""What scored groups come to: means, counts, and pass@k with an interval."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.types import Group

_COUNTS = ("tool_calls", "tool_errors", "tool_timeouts", "environment_errors")
_Z = 1.959964  # 95%


@dataclass(frozen=True)
class Estimate:
    """A mean over prompts, and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, scores: NDArray[np.float64]) -> "Estimate":
        """Wilson's interval, which is safe for any scores in [0, 1]; the normal one for others."""
        count, mean = len(scores), float(scores.mean())
        if scores.min() < 0 or scores.max() > 1:
            margin = _Z * float(scores.std()) / math.sqrt(max(count - 1, 1))
            return cls(mean, mean - margin, mean + margin)
        pull = _Z**2 / count
        centre, margin = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        return cls(
            mean, max((centre - margin) / (1 + pull), 0.0), min((centre + margin) / (1 + pull), 1.0)
        )


def best_of(rewards: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """Each prompt's best reward among k of its samples, averaged over every choice of them.

    For rewards of 0 or 1, that is pass@k.
    """
    count = rewards.shape[1]
    chances = [math.comb(below, k - 1) / math.comb(count, k) for below in range(count)]
    return (np.sort(rewards, axis=1) @ np.array(chances)).clip(
        rewards.min(axis=1), rewards.max(axis=1)
    )


def mean_parts(groups: Sequence[Group]) -> dict[str, float]:
    """Each reward's unweighted mean over what it scored, where there are several rewards."""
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
    """Each validation source's rewards as [prompt, sample], where there are several sources."""
    rewards = defaultdict(list)
    for group in groups:
        rewards[group.prompt.source].append(group.rewards)
    return {source: np.array(each) for source, each in rewards.items()} if len(rewards) > 1 else {}


def mean_length(groups: Sequence[Group]) -> float:
    return float(np.mean([each.num_loss_tokens for group in groups for each in group.episodes]))


def truncation_rate(groups: Sequence[Group]) -> float:
    return float(np.mean([episode.truncated for group in groups for episode in group.episodes]))


def turn_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Nothing where no source has tools or an environment."""
    transcripts = [each for group in groups for each in group.transcripts]
    if not transcripts:
        return {}
    reasons = [each.stop_reason for each in transcripts]
    return {
        "turns_mean": float(np.mean([each.turns for each in transcripts])),
        "turns_max": max(each.turns for each in transcripts),
        "out_of_turns": reasons.count("max_rollout_turns"),
        "out_of_tokens": reasons.count("max_total_sequence_length"),
        **{name: sum(each.counts.get(name, 0) for each in transcripts) for name in _COUNTS},
    }
