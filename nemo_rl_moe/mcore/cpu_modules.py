"""CPU subclasses of a layer's modules, which use our C kernels.

During generation each module makes as few calls as it can: reading the weights evicts every CPU
cache, after which a few torch calls cost more than their arithmetic. The fused kernels have no
backward pass, so at other times each `forward` is its parent's.
tests/distributed/test_cpu_kernels.py compares every class with its parent.
"""

from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from nemo_rl_moe.cpu import kernels, ops, products
from nemo_rl_moe.mcore.attention import AttentionMetadata, CoreAttention
from nemo_rl_moe.mcore.moe import OverlappingMoELayer
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.router import Router
from nemo_rl_moe.moe.dispatchers import LocalDispatcher
from nemo_rl_moe.moe.grouped import dense_product


class FastGeneration:
    """A module with a fast path for generation, which `PolicyModel.generating` switches on."""

    config: Any
    fast = False
    # The members that the fast path reads, cached because nn.Module's attribute lookup is slow.
    parts: tuple[Any, ...] = ()

    def set_generating(self, generating: bool) -> None:
        self.fast = generating and self.has_fast_path()
        self.parts = self.look_up_parts() if self.fast else ()

    def has_fast_path(self) -> bool:
        return True

    def look_up_parts(self) -> tuple[Any, ...]:
        return ()


def _fast_call(module: nn.Module) -> Callable[..., Any]:
    """Return the cheapest way to call a module: its `forward`, unless it has hooks to run."""
    return module if module._forward_hooks or module._forward_pre_hooks else module.forward


def _no_tensor_parallelism(config: Any) -> bool:
    return config.tensor_model_parallel_size == config.expert_tensor_parallel_size == 1


class CpuRMSNorm(FastGeneration, RMSNorm):
    def has_fast_path(self) -> bool:
        return not self.zero_centred

    def look_up_parts(self) -> tuple[Any, ...]:
        return self.weight, self.eps

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.fast:
            return super().forward(hidden)
        return ops.rms_norm(hidden, *self.parts)


class CpuCoreAttention(FastGeneration, CoreAttention):
    def rotated(self, heads: Tensor, metadata: AttentionMetadata) -> Tensor:
        if not self.fast or 2 * metadata.rotation[0].shape[-1] != heads.shape[-1]:
            return super().rotated(heads, metadata)
        return ops.rotate(heads, *metadata.rotation)


