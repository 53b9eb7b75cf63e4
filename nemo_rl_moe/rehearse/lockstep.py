"""Run a recipe in lockstep with a reference, so that every stage starts from the same inputs.

Left to themselves, two correct runs drift apart: rounding decides a tie between two tokens or
experts, and Adam turns rounding in a gradient near zero into a whole step of that weight. So each
stage's result is recorded for comparison, and then replaced by the reference's: the episodes that
the run samples, its gradients, and its updated weights. `choices.py` does the same for the scores
from which experts and tokens are chosen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.cluster.workers import Launcher, Poll, Ranks, WorkerGroup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.policy.guest import OnGuest, add_guest
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rehearse.choices import Scores, record_scores, recorded_scores, replay_scores
from nemo_rl_moe.rehearse.compare import (
    TOLERANCE,
    Difference,
    Episodes,
    Trace,
    assemble,
    difference,
    sampling_difference,
    trace,
)
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Rendezvous, Request, Shard, StepReport, StepShare

Tensors = dict[str, NDArray[np.float32]]  # whole, by Hugging Face name


@dataclass
class RecordedUpdate:
    """Every rank's weights before and after one optimizer step, without LoRA's frozen base."""

    before: list[Shard] = field(default_factory=list)
    after: list[Shard] = field(default_factory=list)


@dataclass(frozen=True)
class Target:
    """The reference run's gradients and updated weights for one optimizer step."""

    gradients: Tensors
    weights: Tensors


@dataclass(frozen=True)
class Recording:
    trace: Trace
    updates: list[RecordedUpdate]
    episodes: Episodes  # that the run itself sampled, for training and validation
    scores: dict[str | None, Scores]  # by role, or None for the policy; only a reference has any
    kernels: str  # the kernels that rank 0 used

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
    same_routes: bool  # in generation, and by the load on each expert in training
    logprobs: float  # the largest difference for any sampled token

    @property
    def agrees(self) -> bool:
        return (
            self.difference.agrees
            and self.difference.later_gradient <= TOLERANCE
            and self.update <= TOLERANCE
            and self.same_routes
            and self.logprobs <= TOLERANCE
        )

    def __str__(self) -> str:
        where = "" if self.update <= TOLERANCE else f" ({self.tensor})"
        routes = "equal" if self.same_routes else "DIFFER"
        text = f"{self.difference}, update {self.update:.1e}{where}, routes {routes}"
        if not self.logprobs <= TOLERANCE:
            text += f", the engine's log-probabilities DIFFER by {self.logprobs:.1e}"
        return text


def record(
    recipe: LoadedRecipe, cluster: Launcher, reference: Recording | None = None
) -> Recording:
    """Run `recipe` in lockstep with `reference`. Without one, record a reference on one rank."""
    lockstep = _Lockstep(cluster, reference)
    traced = trace(recipe, lockstep)
    scores = {
        role: lockstep.ranks.call(_on(role, recorded_scores), [()])[0]
        for role in (() if reference else lockstep.passes)
    }
    return Recording(traced, lockstep.updates, lockstep.episodes, scores, lockstep.kernels)


def compare(reference: Recording, other: Recording) -> Comparison:
    errors = (_worst_update(*step) for step in zip(reference.updates, other.updates, strict=False))
    training = difference(reference.trace, other.trace)
    sampling = sampling_difference(reference.episodes, other.episodes)
    same_loads = reference.trace.expert_loads == other.trace.expert_loads
    return Comparison(
        replace(training, same_samples=training.same_samples and sampling.same_tokens),
        *max(errors),
        same_routes=sampling.same_routes and same_loads,
        logprobs=sampling.logprobs,
    )


def _worst_update(reference: RecordedUpdate, other: RecordedUpdate) -> tuple[float, str]:
    """The largest relative error of any rank's weight update, beyond rounding, and its tensor."""
    before, after = assemble(reference.before), assemble(reference.after)

    def error(shard: Shard) -> float:
        expected = after[shard.name][shard.index]
        gap = np.maximum(np.abs(shard.values - expected) - 2 * np.spacing(np.abs(expected)), 0)
        change = float(np.linalg.norm(after[shard.name] - before[shard.name]))
        return float(np.nan_to_num(np.linalg.norm(gap) / max(change, 1e-12), nan=np.inf))

    return max((error(shard), shard.name) for shard in other.after)


