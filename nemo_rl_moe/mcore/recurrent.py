"""The Gated DeltaNet and Mamba-2 mixers, built from Megatron's parallel linear layers.

Megatron's own modules need CUDA-only packages, and cannot start a sequence from a given state, as
shared prompts and our cache do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.modules import modules_for
from nemo_rl_moe.mcore.parameters import local_parameter
from nemo_rl_moe.mcore.recurrence import delta_rule, state_space
from nemo_rl_moe.mcore.segments import EVERY_GROUP, Recur, Segments, State
from nemo_rl_moe.models.mixers import GatedDeltaNet, Recurrent
from nemo_rl_moe.models.weights import Linear, PerHead
from nemo_rl_moe.moe.recomputation import recomputed

_L2_NORM_EPS = 1e-6  # epsilon of the L2 norm of queries and keys


class _RecurrentMixer(nn.Module):
    """The base of both mixers: an input projection, `mix`, and an output projection."""

    norm_weight: nn.Parameter  # created from the spec, like the other parameters

    def __init__(self, config: Any, layer_number: int, spec: Recurrent, **_: Any) -> None:
        super().__init__()
        self.spec, self.layer, self.eps = spec, layer_number - 1, config.layernorm_epsilon
        ranks, modules = config.tensor_model_parallel_size, modules_for(config)
        # `heads` is per group.
        self.groups, self.heads = spec.groups // ranks, spec.heads // spec.groups
        self.output_width = self.heads * spec.value_width
        shared = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "skip_bias_add": True,
        }
        weights = list(spec.weights(config.hidden_size))
        first, last = (each for each in weights if isinstance(each, Linear))
        self.in_proj = modules.column_linear(first.columns, first.rows, **shared)
        self.out_proj = modules.row_linear(
            last.columns, last.rows, input_is_parallel=True, **shared
        )
        for weight in weights:
            if not isinstance(weight, Linear):
                rows, *rest = weight.shape
                rows //= ranks if isinstance(weight, PerHead) else 1
                setattr(self, weight.name.rpartition(".")[2], local_parameter(config, rows, *rest))
        self.is_recomputed = (
            config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
        )

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any
    ) -> tuple[Tensor, None]:
        projected = self.in_proj(hidden)[0]
        arguments = (
            projected.view(len(projected), self.groups, -1),
            packed_seq_params.attention_backend.recur,
        )
        mixed = recomputed(self.mix, *arguments, when=self.is_recomputed)
        return self.out_proj(mixed.to(hidden.dtype).reshape(len(projected), 1, -1))

    def mix(self, projected: Tensor, recur: Recur) -> Tensor:
        """Mix the tokens in float32. [token, group, width] -> [token, group, output width]."""
        raise NotImplementedError

    def by_group(self, parameter: Any, groups: slice) -> Tensor:
        return parameter.unflatten(0, (self.groups, -1))[groups].float()

    def initial_state(self, state: State | None, inputs: Tensor, segments: Segments) -> State:
        """Return `state`, or a zero initial state for each segment if it is None."""
        if state is not None:
            return state
        spec, count, groups = self.spec, len(segments), inputs.shape[1]
        tail = count, spec.kernel - 1, groups, spec.channels // spec.groups
        matrix = count, groups, self.heads, spec.value_width, spec.key_width
        return State(*(inputs.new_zeros(shape, dtype=torch.float32) for shape in (tail, matrix)))

    def convolve(
        self, inputs: Tensor, tail: Tensor, segments: Segments, groups: slice
    ) -> tuple[Tensor, Tensor]:
        """Convolve each segment after its cached `tail`. Returns SiLU of that, and new tails."""
        windows = segments.windows(tail.shape[1])
        rows = torch.cat([tail.flatten(0, 1), inputs.float()]).index_select(0, windows.order)
        taps = self.by_group(self.conv_weight, groups)[:, :, 0].movedim(-1, 0).contiguous()
        output = DepthwiseConvolution.apply(rows, taps, 1).index_select(0, windows.outputs)
        if hasattr(self, "conv_bias"):
            output = output + self.by_group(self.conv_bias, groups)
        return F.silu(output), rows.index_select(0, windows.tails).view(tail.shape)


class DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution over rows. Autograd would zero-fill a gradient for each tap."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(rows, taps)
        ctx.dilation, length = dilation, len(rows) - (len(taps) - 1) * dilation
        output = rows[:length] * taps[0]
        for index in range(1, len(taps)):
            output.addcmul_(rows[index * dilation : index * dilation + length], taps[index])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, taps = ctx.saved_tensors
        of_rows, of_taps = torch.zeros_like(rows), torch.empty_like(taps)
        for index, tap in enumerate(taps):
            seen = slice(index * ctx.dilation, index * ctx.dilation + len(gradient))
            of_rows[seen].addcmul_(gradient, tap)
            of_taps[index] = (gradient * rows[seen]).sum(dim=0)
        return of_rows, of_taps, None


class GatedDeltaNetMixer(_RecurrentMixer):
    spec: GatedDeltaNet

    def mix(self, projected: Tensor, recur: Recur) -> Tensor:
        channels = self.spec.channels // self.spec.groups
        inputs, gate, controls = projected.split([channels, self.output_width, 2 * self.heads], -1)
        output = recur(self.layer, torch.cat([inputs, controls], dim=-1), self)
        # Every rank has the whole weight, and some of the heads.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight).float()
        normed = F.rms_norm(output.unflatten(2, (self.heads, -1)), weight.shape, weight, self.eps)
        activation = torch.sigmoid if self.spec.sigmoid_gate else F.silu
        return normed.flatten(2) * activation(gate.float())

    def scan(
        self, inputs: Tensor, segments: Segments, state: State | None, groups: slice = EVERY_GROUP
    ) -> tuple[Tensor, State]:
        width, state = self.spec.key_width, self.initial_state(state, inputs, segments)
        channels, strength, step = inputs.tensor_split([-2 * self.heads, -self.heads], dim=-1)
        channels, tail = self.convolve(channels, state.tail, segments, groups)
        query, key, value = channels.split([width, width, self.output_width], dim=-1)
        step = F.softplus(step.float() + self.by_group(self.dt_bias, groups))
        output, matrix = delta_rule(
            _l2_normalized(width**-0.5, query),
            _l2_normalized(1.0, key),
            value.unflatten(2, (self.heads, -1)),
            -self.by_group(self.A_log, groups).exp() * step,
            strength.float().sigmoid(),
            state.matrix,
            segments,
            inputs.dtype,
        )
        return output.flatten(2), State(tail, matrix)


def _l2_normalized(length: float, vectors: Tensor) -> Tensor:
    return vectors * ((vectors.square().sum(dim=-1, keepdim=True) + _L2_NORM_EPS).rsqrt() * length)


class Mamba2Mixer(_RecurrentMixer):
    def mix(self, projected: Tensor, recur: Recur) -> Tensor:
        gate, inputs = projected.split(
            [self.output_width, projected.shape[2] - self.output_width], 2
        )
        output = recur(self.layer, inputs, self) * F.silu(gate.float())
        weight = self.by_group(self.norm_weight, EVERY_GROUP)
        return output * (output.square().mean(dim=2, keepdim=True) + self.eps).rsqrt() * weight

    def scan(
        self, inputs: Tensor, segments: Segments, state: State | None, groups: slice = EVERY_GROUP
    ) -> tuple[Tensor, State]:
        width, state = self.spec.key_width, self.initial_state(state, inputs, segments)
        channels, step = inputs.split([inputs.shape[2] - self.heads, self.heads], dim=-1)
        channels, tail = self.convolve(channels, state.tail, segments, groups)
        value, key, query = channels.split([self.output_width, width, width], dim=-1)
        value = value.unflatten(2, (self.heads, -1))
        output, matrix = state_space(
            query,
            key,
            value,
            -self.by_group(self.A_log, groups).exp(),
            F.softplus(step.float() + self.by_group(self.dt_bias, groups)),
            state.matrix,
            segments,
            inputs.dtype,
        )
        output = torch.addcmul(output, value, self.by_group(self.D, groups)[..., None])
        return output.flatten(2), State(tail, matrix)
