"""The built-in engine's caches: pages for full attention, slots for windows and recurrent states.

Each prompt and each sequence has a slot, and a sequence's slot starts as a copy of its prompt's. A
sliding window is a ring buffer, in which a token lies at its position modulo the window.
"""

from collections.abc import Callable, Hashable
from collections.abc import Sequence as Many
from functools import cache, cached_property
from itertools import accumulate, chain

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.engines.builtin.paged_attention import (
    FlashDecoding,
    NativePagedAttention,
    PagedAttention,
    flash_takes,
)
from nemo_rl_moe.engines.builtin.paged_contexts import KeptPages, PagedContexts
from nemo_rl_moe.engines.builtin.scheduler import Scheduler
from nemo_rl_moe.engines.builtin.sequence import Chunk, Sequence
from nemo_rl_moe.mcore.attention import Attend, AttentionBackend
from nemo_rl_moe.mcore.rows import product_in_float32, to_device
from nemo_rl_moe.mcore.segments import Scan, Segments, State
from nemo_rl_moe.mcore.spans import AttentionOptions, Span, SpanAttention
from nemo_rl_moe.mcore.sparse import Source, attend_to_positions, attend_to_rows
from nemo_rl_moe.spec.capacity import Capacity, doubled


class StateCache:
    """The fixed-size slots that hold sliding windows and recurrent states."""

    def __init__(self, most: int, device: torch.device) -> None:
        self.most, self.device, self.slots = most, device, 0
        self.layers: dict[Hashable, list[Tensor]] = {}  # each tensor [slot, ...]

    def hold(self, slots: int) -> None:
        """Grow to at least so many slots."""
        if slots <= self.slots:
            return
        self.slots = doubled(slots, self.most)
        for stores in self.layers.values():
            for index, store in enumerate(stores):
                missing = (0, 0) * (store.dim() - 1) + (0, self.slots - len(store))
                stores[index] = F.pad(store, missing)

    def states(self, layer: Hashable, like: State) -> State:
        if layer not in self.layers:
            self.layers[layer] = [x.new_zeros(self.slots, *x.shape[1:]) for x in like]
        return State(*self.layers[layer])

    def rings(self, layer: Hashable, window: int, *like: Tensor) -> list[Tensor]:
        """A layer's ring buffers of keys and of values, each [slot, place, head, width]."""
        if layer not in self.layers:
            self.layers[layer] = [x.new_zeros(self.slots, window, *x.shape[1:]) for x in like]
        return self.layers[layer]


class _Runs:
    """Some of a pass's chunks, each with its rows in the pass. All are prompts, or none is."""

    def __init__(self, runs: Many[tuple[Chunk, range]], device: torch.device) -> None:
        self.runs, self.device = runs, device
        self.slots = [(chunk.sequence or chunk.prefix).slots[0] for chunk, _ in runs]
        starting = [chunk for chunk, _ in runs if chunk.sequence and chunk.rows.start == 0]
        self.rows, self.own, self.prompts, self.starting = to_device(
            device,
            list(chain.from_iterable(rows for _, rows in runs)),
            self.slots,
            [chunk.prefix.slots[0] for chunk in starting],
            [chunk.sequence.slots[0] for chunk in starting if chunk.sequence],
        )
        self._last: dict[int, list[Tensor]] = {}

    @cached_property
    def segments(self) -> Segments:
        return Segments([len(rows) for _, rows in self.runs], self.device)

    def start_from_prompts(self, stores: Many[Tensor]) -> None:
        for store in stores if len(self.starting) else ():
            store.index_copy_(0, self.starting, store.index_select(0, self.prompts))

    def keep_last(self, window: int, rings: Many[Tensor], new: Many[Tensor]) -> None:
        if window not in self._last:
            rows: list[int] = []
            places = []
            for slot, (chunk, own) in zip(self.slots, self.runs, strict=True):
                rows += own[-window:]
                places += [slot * window + at % window for at in chunk.positions[-window:]]
            self._last[window] = to_device(self.device, rows, places)
        sources, targets = self._last[window]
        for ring, values in zip(rings, new, strict=True):
            ring.flatten(0, 1).index_copy_(0, targets, values.index_select(0, sources))


