"""Build Megatron's GPTModel for one rank."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import (
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch import Tensor

from nemo_rl_moe.mcore import compat
from nemo_rl_moe.mcore.latent import LatentAttention
from nemo_rl_moe.mcore.modules import Modules, modules_for
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import is_moe_layer
from nemo_rl_moe.moe.experts import RaggedExperts


class HeadlessGPT(GPTModel):
    """Stops before the output layer, which the caller applies only to the tokens that need logits."""

    def _postprocess(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def moe_spec(config: Any) -> Any:
    modules = modules_for(config)
    experts = (
        compat.mlp_spec(RaggedExperts)
        if config.moe_grouped_gemm
        else compat.mlp_spec(SequentialMLP, _mlp(modules))
    )
    shared = compat.mlp_spec(SharedExpertMLP, _mlp(modules))
    return compat.mlp_spec(
        modules.moe_layer,
        MoESubmodules(experts=experts, shared_experts=shared, router=modules.router),
    )


def build_gpt(config: Any, model: Model, max_length: int) -> Any:
    modules = modules_for(config)
    compat.mend()
    first, tp = get_transformer_layer_offset(config), config.tensor_model_parallel_size
    layers = range(first, first + get_num_layers_to_build(config))
    specs = [_layer_spec(config, model, is_moe_layer(config, layer)) for layer in layers]
    return HeadlessGPT(
        config,
        TransformerBlockSubmodules(layer_specs=specs, layer_norm=modules.norm),
        vocab_size=-(-model.vocab_size // tp) * tp,
        max_sequence_length=max_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tied_embeddings,
        position_embedding_type="none",  # the attention core turns queries and keys by the plan's positions
    )


def _layer_spec(config: Any, model: Model, sparse: bool) -> Any:
    modules = modules_for(config)
    head_norm = modules.norm if config.qk_layernorm else None
    attention = ModuleSpec(
        module=modules.self_attention,
        params={"attn_mask_type": AttnMaskType.causal},
        submodules=SelfAttentionSubmodules(
            linear_qkv=modules.column_linear,
            core_attention=modules.core_attention,
            linear_proj=modules.row_linear,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        ),
    )

    def residual_adder(*_: Any) -> Callable[..., Tensor]:
        return lambda output, residual, _dropout: torch.add(
            residual, output[0], alpha=model.residual_scale
        )

    submodules = TransformerLayerSubmodules(
        input_layernorm=modules.norm,
        self_attention=LatentAttention if config.multi_latent_attention else attention,
        self_attn_bda=residual_adder,
        pre_mlp_layernorm=modules.norm,
        mlp=moe_spec(config) if sparse else compat.mlp_spec(MLP, _mlp(modules)),
        mlp_bda=residual_adder,
    )
    return ModuleSpec(module=modules.layer, submodules=submodules)


def _mlp(modules: Modules) -> Any:
    return MLPSubmodules(linear_fc1=modules.column_linear, linear_fc2=modules.row_linear)
