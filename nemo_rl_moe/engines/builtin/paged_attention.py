"""Attention for decoding: each sequence's newest token over its own blocks and its prompt's."""

from collections import defaultdict
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.engines.builtin.sequence import Prefix, Sequence
from nemo_rl_moe.mcore.rows import product_in_float32, to_device
from nemo_rl_moe.mcore.spans import AttentionOptions
from nemo_rl_moe.mcore.varlen import WIDTH_MULTIPLE

_NOBODY = -1


def rows_by_prefix(sequences: list[Sequence]) -> dict[Prefix, list[int]]:
    rows = defaultdict(list)
    for row, sequence in enumerate(sequences):
        rows[sequence.prefix].append(row)
    return rows


def newest_slots(sequences: list[Sequence], block_size: int) -> list[int]:
    return [s.blocks[-1] * block_size + (len(s.tokens) - 1) % block_size for s in sequences]


class _Reads(NamedTuple):
    """Cache blocks with the sequences that read them, padded to the same number of readers."""

    blocks: NDArray[np.int64]
    readers: NDArray[np.int64]  # [block, place]: a sequence's row, or _NOBODY
    # [block]: tokens from its start to the end of its prompt or sequence.
    remaining: NDArray[np.int64]

    @classmethod
    def of(
        cls, tables: list[list[int]], lengths: list[int], readers: list[list[int]], block_size: int
    ) -> "_Reads":
        counts, places = np.array([len(table) for table in tables]), max(map(len, readers))
        within_table = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return cls(
            np.fromiter(chain.from_iterable(tables), np.int64),
            np.repeat(
                [rows + [_NOBODY] * (places - len(rows)) for rows in readers], counts, axis=0
            ),
            np.repeat(lengths, counts) - within_table * block_size,
        )


class _Rows(NamedTuple):
    """Indices with a row for each (block, reader) pair and KV head. Prompts' rows come first."""

    query: Tensor  # each row's query, at sequence * heads + head
    result: Tensor  # each row's result, at head * sequences + sequence
    blocks: Tensor  # each row's block, in a cache whose heads lie end to end
    mask: Tensor  # [row, 1, token]
    bags: Tensor  # the rows of each result
    bag_starts: Tensor

    def reduced(self, of_rows: Tensor, mode: str) -> Tensor:
        """Reduce the rows that belong to each result: [row, ...] -> [result, values]."""
        return F.embedding_bag(self.bags, of_rows.flatten(1), self.bag_starts, mode=mode)


