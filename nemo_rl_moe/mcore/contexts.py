"""Find where any earlier token of a token's own sequence is stored.

Sparse attention names its keys by *entry*: a position in the sequence, or the number of a complete
block of `every` tokens. Training stores a prefix tree and the engine stores pages, so each has its
own `Contexts`, and the layers are written once for both.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.mcore.rows import to_device
from nemo_rl_moe.mcore.spans import Span
from nemo_rl_moe.spec.sparse_tiles import MOST_QUERIES, tile_elements


class Run(NamedTuple):
    """Rows of a pass that hold consecutive tokens of one sequence."""

    rows: range
    first: int  # the position of its first token

    @property
    def stop(self) -> int:
        return self.first + len(self.rows)


class Tile(NamedTuple):
    """A batch of runs, padded to one length, that is small enough to score against every entry."""

    queries: Tensor  # [run, query]: rows of the pass. A short run repeats its last
    targets: Tensor  # the same, flat, but with the row after the pass's last for each repeat
    entries: int  # the most that any of its queries sees


class Contexts(ABC):
    """The sequences of one forward pass over `length` rows. Rows outside `runs` are padding."""

    def __init__(self, runs: Sequence[Run], length: int, device: torch.device) -> None:
        self.runs, self.length, self.device = runs, length, device
        self.longest = max((run.stop for run in runs), default=0)
        positions, owners = np.full(length, -1), np.zeros(length, np.int64)
        for index, run in enumerate(runs):
            positions[run.rows.start : run.rows.stop] = np.arange(run.first, run.stop)
            owners[run.rows.start : run.rows.stop] = index
        # [token]: its position, or -1 for padding, and the index of its run.
        self.positions, self._owners = to_device(device, positions, owners)
        self._tiles: dict[tuple[int, ...], list[Tile]] = {}
        self._block_ends: dict[int, Tensor] = {}

    @abstractmethod
    def keep(self, name: Hashable, values: Tensor, every: int = 1) -> Tensor:
        """Store this pass's [token, head, width], and return the store that `rows` indexes.

        With `every`, only the values of the tokens that end a block can be read back.
        """

    @abstractmethod
    def _stored_at(self, owners: Tensor, positions: Tensor, every: int) -> Tensor:
        """The rows of the store for `positions` [token, n] of the runs `owners` [token, 1]."""

    def rows(self, entries: Tensor, every: int = 1, of: Tensor | slice = slice(None)) -> Tensor:
        """Map the entries [token, n] of the tokens `of` to rows of a store.

        An entry that is negative, or that ends after its token, gives -1.
        """
        positions = entries.long() * every + (every - 1)
        is_unseen = (entries < 0) | (positions > self.positions[of, None])
        rows = self._stored_at(self._owners[of, None], positions.masked_fill_(is_unseen, 0), every)
        return rows.masked_fill_(is_unseen, -1)

    def block_ends(self, every: int) -> Tensor:
        """The tokens of the pass that end a block of `every`."""
        if every not in self._block_ends:
            ending = (run.rows[(-run.first - 1) % every :: every] for run in self.runs)
            (self._block_ends[every],) = to_device(self.device, list(chain.from_iterable(ending)))
        return self._block_ends[every]

    def recent(
        self, name: Hashable, values: Tensor, count: int, of: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Store `values` as `keep` does, for readers that look back over only `count` tokens.

        Returns the store, and for the tokens `of` the rows of the `count` that end with each.
        """
        positions = self.positions[of, None] + torch.arange(1 - count, 1, device=self.device)
        return self.keep(name, values), self.rows(positions, 1, of)

    def rows_of_tile(self, tile: Tile, every: int = 1) -> Tensor:
        """The rows of all the entries of a tile's runs, flat. Row 0 pads a short run's."""
        entries = torch.arange(tile.entries, device=self.device).expand(len(tile.queries), -1)
        return self.rows(entries, every, tile.queries[:, -1]).clamp_(min=0).flatten()

    def tiles(self, per_pair: int, per_entry: int, every: int = 1, above: int = 0) -> list[Tile]:
        """Cover the queries that see more than `above` entries with tiles of a bounded size.

        A tile takes `per_pair` elements for each query and entry, and `per_entry` for each entry.
        """
        key = per_pair, per_entry, every, above
        if key not in self._tiles:
            batches = list(_batches(self.runs, tile_elements(self.device.type), *key))
            padded = [_padded(batch, self.length) for batch in batches]
            sent = to_device(self.device, *chain(*padded)) if padded else []
            self._tiles[key] = [
                Tile(queries.view(len(batch), -1), targets, batch[-1].stop // every)
                for batch, queries, targets in zip(batches, sent[::2], sent[1::2], strict=True)
            ]
        return self._tiles[key]


def _batches(
    runs: Sequence[Run], budget: int, per_pair: int, per_entry: int, every: int, above: int
) -> Iterator[list[Run]]:
    """Cut the runs into pieces, and batch those of similar sizes. The last of each sees most."""
    pieces = []
    for run in runs:
        size = min(max(budget // (per_pair * max(run.stop // every, 1)), 1), MOST_QUERIES)
        for start in range(max((above + 1) * every - 1 - run.first, 0), len(run.rows), size):
            pieces.append(Run(run.rows[start : start + size], run.first + start))

    def kind(piece: Run) -> tuple[int, int]:
        return (len(piece.rows) - 1).bit_length(), (piece.stop - 1).bit_length()

    batch: list[Run] = []
    for piece in sorted(pieces, key=lambda piece: (kind(piece), piece.stop)):
        elements = piece.stop // every * ((per_pair << kind(piece)[0]) + per_entry)
        if batch and (kind(piece) != kind(batch[0]) or (len(batch) + 1) * elements > budget):
            yield batch
            batch = []
        batch.append(piece)
    if batch:
        yield batch


def _padded(batch: list[Run], spare_row: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    starts, stops = np.array([(run.rows.start, run.rows.stop) for run in batch]).T[:, :, None]
    rows = starts + np.arange((stops - starts).max())
    return np.minimum(rows, stops - 1).ravel(), np.where(rows < stops, rows, spare_row).ravel()


class SpanContexts(Contexts):
    """The contexts of training, where a store is the values of the CP group's ranks, end to end.

    `key_rows` maps a span's key to the row that stores it.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        key_rows: NDArray[np.int64],
        device: torch.device,
        cp_group: Any = None,
    ) -> None:
        runs = [Run(span.queries, span.key_count - len(span.queries)) for span in spans]
        super().__init__(runs, sum(len(span.queries) for span in spans), device)
        keys = [np.arange(run.start, run.stop) for span in spans for run in span.keys]
        starts = np.cumsum([0, *(span.key_count for span in spans)])
        self._table, self._starts = to_device(device, key_rows[np.concatenate(keys)], starts)
        self.cp_group = cp_group

    def keep(self, name: Hashable, values: Tensor, every: int = 1) -> Tensor:
        if self.cp_group is None or self.cp_group.size() == 1:
            return values
        return tensor_parallel.gather_from_sequence_parallel_region(values, group=self.cp_group)

    def _stored_at(self, owners: Tensor, positions: Tensor, every: int) -> Tensor:
        return self._table[self._starts[owners] + positions]
