"""Qwen4's n-gram embedding, which adds hashed n-grams to the residual streams before a layer.

An n-gram and the convolution both read earlier tokens. They get them as a recurrent mixer does,
through the backend's `recur`, which follows packed sequences, shared prompts and the cache.
"""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor, nn

from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.parameters import local_parameter, replicated_parameter
from nemo_rl_moe.mcore.recurrent import DepthwiseConvolution
from nemo_rl_moe.mcore.segments import EVERY_GROUP, Recur, Segments, State
from nemo_rl_moe.mcore.streams import StreamsNorm
from nemo_rl_moe.mcore.table import SplitTable
from nemo_rl_moe.models.ngrams import NgramEmbedding
from nemo_rl_moe.moe.grouped import linear

_LEAST_SCORE = 1e-6  # below which the square root's slope is cut off


class _Lookback:
    """A `Scan` whose only state is the last `reach` inputs of a sequence, which start as zeros."""

    reach: int
    output_width: int

    def over(self, rows: Tensor, groups: slice) -> Tensor:
        """Return an output for each run of `reach` + 1 consecutive rows."""
        raise NotImplementedError

    def scan(
        self, inputs: Tensor, segments: Segments, state: State | None, groups: slice = EVERY_GROUP
    ) -> tuple[Tensor, State]:
        inputs, windows = inputs.float(), segments.windows(self.reach)
        if state is None:
            tail = inputs.new_zeros(len(segments), self.reach, *inputs.shape[1:])
            state = State(tail, matrix=inputs.new_zeros(len(segments), 0))
        rows = torch.cat([state.tail.flatten(0, 1), inputs]).index_select(0, windows.order)
        tail = rows.index_select(0, windows.tails).view_as(state.tail)
        return self.over(rows, groups).index_select(0, windows.outputs), state._replace(tail=tail)


class _Earlier(_Lookback):
    """Gives each token the values of the `reach` tokens before it, the nearest first."""

    def __init__(self, reach: int) -> None:
        self.reach = self.output_width = reach

    def over(self, rows: Tensor, groups: slice) -> Tensor:
        return rows[:-1, :, 0].unfold(0, self.reach, 1).flip(2)


class _Dilated(_Lookback):
    """A causal depthwise convolution with `taps` [tap, group, channel], `dilation` tokens apart."""

    def __init__(self, taps: Tensor, dilation: int) -> None:
        self.taps, self.dilation = taps, dilation
        self.reach, self.output_width = (len(taps) - 1) * dilation, taps.shape[2]

    def over(self, rows: Tensor, groups: slice) -> Tensor:
        return DepthwiseConvolution.apply(rows, self.taps[:, groups], self.dilation)


class NgramLayer(nn.Module):
    """Computes what the n-grams add to the streams, for the tokens that this rank has."""

    multipliers: Tensor
    head_rows: Tensor
    first_rows: Tensor

    def __init__(self, config: Any, layer_number: int, spec: NgramEmbedding) -> None:
        super().__init__()
        self.spec, self.layer, hidden = spec, layer_number - 1, config.hidden_size
        self.tp_group = parallel_state.get_tensor_model_parallel_group()
        self.cp_size, wide = config.context_parallel_size, spec.streams * hidden
        self.table = SplitTable(config, spec.table)
        self.key_weight = replicated_parameter(config, wide, spec.width)
        self.value_weight = replicated_parameter(config, hidden, spec.width)
        self.key_norm = StreamsNorm(config, spec.streams)
        self.query_norm = StreamsNorm(config, spec.streams)
        self.conv_norm = StreamsNorm(config, spec.streams)
        self.conv_weight = local_parameter(config, wide // self.tp_group.size(), 1, spec.kernel)
        for name in ("multipliers", "head_rows", "first_rows"):
            self.register_buffer(name, torch.tensor(getattr(spec, name)), persistent=False)

    def forward(
        self, streams: Tensor, metadata: AttentionMetadata, in_fixed_shapes: bool
    ) -> Tensor:
        recur = metadata.attention_backend.recur
        rows = self._hashed(metadata.tokens, recur)
        embedded = self.table(rows.flatten(), in_fixed_shapes).view(len(rows), 1, -1)
        key, query = self.key_norm(linear(embedded, self.key_weight)), self.query_norm(streams)
        scores = (key * query).sum(dim=3, keepdim=True) * key.shape[3] ** -0.5
        gates = (scores.abs().clamp(min=_LEAST_SCORE).sqrt() * scores.sign()).sigmoid()
        values = (gates * linear(embedded, self.value_weight)[:, :, None]).flatten(2)
        taps = self.conv_weight.float().view(self.cp_size, -1, self.spec.kernel).movedim(2, 0)
        convolution = _Dilated(taps.contiguous(), self.spec.longest)
        local = self._scanned(recur, "convolution", self.conv_norm(values).flatten(1), convolution)
        return values + F.silu(local).to(values.dtype).view_as(values)

    def _hashed(self, tokens: Tensor, recur: Recur) -> Tensor:
        """Return each head's row of the table, as [token, head]."""
        spec, ranks = self.spec, self.tp_group.size() * self.cp_size
        # Counted from EOS, a sequence's start reads as EOS. Float32 holds any token id exactly.
        from_eos = (tokens - spec.eos).float()[:, None].expand(-1, ranks)
        earlier = self._scanned(recur, "tokens", from_eos, _Earlier(spec.longest - 1))
        earlier = earlier[:, : spec.longest - 1].long()
        earlier = earlier * (earlier != 0).cumprod(dim=1) + spec.eos
        hashes = [tokens * self.multipliers[0]]
        for term in (earlier * self.multipliers[1:]).unbind(1):
            hashes.append(hashes[-1] ^ term)
        by_head = torch.stack(hashes[1:], dim=1)[..., None].expand(-1, -1, spec.heads_each)
        return by_head.flatten(1) % self.head_rows + self.first_rows

    def _scanned(self, recur: Recur, name: Hashable, values: Tensor, scan: _Lookback) -> Tensor:
        """Scan [token, channel]. Each TP and CP rank takes every token of a share of channels."""
        group, ranks = self.tp_group, self.tp_group.size()
        values = all_to_all(group, values.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1))
        output = recur((self.layer, name), values.unflatten(1, (self.cp_size, -1)), scan)
        return all_to_all(group, output).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