class _Lockstep:
    """A launcher, and its ranks, that record each stage's result and pass on the reference's."""

    ranks: Ranks
    kernels: str

    def __init__(self, cluster: Launcher, reference: Recording | None) -> None:
        self.cluster = cluster
        self.reference = reference
        self.targets = iter(reference.targets if reference else [])
        self.updates: list[RecordedUpdate] = []
        self.episodes: dict[tuple[int, ...], Episode] = {}
        self.passes: dict[str | None, int] = {}  # of each model over a batch, by its role
        self.requests: dict[int, Request] = {}  # by number; a turn may take several time slices

    def start(
        self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None
    ) -> "_Lockstep":
        self.ranks = self.cluster.start(spec, heed_memory)
        self.kernels = WorkerGroup(self.ranks, spec).describe()[0].kernels
        self._follow(None, spec)
        return self

    def _follow(self, role: str | None, spec: PolicySpec) -> None:
        """Make a model that has just been built record its scores, or replay the reference's."""
        self.passes[role] = spec.algorithm.passes
        if self.reference:
            scores = self.reference.scores[role]
            self.ranks.call(_on(role, replay_scores), [(scores,)] * spec.layout.ranks)
        else:
            self.ranks.call(_on(role, record_scores), [()] * spec.layout.ranks)

    def call_bare(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        return self.cluster.call_bare(function, arguments)

    def non_colocated(self) -> Launcher:
        return self.cluster.non_colocated()

    def for_role(self, index: int) -> Launcher:
        return self.cluster.for_role(index)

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
        role = function.name if isinstance(function, OnGuest) else None
        if function == _on(role, Worker.train):
            return self._train(role, [steps for steps, _keep_gradients in arguments])
        answers = self.ranks.call(function, arguments, poll)
        if function is add_guest:
            self._follow(*arguments[0])
        if function is Worker.generate:
            for new, _ in arguments:
                self.requests |= new
            return [
                {n: self._replayed(self.requests[n], episodes) for n, episodes in ended.items()}
                for ended in answers
            ]
        return answers

    def _replayed(self, request: Request, episodes: list[Episode]) -> list[Episode]:
        """Record a request's episodes, and return the reference's in their place."""
        own = {
            (*request.stream, sample): episode
            for sample, episode in zip(request.samples, episodes, strict=True)
        }
        self.episodes |= own
        given = self.reference.episodes if self.reference else {}
        replayed = [given.get(stream, episode) for stream, episode in own.items()]
        # The engine continues a turn's own tokens, so other ones cannot take their place.
        are_equal = [e.tokens.tolist() for e in episodes] == [e.tokens.tolist() for e in replayed]
        return replayed if request.group is None or are_equal else episodes

    def _train(
        self, role: str | None, steps_by_rank: Sequence[Sequence[StepShare]]
    ) -> list[list[StepReport]]:
        targets = list(islice(self.targets, len(steps_by_rank[0]) * self.passes[role]))
        answers = self.ranks.call(_on(role, train), [(steps, targets) for steps in steps_by_rank])
        for of_each_rank in zip(*(updates for _, updates in answers), strict=True):
            before = [shard for update in of_each_rank for shard in update.before]
            after = [shard for update in of_each_rank for shard in update.after]
            self.updates.append(RecordedUpdate(before, after))
        return [reports for reports, _ in answers]


def _on(role: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Route a function of a worker to a role on the policy's ranks, or to the policy itself."""
    return OnGuest(role, function) if role else function


def train(
    worker: Worker, steps: Sequence[StepShare], targets: list[Target]
) -> tuple[list[StepReport], list[RecordedUpdate]]:
    """Train a rank in lockstep. It must be in float32, where there are no master weights."""
    import torch

    slices = [(p.tensor, part) for p in worker.model.checkpointed_params for part in p.slices]
    remaining = iter(targets)
    updates: list[RecordedUpdate] = []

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
        result = worker.optimizer.step()
        updates.append(RecordedUpdate(before, weights()))
        if target:
            overwrite(target.weights, torch.Tensor.detach)
        return result

    worker.residency.onload()  # a role may have had the GPU
    return worker.trainer.train(steps, True, update), updates
