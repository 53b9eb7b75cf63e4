"""Attention for decoding: each sequence's newest token over its own blocks and its prompt's."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.inference.sequence import Prefix, Sequence
from nemo_rl_moe.mcore.spans import Scoring

_NOBODY = -1


class _Reads(NamedTuple):
    """Blocks that each have the same number of places for readers."""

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


class PagedAttention:
    """Paged attention by torch's operations, on any device.

    Time and memory follow the blocks in use, however uneven the lengths. A pair is a block and one
    of its readers. Each pair is attended to on its own, and a sequence's pairs are then summed in a
    fixed order. A prompt's block is read once for all of its readers. Scores are never rounded to
    bfloat16.
    """

    def __init__(self, sequences: list[Sequence], block_size: int, device: torch.device) -> None:
        rows_by_prefix: dict[Prefix, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            rows_by_prefix[sequence.prefix].append(row)
        owners: list[tuple[list[Prefix] | list[Sequence], list[list[int]]]] = [
            (list(rows_by_prefix), list(rows_by_prefix.values())),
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

        # In one copy, as the host waits for each.
        arrays = [reader.clip(min=0), remaining, by_reader, starts]
        arrays += [each.blocks for each in reads]
        joined = torch.as_tensor(np.concatenate(arrays), device=device)
        tensors = joined.split([len(array) for array in arrays])
        self.reader, tokens_left, self.by_reader, self.starts, *self.blocks = tensors
        self.pairs = [each.readers.size for each in reads]
        is_unused = torch.arange(block_size, device=device) >= tokens_left[:, None, None]
        self.mask = torch.where(is_unused, -torch.inf, 0.0)  # [pair, 1, token]
        self.bags: tuple[Tensor, Tensor] | None = None

    def __call__(self, keys: Tensor, values: Tensor, query: Tensor, scoring: Scoring) -> Tensor:
        """keys, values [head, block, token, width]; query, result [sequence, query head, width]."""
        # [head, sequence, repeat, width]
        by_head = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
        scores = self._times_blocks(by_head.index_select(1, self.reader), keys, transposed=True)
        scores = torch.add(self.mask, scores, alpha=scoring.scale)
        highest = self._by_sequence(scores.amax(dim=3), "max")
        weights = scores.sub_(highest.index_select(1, self.reader)[..., None]).exp_()
        totals = self._by_sequence(weights.sum(dim=3), "sum")
        if scoring.sinks is not None:
            totals += (scoring.sinks.view(len(keys), 1, -1) - highest).exp()
        weighted = self._times_blocks(weights.to(query.dtype), values)
        output = self._by_sequence(weighted, "sum") / totals[..., None]
        return output.transpose(0, 1).flatten(1, 2).to(query.dtype)

    def _times_blocks(self, left: Tensor, store: Tensor, transposed: bool = False) -> Tensor:
        """[head, pair, repeat, n] times each pair's block, in float32."""
        products = []
        for part, blocks in zip(left.split(self.pairs, dim=1), self.blocks, strict=True):
            matrices = store.index_select(1, blocks).flatten(0, 1)
            product = product_in_float32(
                part.reshape(len(matrices), -1, part.shape[3]),
                matrices.mT if transposed else matrices,
            )
            products.append(product.view(*part.shape[:3], -1))
        return torch.cat(products, dim=1)

    def _by_sequence(self, of_pairs: Tensor, mode: str) -> Tensor:
        """[head, pair, ...] -> [head, sequence, ...]."""
        heads, pairs, *rest = of_pairs.shape
        if self.bags is None:
            head = torch.arange(heads, device=of_pairs.device)[:, None]
            self.bags = (
                (self.by_reader + head * pairs).flatten(),
                (self.starts + head * len(self.by_reader)).flatten(),
            )
        indices, offsets = self.bags
        reduced = F.embedding_bag(indices, of_pairs.view(heads * pairs, -1), offsets, mode=mode)
        return reduced.view(heads, -1, *rest)


def product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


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
        self, stores: list[Tensor], query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values = stores
        heads, stored, block_size, key_width = keys.shape
        value_width = values.shape[3]
        result = query.new_zeros(*query.shape[:2], value_width)
        new = query.contiguous(), key.contiguous(), value.contiguous()
        scale, sinks = query.new_full((), scoring.scale), scoring.sinks
        if sinks is None:
            sinks = query.new_full(query.shape[1:2], -torch.inf)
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