class _CpuLinear(FastGeneration, nn.Module):
    """The code that the column-parallel and row-parallel CPU layers share."""

    weight: Tensor
    bias: Tensor | None

    def has_fast_path(self) -> bool:
        """Whether a kernel fits: TP is off, and any bias is added here, without an adapter."""
        is_plain = self.bias is None or not (hasattr(self, "adapter") or self.skip_bias_add)
        return _no_tensor_parallelism(self.config) and is_plain

    def set_generating(self, generating: bool) -> None:
        super().set_generating(generating)
        adapter = getattr(self, "adapter", None)
        if adapter is not None:
            adapter.fused = self.fast

    def look_up_parts(self) -> tuple[Any, ...]:
        adapter, lora = getattr(self, "adapter", None), None
        if adapter is not None and adapter.enabled:
            lora = adapter.lora_A, adapter.lora_B, adapter.scale
        return self.weight, self.bias, lora

    def forward(self, input_: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Any]:
        """Apply the layer. A tied output layer is passed the embedding as `weight`."""
        if not self.fast:
            return super().forward(input_) if weight is None else super().forward(input_, weight)
        own, bias, lora = self.parts
        if lora:
            return ops.adapted_linear(input_, own, *lora), None
        result = ops.linear(input_, own if weight is None else weight)
        return result if bias is None else result.add_(bias), None

    def _forward_impl(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        """Compute the GEMM inside Megatron's `forward` with our kernels, in training too.

        A GEMM with TP communication stays Megatron's, as on a GPU, unless torch's is very slow.
        """
        communicates = options["allreduce_dgrad"] or options["sequence_parallel"]
        if communicates and not kernels.needs_widening(input):
            parent: Any = super()
            return parent._forward_impl(input, weight, bias=bias, **options)
        group = options["tp_group"]
        if options["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
        elif options["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group)
        result = dense_product(input, weight)
        return result if bias is None else result + bias


class CpuColumnParallelLinear(_CpuLinear, ColumnParallelLinear):
    pass


class CpuRowParallelLinear(_CpuLinear, RowParallelLinear):
    pass


class CpuRouter(FastGeneration, Router):
    def has_fast_path(self) -> bool:
        return self.config.moe_router_dtype != "fp64" and self.bias is None

    def look_up_parts(self) -> tuple[Any, ...]:
        return (self.weight,)

    def gating(self, input: Tensor) -> Tensor:
        dtype = self.config.moe_router_dtype
        if self.fast:
            return ops.linear(input, self.parts[0], in_float32=dtype == "fp32")
        if dtype is None and kernels.needs_widening(input):
            logits = dense_product(input, self.weight)
            return logits if self.bias is None else logits + self.bias
        return super().gating(input)


class CpuMoELayer(FastGeneration, OverlappingMoELayer):
    def has_fast_path(self) -> bool:
        """Whether the kernel fits: all experts are local, plain SwiGLU and without adapters."""
        return (
            type(self.token_dispatcher) is LocalDispatcher
            and self.experts.is_swiglu
            and not self.config.moe_latent_size
            and not self.config.moe_shard_expert_weights
            and not self.config.moe_expert_precision
            and len(list(self.experts.parameters())) == 2
        )

    def look_up_parts(self) -> tuple[Any, ...]:
        weights = self.experts.linear_fc1.weight, self.experts.linear_fc2.weight
        return self.router, weights, self.shared_experts

    def _prefers_torch(self, tokens: int) -> bool:
        """Whether an expert of average load is large enough for torch's GEMM to beat ours."""
        fc1 = self.parts[1][0]
        return products.torch_takes(tokens * self.config.moe_router_topk // fc1.shape[0], fc1)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast or self._prefers_torch(hidden_states.shape[0]):
            return super().forward(hidden_states, *args, **kwargs)
        router, weights, shared = self.parts
        probs, chosen = router.top_k(router.gating(hidden_states[:, 0]))
        result = ops.experts(hidden_states, chosen, probs.float(), *weights)
        return result if shared is None else result + shared(hidden_states), None


class CpuSelfAttention(FastGeneration, SelfAttention):
    """Self-attention whose fast path skips Megatron's slow checks for features we never use."""

    def has_fast_path(self) -> bool:
        return _no_tensor_parallelism(self.config)

    def look_up_parts(self) -> tuple[Any, ...]:
        norms = None
        if self.config.qk_layernorm:
            norms = _fast_call(self.q_layernorm), _fast_call(self.k_layernorm)
        return (
            _fast_call(self.linear_qkv),
            norms,
            _fast_call(self.core_attention),
            _fast_call(self.linear_proj),
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast:
            return super().forward(hidden_states, *args, **kwargs)
        linear_qkv, norms, core_attention, linear_proj = self.parts
        tokens, width = hidden_states.shape[0], self.config.kv_channels
        # Each group holds its query heads, then its key head, then its value head.
        qkv = linear_qkv(hidden_states)[0].view(tokens, 1, self.config.num_query_groups, -1, width)
        query = qkv[:, :, :, :-2].reshape(tokens, 1, -1, width)
        key, value = qkv.select(3, -2), qkv.select(3, -1)
        if norms:
            query, key = norms[0](query), norms[1](key)
        metadata = kwargs["packed_seq_params"]
        return linear_proj(core_attention(query, key, value, None, packed_seq_params=metadata))


class CpuTransformerLayer(FastGeneration, TransformerLayer):
    """A layer whose fast path skips Megatron's slow checks for features that we never use."""

    def has_fast_path(self) -> bool:
        return _no_tensor_parallelism(self.config)

    def look_up_parts(self) -> tuple[Any, ...]:
        modules = self.input_layernorm, self.self_attention, self.pre_mlp_layernorm, self.mlp
        mode = self.training, self.config.bias_dropout_fusion
        return *map(_fast_call, modules), self.self_attn_bda(*mode), self.mlp_bda(*mode)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not self.fast:
            return super().forward(hidden_states, *args, **kwargs)
        input_norm, attention, mlp_norm, mlp, add_attention, add_mlp = self.parts
        metadata, dropout = kwargs["packed_seq_params"], self.hidden_dropout
        output = attention(
            input_norm(hidden_states), attention_mask=None, packed_seq_params=metadata
        )
        hidden = add_attention(output, hidden_states, dropout)
        return add_mlp(mlp(mlp_norm(hidden)), hidden, dropout), None