class PagedAttention:
    """Paged attention by torch's operations, on any device.

    Time and memory follow the blocks in use, however uneven the lengths. A pair is a block and one
    of its readers. Each pair is attended to on its own, and a sequence's pairs are then summed in a
    fixed order. A prompt's block is read once for all of its readers. Scores are never rounded to
    bfloat16.
    """

    def __init__(self, sequences: list[Sequence], block_size: int, device: torch.device) -> None:
        by_prefix = rows_by_prefix(sequences)
        owners: list[tuple[list[Prefix] | list[Sequence], list[list[int]]]] = [
            (list(by_prefix), list(by_prefix.values())),
            (sequences, [[row] for row in range(len(sequences))]),
        ]
        reads = [
            _Reads.of(
                [owner.blocks for owner in each],
                [len(owner.tokens) for owner in each],
                rows,
                block_size,
            )
            for each, rows in owners
        ]
        reader = np.concatenate([each.readers.ravel() for each in reads])
        remaining = np.concatenate([each.remaining.repeat(each.readers.shape[1]) for each in reads])
        by_reader = np.argsort(reader, kind="stable")[np.count_nonzero(reader == _NOBODY) :]
        starts = np.searchsorted(reader[by_reader], np.arange(len(sequences)))

        newest = newest_slots(sequences, block_size)
        blocks = np.concatenate([each.blocks for each in reads])
        tensors = to_device(
            device, newest, reader.clip(min=0), remaining, by_reader, starts, blocks
        )
        self.newest, self.reader, self.remaining, self.by_reader, self.starts, self.blocks = tensors
        self.block_counts = [len(each.blocks) for each in reads]
        self.pair_counts = [each.readers.size for each in reads]
        self.rows: _Rows | None = None

    def _rows_for(self, keys: Tensor) -> _Rows:
        """Build the row indices. It is done once, as every layer has the same shape."""
        heads, stored, block_size, _ = keys.shape
        head = torch.arange(heads, device=keys.device)[:, None]

        def laid_out(by_head: Tensor, counts: list[int] = self.pair_counts) -> Tensor:
            return torch.cat([part.flatten() for part in by_head.split(counts, dim=1)])

        shared, own = self.pair_counts
        is_own = self.by_reader >= shared
        places = self.by_reader + torch.where(
            is_own, (heads - 1) * shared + head * own, head * shared
        )
        remaining = laid_out(self.remaining.expand(heads, -1))[:, None, None]
        is_unused = torch.arange(block_size, device=keys.device) >= remaining
        return _Rows(
            query=laid_out(self.reader * heads + head),
            result=laid_out(self.reader + head * len(self.starts)),
            blocks=laid_out(self.blocks + head * stored, self.block_counts),
            mask=torch.where(is_unused, -torch.inf, 0.0),
            bags=places.flatten(),
            bag_starts=(self.starts + head * len(self.by_reader)).flatten(),
        )

    def __call__(
        self, keys: Tensor, values: Tensor, query: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        """Attend. The cache is [head, block, token, width], `query` [sequence, q_head, width]."""
        rows = self.rows = self.rows or self._rows_for(keys)
        count, heads = len(query), len(keys)
        repeats = query.reshape(count * heads, -1, query.shape[2]).index_select(0, rows.query)
        scores = self._times_blocks(repeats, keys, rows, transposed=True)
        scores = torch.add(rows.mask, scores, alpha=scoring.scale)
        highest = rows.reduced(scores.amax(dim=2), "max")
        weights = scores.sub_(highest.index_select(0, rows.result)[..., None]).exp_()
        totals = rows.reduced(weights.sum(dim=2), "sum").view(heads, count, -1)
        if scoring.sinks is not None:
            totals += (scoring.sinks.view(heads, 1, -1) - highest.view_as(totals)).exp()
        sums = rows.reduced(self._times_blocks(weights.to(query.dtype), values, rows), "sum")
        result = query.new_empty(count, heads, totals.shape[2], values.shape[3])
        torch.div(sums.view(*totals.shape, -1), totals[..., None], out=result.transpose(0, 1))
        return result.flatten(1, 2)

    def _times_blocks(
        self, left: Tensor, store: Tensor, rows: _Rows, transposed: bool = False
    ) -> Tensor:
        """Multiply `left`, which is [row, repeat, n], by each row's block, in float32."""
        heads, blocks = len(store), store.flatten(0, 1).index_select(0, rows.blocks)
        parts = zip(
            left.split([heads * count for count in self.pair_counts]),
            (blocks.mT if transposed else blocks).split([heads * n for n in self.block_counts]),
            strict=True,
        )
        products = [
            product_in_float32(part.view(len(right), -1, part.shape[2]), right).view(
                *part.shape[:2], -1
            )
            for part, right in parts
        ]
        return torch.cat(products)


class NativePagedAttention:
    """Paged attention by `cpu/kernels/generation.c`, which also stores the new keys and values."""

    def __init__(self, sequences: list[Sequence]) -> None:
        blocks: list[int] = []
        readers: list[int] = []
        for sequence in sequences:
            readers += len(blocks), len(sequence.prefix.tokens), len(sequence.tokens)
            blocks += sequence.prefix.blocks + sequence.blocks
        self.blocks = torch.from_numpy(np.array(blocks))
        self.readers = torch.from_numpy(np.array(readers))
        self.count, self.longest = len(sequences), max(readers[1::3]) + max(readers[2::3])

    def __call__(
        self,
        stores: list[Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: AttentionOptions,
    ) -> Tensor:
        keys, values = stores
        heads, stored, block_size, key_width = keys.shape
        value_width = values.shape[3]
        result = query.new_empty(self.count, query.shape[1], value_width)
        new = query.contiguous(), key.contiguous(), value.contiguous()
        scale, sinks = torch.full((), scoring.scale), scoring.sinks
        sinks = torch.full(query.shape[1:2], -torch.inf) if sinks is None else sinks.float()
        tensors = *new, keys, values, self.blocks, self.readers, scale, sinks, result
        sizes = (
            self.count,
            heads,
            query.shape[1] // heads,
            key_width,
            value_width,
            stored,
            block_size,
            self.longest,
        )
        kernels.call("attend", tensors, *sizes, torch.get_num_threads())
        return result


_SPLIT = 2048  # keys. One thread block reads a split, so longer ones would leave the GPU idle


def flash_takes(keys: Tensor, values: Tensor) -> bool:
    """Whether flash attention can run on a layer's cached keys and values."""
    if not keys.is_cuda or keys.shape[3] % WIDTH_MULTIPLE:
        return False
    return can_use_flash_attention(SDPAParams(keys, keys, values, None, 0.0, False, False))


class FlashDecoding:
    """Flash decoding: one kernel call attends over every split of the prompts and sequences.

    A prompt's split is read once for all of its readers. A visit is a split and one of its readers,
    and a sequence's visits are then weighted by their log-sum-exp. The query heads that share a key
    head are rows of the visit.
    """

    def __init__(self, sequences: list[Sequence], keys: Tensor, query_heads: int) -> None:
        """Build the indices. `keys` is any layer's cache: [head, block, token, width]."""
        heads, _, block_size, _ = keys.shape
        repeats = query_heads // heads
        owners: list[tuple[Prefix | Sequence, list[int]]] = [*rows_by_prefix(sequences).items()]
        owners += [(sequence, [row]) for row, sequence in enumerate(sequences)]
        blocks, readers, key_starts, key_counts = (list[int]() for _ in range(4))
        query_starts, visits_of = [0], [list[int]() for _ in sequences]
        for owner, rows in owners:
            for start in range(0, len(owner.tokens), _SPLIT):
                key_starts.append(len(blocks) * block_size + start)
                key_counts.append(min(len(owner.tokens) - start, _SPLIT))
                for row in rows:
                    visits_of[row].append(len(readers))
                    readers.append(row)
                query_starts.append(len(readers) * repeats)
            blocks += owner.blocks
        key_starts.append(len(blocks) * block_size)
        self.most = int(np.diff(query_starts).max()), max(key_counts)

        head, repeat = np.arange(heads), np.arange(repeats)[:, None]
        query_rows = (np.array(readers)[:, None, None] * heads + head) * repeats + repeat
        visits = np.array(list(zip_longest(*visits_of, fillvalue=_NOBODY))).T[:, None, None]
        # These three are [sequence, head, repeat, visit].
        row, head = visits.clip(min=0) * repeats + repeat, head[:, None, None]
        of_outputs, of_logsumexps = row * heads + head, head * query_starts[-1] + row
        is_padding = np.broadcast_to(visits == _NOBODY, of_outputs.shape)
        self.newest, self.blocks, self.query_rows, self.bag_starts, bounds, *by_visit = to_device(
            keys.device,
            newest_slots(sequences, block_size),
            blocks,
            query_rows.ravel(),
            np.arange(0, of_outputs.size, visits.shape[3]),
            query_starts + key_starts + key_counts,
            *(each.ravel() for each in (of_outputs, of_logsumexps, is_padding)),
        )
        self.query_starts, self.key_starts, self.key_counts = bounds.int().split(len(key_starts))
        self.of_outputs, self.of_logsumexps, padding = (
            each.view(-1, visits.shape[3]) for each in by_visit
        )
        self.is_padding = padding.bool()

    def __call__(
        self, keys: Tensor, values: Tensor, query: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        """Attend. The cache is [head, block, token, width], `query` [sequence, q_head, width]."""
        heads, width = len(keys), query.shape[2]
        # Not `varlen_attn`, which wraps this in a Python operator that the host would pay for.
        outputs, logsumexps, *_ = torch.ops.aten._flash_attention_forward(
            query.reshape(-1, width).index_select(0, self.query_rows).view(-1, heads, width),
            *(x.index_select(1, self.blocks).flatten(1, 2).transpose(0, 1) for x in (keys, values)),
            self.query_starts,
            self.key_starts,
            *self.most,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scoring.scale,
            seqused_k=self.key_counts,
        )
        scores = logsumexps.take(self.of_logsumexps).masked_fill_(self.is_padding, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.repeat(len(query))[:, None]], dim=1)
        weights = scores.softmax(dim=1)[:, : self.of_outputs.shape[1]].to(query.dtype)
        merged = F.embedding_bag(
            self.of_outputs.flatten(),
            outputs.view(-1, width),
            self.bag_starts,
            mode="sum",
            per_sample_weights=weights.flatten(),
        )
        return merged.view(query.shape)
