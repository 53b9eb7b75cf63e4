"""Subclasses of a layer's modules that use our C kernels, for a CPU in float32.

While the engine generates, each does its step in as few calls as it can: reading the weights
leaves every cache cold, so a handful of torch calls costs more than its arithmetic. Those kernels
have no backward pass, so at other times each `forward` is its parent's.
tests/distributed/test_cpu_kernels.py holds every class to its parent.
"""

import logging
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from nemo_rl_moe.cpu import ops
from nemo_rl_moe.mcore.attention import AttentionPlan, CoreAttention, RMSNorm
from nemo_rl_moe.mcore.router import Router
from nemo_rl_moe.moe.dispatchers import LocalDispatcher
from nemo_rl_moe.moe.grouped import dense_product

# megatron-core 0.16 warns of any subclass of MoELayer, and then builds it on the default process
# groups, which are the ones that we use.
logging.getLogger(TransformerLayer.__module__).addFilter(
    lambda record: not str(record.msg).startswith("Unknown MLP type")
)


class FastGeneration(nn.Module):
    """A module with a fast path for generation, which `Network.generating` switches on and off."""

    fast = False

    def set_generating(self, generating: bool) -> None:
        self.fast = generating and self.has_fast_path()

    def has_fast_path(self) -> bool:
        return True


def _no_tensor_parallelism(config: Any) -> bool:
    return config.tensor_model_parallel_size == config.expert_tensor_parallel_size == 1


class CpuRMSNorm(FastGeneration, RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        if not self.fast:
            return super().forward(hidden)
        return ops.rms_norm(hidden, self.weight, self.eps)


class CpuCoreAttention(FastGeneration, CoreAttention):
    def rotated(self, heads: Tensor, plan: AttentionPlan) -> Tensor:
        if not self.fast:
            return super().rotated(heads, plan)
        return ops.rotate(heads, *plan.rotation)


class _CpuLinear(FastGeneration):
    """What the column- and the row-parallel layer share."""

    config: Any
    weight: Tensor
    bias: Tensor | None
    fused_adapter: tuple[Tensor, Tensor, float] | None = None  # LoRA's A, B and scale

    def has_fast_path(self) -> bool:
        """No kernel communicates, and none adds both a bias and an adapter."""
        has_both = self.bias is not None and hasattr(self, "adapter")
        return _no_tensor_parallelism(self.config) and not has_both

    def set_generating(self, generating: bool) -> None:
        super().set_generating(generating)
        adapter = getattr(self, "adapter", None)
        if adapter is not None:
            adapter.fused = self.fast and adapter.enabled
            factors = adapter.lora_A, adapter.lora_B, adapter.scale
            self.fused_adapter = factors if adapter.fused else None

    def forward(self, input_: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        if not self.fast:
            return super().forward(input_, **options)
        weight = options.get("weight")  # the embedding's, for an output layer that is tied to it
        if weight is None:
            weight = self.weight
        if self.fused_adapter:
            return ops.adapted_linear(input_, weight, *self.fused_adapter), None
        result, bias = ops.linear(input_, weight), self.bias
        return result if bias is None else result.add_(bias), None

    def _forward_impl(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        """The product in Megatron's `forward`, also in training, unless it has to communicate."""
        if options["allreduce_dgrad"] or options["sequence_parallel"]:
            parent: Any = super()
            return parent._forward_impl(input, weight, bias=bias, **options)
        result = dense_product(input, weight)
        return result if bias is None else result + bias


class CpuColumnParallelLinear(_CpuLinear, ColumnParallelLinear):
    pass


class CpuRowParallelLinear(_CpuLinear, RowParallelLinear):
    pass


class CpuRouter(FastGeneration, Router):
    def has_fast_path(self) -> bool:
        return self.config.moe_router_dtype != "fp64"

    def gating(self, input: Tensor) -> Tensor:
        if not self.fast:
            return super().gating(input)
        return ops.linear(input, self.weight)

    def choose(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 weights, both [token, top-k]."""
        config = self.config
        softmax_of_topk = (
            config.moe_router_score_function == "softmax"
            and not config.moe_router_pre_softmax
            and not config.moe_router_topk_scaling_factor
        )
        if self.fast and softmax_of_topk:
            logits, chosen = self.get_replay_topk(self.gating(hidden[:, 0]), config.moe_router_topk)
            return chosen, logits.softmax(1)
        probs, _ = self(hidden)
        return self.chosen, probs.float().gather(1, self.chosen)


class CpuMoELayer(FastGeneration, MoELayer):
    def has_fast_path(self) -> bool:
        """The kernel needs every expert on this rank, whole, in float32 and without adapters."""
        return (
            type(self.token_dispatcher) is LocalDispatcher
            and not self.config.moe_shard_expert_weights
            and not self.config.moe_expert_precision
            and len(list(self.experts.parameters())) == 2
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast:
            return super().forward(hidden_states, *args, **kwargs)
        layer: Any = self
        chosen, probs = layer.router.choose(hidden_states)
        experts, shared = layer.experts, layer.shared_experts
        fc1, fc2 = experts.linear_fc1.weight, experts.linear_fc2.weight
        result = ops.experts(hidden_states, chosen, probs, fc1, fc2)
        return result if shared is None else result + shared(hidden_states), None


class CpuSelfAttention(FastGeneration, SelfAttention):
    """Leaves out Megatron's checks for features that we never use, which slow decoding."""

    def has_fast_path(self) -> bool:
        return _no_tensor_parallelism(self.config)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast:
            return super().forward(hidden_states, *args, **kwargs)
        config, tokens = self.config, hidden_states.shape[0]
        qkv, _ = self.linear_qkv(hidden_states)
        # Each group holds its query heads, then its key head, then its value head.
        groups = qkv.view(tokens, 1, config.num_query_groups, -1, config.kv_channels)
        query = groups[:, :, :, :-2].reshape(tokens, 1, -1, config.kv_channels)
        key, value = groups.select(3, -2), groups.select(3, -1)
        if config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        plan = kwargs["packed_seq_params"]
        context = self.core_attention(query, key, value, None, packed_seq_params=plan)
        return self.linear_proj(context)


class CpuTransformerLayer(FastGeneration, TransformerLayer):
    """Leaves out Megatron's checks for features that we never use, which slow decoding."""

    def has_fast_path(self) -> bool:
        return _no_tensor_parallelism(self.config)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast:
            return super().forward(hidden_states, *args, **kwargs)
        hidden, plan = hidden_states, kwargs["packed_seq_params"]
        mode = self.training, self.config.bias_dropout_fusion
        output = self.self_attention(self.input_layernorm(hidden), attention_mask=None, packed_seq_params=plan)
        hidden = self.self_attn_bda(*mode)(output, hidden, self.hidden_dropout)
        output = self.mlp(self.pre_mlp_layernorm(hidden))
        return self.mlp_bda(*mode)(output, hidden, self.hidden_dropout), None