class StatePass:
    """One forward pass over `chunks` through the layers that keep their state in slots.

    The chunks lie end to end, and any further rows are padding. Prompts go first, as a sequence may
    start from a prompt of the same pass.
    """

    def __init__(self, cache: StateCache, chunks: list[Chunk]) -> None:
        self.cache, ends = cache, accumulate(len(chunk.rows) for chunk in chunks)
        self.runs = [
            (c, range(end - len(c.rows), end)) for c, end in zip(chunks, ends, strict=True)
        ]
        self.prompts, self.sequences = (
            _Runs([run for run in self.runs if bool(run[0].sequence) == kind], cache.device)
            for kind in (False, True)
        )
        self._prefills: dict[int, tuple[Tensor, SpanAttention]] = {}
        self._masks: dict[int, Tensor] = {}

    def recur(self, layer: Hashable, inputs: Tensor, mixer: Scan) -> Tensor:
        output = inputs.new_zeros(*inputs.shape[:2], mixer.output_width, dtype=torch.float32)
        for part in (part for part in (self.prompts, self.sequences) if part.runs):
            state = None
            if part is self.sequences:
                part.start_from_prompts(self.cache.layers[layer])
                state = State(*self.cache.layers[layer]).select(part.own)
            found, state = mixer.scan(inputs.index_select(0, part.rows), part.segments, state)
            output.index_copy_(0, part.rows, found)
            for store, values in zip(self.cache.states(layer, state), state, strict=True):
                store.index_copy_(0, part.own, values)
        return output

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
    ) -> Tensor:
        """Compute sliding-window attention. The output has no rows for the padding."""
        window, sequences = scoring.window, self.sequences
        rings = self.cache.rings(layer, window, key, value)
        if self.prompts.runs:
            self.prompts.keep_last(window, rings, (key, value))
        sequences.start_from_prompts(rings)
        if not self.prompts.runs and len(sequences.rows) == len(sequences.runs):
            sequences.keep_last(window, rings, (key, value))
            return self._decode(query[: len(self.runs)], rings, scoring)
        earlier, attention = self._prefill(window)
        keys, values = (
            torch.cat([ring.flatten(0, 1).index_select(0, earlier), new])
            for ring, new in zip(rings, (key, value), strict=True)
        )
        if sequences.runs:
            sequences.keep_last(window, rings, (key, value))
        return attention(query, keys, values, scoring)

    def turn_rings(self, name: Hashable, values: Tensor, size: int) -> Tensor:
        """Write `values` to ring buffers, and return each chunk's as its first token finds it."""
        rings = self.cache.rings(name, size, values)
        self.prompts.keep_last(size, rings, (values,))
        self.sequences.start_from_prompts(rings)
        before = rings[0].index_select(0, self._slots)
        self.sequences.keep_last(size, rings, (values,))
        return before

    @cached_property
    def _slots(self) -> Tensor:
        slots = [(chunk.sequence or chunk.prefix).slots[0] for chunk, _ in self.runs]
        return to_device(self.cache.device, slots)[0]

    def _prefill(self, window: int) -> tuple[Tensor, SpanAttention]:
        """The ring positions that the chunks see, and attention over those and the new rows."""
        if window not in self._prefills:
            places: list[int] = []
            seen = []
            for chunk, _ in self.runs:
                slot, start = (chunk.sequence or chunk.prefix).slots[0], chunk.positions.start
                before = range(max(start - window + 1, 0), start)
                seen.append(range(len(places), len(places) + len(before)))
                places += [slot * window + at % window for at in before]
            spans = [
                Span(rows, (earlier, range(len(places) + rows.start, len(places) + rows.stop)))
                for earlier, (_, rows) in zip(seen, self.runs, strict=True)
            ]
            device = self.cache.device
            self._prefills[window] = to_device(device, places)[0], SpanAttention(spans, device)
        return self._prefills[window]

    def _decode(self, query: Tensor, rings: list[Tensor], scoring: AttentionOptions) -> Tensor:
        window = scoring.window
        if window not in self._masks:
            lengths = np.array([chunk.positions.stop for chunk, _ in self.runs])
            mask = np.where(np.arange(window) < lengths[:, None, None, None], 0, -np.inf)
            self._masks[window] = torch.as_tensor(mask.astype(np.float32), device=query.device)
        keys, values = (
            ring.index_select(0, self.sequences.own).transpose(1, 2).flatten(0, 1) for ring in rings
        )
        scores = product_in_float32(query.reshape(len(keys), -1, query.shape[2]), keys.mT)
        scores = scores.unflatten(0, (len(query), -1))  # [sequence, head, repeat, place]
        scores = torch.add(self._masks[window], scores, alpha=scoring.scale)
        if scoring.sinks is not None:
            sinks = scoring.sinks.float().view(*scores.shape[1:3], 1)
            scores = torch.cat([scores, sinks.expand(len(query), -1, -1, -1)], dim=3)
        weights = scores.softmax(dim=3)[..., :window].flatten(0, 1).to(query.dtype)
        return product_in_float32(weights, values).view(*query.shape[:2], -1).to(query.dtype)


