"""What the loop asks of a generation engine, and the built-in engine's side on the driver."""

from collections.abc import Callable, Sequence
from typing import Protocol

from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.types import Episode, Finished, Request, Sampling, Tokens

OnFinished = Callable[[list[Finished]], None]


class WeightSource(Protocol):
    """The policy, as an engine sees it."""

    workers: WorkerGroup
    version: int  # the training steps that its weights have taken


class Engine(Protocol):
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
        `on_finished` may be told of completions that have ended while others go on.
        """

    def update_weights(self, policy: WeightSource) -> None:
        """Sample from the policy's current weights from now on."""


class BuiltInEngine:
    """Generates on the policy's own ranks and weights; `inference/` is its side on a rank."""

    def __init__(self, workers: WorkerGroup) -> None:
        self.workers = workers
        self.weight_version = 0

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
        replicas = self.workers.spec.layout.replicas
        # A group stays on one replica, and shares its prompt, unless replicas would stand idle.
        parts = min(max(replicas // len(prompts), 1), count)
        requests = [
            Request(prompt, stream, range(count * part // parts, count * (part + 1) // parts))
            for prompt, stream in zip(prompts, streams, strict=True)
            for part in range(parts)
        ]

        def prompt_of(replica: int, request: int) -> int:
            return (request * replicas + replica) // parts

        def renumber(replica: int, finished: list[Finished]) -> None:
            if on_finished:
                on_finished([f._replace(request=prompt_of(replica, f.request)) for f in finished])

        dealt = [requests[replica::replicas] for replica in range(replicas)]
        answers = self.workers.generate(dealt, sampling, self.weight_version, renumber)
        groups: list[list[Episode]] = [[] for _ in prompts]
        for number in range(len(requests)):
            groups[number // parts] += answers[number % replicas][number // replicas]
        return groups
