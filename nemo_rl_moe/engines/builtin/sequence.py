"""What the engine keeps of each prompt and each completion: tokens, drafts and routed experts.

Nothing here points back, so nothing forms a cycle.
"""

from collections.abc import Iterable
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.types import Routes, Tokens

_MATCHES = (5, 3, 2)  # n-gram lengths, in the order in which they are tried


class Drafter:
    """An n-gram drafter, which maps each short run of tokens to the token that last followed it."""

    def __init__(self, prompt: list[int]) -> None:
        self.followers: dict[tuple[int, ...], int] = {}
        for stop in range(len(prompt) + 1):
            self.see(prompt[max(stop - 1 - _MATCHES[0], 0) : stop])

    def see(self, text: list[int]) -> None:
        """Record the last token of `text` as the follower of the n-grams before it."""
        for size in _MATCHES:
            if size < len(text):
                self.followers[tuple(text[-1 - size : -1])] = text[-1]

    def draft(self, text: list[int], most: int) -> list[int]:
        end, drafted = tuple(text[-_MATCHES[0] :]), list[int]()
        while len(drafted) < most:
            runs = ((*end, *drafted)[-size:] for size in _MATCHES)
            if (run := next(filter(self.followers.__contains__, runs), None)) is None:
                break
            drafted.append(self.followers[run])
        return drafted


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
    """A completion that is being generated, or an episode that waits for its next turn."""

    prefix: Prefix
    sample: int
    uniforms: NDArray[np.float64]  # one for each token that this turn may have
    route_rows: list[int] | None = None  # None where its routes are not kept
    routes: list[Routes] = field(default_factory=list)  # rows that were taken from the record
    routed: int = 0  # how many of its first tokens have their routes recorded
    routes_from: int = 0  # the first position whose routes this turn's request wants
    tokens: list[int] = field(default_factory=list)
    turn_start: int = 0  # the tokens before it were given, or sampled in earlier turns
    logprobs: list[float] = field(default_factory=list)  # of this turn's tokens
    top: list[NDArray[np.float32]] = field(default_factory=list)  # likewise, where it is recorded
    earlier_versions: list[int] = field(default_factory=list)  # of this turn's older tokens
    blocks: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    uncached: int = 0  # how many tokens just before its newest must be prefilled
    stopped: bool = False
    stop_strings: Many[str] = ()  # of this turn
    has_turns: bool = False  # it keeps its blocks when it has finished, as long as there is room

    def begin_turn(self, history: Tokens, uniforms: NDArray[np.float64], routes_from: int) -> None:
        """Start a turn. `history` begins with the tokens that the sequence already has."""
        self.uncached += max(len(history) - max(len(self.tokens), 1), 0)
        self.tokens += history[len(self.tokens) :].tolist()
        self.turn_start, self.uniforms, self.routes_from = len(history), uniforms, routes_from
        self.logprobs, self.top, self.earlier_versions, self.stopped = [], [], [], False

    def wanted_routes(self) -> Routes | None:
        """The routes from `routes_from` on, without joining those of the earlier turns."""
        if self.prefix.routes is None or self.route_rows is None:
            return None
        parts, start = [], len(self.prefix.routes) + self.routed
        for part in chain(reversed(self.routes), [self.prefix.routes]):
            parts.append(part)
            if (start := start - len(part)) <= self.routes_from:
                break
        return np.concatenate(parts[::-1])[self.routes_from - start :]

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


class RouteRecord:
    """Records the experts that each token was routed to during one time slice.

    A rank sees only its layers and its tokens. It leaves the rest 0, and one sum at the end
    completes them.
    """

    def __init__(self, model: PolicyModel) -> None:
        self.model, self.count = model, 0
        self.dtype = torch.uint8 if (model.config.num_moe_experts or 0) <= 256 else torch.int32
        self.parts: list[Tensor] = []
        depth = model.config.num_layers
        self.depth = depth * 2 if model.spec.has_indexers else depth  # see `Indexer._record`
        self.own = [router.layer_number - 1 for router in model.routers]
        self.own += [depth + indexer.layer for indexer in model.indexers]
        self.layers = torch.tensor(self.own, dtype=torch.long, device=model.device)

    def keep(self, chosen: dict[int, Tensor], length: int, rows: Many[int]) -> int:
        """Keep `rows` of a pass over `length` tokens. Returns the first one's index here."""
        config, first = self.model.config, self.count
        if rows:
            routes = torch.zeros(
                length,
                self.depth,
                config.moe_router_topk,
                dtype=self.dtype,
                device=self.model.device,
            )
            if chosen:
                by_layer = torch.stack([chosen[layer] for layer in self.own], 1).to(self.dtype)
                self.model.own_tokens(routes)[:, self.layers] = by_layer
            self.parts.append(routes[list(rows)])
            self.count += len(rows)
        return first

    def keep_chunk(self, chunk: Chunk, chosen: dict[int, Tensor], length: int, end: int) -> None:
        """Keep the routes of a chunk that ends at row `end`, unless they are already recorded."""
        prefix, sequence = chunk.prefix, chunk.sequence
        if sequence is None:
            if prefix.keeps_routes and prefix.routes is None and not prefix.route_rows:
                first = self.keep(chosen, length, range(end - len(chunk.rows), end))
                prefix.route_rows = range(first, first + len(chunk.rows))
        elif sequence.route_rows is not None and (new := chunk.rows.stop - sequence.routed) > 0:
            first = self.keep(chosen, length, range(end - new, end))
            sequence.route_rows += range(first, first + new)
            sequence.routed += new

    def hand_out(self, sequences: Iterable[Sequence]) -> None:
        """Give the sequences and their prompts their recorded routes, and empty the record."""
        if not self.parts:
            return
        kept = torch.cat(self.parts)
        self.parts, self.count = [], 0
        if (group := parallel_state.get_model_parallel_group()).size() > 1:
            dist.all_reduce(kept, group=group)
        routes = kept.cpu().numpy()
        for sequence in sequences:
            if (prefix := sequence.prefix).route_rows:
                prefix.routes, prefix.route_rows = routes[prefix.route_rows], range(0)
            if sequence.route_rows:
                sequence.routes.append(routes[sequence.route_rows])
                sequence.route_rows.clear()