class KVCache:
    """The paged KV cache. It grows with the blocks in use, and holds each prompt only once."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device, self.blocks = capacity, device, 0
        # By layer: keys and values, each [head, block, token, width], or one tensor that is both.
        # A slot is block * block size + token.
        self.layers: dict[int, list[Tensor]] = {}
        self.kept = KeptPages(capacity.block_size, device)

    def hold(self, blocks: int) -> None:
        """Grow to at least so many blocks.

        Tensors are replaced one by one, so growing takes little more than the new size.
        """
        if blocks <= self.blocks:
            return
        self.blocks = self.capacity.allocated(blocks)
        self.kept.grow(self.blocks)
        for stores in self.layers.values():
            for index in range(len(stores)):
                missing = self.blocks - stores[index].shape[1]
                stores[index] = F.pad(stores[index], (0, 0, 0, 0, 0, missing))

    def prefill(self, chunks: list[Chunk]) -> Attend:
        """Build attention that caches the chunks, and attends over each and its context.

        The chunks lie end to end. Any further rows are padding, and have no output.
        """
        seen = [self._slots_seen_by(chunk) for chunk in chunks]
        spans = []
        queries = keys = range(0)
        for chunk, slots in zip(chunks, seen, strict=True):
            queries = range(queries.stop, queries.stop + len(chunk.rows))
            keys = range(keys.stop, keys.stop + len(slots))
            spans.append(Span(queries, (keys,)))
        attention = SpanAttention(spans, self.device, np.concatenate(seen))
        own = np.concatenate(
            [slots[-len(chunk.rows) :] for chunk, slots in zip(chunks, seen, strict=True)]
        )
        written = torch.as_tensor(own, device=self.device)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
        ) -> Tensor:
            keys, values = (
                store.flatten(1, 2).transpose(0, 1)
                for store in self._write(layer, written, key, value)
            )
            return attention(query, keys, values, scoring)

        return attend

    def decode(self, sequences: list[Sequence]) -> Attend:
        """Build attention that caches each sequence's newest token, and attends over its past.

        Rows after the sequences' are padding, and may have no output.
        """
        first = next(iter(self.layers))
        if kernels.serves(self.layers[first][0]):
            in_one_call = NativePagedAttention(sequences)
            return lambda layer, *new: in_one_call(self._stores(layer), *new)

        first_of_shape: dict[tuple[torch.Size, ...], int] = {}  # such layers share their indices

        @cache
        def attention_for(query_heads: int, like: int) -> FlashDecoding | PagedAttention:
            keys, values = self._stores(like)
            if flash_takes(keys, values):
                return FlashDecoding(sequences, keys, query_heads)
            return PagedAttention(sequences, self.capacity.block_size, self.device)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
        ) -> Tensor:
            like = first_of_shape.setdefault((key.shape, value.shape), layer)
            attention = attention_for(query.shape[1], like)
            keys, values = self._write(layer, attention.newest, key, value)
            return attention(keys, values, query[: len(sequences)], scoring)

        return attend

    def attend_to_chosen(
        self,
        contexts: PagedContexts,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: AttentionOptions,
    ) -> Tensor:
        """Cache the pass's tokens, and attend to the positions in `scoring.chosen`."""
        assert scoring.chosen is not None
        stores = self._write(layer, contexts.written()[1], key, value)
        keys, values = (store.flatten(1, 2).transpose(0, 1) for store in stores)
        if scoring.expand or any(len(run.rows) > 1 for run in contexts.runs):
            return attend_to_positions(contexts, query, keys, values, scoring)
        source = Source(keys, keys if key is value else values, contexts.rows(scoring.chosen))
        return attend_to_rows(query, [source], scoring)

    def _slots_seen_by(self, chunk: Chunk) -> NDArray[np.int64]:
        prompt = self._slots(chunk.prefix.blocks, len(chunk.prefix.tokens))
        if chunk.sequence is None:
            return prompt
        return np.concatenate([prompt, self._slots(chunk.sequence.blocks, chunk.rows.stop)])

    def _slots(self, blocks: list[int], tokens: int) -> NDArray[np.int64]:
        size = self.capacity.block_size
        return (np.array(blocks)[:, None] * size + np.arange(size)).ravel()[:tokens]

    def _write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        parts = (key,) if key is value else (key, value)
        if layer not in self.layers:
            # Zeros, because an unused slot's value is still multiplied by its weight of 0.
            size = self.capacity.block_size
            self.layers[layer] = [
                x.new_zeros(x.shape[1], self.blocks, size, x.shape[2]) for x in parts
            ]
        for store, new in zip(self.layers[layer], parts, strict=True):
            store.flatten(1, 2).index_copy_(1, slots, new[: len(slots)].transpose(0, 1))
        return self._stores(layer)

    def _stores(self, layer: int) -> list[Tensor]:
        return [self.layers[layer][0], self.layers[layer][-1]]


