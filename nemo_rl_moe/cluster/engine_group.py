"""The driver's handle on an engine that has its own copy of the weights.

That is vLLM, on the policy's ranks or apart, or the built-in engine apart.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from nemo_rl_moe.cluster.calls import LOST_A_PEER
from nemo_rl_moe.cluster.workers import (
    Launcher,
    OnFinished,
    Ranks,
    WorkerGroup,
    advance_on,
    generate_on,
)
from nemo_rl_moe.errors import EngineError, WorkerError
from nemo_rl_moe.policy.engine_worker import ENDED, EngineWorker
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import EngineFault, Episode, Request, Sampling, TimeSlice

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_MOST_NAMED = 3  # replicas in one error, as many may fail alike


class EngineGroup:
    """Its methods raise EngineError for a fault that the policy survives. `start` mends it.

    A lane is the ranks that get the same requests: a replica, or one of its data-parallel engines.
    """

    def __init__(self, launcher: Launcher, policy: WorkerGroup, apart: PolicySpec | None) -> None:
        self.launcher, self.policy, self.apart = launcher, policy, apart
        self.spec = spec = apart or policy.spec
        self.size = spec.layout.ranks
        self.ranks: Ranks | None = None if apart else policy.ranks
        self.lane_of_rank = [
            rank // spec.vllm.layout.engine_size if spec.vllm else spec.layout.replica_of(rank)
            for rank in range(self.size)
        ]
        self.lanes = max(self.lane_of_rank) + 1
        self.replica_size = spec.vllm.layout.replica_size if spec.vllm else self.size
        self.running: set[int] = set()  # vLLM's replicas
        self.faults: dict[int, dict[int, EngineFault]] = {}  # of those, by replica and rank
        self.looking = threading.Lock()
        self.closed = threading.Event()
        if spec.vllm:
            threading.Thread(target=self._watch, daemon=True).start()

    def start(self) -> None:
        """Start whatever is not running. It has no weights until the next `update_weights`."""
        if self.ranks is None:
            self._start_apart()
        if self.spec.vllm:
            self._start_replicas()

    def _start_apart(self) -> None:
        assert self.apart is not None
        with self._on_the_engine():
            self.ranks = self.launcher.apart().start(self.apart)
        (rendezvous,) = self.policy.ranks.rendezvous([0])
        ranks = self.size + 1
        of_policy = [0, *[None] * (self.policy.spec.layout.ranks - 1)]
        with self._meanwhile(
            EngineWorker.connect, [(rendezvous, r, ranks) for r in range(1, ranks)]
        ):
            self.policy.ranks.call(Worker.connect, [(rendezvous, r, ranks) for r in of_policy])

    def _start_replicas(self) -> None:
        assert self.ranks is not None
        with self.looking:
            self.running -= self.faults.keys()
            self.faults.clear()
        firsts = [r for r in range(0, self.size, self.replica_size) if not self._is_running(r)]
        with self._on_the_engine():
            meeting = dict(zip(firsts, self.ranks.rendezvous(firsts), strict=True))
            places = [meeting.get(rank - rank % self.replica_size) for rank in range(self.size)]
            self.ranks.call(EngineWorker.forget_vllm, [(place is not None,) for place in places])
            self.running = set(range(self.size // self.replica_size))
            self.ranks.call(EngineWorker.start_vllm, [(place,) for place in places])
        self.raise_any_fault()

    def _is_running(self, rank: int) -> bool:
        return rank // self.replica_size in self.running

    def update_weights(self) -> None:
        if self.apart:
            with self._meanwhile(EngineWorker.receive_weights, [()] * self.size):
                self.policy.send_weights()
        else:
            self.policy.send_weights()
        self.raise_any_fault()

    def generate(
        self,
        requests: Sequence[list[Request]],
        sampling: Sampling,
        weight_version: int,
        on_finished: OnFinished | None = None,
    ) -> Mapping[int, list[list[Episode]]]:
        """Give each lane its `requests`. The result lacks the lanes of a replica that failed."""
        assert self.ranks is not None
        with self._on_the_engine():
            return generate_on(
                self.ranks, self.lane_of_rank, requests, sampling, weight_version, on_finished
            )

    def advance(
        self, new: Sequence[dict[int, Request]], piece: TimeSlice
    ) -> dict[int, list[Episode]]:
        assert self.ranks is not None
        with self._on_the_engine():
            return advance_on(self.ranks, self.lane_of_rank, new, piece)

    def raise_any_fault(self) -> None:
        if self.spec.vllm and self.ranks:
            with self._on_the_engine():
                by_rank = self.ranks.call(EngineWorker.vllm_fault, [()] * self.size)
            with self.looking:
                self._note(by_rank)
        with self.looking:
            causes = [self._cause(replica) for replica in sorted(self.faults)[:_MOST_NAMED]]
        if causes:
            messages, details = zip(*causes, strict=True)
            raise EngineError("\n".join(messages), "\n".join(details))

    def close(self) -> None:
        with self.looking:
            self.closed.set()
        if self.ranks and self.spec.vllm:
            self.ranks.peek(EngineWorker.end_vllm, [()] * self.size)

    def _watch(self) -> None:
        """Name a failed replica at once, though the call under way may last for minutes.

        Its other ranks are ended, as they would wait for the one that failed.
        """
        while not self.closed.wait(_WATCH_SECONDS):
            with self.looking:
                if self.closed.is_set() or not (ranks := self.ranks):
                    continue
                known = set(self.faults)
                self._note(ranks.peek(EngineWorker.vllm_fault, [()] * self.size))
                if new := self.faults.keys() - known:
                    for replica in sorted(new):
                        logger.warning(self._cause(replica)[0].splitlines()[0])
                    failed = [(rank // self.replica_size in new,) for rank in range(self.size)]
                    ranks.peek(EngineWorker.end_vllm, failed)

    def _note(self, by_rank: Sequence[EngineFault | None]) -> None:
        for rank, fault in enumerate(by_rank):
            if fault and self._is_running(rank):
                self.faults.setdefault(rank // self.replica_size, {})[rank] = fault

    def _cause(self, replica: int) -> tuple[str, str]:
        """The message and details of its first rank that did not only follow another."""

        def is_echo(rank: int) -> bool:
            summary = self.faults[replica][rank].summary
            return summary == ENDED or bool(LOST_A_PEER.search(summary))

        rank = min(sorted(self.faults[replica]), key=is_echo)
        fault = self.faults[replica][rank]
        return f"vLLM replica {replica} (generation rank {rank}) {fault.summary}", fault.details

    @contextlib.contextmanager
    def _on_the_engine(self) -> Iterator[None]:
        """The policy outlives the ranks of an engine apart, which all end when one fails."""
        try:
            yield
        except WorkerError as error:
            if not self.apart:
                raise
            with self.looking:
                self.ranks, self.running, self.faults = None, set(), {}
            raise EngineError(f"Among the generation ranks: {error}", error.details) from None

    @contextlib.contextmanager
    def _meanwhile(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[None]:
        """Call the engine's ranks while the block calls the policy's, as each needs the other."""
        ranks, done = self.ranks, Future[Any]()
        assert ranks is not None

        def call() -> None:
            try:
                done.set_result(ranks.call(function, arguments))
            except Exception as error:
                done.set_exception(error)

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            ranks.vacate()  # they would wait for the policy
            self.ranks = None
            thread.join()
            raise
        with self._on_the_engine():
            done.result()
