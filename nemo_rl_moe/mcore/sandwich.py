"""Gemma 4's modules: its layer, attention, MoE block and per-layer embeddings.

`models.sandwich` describes them, and what is carried between the layers.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.modules import modules_for
from nemo_rl_moe.mcore.parameters import ReplicatedLinear, replicated_parameter
from nemo_rl_moe.mcore.router import Router
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mlps import DenseMLP
from nemo_rl_moe.models.sandwich import PER_LAYER_INPUTS, NormedAttention, PerLayerInputs
from nemo_rl_moe.moe.recomputation import recomputed


def _norm(config: Any, width: int = 0) -> nn.Module:
    return modules_for(config).norm(config, width or config.hidden_size, config.layernorm_epsilon)


def _normalised(values: Tensor, config: Any) -> Tensor:
    """RMSNorm without a weight."""
    return F.rms_norm(values, values.shape[-1:], eps=config.layernorm_epsilon)


def _add_normalised(norm: nn.Module) -> Callable[..., Any]:
    """Build what Megatron takes as a bias-dropout-add, here with a norm on the block's output."""
    return lambda *_: lambda output, residual, _dropout: residual + norm(output[0])


class SandwichLayer(TransformerLayer):
    """Megatron's layer with a norm after each block. It unpacks and packs what is carried."""

    layer_scalar: Tensor
    # `mcore.build` sets these: the width of each thing that is carried in, and what goes on.
    carried_in: dict[str, int]
    carried_out: list[str]

    def __init__(self, config: Any, *args: Any, spec: LayerSpec, **kwargs: Any) -> None:
        if isinstance(spec.mlp, DenseMLP) and spec.mlp.width != config.ffn_hidden_size:
            config = copy.copy(config)
            config.ffn_hidden_size = spec.mlp.width
        super().__init__(config, *args, **kwargs)
        assert spec.sandwich is not None
        self.post_attention_layernorm, self.post_mlp_layernorm = _norm(config), _norm(config)
        self.self_attn_bda = _add_normalised(self.post_attention_layernorm)
        self.mlp_bda = _add_normalised(self.post_mlp_layernorm)
        # Megatron's switches autograd on there, which would record these norms in every pass.
        self.bias_dropout_add_exec_handler = contextlib.nullcontext
        self.register_buffer("layer_scalar", torch.empty(1, dtype=config.params_dtype))
        self.input_width = spec.sandwich.inputs.width if spec.sandwich.inputs else 0
        if self.input_width:
            self.per_layer_input_gate = ReplicatedLinear(spec.hidden, self.input_width, config)
            self.per_layer_projection = ReplicatedLinear(self.input_width, spec.hidden, config)
            self.post_per_layer_input_norm = _norm(config)

    def forward(
        self, hidden_states: Tensor, *, packed_seq_params: AttentionMetadata, **kwargs: Any
    ) -> tuple[Tensor, None]:
        hidden, carried = hidden_states, {}
        if self.carried_in:
            hidden, *parts = hidden.split([self.config.hidden_size, *self.carried_in.values()], 2)
            hidden, carried = hidden.contiguous(), dict(zip(self.carried_in, parts, strict=True))
        rotation = packed_seq_params.rotations[self.self_attention.spec.kind]
        metadata = dataclasses.replace(packed_seq_params, rotation=rotation, carried=carried)
        hidden, _ = super().forward(hidden, packed_seq_params=metadata, **kwargs)
        if width := self.input_width:
            inputs = carried[PER_LAYER_INPUTS]
            own, carried[PER_LAYER_INPUTS] = inputs.split([width, inputs.shape[2] - width], 2)
            gate = self.config.activation_func(self.per_layer_input_gate(hidden)[0])
            # A copy, as the backward pass would keep all that a view is part of.
            update = self.per_layer_projection(gate * own.contiguous())[0]
            hidden = hidden + self.post_per_layer_input_norm(update)
        hidden = hidden * self.layer_scalar
        if self.carried_out:
            hidden = torch.cat([hidden, *(carried[name] for name in self.carried_out)], dim=2)
        return hidden, None


