"""The driver's side of an engine: its interface, and the path of requests to its replicas."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Protocol

from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.cluster.workers import Poll
from nemo_rl_moe.errors import EngineError
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.batching import parts_per_group
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Finished, Request, Sampling, TimeSlice, Tokens, TrainGroup

OnFinished = Callable[[list[Finished]], None]
Probe = Callable[[], list[TrainGroup]]  # samples one group from each replica
Verify = Callable[[Probe], None]  # raises if the policy gives a probe other log-probabilities
_PROBE_SAMPLES, _PROBE_TOKENS = 8, 16
# An engine generates in time slices. A long slice delays new requests, which wait for it to end,
# and a short one adds overhead, since each slice costs a call to every rank.
_SHORT_SLICE_SECONDS = {"cuda": 1.0, "cpu": 0.05}


def short_slice(spec: PolicySpec) -> float:
    return _SHORT_SLICE_SECONDS[spec.settings["cluster"]["device"]]


def shard_requests(requests: Sequence[Request], replicas: int) -> list[tuple[int, int, Request]]:
    """Share requests out among replicas, splitting them only if replicas would stand idle.

    A shard is a request with some or all of the original's samples. Each is returned as
    (the index of the original request, the replica, the shard).
    """
    parts = parts_per_group(len(requests), min(len(each.samples) for each in requests), replicas)
    shards: list[tuple[int, int, Request]] = []
    for (index, request), part in itertools.product(enumerate(requests), range(parts)):
        size = len(request.samples)
        samples = request.samples[size * part // parts : size * (part + 1) // parts]
        shards.append((index, len(shards) % replicas, replace(request, samples=samples)))
    return shards


def whole_requests(sent: Sequence[tuple[int, Future[list[Episode]]]]) -> list[list[Episode]]:
    """Join the results of shards, each given in order with the index of its whole request."""
    by_request = itertools.groupby(sent, key=lambda each: each[0])
    return [[e for _, future in own for e in future.result()] for _, own in by_request]


@dataclass
class _Ticket:
    replica: int
    request: Request
    future: Future[list[Episode]]
    is_sent: bool = False
    is_aborted: bool = False


class RequestQueue:
    """The requests that an engine works on in time slices. It has no lock of its own."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self.numbers = itertools.count()
        self.tickets: dict[int, _Ticket] = {}  # of unfinished requests

    def __bool__(self) -> bool:
        return bool(self.tickets)

    def add(self, replica: int, request: Request) -> Future[list[Episode]]:
        self.tickets[next(self.numbers)] = ticket = _Ticket(replica, request, Future())
        return ticket.future

    def take_unsent(self) -> list[dict[int, Request]]:
        """The requests that the engine has not yet been given, by replica and number."""
        new: list[dict[int, Request]] = [{} for _ in range(self.replicas)]
        self.deliver({number: [] for number in self.aborted if not self.tickets[number].is_sent})
        for number, ticket in self.tickets.items():
            if not ticket.is_sent:
                new[ticket.replica][number], ticket.is_sent = ticket.request, True
        return new

    def abort(self, futures: Sequence[Future[list[Episode]]]) -> list[Future[list[Episode]]]:
        """Cancel these requests. For each, return a future of what it has sampled."""
        replaced = {future: future for future in futures}
        for ticket in self.tickets.values():
            if (future := ticket.future) in replaced and ticket.request.samples:
                replaced[future] = ticket.future = Future()
                ticket.is_aborted = True
                future.cancel()
        return list(replaced.values())

    @property
    def aborted(self) -> frozenset[int]:
        return frozenset(number for number, ticket in self.tickets.items() if ticket.is_aborted)

    def deliver(self, ended: Mapping[int, list[Episode]]) -> None:
        for number, episodes in ended.items():
            if ticket := self.tickets.pop(number, None):
                ticket.future.set_result(episodes)

    def send_again(self) -> None:
        """Mark every request as unsent, as a restarted engine has forgotten them."""
        for ticket in self.tickets.values():
            ticket.is_sent = False

    def cancel(self) -> None:
        tickets, self.tickets = self.tickets, {}
        for ticket in tickets.values():
            ticket.future.cancel()


