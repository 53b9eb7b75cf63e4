"""The driver's side of generation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.types import Episode, Finished, Ranks, Request, Sampling, Tokens

Early = Callable[[list[Finished]], None]


class Rollout(Protocol):
    """What the loop asks of a generation engine."""

    def generate(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[tuple[int, ...]],
        count: int,
        sampling: Sampling,
        early: Early | None = None,
    ) -> list[list[Episode]]:
        """`count` completions of each prompt. Sample `s` of prompt `p` depends only on `(*streams[p], s)`.

        `early` may be told of completions that have ended, while others go on.
        """


class MegatronRollout:
    """Generates on the policy's own ranks and weights."""

    def __init__(self, ranks: Ranks, layout: Layout) -> None:
        self.ranks, self.layout = ranks, layout

    def generate(
        self,
        prompts: Sequence[Tokens],
        streams: Sequence[tuple[int, ...]],
        count: int,
        sampling: Sampling,
        early: Early | None = None,
    ) -> list[list[Episode]]:
        layout = self.layout
        # A group stays on one replica, and shares its prompt, unless replicas would stand idle.
        parts = min(max(layout.replicas // len(prompts), 1), count)
        requests = [
            Request(prompt, stream, range(count * part // parts, count * (part + 1) // parts))
            for prompt, stream in zip(prompts, streams, strict=True)
            for part in range(parts)
        ]
        shares = [
            requests[layout.replica_of(rank) :: layout.replicas] for rank in range(layout.ranks)
        ]

        def listen(rank: int, poll_finished: list[Finished]) -> None:
            if early:
                early(
                    [
                        ((at * layout.replicas + layout.replica_of(rank)) // parts, s, tokens)
                        for at, s, tokens in poll_finished
                    ]
                )

        answers = self.ranks.call("generate", [(share, sampling) for share in shares], listen)
        done: list[list[Episode]] = [[] for _ in requests]
        for rank, answer in enumerate(answers):
            if answer is not None:
                done[layout.replica_of(rank) :: layout.replicas] = answer
        return [
            [c for part in done[first : first + parts] for c in part]
            for first in range(0, len(done), parts)
        ]