class NormedSelfAttention(nn.Module):
    """Attention with a head width of its own, and a norm on each query, key and value head.

    What it lends are this TP rank's keys, before RoPE, and values. Under sequence parallelism they
    have more tokens than the residual stream, and are reshaped to its rows.
    """

    def __init__(self, config: Any, layer_number: int, spec: NormedAttention, **_: Any) -> None:
        super().__init__()
        self.config, self.spec, modules = config, spec, modules_for(config)
        hidden, width = config.hidden_size, spec.head_width
        shared = {"config": config, "init_method": config.init_method, "skip_bias_add": True}
        stacked = spec.heads + (len(spec.projections) - 1) * spec.kv_heads
        self.linear_qkv = modules.column_linear(hidden, stacked * width, bias=False, **shared)
        self.q_layernorm = _norm(config, width)
        if not spec.borrows:
            self.k_layernorm = _norm(config, width)
        self.core_attention = modules.core_attention(config, layer_number)
        self.linear_proj = modules.row_linear(
            spec.heads * width, hidden, bias=False, input_is_parallel=True, **shared
        )
        self.recomputes = (
            config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
        )

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any
    ) -> tuple[Tensor, None]:
        spec, carried, stack = self.spec, packed_seq_params.carried, self.linear_qkv(hidden)[0]
        if spec.borrows:
            query = stack.unflatten(2, (-1, spec.head_width))
            pairs = carried[spec.kind].reshape(len(query), 1, -1, 2, spec.head_width)
            key, value = (each.contiguous() for each in pairs.unbind(3))
        else:
            query, key, value = self._heads(stack)
            key, value = self.k_layernorm(key), _normalised(value, self.config)
        if spec.lends:
            carried[spec.kind] = torch.stack([key, value], dim=3).view(len(hidden), 1, -1)
        bare = dataclasses.replace(packed_seq_params, carried={})  # a recomputation keeps this

        def attend(*heads: Tensor) -> Tensor:
            return self.core_attention(*heads, None, packed_seq_params=bare)

        query = self.q_layernorm(query)
        return self.linear_proj(recomputed(attend, query, key, value, when=self.recomputes))

    def _heads(self, stack: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the projection into this rank's query, key and value heads."""
        spec = self.spec
        copies = max(self.config.tensor_model_parallel_size // spec.kv_heads, 1)
        group, share = divmod(parallel_state.get_tensor_model_parallel_rank(), copies)
        if copies > 1:  # this many TP ranks share one KV group
            stack = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(stack)
            stack = stack.chunk(spec.kv_heads, dim=2)[group].contiguous()
        repeats = spec.heads // spec.kv_heads
        groups = stack.unflatten(2, (-1, repeats + len(spec.projections) - 1, spec.head_width))
        query = groups[:, :, :, :repeats].flatten(2, 3).chunk(copies, dim=2)[share]
        return query, groups[:, :, :, repeats], groups[:, :, :, -1]


class ScaledRouter(Router):
    """A router that normalises and scales its input, and scales each expert's weight."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scale = replicated_parameter(self.config, self.config.hidden_size)
        self.per_expert_scale = replicated_parameter(self.config, self.config.num_moe_experts)

    def gating(self, input: Tensor) -> Tensor:
        scaled = _normalised(input, self.config) * self.scale
        return super().gating(scaled * self.config.hidden_size**-0.5)

    def routing(self, logits: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        probs, routed = super().routing(logits, **more)
        # Gathered from a row for each token, so that the gradient is a plain sum, without atomics.
        scales = self.per_expert_scale.to(probs.dtype).expand(len(probs), -1)
        return probs * (scales.gather(1, routed) if self.is_compact else scales), routed


class SandwichMoELayer(MoELayer):
    """An MoE layer whose routed and shared experts each lie between two norms of their own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        self.pre_shared_layernorm, self.post_shared_layernorm = _norm(config), _norm(config)
        self.pre_experts_layernorm, self.post_experts_layernorm = _norm(config), _norm(config)

    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor:
        output = super().shared_experts_compute(self.pre_shared_layernorm(hidden_states))
        return self.post_shared_layernorm(output)

    def preprocess(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().preprocess(self.pre_experts_layernorm(hidden_states), *args, **kwargs)

    def postprocess(self, output: Tensor, shared_expert_output: Tensor) -> Tensor:
        return self.post_experts_layernorm(super().postprocess(output, None)) + shared_expert_output


class PerLayerEmbedding(nn.Module):
    """Computes every layer's input on the first pipeline stage. TP splits its table's rows."""

    def __init__(self, config: Any, spec: PerLayerInputs) -> None:
        super().__init__()
        (rows, columns), tp = spec.table_shape, config.tensor_model_parallel_size
        self.width = spec.width
        self.table = tensor_parallel.VocabParallelEmbedding(
            math.ceil(rows / tp) * tp,
            columns,
            init_method=config.init_method,
            reduce_scatter_embeddings=config.sequence_parallel,
            config=config,
        )
        self.projection = ReplicatedLinear(config.hidden_size, columns, config)
        self.norm = _norm(config, spec.width)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Return the tokens' scaled embeddings, [token, 1, hidden], with the inputs beside them."""
        by_layer = len(embedded), 1, -1, self.width
        projected = self.projection(embedded)[0] * embedded.shape[2] ** -0.5
        looked_up = self.table(tokens).reshape(by_layer) * self.width**0.5
        inputs = (self.norm(projected.view(by_layer)) + looked_up) * 2**-0.5
        return torch.cat([embedded, inputs.flatten(2)], dim=2)
