"""Check a run's generation by itself: against the reference's, and against its own trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_moe.types import Episode, Metrics

# A run's episodes by their random stream, which no layout changes.
Episodes = Mapping[tuple[int, ...], Episode]

# Limits of `token_mult_prob_error`. Generation and training use different kernels. In bfloat16
# rounding parts them by a few percent, and a wrong kernel by more.
MOST_PROB_ERROR = 1.1
MOST_PROB_ERROR_IN_FLOAT32 = 1.001
_PROB_ERROR = "train/token_mult_prob_error"


@dataclass(frozen=True)
class SamplingDifference:
    same_tokens: bool
    same_routes: bool
    logprobs: float  # the largest difference, over the episodes whose tokens are equal


def sampling_difference(reference: Episodes, other: Episodes) -> SamplingDifference:
    pairs = [(reference[stream], other[stream]) for stream in reference.keys() & other.keys()]
    alike = [(a, b) for a, b in pairs if _have_the_same_tokens(a, b)]
    return SamplingDifference(
        same_tokens=len(alike) == len(reference) == len(other),
        same_routes=all(_have_the_same_routes(a, b) for a, b in alike),
        logprobs=float(np.max([np.abs(a.logprobs - b.logprobs).max() for a, b in alike] or [0])),
    )


def _have_the_same_tokens(a: Episode, b: Episode) -> bool:
    return (
        np.array_equal(a.tokens, b.tokens)
        and np.array_equal(a.weight_versions, b.weight_versions)
        and a.truncated == b.truncated
    )


def _have_the_same_routes(a: Episode, b: Episode) -> bool:
    if a.routes is None or b.routes is None:
        return a.routes is b.routes
    return np.array_equal(a.routes, b.routes)


def prob_error(steps: Sequence[Metrics]) -> float | None:
    """The largest `token_mult_prob_error` of the steps that train on their own weights' samples.

    It is NaN if any step's is, and None for a supervised run.
    """
    errors = [
        step[_PROB_ERROR]
        for step in steps
        if _PROB_ERROR in step and not step.get("train/trajectory_age_max")
    ]
    return float(np.max(errors)) if errors else None
