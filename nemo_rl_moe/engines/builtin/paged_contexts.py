"""The contexts of sparse attention in the built-in engine, whose stores are paged."""

import math
from collections.abc import Callable, Hashable
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.engines.builtin.sequence import Chunk
from nemo_rl_moe.mcore.contexts import Contexts, Run
from nemo_rl_moe.mcore.rows import to_device

# (name, values, size) -> each chunk's ring buffer before the pass, which then takes the values.
Rings = Callable[[Hashable, Tensor, int], Tensor]


class KeptPages:
    """Paged stores beside the keys and values, such as an indexer's keys. They use their blocks."""

    def __init__(self, block_size: int, device: torch.device) -> None:
        self.block_size, self.device, self.blocks = block_size, device, 1
        self.stores: dict[Hashable, Tensor] = {}  # each [block, row, head, width]

    def grow(self, blocks: int) -> None:
        self.blocks = blocks
        for name, store in self.stores.items():
            self.stores[name] = F.pad(store, (0, 0, 0, 0, 0, 0, 0, blocks - len(store)))

    def tokens_a_row(self, every: int) -> int:
        """How many slots share a row, where only one token in `every` is kept."""
        return math.gcd(every, self.block_size)

    def flat(self, name: Hashable, like: Tensor, every: int) -> Tensor:
        if name not in self.stores:
            rows = self.block_size // self.tokens_a_row(every)
            self.stores[name] = like.new_zeros(self.blocks, rows, *like.shape[1:])
        return self.stores[name].flatten(0, 1)


class PagedContexts(Contexts):
    """The contexts of `chunks`, which lie end to end at the start of a pass of `length` rows."""

    def __init__(self, pages: KeptPages, chunks: list[Chunk], length: int, rings: Rings) -> None:
        ends = accumulate(len(chunk.rows) for chunk in chunks)
        runs = [
            Run(range(end - len(chunk.rows), end), chunk.positions.start)
            for chunk, end in zip(chunks, ends, strict=True)
        ]
        super().__init__(runs, length, pages.device)
        self.pages, self.rings = pages, rings
        tables = [(c.prefix.blocks, c.sequence.blocks if c.sequence else []) for c in chunks]
        # Each list has a spare entry, which a pass of nothing but padding reads.
        self._blocks, self._starts, self._prompt_lengths, self._firsts = to_device(
            pages.device,
            [*chain.from_iterable(chain(*tables)), 0],
            list(accumulate(map(len, chain(*tables)), initial=0)),
            [*(len(chunk.prefix.tokens) for chunk in chunks), 1],
            [*(run.first for run in runs), 0],
        )
        self._written: dict[int, tuple[Tensor, Tensor]] = {}

    def written(self, every: int = 1) -> tuple[Tensor, Tensor]:
        """The tokens of the pass that end a block of `every`, and their rows in a store."""
        if every not in self._written:
            tokens = self.block_ends(every)
            entries = self.positions[tokens, None] // every
            self._written[every] = tokens, self.rows(entries, every, tokens).flatten()
        return self._written[every]

    def keep(self, name: Hashable, values: Tensor, every: int = 1) -> Tensor:
        tokens, rows = self.written(every)
        store = self.pages.flat(name, values, every)
        return store.index_copy_(0, rows, values.index_select(0, tokens))

    def recent(
        self, name: Hashable, values: Tensor, count: int, of: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Read earlier tokens from ring buffers, whose size does not grow with the sequence."""
        store = torch.cat([values, self.rings(name, values, count).flatten(0, 1)])
        back, owners = torch.arange(1 - count, 1, device=self.device), self._owners[of, None]
        positions = self.positions[of, None] + back
        rows = torch.where(
            positions >= self._firsts[owners],
            torch.arange(self.length, device=self.device)[of, None] + back,
            self.length + owners * count + positions % count,
        )
        return store, rows.masked_fill_(positions < 0, -1)

    def _stored_at(self, owners: Tensor, positions: Tensor, every: int) -> Tensor:
        size, prompts = self.pages.block_size, self._prompt_lengths[owners]
        is_own = positions >= prompts  # a sequence's own tokens start in a new block
        places = positions - prompts * is_own
        blocks = self._blocks[self._starts[2 * owners + is_own] + places // size]
        return (blocks * size + places % size) // self.pages.tokens_a_row(every)
