"""The driver's typed handle on a run's workers, and the interfaces that start and call them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

from numpy.typing import NDArray

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.policy.snapshot import SavedShard
from nemo_rl_moe.policy.worker import Worker, WorkerInfo
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Microbatch, Rendezvous, Sampling, StepReport, StepShare

if TYPE_CHECKING:
    from nemo_rl_moe.algorithms.loss import Readout

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Poll:
    """A second call, made now and then on a thread of its own while a long one runs.

    Some answers may never arrive, so the long call's result must not depend on them.
    """

    function: Callable[[Worker], Any]
    on_answer: Callable[[int, Any], None]  # gets the rank, and what the function returned


class Ranks(Protocol):
    """The processes of one run: Ray's actors, or the driver itself."""

    def call(
        self,
        function: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[T]:
        """Run `function(worker, *arguments[rank])` on every rank, and give the results by rank."""

    def peek(
        self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]
    ) -> list[T | None]:
        """Run `call` from any thread, even during another call. A slow or dead rank gives None."""

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        """Create a new rendezvous for each of these ranks, at which others can connect to it."""

    def vacate(self) -> None:
        """End the ranks, whatever they are doing."""


class Launcher(Protocol):
    """Starts ranks, on Ray or in the driver's process."""

    def start(self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None) -> Ranks:
        """Build a policy on the ranks, replacing any earlier one.

        First, `heed_memory` is called with the memory of the smallest rank, in bytes.
        """

    def call_bare(
        self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]
    ) -> list[T]:
        """Run `function` with no Worker, on one process per tuple. It may close the policy."""

    def non_colocated(self) -> "Launcher":
        """The launcher that is reserved for the ranks of a non-colocated engine."""

    def for_role(self, index: int) -> "Launcher":
        """The launcher that is reserved for one of the placement's `roles`."""


class WorkerGroup:
    """A model's workers. Each method runs the `Worker` method of its name on every rank."""

    def __init__(self, ranks: Ranks, spec: PolicySpec) -> None:
        self.ranks = ranks
        self.spec = spec

    def _on_every_rank(
        self, function: Callable[Concatenate[Worker, P], T], *arguments: P.args, **_: P.kwargs
    ) -> list[T]:
        return self.ranks.call(function, [arguments] * self.spec.layout.ranks)

    def describe(self) -> list[WorkerInfo]:
        return self._on_every_rank(Worker.describe)

    def train(
        self, steps: Sequence[Sequence[StepShare]], keep_gradients: bool
    ) -> list[tuple[StepReport, ...]]:
        """Train on `steps[optimizer step][DP rank]`, and return the reports by step and rank."""
        layout = self.spec.layout
        arguments = [
            ([shares[layout.dp_of(rank)] for shares in steps], keep_gradients)
            for rank in range(layout.ranks)
        ]
        return list(zip(*self.ranks.call(Worker.train, arguments), strict=True))

    def evaluate(self, shares: Sequence[StepShare]) -> list[dict[str, float]]:
        return self._on_shares(Worker.evaluate, shares)

    def score(
        self,
        microbatches: Sequence[Sequence[Microbatch]],
        readout: "Readout",
        sampling: Sampling,
        replay: bool,
        of_reference: bool,
    ) -> list[list[NDArray[Any]]]:
        """Return the readout of each of `microbatches[DP rank]`."""
        results: list[list[NDArray[Any]]] = [[] for _ in microbatches]
        by_rank = self._on_shares(
            Worker.score, microbatches, readout, sampling, replay, of_reference
        )
        for rank, own in enumerate(by_rank):
            results[self.spec.layout.dp_of(rank)] += own
        return results

    def _on_shares(self, function: Callable[..., T], shares: Sequence[Any], *more: Any) -> list[T]:
        """Give each rank the share of its DP rank."""
        layout = self.spec.layout
        arguments = [(shares[layout.dp_of(rank)], *more) for rank in range(layout.ranks)]
        return self.ranks.call(function, arguments)

    def send_weights(self, with_base: bool) -> None:
        self._on_every_rank(Worker.send_weights, with_base)

    def try_adapters(self, on: bool) -> None:
        self._on_every_rank(Worker.try_adapters, on)

    def save(self, paths: Sequence[Path], with_optimizer: bool) -> list[SavedShard]:
        return self.ranks.call(Worker.save, [(path, with_optimizer) for path in paths])

    def take_snapshot(self, with_optimizer: bool) -> None:
        self._on_every_rank(Worker.take_snapshot, with_optimizer)

    def write_snapshot(self, paths: Sequence[Path]) -> list[SavedShard | str | None]:
        """Start or poll each rank's background write. Any thread may call this."""
        return self.ranks.peek(Worker.write_snapshot, [(path,) for path in paths])

    def await_snapshot(self) -> None:
        self._on_every_rank(Worker.await_snapshot)

    def restore(self, checkpoint: Checkpoint) -> None:
        self._on_every_rank(Worker.restore, checkpoint)

    def peak_bytes(self) -> list[int]:
        return self._on_every_rank(Worker.peak_bytes)
