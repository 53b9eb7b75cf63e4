"""Causal attention over a flat list of tokens, in which each span of queries names its keys."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, CausalVariant

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.gpu import fused
from nemo_rl_moe.mcore.rows import select_rows, to_device
from nemo_rl_moe.mcore.varlen import WIDEST_HEAD, WIDTH_MULTIPLE, VarlenAttention

# On the CPU, call overhead exceeds a small span's work, so small spans are batched under a mask.
_SMALL_SPAN_SCORES = 128 * 128
_LEAST_TILE = 64  # queries


class AttentionOptions(NamedTuple):
    """A layer's attention options: its scale, window, sinks, MLA expansion and chosen keys."""

    scale: float
    window: int = 0  # sliding window in tokens, including the query's own; 0 is off
    sinks: Tensor | None = None  # [head]
    # For MLA: expands the cached latents that are read into key and value heads.
    expand: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    # For sparse attention, the only positions that each query sees: [token, n], with -1 for none.
    chosen: Tensor | None = None


@dataclass(frozen=True)
class Span:
    """A run of queries, and the ranges of keys that they attend to causally.

    The last query sees every key, the one before it all but the last key, and so on.
    """

    queries: range
    keys: tuple[range, ...]

    @property
    def key_count(self) -> int:
        return sum(map(len, self.keys))

    def tiles(self, window: int) -> Iterator["Span"]:
        """Split the span into runs of queries, each with only the keys inside its `window`."""
        size, earlier = max(window, _LEAST_TILE), self.key_count - len(self.queries)
        for first in range(0, len(self.queries), size):
            queries = self.queries[first : first + size]
            start, stop = earlier + first - window + 1, earlier + first + len(queries)
            keys = []
            for run in self.keys:
                keys.append(run[max(start, 0) : max(stop, 0)])
                start, stop = start - len(run), stop - len(run)
            yield Span(queries, tuple(keys))


@dataclass(frozen=True)
class _Block:
    """The padded shape and the mask of one attention call over a batch of spans."""

    spans: int
    queries: int
    keys: int
    mask: Tensor | None  # [span, 1, query, key]; None for one unpadded span that sees all


class _Arrangement(NamedTuple):
    """The attention calls for one window size, and the indices that gather their inputs."""

    blocks: list[_Block]
    query_rows: Tensor | None  # None, like `restore`, if the queries are already in order
    key_rows: Tensor
    restore: Tensor | None


