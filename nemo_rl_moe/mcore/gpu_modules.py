"""GPU subclasses of a layer's modules, which use our fused kernels.

Where a kernel does not fit a layer, `forward` is the parent's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from nemo_rl_moe.mcore.heads import normed_and_rotated
from nemo_rl_moe.mcore.linear import gpu_linear, widened_product
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.router import Router
from nemo_rl_moe.moe.swiglu import swiglu


class _GpuLinear:
    """A linear layer whose GEMM adds the weight's gradient to DDP's buffer."""

    def _forward_impl(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        # Megatron's own function overlaps TP's collectives with the weight's gradient.
        communicates = options["allreduce_dgrad"] or options["sequence_parallel"]
        if communicates or not (torch.is_grad_enabled() and weight.requires_grad):
            parent: Any = super()
            return parent._forward_impl(input, weight, bias=bias, **options)
        result = gpu_linear(input, weight)
        return result if bias is None else result + bias


class GpuColumnParallelLinear(_GpuLinear, ColumnParallelLinear):
    pass


class GpuRowParallelLinear(_GpuLinear, RowParallelLinear):
    pass


class GpuRouter(Router):
    """A router that skips a frozen weight's gradient, and widens no operand in its forward pass."""

    def gating(self, input: Tensor) -> Tensor:
        if self.bias is not None:
            return super().gating(input)
        dtypes = {"fp64": torch.float64, "fp32": torch.float32, None: input.dtype}
        rows, dtype = input.flatten(0, -2), dtypes[self.config.moe_router_dtype]
        return _Gating.apply(rows, self.weight, dtype).unflatten(0, input.shape[:-1])


class _Gating(torch.autograd.Function):
    """A router's product. Both passes are in the router's type, as in Megatron."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return widened_product(rows, weight, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows, weight), (for_rows, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        of_rows = gradient @ weight.to(gradient.dtype) if for_rows else None
        return of_rows, gradient.T @ rows.to(gradient.dtype) if for_weight else None, None


class GpuMLP(MLP):
    """An MLP whose SwiGLU is one kernel."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if self.config.activation_func is not F.silu:
            return super().forward(hidden_states, *args, **kwargs)
        gate_up, bias = self.linear_fc1(hidden_states)
        rows = (gate_up if bias is None else gate_up + bias).flatten(0, -2)
        return self.linear_fc2(swiglu(rows, None).unflatten(0, gate_up.shape[:-1]))


class GpuSharedExperts(SharedExpertMLP, GpuMLP):
    pass


class GpuSelfAttention(SelfAttention):
    """Self-attention in which one kernel splits, normalises and rotates the heads."""

    def _has_fused_heads(self) -> bool:
        config = self.config
        return (
            config.num_query_groups >= config.tensor_model_parallel_size
            and isinstance(self.q_layernorm, RMSNorm | None)
            and not (self.core_attention.clip or self.checkpoint_core_attention)
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self._has_fused_heads():
            return super().forward(hidden_states, *args, **kwargs)
        config, metadata = self.config, kwargs["packed_seq_params"]
        stack = self.linear_qkv(hidden_states)[0].squeeze(1)
        groups = config.num_query_groups // config.tensor_model_parallel_size
        gains = None, None
        if self.q_layernorm is not None:
            gains = self.q_layernorm.weight, self.k_layernorm.weight
        heads = normed_and_rotated(
            stack.unflatten(1, (groups, -1, config.kv_channels)),
            gains,
            metadata.rotation if metadata.rotation[0].shape[-1] else (None, None),
            config.layernorm_epsilon,
            config.layernorm_zero_centered_gamma,
        )
        return self.linear_proj(self.core_attention.attend(*heads, metadata))
