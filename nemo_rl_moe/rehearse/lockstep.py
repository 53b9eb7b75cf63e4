"""Hold a run to a reference's gradients and weights, so that each step starts from the same.

Left to itself, Adam turns rounding in a gradient near zero into a whole step of that weight, and
two correct runs drift apart. Here a run computes its own gradients, and they are recorded. Its
optimizer then steps on the reference's gradients, the resulting weights are recorded, and the
reference's take their place.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.cluster.workers import Launcher, Poll, Ranks, WorkerGroup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rehearse.compare import TOLERANCE, Difference, Trace, assemble, difference, trace
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Rendezvous, Shard, StepReport, StepShare

Tensors = dict[str, NDArray[np.float32]]  # whole, by Hugging Face name


@dataclass
class Update:
    """Every rank's weights on both sides of one optimizer step, without LoRA's frozen base."""

    before: list[Shard] = field(default_factory=list)
    after: list[Shard] = field(default_factory=list)


@dataclass(frozen=True)
class Target:
    """The reference's optimizer step."""

    gradients: Tensors
    weights: Tensors


@dataclass(frozen=True)
class Recording:
    trace: Trace
    updates: list[Update]
    kernels: str  # what computed on rank 0

    @property
    def targets(self) -> list[Target]:
        steps = zip(self.trace.gradients, self.updates, strict=True)
        return [Target(assemble(gradients), assemble(update.after)) for gradients, update in steps]

    @property
    def has_a_zero_gradient(self) -> bool:
        return not all(
            any(np.nan_to_num(shard.values).any() for shard in step)
            for step in self.trace.gradients
        )


@dataclass(frozen=True)
class Comparison:
    difference: Difference
    update: float  # of the worst tensor, as a share of the reference's change to it
    tensor: str

    @property
    def agrees(self) -> bool:
        return (
            self.difference.agrees
            and self.difference.later_gradient <= TOLERANCE
            and self.update <= TOLERANCE
        )

    def __str__(self) -> str:
        where = "" if self.update <= TOLERANCE else f" ({self.tensor})"
        return f"{self.difference}, update {self.update:.1e}{where}"


def record(
    recipe: LoadedRecipe, cluster: Launcher, reference: Recording | None = None
) -> Recording:
    """Run `recipe` freely, or in lockstep with `reference`."""
    lockstep = _Lockstep(cluster, reference.targets if reference else [])
    return Recording(trace(recipe, lockstep), lockstep.updates, lockstep.kernels)


def compare(reference: Recording, other: Recording) -> Comparison:
    errors = (_worst_update(*step) for step in zip(reference.updates, other.updates, strict=False))
    return Comparison(difference(reference.trace, other.trace), *max(errors))


def _worst_update(reference: Update, other: Update) -> tuple[float, str]:
    """Every rank's copy is compared. A new weight may round either way, which is no error."""
    before, after = assemble(reference.before), assemble(reference.after)

    def error(shard: Shard) -> float:
        expected = after[shard.name][shard.index]
        gap = np.maximum(np.abs(shard.values - expected) - 2 * np.spacing(np.abs(expected)), 0)
        change = float(np.linalg.norm(after[shard.name] - before[shard.name]))
        return float(np.nan_to_num(np.linalg.norm(gap) / max(change, 1e-12), nan=np.inf))

    return max((error(shard), shard.name) for shard in other.after)


class _Lockstep:
    """A launcher, and its ranks, that differ from the real ones only in how they train."""

    ranks: Ranks
    kernels: str

    def __init__(self, cluster: Launcher, targets: Iterable[Target]) -> None:
        self.cluster = cluster
        self.targets = iter(targets)
        self.updates: list[Update] = []

    def start(
        self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None
    ) -> "_Lockstep":
        self.ranks = self.cluster.start(spec, heed_memory)
        self.kernels = WorkerGroup(self.ranks, spec).describe()[0].kernels
        return self

    def call_bare(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        return self.cluster.call_bare(function, arguments)

    def apart(self) -> Launcher:
        return self.cluster.apart()

    def peek(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.ranks.peek(function, arguments)

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        return self.ranks.rendezvous(firsts)

    def vacate(self) -> None:
        self.ranks.vacate()

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[Any]:
        if function is not Worker.train:
            return self.ranks.call(function, arguments, poll)
        steps_by_rank = [steps for steps, _keep_gradients in arguments]
        targets = list(islice(self.targets, len(steps_by_rank[0])))
        answers = self.ranks.call(train, [(steps, targets) for steps in steps_by_rank])
        for of_each_rank in zip(*(updates for _, updates in answers), strict=True):
            before = [shard for update in of_each_rank for shard in update.before]
            after = [shard for update in of_each_rank for shard in update.after]
            self.updates.append(Update(before, after))
        return [reports for reports, _ in answers]


def train(
    worker: Worker, steps: Sequence[StepShare], targets: list[Target]
) -> tuple[list[StepReport], list[Update]]:
    """Train a rank in lockstep. It must be in float32, where there are no master weights."""
    import torch

    slices = [(p.tensor, part) for p in worker.network.checkpointed_params for part in p.slices]
    remaining = iter(targets)
    updates: list[Update] = []

    def weights() -> list[Shard]:
        return [
            Shard(part.name, part.source, tensor.detach()[part.local].cpu().numpy().copy())
            for tensor, part in slices
        ]

    def overwrite(whole: Tensors, local: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for tensor, part in slices:
            if part.name in whole:
                local(tensor)[part.local].copy_(torch.tensor(whole[part.name][part.source]))

    def update() -> tuple[float, bool]:
        before, target = weights(), next(remaining, None)
        if target:
            overwrite(target.gradients, lambda parameter: vars(parameter)["main_grad"])
        result = worker.optimization.step()
        updates.append(Update(before, weights()))
        if target:
            overwrite(target.weights, torch.Tensor.detach)
        return result

    return worker.trainer.train(steps, True, update), updates