class SpanAttention:
    """Attention over `spans`, which cover every query row once.

    `key_rows` maps a key's index to the row that stores it. By default the two are equal.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        key_rows: NDArray[np.int64] | None = None,
        batch_small: bool | None = None,
    ) -> None:
        self.spans, self.device, self.key_rows = spans, device, key_rows
        self.batch_small = device.type == "cpu" if batch_small is None else batch_small
        self._arrangements: dict[int, _Arrangement] = {}
        self._varlen: dict[int, VarlenAttention] = {}

    def arranged(self, window: int) -> _Arrangement:
        if window not in self._arrangements:
            self._arrangements[window] = self._arrange(window)
        return self._arrangements[window]

    def _buckets(self, window: int) -> Iterable[list[Span]]:
        """Group the spans into attention calls. Spans longer than the window become tiles."""
        buckets: dict[object, list[Span]] = defaultdict(list)
        for index, span in enumerate(self.spans):
            if 0 < window < span.key_count:
                for tile in span.tiles(window):
                    sizes = (len(tile.queries) - 1).bit_length(), tile.key_count.bit_length()
                    buckets["tiles", sizes].append(tile)
            elif self.batch_small and len(span.queries) * span.key_count <= _SMALL_SPAN_SCORES:
                buckets[len(span.queries) // 16, span.key_count // 32].append(span)
            else:
                buckets[index].append(span)
        return buckets.values()

    def _arrange(self, window: int) -> _Arrangement:
        blocks = []
        query_rows: list[int] = []
        keys: list[int] = []
        restore = np.empty(sum(len(span.queries) for span in self.spans), np.int64)
        for bucket in self._buckets(window):
            blocks.append(block := _block(bucket, window, self.device))
            for span in bucket:
                rows = range(len(query_rows), len(query_rows) + len(span.queries))
                restore[span.queries.start : span.queries.stop] = rows
                query_rows += chain(span.queries, [0] * (block.queries - len(span.queries)))
                keys += chain(*span.keys, [0] * (block.keys - span.key_count))
        stored_at = keys if self.key_rows is None else self.key_rows[keys]
        of_queries, of_keys, back = to_device(self.device, query_rows, stored_at, restore)
        if query_rows == list(range(len(restore))):
            return _Arrangement(blocks, None, of_keys, None)
        return _Arrangement(blocks, of_queries, of_keys, back)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        """Attend. Each tensor is [token, head, width], and key heads may be fewer (GQA)."""
        run = self.in_one_call if _varlen_takes(query, key, value, scoring) else self.in_blocks
        return run(query, key, value, scoring)

    def in_one_call(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        window = scoring.window
        if window not in self._varlen:
            spans, keys = sorted(self.spans, key=lambda span: span.queries.start), []
            for span in spans:
                seen = np.concatenate([np.arange(run.start, run.stop) for run in span.keys])
                seen = seen[-(len(span.queries) + window - 1) :] if window else seen
                keys.append(seen if self.key_rows is None else self.key_rows[seen])
            queries = [len(span.queries) for span in spans]
            self._varlen[window] = VarlenAttention(queries, keys, self.device)
        return self._varlen[window](query, key, value, scoring.scale, window, scoring.sinks)

    def in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        """Attend with a call for each span, or for each batch of small spans or window tiles."""
        blocks, query_rows, key_rows, restore = self.arranged(scoring.window)
        key_sizes = [block.spans * block.keys for block in blocks]
        query_sizes = [block.spans * block.queries for block in blocks]
        if query_rows is not None:
            query = select_rows(query, query_rows)  # padding repeats a row
        elif len(query) > sum(query_sizes):  # a prefill's padding
            query = query[: sum(query_sizes)]
        key = select_rows(key, key_rows)
        key, value = scoring.expand(key) if scoring.expand else (key, select_rows(value, key_rows))
        queries, keys, values = (
            query.split(query_sizes),
            key.split(key_sizes),
            value.split(key_sizes),
        )
        with _only_fused_kernels(query):
            outputs = [
                _attend(*parts, scoring)
                for parts in zip(blocks, queries, keys, values, strict=True)
            ]
        output = torch.cat(outputs)
        return output if restore is None else output.index_select(0, restore)


def _varlen_takes(query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions) -> bool:
    """Whether the flash kernel takes these heads, and has matched `in_blocks` on such heads."""
    if not query.is_cuda or query.dtype == torch.float32 or scoring.expand:
        return False
    if max(key.shape[2], value.shape[2]) > WIDEST_HEAD:
        return False
    shapes = (heads.shape[1:] for heads in (query, key, value))
    kind = query.device, query.dtype, *shapes, scoring.window > 0, scoring.sinks is None
    return fused.passes("attention", kind, lambda: _error_on_a_sample(query, key, value, scoring))


def _error_on_a_sample(
    query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
) -> float:
    """Compare the output and gradients of both ways, for a prompt with two completions."""
    draw = fused.Draw(query.device)
    prompt, first, second = range(13), range(13, 14), range(14, draw.ROWS)
    spans = [Span(prompt, (prompt,)), Span(first, (prompt, first)), Span(second, (prompt, second))]
    attention, sinks = SpanAttention(spans, query.device), draw.like(scoring.sinks)
    scoring = AttentionOptions(key.shape[2] ** -0.5, min(scoring.window, 9), sinks)
    heads = [draw.rows(each) for each in (query, key, value)]
    leaves = [each.requires_grad_() for each in (*heads, sinks) if each is not None]
    gradient = draw.normal((draw.ROWS, query.shape[1], value.shape[2]), query.dtype)

    def results(run: Callable[..., Tensor]) -> object:
        with torch.enable_grad():
            output = run(*heads, scoring)
        return output.detach(), torch.autograd.grad(output, leaves, gradient)

    return fused.largest_error(results(attention.in_one_call), results(attention.in_blocks))


def attend_under_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: AttentionOptions
) -> Tensor:
    """Attend in spans of one size, which lie end to end. `mask` is [span, query, key]."""
    spans, queries, keys = mask.shape
    with _only_fused_kernels(query):
        return _attend(_Block(spans, queries, keys, mask[:, None]), query, key, value, scoring)


def _only_fused_kernels(query: Tensor) -> contextlib.AbstractContextManager[object]:
    """Without the math kernel, CUDA raises rather than build a score matrix."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return sdpa_kernel(backends) if query.is_cuda else contextlib.nullcontext()


