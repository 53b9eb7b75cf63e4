"""What the loop asks of a generation engine, and the built-in engine's side on the driver."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.rollout.requests import RequestQueue, short_slice
from nemo_rl_moe.spec.asynchrony import Lookahead
from nemo_rl_moe.types import Episode, Finished, Request, Sampling, TimeSlice, Tokens

OnFinished = Callable[[list[Finished]], None]


class WeightSource(Protocol):
    """The policy, as an engine sees it."""

    workers: WorkerGroup
    version: int  # the training steps that its weights have taken


class Engine(Protocol):
    lanes: int  # the sets of ranks that decode together

    def generate(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[tuple[int, ...]],
        count: int,
        sampling: Sampling,
        on_finished: OnFinished | None = None,
    ) -> list[list[Episode]]:
        """Sample `count` episodes of each prompt.

        Sample `s` of prompt `p` draws from the random stream `(*streams[p], s)` alone.
        `on_finished` may be told of completions that have ended while others go on. Where a
        replica fails, it is told of them again, and their tokens may then differ.
        """

    def send(self, lane: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        """Add one request to those under way, which must all have the same `sampling`."""

    def work(self) -> bool:
        """Generate for them on this thread, for a short while. False where that is not needed."""

    def update_weights(self, policy: WeightSource) -> None:
        """Sample from the policy's current weights from now on."""


class Deal:
    """A call's samples as requests, dealt to the lanes: the ranks that decode together."""

    def __init__(
        self, prompts: Sequence[Tokens], streams: Sequence[tuple[int, ...]], count: int, lanes: int
    ) -> None:
        self.prompts, self.lanes = len(prompts), lanes
        # A group stays in one lane, and shares its prompt, unless lanes would stand idle.
        self.parts = parts = min(max(lanes // len(prompts), 1), count)
        requests = [
            Request(prompt, stream, range(count * part // parts, count * (part + 1) // parts))
            for prompt, stream in zip(prompts, streams, strict=True)
            for part in range(parts)
        ]
        self.by_lane = [requests[lane::lanes] for lane in range(lanes)]
        # In order, each with its prompt's number and its lane.
        self.requests = [(n // parts, n % lanes, request) for n, request in enumerate(requests)]

    def renumbering(self, on_finished: OnFinished | None) -> Callable[[int, list[Finished]], None]:
        """Pass a lane's completions on under their prompts' numbers."""

        def renumber(lane: int, finished: list[Finished]) -> None:
            numbers = [(each.request * self.lanes + lane) // self.parts for each in finished]
            if on_finished:
                on_finished([f._replace(request=n) for f, n in zip(finished, numbers, strict=True)])

        return renumber

    def groups(self, answers: Mapping[int, list[list[Episode]]]) -> list[list[Episode]]:
        """Each prompt's episodes, from each lane's."""
        groups: list[list[Episode]] = [[] for _ in range(self.prompts)]
        for number in range(self.prompts * self.parts):
            groups[number // self.parts] += answers[number % self.lanes][number // self.lanes]
        return groups


class BuiltInEngine:
    """Generates on the policy's own ranks and weights; `inference/` is its side on a rank."""

    def __init__(self, workers: WorkerGroup) -> None:
        self.workers = workers
        self.weight_version = 0
        self.lanes = workers.spec.layout.replicas
        self.queue, self.sampling = RequestQueue(self.lanes), Sampling()

    def update_weights(self, policy: WeightSource) -> None:
        """Only note their version, as the weights are shared."""
        self.weight_version = policy.version

    def generate(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[tuple[int, ...]],
        count: int,
        sampling: Sampling,
        on_finished: OnFinished | None = None,
    ) -> list[list[Episode]]:
        deal = Deal(prompts, streams, count, self.lanes)
        report = deal.renumbering(on_finished)
        answers = self.workers.generate(deal.by_lane, sampling, self.weight_version, report)
        return deal.groups(answers)

    def send(self, lane: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        self.sampling = sampling
        return self.queue.add(lane, request)

    def work(self) -> bool:
        if not self.queue:
            return False
        seconds = short_slice(self.workers.spec)
        piece = TimeSlice(seconds, self.sampling, self.weight_version, Lookahead())
        self.queue.deliver(self.workers.advance(self.queue.take_unsent(), piece))
        return True
