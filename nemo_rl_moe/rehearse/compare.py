"""Record a run, and measure how far another is from it."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.trainer.launch import launch
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import Episode, Metrics, Rollout, Shard

# A run's episodes by their random stream, which no layout changes.
Episodes = Mapping[tuple[int, ...], Episode]

# Limits of `token_mult_prob_error`. Generation and training use different kernels. In bfloat16 they
# differ by a few percent from rounding, and by more if a kernel is wrong.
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
    """The largest `token_mult_prob_error` among the on-policy steps.

    It is NaN if any step's is, and None for a supervised run.
    """
    errors = [
        step[_PROB_ERROR]
        for step in steps
        if _PROB_ERROR in step and not step.get("train/trajectory_age_max")
    ]
    return float(np.max(errors)) if errors else None


TOLERANCE = 1e-4
# For single tensors after an update, where runs are not in lockstep. Adam turns rounding in a
# gradient near 0 into a whole step of that weight, so later gradients are taken at slightly
# different weights, even between two orders of summation on one rank.
DRIFT_TOLERANCE = 1e-3
# A tensor is measured against its own gradient's norm, or this share of the whole gradient's where
# that is more: some gradients, such as a key bias's, are nothing but rounding.
_SMALLEST_SCALE = 1e-2
# A larger loss or gradient norm is scaled down to this size. One outlying advantage can make them
# so large that float32 cannot resolve the tolerance.
_LARGE = 10


@dataclass
class Trace:
    """The metrics, samples, gradients and expert loads that one run produced."""

    metrics: list[Metrics] = field(default_factory=list)
    # Tokens and rewards, by group.
    samples: list[tuple[list[list[int]], list[float]]] = field(default_factory=list)
    gradients: list[list[Shard]] = field(default_factory=list)  # by optimizer step
    expert_loads: list[dict[int, list[int]]] = field(default_factory=list)  # by step and layer

    def observe(self, metrics: Metrics, rollout: Rollout | None, result: TrainResult) -> None:
        self.metrics.append(metrics)
        for group in rollout.generated if rollout else ():
            tokens = [episode.tokens.tolist() for episode in group.episodes]
            self.samples.append((tokens, group.rewards.tolist()))
        self.gradients += result.gradients
        self.expert_loads.append(result.expert_load)


@dataclass(frozen=True)
class Difference:
    same_samples: bool
    loss: float
    grad_norm: float
    gradient: float  # of the worst tensor in the first optimizer step, relative
    tensor: str
    later_gradient: float  # the same in the other steps

    @property
    def agrees(self) -> bool:
        close = all(value <= TOLERANCE for value in (self.loss, self.grad_norm, self.gradient))
        return self.same_samples and close and self.later_gradient <= DRIFT_TOLERANCE

    def __str__(self) -> str:
        return (
            f"tokens and rewards {'equal' if self.same_samples else 'DIFFER'}, loss "
            f"{self.loss:.1e}, gradient norm {self.grad_norm:.1e}, worst tensor "
            f"{self.gradient:.1e} ({self.tensor}), {self.later_gradient:.1e} in later steps"
        )


def trace(recipe: LoadedRecipe, cluster: Launcher | None = None) -> Trace:
    result = Trace()
    with tempfile.TemporaryDirectory() as folder:
        launch(
            recipe.with_overrides([f"logger.log_dir={folder}"]), cluster, result.observe, quiet=True
        )
    return result


def assemble(shards: list[Shard]) -> dict[str, NDArray[np.float32]]:
    """Assemble shards into whole tensors, by name. An element that no rank reported is NaN."""
    shapes: dict[str, NDArray[np.int64]] = {}
    for shard in shards:
        extent = np.add([part.start or 0 for part in shard.index], shard.values.shape)
        shapes[shard.name] = np.maximum(shapes.get(shard.name, extent), extent)
    whole = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
    for shard in shards:
        np.copyto(whole[shard.name][shard.index], shard.values, where=~np.isnan(shard.values))
    return whole


def difference(reference: Trace, other: Trace) -> Difference:
    def largest(*names: str) -> float:
        if len(reference.metrics) != len(other.metrics):
            return np.inf
        steps = zip(reference.metrics, other.metrics, strict=True)
        pairs = [(a[name], b.get(name, np.inf)) for a, b in steps for name in names if name in a]
        return float(np.max([abs(a - b) / max(abs(a) / _LARGE, 1) for a, b in pairs]))

    steps = zip(reference.gradients, other.gradients, strict=False)
    (gradient, tensor), *later = (_worst_tensor(*step) for step in steps)
    return Difference(
        same_samples=_have_the_same_samples(reference, other),
        loss=largest("train/loss", "train/critic/loss", "validation/loss"),
        grad_norm=largest("train/grad_norm", "train/critic/grad_norm"),
        gradient=gradient,
        tensor=tensor,
        later_gradient=max((error for error, _ in later), default=0.0),
    )


def _have_the_same_samples(reference: Trace, other: Trace) -> bool:
    """Whether the tokens are equal, and the rewards too but for a reward model's rounding."""
    return len(reference.samples) == len(other.samples) and all(
        tokens == others and np.allclose(rewards, theirs, rtol=0, atol=TOLERANCE, equal_nan=True)
        for (tokens, rewards), (others, theirs) in zip(
            reference.samples, other.samples, strict=True
        )
    )


def _worst_tensor(reference: list[Shard], other: list[Shard]) -> tuple[float, str]:
    """The largest relative error of a gradient, and its name.

    Every rank's copy is compared, so replicas that drift apart show too.
    """
    expected, found = assemble(reference), assemble(other)
    for name in expected.keys() | found.keys():
        if (
            name not in expected
            or name not in found
            or found[name].shape != expected[name].shape
            or np.isnan(found[name]).any()
            or np.isnan(expected[name]).any()
        ):
            return np.inf, name
    norms = {name: float(np.linalg.norm(values)) for name, values in expected.items()}
    floor = max(_SMALLEST_SCALE * float(np.linalg.norm(list(norms.values()))), 1e-12)
    gaps = (
        (np.nan_to_num(shard.values - expected[shard.name][shard.index]), shard.name)
        for shard in other
    )
    return max((float(np.linalg.norm(gap)) / max(norms[name], floor), name) for gap, name in gaps)
