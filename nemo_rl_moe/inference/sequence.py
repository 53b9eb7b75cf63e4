"""What the engine keeps of each prompt and each completion.

Nothing here points back, so nothing forms a cycle.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.inference.drafts import Drafter
from nemo_rl_moe.types import Routes, Tokens


@dataclass(eq=False)
class Prefix:
    """A prompt. Its blocks are shared by all of its sequences."""

    number: int  # of its first request
    tokens: Tokens
    blocks: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # one, while it has a fixed-size state
    is_cached: bool = False
    drafter: Drafter | None = None
    keeps_routes: bool = False
    route_rows: range = range(0)  # in the engine's record
    routes: Routes | None = None  # those rows, once they are taken from it


@dataclass(eq=False)
class Sequence:
    """A completion in the making, or an episode that waits for its next turn."""

    prefix: Prefix
    sample: int
    uniforms: NDArray[np.float64]  # one for each token that this turn may have
    route_rows: list[int] | None = None  # None where its routes are not kept
    routes: list[Routes] = field(default_factory=list)  # rows that were taken from the record
    routed: int = 0  # of its tokens, the first so many have their routes in those two
    tokens: list[int] = field(default_factory=list)
    turn_start: int = 0  # the tokens before it were given, or sampled in earlier turns
    logprobs: list[float] = field(default_factory=list)  # of this turn, as the next field
    earlier_versions: list[int] = field(default_factory=list)  # of its tokens before an update
    blocks: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    uncached: int = 0  # of the tokens before its newest, the last so many must be computed again
    stopped: bool = False
    has_turns: bool = False  # it keeps its blocks when it has finished, as long as there is room

    def begin_turn(self, history: list[int], uniforms: NDArray[np.float64]) -> None:
        """`history` starts with the tokens that it has."""
        self.uncached += max(len(history) - max(len(self.tokens), 1), 0)
        self.tokens, self.turn_start, self.uniforms = history, len(history), uniforms
        self.logprobs, self.earlier_versions, self.stopped = [], [], False

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.logprobs) == len(self.uniforms)


@dataclass(frozen=True)
class Chunk:
    """Tokens to prefill: a whole prompt, or the `rows` of a sequence that are not cached."""

    prefix: Prefix
    rows: range
    sequence: Sequence | None = None

    @property
    def tokens(self) -> list[int]:
        return (
            self.sequence.tokens[self.rows.start : self.rows.stop]
            if self.sequence
            else self.prefix.tokens.tolist()
        )

    @property
    def positions(self) -> range:
        first = len(self.prefix.tokens) if self.sequence else 0
        return range(first + self.rows.start, first + self.rows.stop)
