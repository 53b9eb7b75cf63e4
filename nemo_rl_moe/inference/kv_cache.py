"""The paged KV cache. It grows with the blocks in use, and holds each prompt only once."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.inference.flash_decoding import FlashDecoding, flash_takes
from nemo_rl_moe.inference.paged_attention import NativePagedAttention, PagedAttention
from nemo_rl_moe.inference.sequence import Chunk, Sequence
from nemo_rl_moe.mcore.attention import Attend
from nemo_rl_moe.mcore.spans import Scoring, Span, SpanAttention
from nemo_rl_moe.spec.capacity import Capacity


class KVCache:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device, self.blocks = capacity, device, 0
        # By layer: keys and values, each [head, block, token, width], or one tensor that is both.
        # A slot is block * block size + token.
        self.layers: dict[int, list[Tensor]] = {}

    def hold(self, blocks: int) -> None:
        """Grow to at least so many blocks.

        Tensors are replaced one by one, so growing takes little more than the new size.
        """
        if blocks <= self.blocks:
            return
        self.blocks = self.capacity.allocated(blocks)
        for stores in self.layers.values():
            for index in range(len(stores)):
                missing = self.blocks - stores[index].shape[1]
                stores[index] = F.pad(stores[index], (0, 0, 0, 0, 0, missing))

    def prefill(self, chunks: list[Chunk]) -> Attend:
        """Attention that stores the chunks, and attends over each with what it follows.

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
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
        ) -> Tensor:
            keys, values = (
                store.flatten(1, 2).transpose(0, 1)
                for store in self._write(layer, written, key, value)
            )
            return attention(query, keys, values, scoring)

        return attend

    def decode(self, sequences: list[Sequence]) -> Attend:
        """Attention that stores each sequence's newest token, and attends over all of its tokens.

        Rows after the sequences' are padding, and may have no output.
        """
        first = next(iter(self.layers))
        if kernels.serves(self.layers[first][0]):
            in_one_call = NativePagedAttention(sequences)
            return lambda layer, *new: in_one_call(self._stores(layer), *new)

        @cache
        def attention_for(query_heads: int) -> FlashDecoding | PagedAttention:
            keys, values = self._stores(first)
            if flash_takes(keys, values):
                return FlashDecoding(sequences, keys, query_heads)
            return PagedAttention(sequences, self.capacity.block_size, self.device)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
        ) -> Tensor:
            attention = attention_for(query.shape[1])
            keys, values = self._write(layer, attention.newest, key, value)
            return attention(keys, values, query[: len(sequences)], scoring)

        return attend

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
