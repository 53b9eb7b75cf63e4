"""The driver's handle on the generation ranks, colocated or not."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from nemo_rl_moe.cluster.calls import LOST_A_PEER
from nemo_rl_moe.cluster.workers import Launcher, Poll, Ranks, WorkerGroup
from nemo_rl_moe.errors import EngineError, WorkerError
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.transfer.buckets import drafter_shapes, tensors_of, transform_of
from nemo_rl_moe.transfer.schedule import Scheduler
from nemo_rl_moe.types import EngineFault, Episode, Request, TimeSlice

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_MOST_NAMED = 3  # replicas in one error, as many may fail alike


class EngineGroup:
    """Starts the engine's ranks and servers, sends them requests and weights, and watches them.

    Its methods raise EngineError for a failure that the policy survives. `start` recovers from it.
    """

    def __init__(self, launcher: Launcher, policy: WorkerGroup, own: PolicySpec | None) -> None:
        """`own` is the spec of a non-colocated engine's ranks, or None if it is colocated."""
        self.launcher, self.policy, self.own = launcher, policy, own
        self.spec, self.engine = own or policy.spec, policy.spec.engine
        self.size, self.server_size = self.spec.layout.ranks, self.engine.server_size
        self.ranks: Ranks | None = None if own else policy.ranks
        self.replica_of_rank = [self.engine.replica_of(rank) for rank in range(self.size)]
        self.replicas = max(self.replica_of_rank) + 1
        self.running: set[int] = set()  # the servers, by number
        self.faults: dict[int, dict[int, EngineFault]] = {}  # by running server and rank
        self.has_base = False  # whether every rank has had the base weights
        self.keeps_base = policy.spec.keeps_its_base
        self.looking = threading.Lock()
        self.closed = threading.Event()
        if self.server_size:
            threading.Thread(target=self._watch, daemon=True).start()

    def start(self) -> None:
        """Start whatever is not running. It has no weights until the next `update_weights`."""
        self.has_base = False
        if self.ranks is None:
            self._start_own_ranks()
        if self.server_size:
            self._start_servers()
        if not self.engine.shares_weights:
            self._schedule_updates()

    def _start_own_ranks(self) -> None:
        assert self.own is not None
        with self._on_the_engine():
            self.ranks = self.launcher.non_colocated().start(self.own)
        (rendezvous,) = self.policy.ranks.rendezvous([0])
        senders = self.policy.spec.layout.ranks
        places = [(rendezvous, rank, senders + self.size) for rank in range(senders + self.size)]
        with self._meanwhile(Worker.connect, places[senders:]):
            self.policy.ranks.call(Worker.connect, places[:senders])

    def _start_servers(self) -> None:
        assert self.ranks is not None
        with self.looking:
            self.running -= self.faults.keys()
            self.faults.clear()
        firsts = [r for r in range(0, self.size, self.server_size) if not self._is_running(r)]
        with self._on_the_engine():
            meeting = dict(zip(firsts, self.ranks.rendezvous(firsts), strict=True))
            places = [meeting.get(rank - rank % self.server_size) for rank in range(self.size)]
            self.ranks.call(Worker.reset_engine, [(place is not None,) for place in places])
            self.running = set(range(self.size // self.server_size))
            self.ranks.call(Worker.start_server, [(place,) for place in places])
        self.raise_any_fault()

    def _schedule_updates(self) -> None:
        """Ask what each rank holds and what each loads, and tell all of them who sends what."""
        assert self.ranks is not None
        spec, senders = self.policy.spec, self.policy.spec.layout.ranks
        offers = self.policy.ranks.call(Worker.offer_weights, [()] * senders)
        with self._on_the_engine():
            wants = self.ranks.call(Worker.want_weights, [()] * self.size)
        self.raise_any_fault()
        scheduler = Scheduler(tensors_of(spec), transform_of(spec), offers, wants, not self.own)
        kinds = (True, False) if self.engine.unmerged else (True,)
        drafter = drafter_shapes(spec)
        schedules = {each: scheduler.schedule(spec.bucket_bytes, each, drafter) for each in kinds}
        is_sparse = self.engine.gets_changes_only(spec.settings)
        self.policy.ranks.call(Worker.adopt_schedules, [(schedules, is_sparse)] * senders)
        if self.own:
            with self._on_the_engine():
                self.ranks.call(Worker.adopt_schedules, [(schedules, is_sparse)] * self.size)

    def _is_running(self, rank: int) -> bool:
        return rank // self.server_size in self.running

    def update_weights(self) -> None:
        self._send(with_base=not (self.has_base and self.keeps_base))
        self.has_base = True

    @contextlib.contextmanager
    def with_trial_adapters(self) -> Iterator[None]:
        """Replace the unmerged adapters with random ones during the block, on both sides."""
        self.policy.try_adapters(True)
        try:
            self._send(with_base=False)
            yield
        except EngineError:  # the policy survives that, and the restarted engine gets its weights
            self.policy.try_adapters(False)
            raise
        self.policy.try_adapters(False)
        self._send(with_base=False)

    def _send(self, with_base: bool) -> None:
        if self.own:
            with self._meanwhile(Worker.receive_weights, [(with_base,)] * self.size):
                self.policy.send_weights(with_base)
        elif not self.engine.shares_weights:
            self.policy.send_weights(with_base)
        self.raise_any_fault()

    def generate(
        self, new: Sequence[dict[int, Request]], time_slice: TimeSlice, poll: Poll | None = None
    ) -> dict[int, list[Episode]]:
        """Give each replica its `new` requests and a time slice. Returns the requests that end."""
        arguments = [(new[replica], time_slice) for replica in self.replica_of_rank]
        assert self.ranks is not None
        with self._on_the_engine():
            by_rank = self.ranks.call(Worker.generate, arguments, poll)
        return {number: episodes for ended in by_rank for number, episodes in ended.items()}

    def raise_any_fault(self) -> None:
        if self.server_size and self.ranks:
            with self._on_the_engine():
                by_rank = self.ranks.call(Worker.server_fault, [()] * self.size)
            with self.looking:
                self._note(by_rank)
        with self.looking:
            causes = [self._cause(server) for server in sorted(self.faults)[:_MOST_NAMED]]
        if causes:
            messages, details = zip(*causes, strict=True)
            raise EngineError("\n".join(messages), "\n".join(details))

    def close(self) -> None:
        with self.looking:
            self.closed.set()
        if self.ranks and self.server_size:
            self.ranks.peek(Worker.stop_server, [()] * self.size)

    def _watch(self) -> None:
        """Poll the servers and log a failure at once, as the current call may last for minutes.

        The failed server's other ranks are stopped, since they would wait for the dead one.
        """
        while not self.closed.wait(_WATCH_SECONDS):
            with self.looking:
                if self.closed.is_set() or not (ranks := self.ranks):
                    continue
                known = set(self.faults)
                self._note(ranks.peek(Worker.server_fault, [()] * self.size))
                if new := self.faults.keys() - known:
                    for server in sorted(new):
                        logger.warning(self._cause(server)[0].splitlines()[0])
                    failed = [(rank // self.server_size in new,) for rank in range(self.size)]
                    ranks.peek(Worker.stop_server, failed)

    def _note(self, by_rank: Sequence[EngineFault | None]) -> None:
        for rank, fault in enumerate(by_rank):
            if fault and self._is_running(rank):
                self.faults.setdefault(rank // self.server_size, {})[rank] = fault

    def _cause(self, server: int) -> tuple[str, str]:
        """The message and details of a server's root failure, ignoring ranks that lost a peer."""

        def is_echo(rank: int) -> bool:
            summary = self.faults[server][rank].summary
            return summary == EngineFault.ENDED or bool(LOST_A_PEER.search(summary))

        rank = min(sorted(self.faults[server]), key=is_echo)
        fault = self.faults[server][rank]
        name = f"{self.engine.name} replica {server} (generation rank {rank})"
        return f"{name} {fault.summary}", fault.details

    @contextlib.contextmanager
    def _on_the_engine(self) -> Iterator[None]:
        """Turn the death of a non-colocated worker into an EngineError. Its peers end with it."""
        try:
            yield
        except WorkerError as error:
            if not self.own:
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