class Caches:
    """The paged KV cache and the state slots, which give each pass its attention backend."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.pages, self.states = KVCache(capacity, device), StateCache(capacity.slots, device)

    def hold(self, scheduler: Scheduler) -> None:
        self.pages.hold(scheduler.blocks.most_held)
        self.states.hold(scheduler.slots.most_held)

    def prefill(self, chunks: list[Chunk]) -> AttentionBackend:
        """The backend that prefills `chunks`. They lie end to end, followed by any padding."""
        attention_backend = self._mixing(lambda: self.pages.prefill(chunks), lambda: chunks)
        return (
            attention_backend._replace(phase="prefill")
            if chunks
            else attention_backend._replace(attend=_to_nothing)
        )

    def decode(self, sequences: list[Sequence]) -> AttentionBackend:
        """The backend that decodes one row for each sequence, followed by any padding."""
        return self._mixing(lambda: self.pages.decode(sequences), lambda: _newest(sequences))

    def _mixing(
        self, paged: Callable[[], Attend], chunks: Callable[[], list[Chunk]]
    ) -> AttentionBackend:
        """Combine the caches in one backend. Each is prepared when a layer first needs it."""
        paged, in_slots = cache(paged), cache(lambda: StatePass(self.states, chunks()))
        contexts = cache(
            lambda rows: PagedContexts(
                self.pages.kept, chunks(), rows, lambda *x: in_slots().turn_rings(*x)
            )
        )

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
        ) -> Tensor:
            inputs = layer, query, key, value, scoring
            if scoring.chosen is not None:
                return self.pages.attend_to_chosen(contexts(len(query)), *inputs)
            output = (in_slots().attend if scoring.window else paged())(*inputs)
            missing = query.shape[0] - output.shape[0]
            return F.pad(output, (0, 0, 0, 0, 0, missing)) if missing else output

        return AttentionBackend(
            attend, lambda *arguments: in_slots().recur(*arguments), contexts, "decode"
        )


def _newest(sequences: list[Sequence]) -> list[Chunk]:
    return [Chunk(s.prefix, range(len(s.tokens) - 1, len(s.tokens)), s) for s in sequences]


def _to_nothing(
    _layer: int, query: Tensor, _key: Tensor, value: Tensor, _scoring: AttentionOptions
) -> Tensor:
    return query.new_zeros(*query.shape[:2], value.shape[2])