def _block(spans: Sequence[Span], window: int, device: torch.device) -> _Block:
    queries, keys = max(len(span.queries) for span in spans), max(span.key_count for span in spans)
    is_cut = 0 < window < keys
    if len(spans) == 1 and not is_cut:
        return _Block(1, queries, keys, None)
    earlier = torch.tensor([span.key_count - len(span.queries) for span in spans], device=device)
    last_seen = earlier[:, None, None, None] + torch.arange(queries, device=device)[:, None]
    places = torch.arange(keys, device=device)
    mask = places <= last_seen
    if is_cut:
        mask &= places > last_seen.clamp(max=keys - 1) - window  # padding must see a key too
    return _Block(len(spans), queries, keys, mask)


class _LowerRight(CausalBias):
    """`causal_lower_right`, without its unused host tensor of [2, queries, keys]."""

    def __new__(cls, *_: object) -> "_LowerRight":
        return super().__new__(cls)


def _attend(
    block: _Block, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
) -> Tensor:
    query, key, value = (
        x.unflatten(0, (block.spans, -1)).transpose(1, 2) for x in (query, key, value)
    )
    width, dtype, mask = value.shape[3], value.dtype, block.mask
    if scoring.sinks is not None:
        query, key, value = _add_sink_key(query, key, value, scoring.sinks.float() / scoring.scale)
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
    if query.is_cuda:
        query, key, value = _prepare_for_cuda(query, key, value, is_masked=mask is not None)
    elif kernels.needs_widening(query):
        query, key, value = query.float(), key.float(), value.float()
    if mask is None:
        mask = _LowerRight(CausalVariant.LOWER_RIGHT, block.queries, key.shape[2])
    output = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scoring.scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    if output.shape[3] > width:
        output = output[..., :width]
    return output.to(dtype).transpose(1, 2).flatten(0, 1)


def _add_sink_key(
    query: Tensor, key: Tensor, value: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Emulate attention sinks on any kernel, with an extra first key whose value is zero.

    Each head gives that key the score in `scores`. The score is split over two extra query columns,
    so that it stays precise in bfloat16.
    """
    rounded = scores.to(query.dtype)
    halves = torch.stack([rounded, (scores - rounded).detach().to(query.dtype)], dim=1)
    columns = F.pad(halves, (0, WIDTH_MULTIPLE - 2))[:, None].expand(*query.shape[:3], -1)
    width = key.shape[3]
    key, value = (F.pad(x, (0, WIDTH_MULTIPLE, 1, 0)) for x in (key, value))
    key[:, :, 0, width:].fill_(1)
    return torch.cat([query, columns], dim=3), key, value


def _with_width_aligned(heads: Tensor) -> Tensor:
    missing = -heads.shape[3] % WIDTH_MULTIPLE
    return F.pad(heads, (0, missing)) if missing else heads


def _prepare_for_cuda(*inputs: Tensor, is_masked: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Pad the heads, and repeat grouped ones unless flash attention will take them.

    The memory-efficient kernel, which float32 and a mask need, takes no grouped heads.
    """
    query, key, value = map(_with_width_aligned, inputs)
    repeats = query.shape[1] // key.shape[1]
    grouped = SDPAParams(query, key, value, None, 0.0, False, True)
    if repeats == 1 or (not is_masked and can_use_flash_attention(grouped)):
        return query, key, value
    return query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
