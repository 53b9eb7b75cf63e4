"""What scored groups come to: means, pass@k with an interval, and a few samples to read."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.types import Group

logger = logging.getLogger(__name__)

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
    return float(np.mean([len(episode.tokens) for group in groups for episode in group.episodes]))


def truncation_rate(groups: Sequence[Group]) -> float:
    return float(np.mean([episode.truncated for group in groups for episode in group.episodes]))


def samples_of(groups: Sequence[Group], count: int) -> list[dict[str, Any]]:
    """The best and the worst completion of the groups whose rewards differ most."""
    telling = sorted(groups, key=lambda group: -np.ptp(group.rewards))[:count]
    picks = [
        (g, int(at))
        for g in telling
        for at in dict.fromkeys([g.rewards.argmax(), g.rewards.argmin()])
    ]
    return [
        {
            "prompt": group.prompt.text,
            "completion": group.texts[index],
            "answer": group.prompt.answer,
            "reward": float(group.rewards[index]),
        }
        for group, index in picks[:count]
    ]


def log_samples(groups: Sequence[Group]) -> None:
    for group in groups:
        logger.info(f"--- {group.prompt.text}{group.texts[0]}\n--- reward {group.rewards[0]:.3g}")
