"""Causal attention over a flat list of tokens, in which each span of queries names its keys."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, CausalVariant

from nemo_rl_moe.mcore.rows import select_rows

# On the CPU a call costs more than a small span's work, so those are batched under a mask.
_SMALL_SPAN_SCORES = 128 * 128
_WIDTH_MULTIPLE = 8  # that CUDA's fused kernels need of a head


@dataclass(frozen=True)
class Span:
    """The last query sees every key, the one before it all but the last key, and so on."""

    queries: range
    keys: tuple[range, ...]

    @property
    def key_count(self) -> int:
        return sum(map(len, self.keys))


@dataclass(frozen=True)
class _Block:
    spans: int
    queries: int
    keys: int
    mask: Tensor | None  # [span, 1, query, key]; None for one unpadded span


class SpanAttention:
    """Attention over `spans`, which cover every query row once.

    `key_rows` says where a key lies, if not in the row of its number.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        key_rows: NDArray[np.int64] | None = None,
        batch_small: bool | None = None,
    ) -> None:
        batch_small = device.type == "cpu" if batch_small is None else batch_small
        buckets: dict[object, list[Span]] = defaultdict(list)
        for index, span in enumerate(spans):
            small = batch_small and len(span.queries) * span.key_count <= _SMALL_SPAN_SCORES
            similar = len(span.queries) // 16, span.key_count // 32
            buckets[similar if small else index].append(span)
        self.blocks: list[_Block] = []
        query_rows: list[int] = []
        keys: list[int] = []
        restore = np.empty(sum(len(span.queries) for span in spans), np.int64)
        for bucket in buckets.values():
            block = _block(bucket, device)
            for span in bucket:
                rows = range(len(query_rows), len(query_rows) + len(span.queries))
                restore[span.queries.start : span.queries.stop] = rows
                query_rows += chain(span.queries, [0] * (block.queries - len(span.queries)))
                keys += chain(*span.keys, [0] * (block.keys - span.key_count))
            self.blocks.append(block)
        stored_at = np.asarray(keys) if key_rows is None else key_rows[keys]
        self.query_rows = torch.as_tensor(np.asarray(query_rows), device=device)
        self.key_rows = torch.as_tensor(stored_at, device=device)
        self.restore = torch.as_tensor(restore, device=device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[token, head, width] each; there may be fewer key heads than query heads."""
        key_sizes = [block.spans * block.keys for block in self.blocks]
        query_sizes = [block.spans * block.queries for block in self.blocks]
        queries = query.index_select(0, self.query_rows).split(query_sizes)
        keys, values = (select_rows(x, self.key_rows).split(key_sizes) for x in (key, value))
        # Without the math kernel, CUDA raises rather than build a score matrix.
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(fused) if query.is_cuda else contextlib.nullcontext():
            outputs = [
                _attend(*parts, scale)
                for parts in zip(self.blocks, queries, keys, values, strict=True)
            ]
        return torch.cat(outputs).index_select(0, self.restore)


def _block(spans: Sequence[Span], device: torch.device) -> _Block:
    queries, keys = max(len(span.queries) for span in spans), max(span.key_count for span in spans)
    if len(spans) == 1:
        return _Block(1, queries, keys, None)
    earlier = torch.tensor([span.key_count - len(span.queries) for span in spans], device=device)
    last_seen = earlier[:, None, None, None] + torch.arange(queries, device=device)[:, None]
    return _Block(len(spans), queries, keys, torch.arange(keys, device=device) <= last_seen)


class _LowerRight(CausalBias):
    """`causal_lower_right`, without its unused host tensor of [2, queries, keys]."""

    def __new__(cls, *_: object) -> "_LowerRight":
        return super().__new__(cls)


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query, key, value = (
        x.unflatten(0, (block.spans, -1)).transpose(1, 2) for x in (query, key, value)
    )
    width = value.shape[3]
    if query.is_cuda:
        query, key, value = _as_cuda_takes_them(query, key, value)
    mask = (
        _LowerRight(CausalVariant.LOWER_RIGHT, block.queries, block.keys)
        if block.mask is None
        else block.mask
    )
    output = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output[..., :width].transpose(1, 2).flatten(0, 1)


def _with_width_aligned(heads: Tensor) -> Tensor:
    missing = -heads.shape[3] % _WIDTH_MULTIPLE
    return F.pad(heads, (0, missing)) if missing else heads


def _as_cuda_takes_them(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad the heads, and repeat grouped ones unless flash attention will take them.

    The memory-efficient kernel, which float32 needs, takes no grouped heads.
    """
    query, key, value = map(_with_width_aligned, inputs)
    repeats = query.shape[1] // key.shape[1]
    if repeats == 1 or can_use_flash_attention(
        SDPAParams(query, key, value, None, 0.0, False, True)
    ):
        return query, key, value
    return query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
