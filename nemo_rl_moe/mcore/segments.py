"""Index bookkeeping for recurrent mixers over packed sequences.

A segment is a run of tokens that continues one recurrent state, such as a prompt or a completion.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.mcore.spans import Span

_CHUNK = 64
EVERY_GROUP = slice(None)


class State(NamedTuple):
    """The recurrent state of each segment, in float32."""

    tail: Tensor  # the convolution's last inputs: [segment, kernel - 1, group, channel]
    matrix: Tensor  # [segment, group, head, value width, key width]

    def select(self, segments: Tensor) -> "State":
        return State(*(each.index_select(0, segments) for each in self))


class Chunks(NamedTuple):
    """Segments cut into chunks, longest segment first. Step i holds each segment's chunk i."""

    size: int
    counts: list[int]  # the number of chunks in each step
    rows: Tensor  # the token at each place in the chunks; arbitrary for padding
    is_token: Tensor  # [chunk, size]
    places: Tensor  # each token's place in the chunks
    order: Tensor  # the segments' indices, longest first
    ranks: Tensor  # the inverse of `order`


class Windows(NamedTuple):
    """Indices for one convolution over all segments, whose input is all tails, then all tokens."""

    order: Tensor  # reorders the input so that each segment's tail precedes its tokens
    outputs: Tensor  # the start of each token's window in that order
    tails: Tensor  # the rows of the new tails in that order


class Segments:
    """The segments of one forward pass. They are consecutive, and none is empty."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = np.array(lengths, np.int64), device
        self.longest = max(lengths)
        self.starts = self.lengths.cumsum() - self.lengths
        self.segment_of_token = np.repeat(np.arange(len(lengths)), self.lengths)
        self.positions = np.arange(self.lengths.sum()) - self.starts[self.segment_of_token]
        self._windows: dict[int, Windows] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def chunks(self) -> Chunks:
        return self._cut(min(_CHUNK, self.longest))

    @cached_property
    def padded(self) -> Chunks:
        """The segments padded to the same length, with one chunk each."""
        return self._cut(self.longest)

    @cached_property
    def bounds(self) -> Tensor:
        return torch.as_tensor(np.append(0, self.lengths.cumsum()), device=self.device)

    def windows(self, tail: int) -> Windows:
        if tail not in self._windows:
            shifted = self.starts + tail * np.arange(len(self))
            tails = (shifted[:, None] + np.arange(tail)).ravel()
            outputs = shifted[self.segment_of_token] + self.positions
            order = np.argsort(np.concatenate([tails, outputs + tail]))
            ends = tails + self.lengths.repeat(tail)
            self._windows[tail] = Windows(*to_device(self.device, order, outputs, ends))
        return self._windows[tail]

    def _cut(self, size: int) -> Chunks:
        order = np.argsort(-self.lengths, kind="stable")
        ranks = np.argsort(order)
        counts = np.bincount((self.lengths - 1) // size)[::-1].cumsum()[::-1]
        step, within = np.divmod(self.positions, size)
        places = ((counts.cumsum() - counts)[step] + ranks[self.segment_of_token]) * size + within
        rows = np.full(counts.sum() * size, -1)
        rows[places] = np.arange(len(places))
        signed, *rest = to_device(self.device, rows, places, order, ranks)
        is_token = (signed >= 0).view(-1, size)
        return Chunks(size, counts.tolist(), signed.clamp(min=0), is_token, *rest)


class Scan(Protocol):
    """The part of a recurrent mixer between its input and output projections."""

    output_width: int  # of a group

    def scan(
        self, inputs: Tensor, segments: Segments, state: State | None, groups: slice = EVERY_GROUP
    ) -> tuple[Tensor, State]:
        """Run the recurrence for `groups` of this TP rank's groups, on [token, group, width]."""


# (key of its state in a cache, inputs, mixer) -> output. A mixer's key is its layer's index.
Recur = Callable[[Hashable, Tensor, Scan], Tensor]


class SpanScan:
    """Runs a recurrence over a microbatch's spans, which form trees, one level after another.

    A span is cut wherever another continues it. Each segment starts from its parent's final state,
    so its gradient reaches what it shares. `rows` maps each token to its row in the inputs.
    """

    def __init__(
        self, spans: Sequence[Span], rows: NDArray[np.int64], device: torch.device
    ) -> None:
        levels, parents = _levels(spans)
        self.levels = [Segments(list(map(len, runs)), device) for runs in levels]
        order = rows[list(chain.from_iterable(chain(*levels)))]
        self.order, self.restore, *self.parents = to_device(
            device, order, np.argsort(order), *parents
        )

    def __call__(self, inputs: Tensor, mixer: Scan, groups: slice) -> Tensor:
        sizes = [len(segments.positions) for segments in self.levels]
        parts = inputs.index_select(0, self.order).split(sizes)
        output, state = mixer.scan(parts[0], self.levels[0], None, groups)
        outputs = [output]
        for part, segments, parents in zip(parts[1:], self.levels[1:], self.parents, strict=True):
            output, state = mixer.scan(part, segments, state.select(parents), groups)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, self.restore)


def _levels(spans: Sequence[Span]) -> tuple[list[list[range]], list[list[int]]]:
    """Return each level's segments, and for those after the first level their parents' indices."""
    forks = sorted({span.keys[-2].stop for span in spans if len(span.keys) > 1})
    levels: dict[int, list[range]] = defaultdict(list)
    parents: dict[int, list[int]] = defaultdict(list)
    ending_at: dict[int, tuple[int, int]] = {}  # a segment's level and index
    for span in spans:
        first, last = span.queries.start, span.queries.stop
        inside = forks[bisect.bisect_right(forks, first) : bisect.bisect_left(forks, last)]
        level, index = ending_at[span.keys[-2].stop] if len(span.keys) > 1 else (-1, 0)
        for start, stop in pairwise([first, *inside, last]):
            parents[level + 1].append(index)
            level, index = ending_at[stop] = level + 1, len(levels[level + 1])
            levels[level].append(range(start, stop))
    return list(levels.values()), list(parents.values())[1:]
