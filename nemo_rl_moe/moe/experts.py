"""Grouped experts without padding, whose time and memory follow the number of routed rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl_moe.cpu import kernels, products
from nemo_rl_moe.moe import mxfp8
from nemo_rl_moe.moe.exchange import aligned_lengths, padded_indices, scatter_padded
from nemo_rl_moe.moe.grouped import grouped_product
from nemo_rl_moe.moe.main_grad import deferred
from nemo_rl_moe.moe.recomputation import recomputed
from nemo_rl_moe.moe.swiglu import narrowed, swiglu


class GroupedLinear(nn.Module):
    """One linear layer of all local experts, with weights [expert, out, in]."""

    def __init__(self, experts: int, width_in: int, width_out: int, config: Any) -> None:
        super().__init__()
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        shape = (experts, width_out, width_in)
        # A weight that will be sharded gets no storage yet, since the whole of it may not fit.
        values = torch.empty(
            () if config.moe_shard_expert_weights else shape,
            dtype=config.params_dtype,
            device=device,
        )
        self.weight = nn.Parameter(values.expand(shape))
        self.bias: nn.Parameter | None = None
        self.product = mxfp8.product if config.moe_expert_precision == "mxfp8" else grouped_product
        self.whole: Callable[[Tensor], Tensor] = lambda parameter: parameter
        self.deferred: list[Tensor] = []  # an alias of the weight, for the next call to use

    def forward(self, rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the grouped GEMM's result, and any bias [expert, out] for the caller to add."""
        bias = None if self.bias is None else self.whole(self.bias)
        weight = self.deferred.pop() if self.deferred else self.whole(self.weight)
        return self.product(rows, weight, ends), bias


class RaggedExperts(nn.Module):
    """Replaces Megatron's SequentialMLP. Under ETP a rank holds a slice of each local expert."""

    def __init__(self, num_local_experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.config, self.is_swiglu = config, config.activation_func is F.silu
        rows = width * (1 + config.gated_linear_unit)  # the gate's, then the up projection's
        self.linear_fc1 = GroupedLinear(num_local_experts, config.hidden_size, rows, config)
        self.linear_fc2 = GroupedLinear(num_local_experts, width, config.hidden_size, config)
        self.recompute = (
            config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules
        )
        # Each expert's rows are padded to a multiple of this, unless the dispatcher does that.
        self.align = 1
        if config.moe_expert_precision:
            mxfp8.require_kernels(self.linear_fc1.weight.device)
            self.align = mxfp8.row_alignment(self.linear_fc1.weight.device)

    def defer_weight_gradients(self) -> None:
        """Put off the next call's weight gradients until the backward pass returns to here."""
        if not (self.config.moe_shard_expert_weights or self.config.moe_expert_precision):
            for layer in (self.linear_fc1, self.linear_fc2):
                layer.deferred[:] = [deferred(layer.weight)]

    def forward(
        self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor
    ) -> tuple[Tensor, None]:
        counts = tokens_per_expert.to(rows.device, non_blocking=True)
        if self.align == 1:
            return self._compute(rows, counts.cumsum(0, dtype=torch.int32), probs), None
        # `size` is an upper bound, since reading the exact size would sync with the device. The
        # last expert takes the extra rows.
        size = (len(rows) // self.align + len(counts)) * self.align
        lengths = aligned_lengths(counts, self.align)
        ends = lengths.cumsum(0, dtype=torch.int32)
        places = padded_indices(counts, ends - lengths, len(rows))
        ends[-1] = size
        rows, probs = scatter_padded(rows, places, size), scatter_padded(probs, places, size)
        return self._compute(rows, ends, probs).index_select(0, places), None

    def _compute(self, rows: Tensor, ends: Tensor, probs: Tensor) -> Tensor:
        gate_up, bias = self.linear_fc1(rows, ends)  # [M, 2 * width]
        if bias is not None:
            gate_up = gate_up + _bias_of_rows(rows.new_ones(len(rows), 1), bias, ends)
        if self.recompute:
            return recomputed(self._down, gate_up, probs, ends)
        return self._down(gate_up, probs, ends)

    def _down(self, gate_up: Tensor, probs: Tensor, ends: Tensor) -> Tensor:
        weights = probs[:, None]
        if self.is_swiglu:
            inner = swiglu(gate_up, weights)
        else:
            weights = narrowed(weights)
            inner = recomputed(self._any_activation, gate_up, weights)
        output, bias = self.linear_fc2(inner, ends)
        return output if bias is None else output + _bias_of_rows(weights, bias, ends)

    def _any_activation(self, inner: Tensor, weights: Tensor) -> Tensor:
        """Apply an activation other than plain SwiGLU as Megatron's MLP would, and weight rows."""
        config = self.config
        if not config.gated_linear_unit:
            return (config.activation_func(inner) * weights).to(inner.dtype)
        gate, up = inner.chunk(2, dim=1)
        if (limit := config.activation_func_clamp_value) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + config.glu_linear_offset
        return (config.activation_func(gate) * up * weights).to(inner.dtype)


def _bias_of_rows(weights: Tensor, bias: Tensor, ends: Tensor) -> Tensor:
    """Return each row's weight times its expert's bias, as a GEMM so backward needs no atomics."""
    return grouped_product(weights.to(bias.dtype), bias[..., None], ends)


def name_of_products(config: Any, device: torch.device) -> str:
    """Describe the kernel that computes the experts' GEMMs, for messages."""
    if config.moe_expert_precision:
        return f"MXFP8, {'native' if mxfp8.is_native(device) else 'emulated'}"
    if device.type != "cpu":
        return "torch's grouped kernel"
    if kernels.exist(config.params_dtype):
        return products.name(config.params_dtype)
    return (
        f"torch's grouped kernel; ours are not used, because {kernels.library(config.params_dtype)}"
    )


def load_scales(counts: Tensor) -> Tensor:
    """Return `moe_gradient_scale`'s factors: the mean load over each expert's. [..., expert]."""
    return counts.sum(dim=-1, keepdim=True) / counts.shape[-1] / counts.clamp(min=1)