class WeightSource(Protocol):
    """The policy, as an engine sees it."""

    version: int  # the training steps that its weights have taken


class Engine(Protocol):
    """The interface through which the driver generates episodes."""

    replicas: int  # the sets of ranks that decode together

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished | None = None
    ) -> list[list[Episode]]:
        """Send these requests, wait for their end, and return the episodes of each.

        `on_finished` may be called with completions that have ended while others go on. If a
        replica fails, they are sampled and reported again, and their tokens may then differ.
        """

    def send(self, replica: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        """Add one request to those under way, which must all have the same `sampling`."""

    def work(self) -> bool:
        """Generate briefly on this thread. Returns False if idle, or if another thread does it."""

    def update_weights(self, policy: WeightSource) -> None:
        """Sample from the policy's current weights from now on."""


class SyncEngine:
    """An `Engine` that generates on its caller's thread, with any backend and placement.

    An engine with its own copy of the weights is checked against the policy after each start.
    """

    def __init__(
        self, group: EngineGroup, verify: Verify, allow_restart: Callable[[EngineError], None]
    ) -> None:
        """`allow_restart` raises the error if no restart is left."""
        self.group = group
        self.verify = verify
        self.allow_restart = allow_restart
        self.weight_version = 0
        self.is_verified = group.engine.shares_weights
        self.replicas = group.replicas
        self.queue, self.sampling = RequestQueue(self.replicas), Sampling()
        group.start()  # what fails here would fail again, so it is not restarted

    def update_weights(self, policy: WeightSource) -> None:
        self.weight_version = policy.version
        try:
            self.group.update_weights()
        except EngineError as error:
            self.replace_failed(error)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished | None = None
    ) -> list[list[Episode]]:
        shards = shard_requests(requests, self.replicas)
        sent = [(index, self.send(replica, sampling, shard)) for index, replica, shard in shards]
        index_of = dict(zip(self.queue.tickets, (index for index, _ in sent), strict=True))

        def report(_rank: int, finished: list[Finished]) -> None:
            if on_finished and finished:
                on_finished([each._replace(request=index_of[each.request]) for each in finished])

        while self.queue:
            self._step(math.inf, Poll(Worker.poll_finished, report))
        return whole_requests(sent)

    def send(self, replica: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        self.sampling = sampling
        return self.queue.add(replica, request)

    def work(self) -> bool:
        if has_work := bool(self.queue):
            self._step(short_slice(self.group.spec))
        return has_work

    def _step(self, seconds: float, poll: Poll | None = None) -> None:
        if not self.is_verified:
            prompts = (ticket.request.prompt for ticket in self.queue.tickets.values())
            self.ensure_verified(min(prompts, key=len))
            self.queue.send_again()
        time_slice = TimeSlice(seconds, self.sampling, self.weight_version)
        try:
            self.queue.deliver(self.group.generate(self.queue.take_unsent(), time_slice, poll))
            self.group.raise_any_fault()
        except EngineError as error:
            self.replace_failed(error)

    def ensure_verified(self, prompt: Tokens) -> None:
        """Check a newly started engine against the policy.

        The check drops any requests that the engine had, so the caller must send them again.
        """
        while not self.is_verified:
            try:
                self.verify(lambda: self._probe(prompt))
                self.is_verified = True
            except EngineError as error:
                self.replace_failed(error)

    def replace_failed(self, error: EngineError) -> None:
        while True:
            self.allow_restart(error)
            self.is_verified = False
            try:
                self.group.start()
                return self.group.update_weights()
            except EngineError as again:
                error = again

    def _probe(self, prompt: Tokens) -> list[TrainGroup]:
        replicas, samples = range(self.replicas), range(_PROBE_SAMPLES)
        requests = [{n: Request(prompt, (n,), samples, _PROBE_TOKENS)} for n in replicas]
        ended = self.group.generate(requests, TimeSlice(math.inf, Sampling(), self.weight_version))
        self.group.raise_any_fault()
        return [TrainGroup(prompt, ended[n], [1.0] * _PROBE_SAMPLES) for n in replicas]
