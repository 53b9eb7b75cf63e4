"""Build Megatron's GPTModel for one rank."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, assert_never

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import (
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch import Tensor

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.mcore import compat
from nemo_rl_moe.mcore.attention import GatedSelfAttention
from nemo_rl_moe.mcore.block_sparse import BlockIndexer, BlockSparseAttention
from nemo_rl_moe.mcore.compressed import CompressedSelfAttention
from nemo_rl_moe.mcore.latent import LatentAttention
from nemo_rl_moe.mcore.modules import Modules, modules_for
from nemo_rl_moe.mcore.ngrams import NgramLayer
from nemo_rl_moe.mcore.norms import AllKeysNorm, AllQueriesNorm
from nemo_rl_moe.mcore.parameters import ReplicatedLinear, local_parameter, replicated_parameter
from nemo_rl_moe.mcore.recurrent import GatedDeltaNetMixer, Mamba2Mixer
from nemo_rl_moe.mcore.sandwich import (
    NormedSelfAttention,
    PerLayerEmbedding,
    SandwichLayer,
    SandwichMoELayer,
    ScaledRouter,
)
from nemo_rl_moe.mcore.shards import modules_of
from nemo_rl_moe.mcore.sinkhorn_streams import SinkhornConnection, SinkhornMerge
from nemo_rl_moe.mcore.streams import GatedConnection, GatedMerge, StreamsLayer
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import (
    CompressedAttention,
    GatedDeltaNet,
    GroupedQueryAttention,
    Mamba2,
    Mixer,
    MultiLatentAttention,
)
from nemo_rl_moe.models.mlps import DenseMLP, FeedForward, MixtureOfExperts
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.sandwich import NormedAttention
from nemo_rl_moe.models.streams import GatedStreams, SinkhornStreams, Streams
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.moe.experts import RaggedExperts


class HeadlessGPT(GPTModel):
    """A GPTModel that stops before the output layer, so logits are computed only where needed."""

    described_layers: dict[int, LayerSpec]  # this rank's, by their index in the whole model

    def _postprocess(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def build_gpt(config: Any, model: Model, max_length: int) -> Any:
    """Build this rank's layers of `model`, with uninitialised weights."""
    modules = modules_for(config)
    compat.patch_megatron()
    fields = BackendFields.of(vars(config))
    first = get_transformer_layer_offset(config)
    indices = range(first, first + get_num_layers_to_build(config))
    layers = {index: model.options.layer(fields, index) for index in indices}
    specs = [_layer_spec(layer, model, modules, config) for layer in layers.values()]
    tp = config.tensor_model_parallel_size
    streams = model.options.streams
    final_norm = IdentityOp if streams and not streams.has_norms else modules.norm
    gpt = HeadlessGPT(
        config,
        TransformerBlockSubmodules(layer_specs=specs, layer_norm=final_norm),
        vocab_size=math.ceil(model.vocab_size / tp) * tp,
        max_sequence_length=max_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.head_is_embedding,
        # The attention core rotates queries and keys, by the positions in its AttentionPlan.
        position_embedding_type="none",
    )
    gpt.described_layers = layers
    for built, layer in zip(gpt.decoder.layers, layers.values(), strict=True):
        _add_extras(built, layer, model, config, max_length)
        _freeze(built, layer)
    for index, built in zip(layers, gpt.decoder.layers, strict=True):
        if isinstance(built, SandwichLayer):
            built.carried_in = model.options.carried(fields, index)
            built.carried_out = list(model.options.carried(fields, index + 1))
    if model.per_layer_inputs and gpt.pre_process:
        gpt.per_layer_embedding = PerLayerEmbedding(config, model.per_layer_inputs)
    if streams and gpt.post_process:
        merge = gpt.decoder.stream_merge = _stream_modules(streams)[1](config, streams)
        gpt.decoder.final_layernorm.register_forward_pre_hook(lambda _, inputs: merge(*inputs))
    return gpt


def build_layer(config: Any, model: Model, layer: LayerSpec, index: int, max_length: int) -> Any:
    """Build a layer outside the decoder. `index` counts on from the whole model's layers."""
    spec = _layer_spec(layer, model, modules_for(config), config)
    number = index + 1 - get_transformer_layer_offset(config)  # Megatron adds the offset again
    latent, config.moe_latent_size = config.moe_latent_size, None  # see `_add_extras`
    built = build_module(spec, config=config, layer_number=number)
    config.moe_latent_size = latent
    _add_extras(built, layer, model, config, max_length)
    _freeze(built, layer)
    return built


def _stream_modules(streams: Streams) -> tuple[Any, Any]:
    """Return the classes of a block's hyper-connection and of the final merge."""
    match streams:
        case GatedStreams():
            return GatedConnection, GatedMerge
        case SinkhornStreams():
            return SinkhornConnection, SinkhornMerge
        case _:
            assert_never(streams)


def _layer_spec(layer: LayerSpec, model: Model, modules: Modules, config: Any) -> Any:
    def residual_adder(*_: Any) -> Callable[..., Tensor]:
        return lambda output, residual, _dropout: torch.add(
            residual, output[0], alpha=model.residual_scale
        )

    if layer.sandwich:
        modules = dataclasses.replace(modules, moe_layer=SandwichMoELayer, router=ScaledRouter)
    parts: dict[str, Any] = {}  # Megatron passes the input through a part that is left out
    norm = modules.norm if layer.has_norms else IdentityOp
    if layer.mixer:
        parts |= {"input_layernorm": norm, "self_attn_bda": residual_adder}
        parts["self_attention"] = _mixer_spec(layer.mixer, modules)
    if layer.mlp:
        parts |= {"pre_mlp_layernorm": norm, "mlp_bda": residual_adder}
        parts["mlp"] = _mlp_spec(layer.mlp, modules, config)
    if layer.sandwich:
        if layer.is_moe:
            parts["pre_mlp_layernorm"] = IdentityOp  # the block has a norm for each of its parts
        submodules = TransformerLayerSubmodules(**parts)
        return ModuleSpec(module=SandwichLayer, params={"spec": layer}, submodules=submodules)
    kind = StreamsLayer if layer.streams else modules.layer
    return ModuleSpec(module=kind, submodules=TransformerLayerSubmodules(**parts))


def _mixer_spec(mixer: Mixer, modules: Modules) -> Any:
    match mixer:
        case NormedAttention():
            return ModuleSpec(module=NormedSelfAttention, params={"spec": mixer})
        case GroupedQueryAttention():
            norms = [modules.norm if mixer.qk_norm else None] * 2
            if mixer.norms_all_heads:
                norms = [AllQueriesNorm, AllKeysNorm]
            dense = GatedSelfAttention if mixer.gated else modules.self_attention
            return ModuleSpec(
                module=BlockSparseAttention if mixer.choice else dense,
                params={"attn_mask_type": AttnMaskType.causal},
                submodules=SelfAttentionSubmodules(
                    linear_qkv=modules.column_linear,
                    core_attention=modules.core_attention,
                    linear_proj=modules.row_linear,
                    q_layernorm=norms[0],
                    k_layernorm=norms[1],
                ),
            )
        case MultiLatentAttention():
            return ModuleSpec(module=LatentAttention, params={"spec": mixer})
        case CompressedAttention():
            return ModuleSpec(module=CompressedSelfAttention, params={"spec": mixer})
        case GatedDeltaNet():
            return ModuleSpec(module=GatedDeltaNetMixer, params={"spec": mixer})
        case Mamba2():
            return ModuleSpec(module=Mamba2Mixer, params={"spec": mixer})
        case _:
            assert_never(mixer)


def _mlp_spec(mlp: FeedForward, modules: Modules, config: Any) -> Any:
    match mlp:
        case DenseMLP():
            return compat.mlp_spec(modules.mlp, _mlp(modules))
        case MixtureOfExperts():
            return _moe_spec(mlp, modules, config)
        case _:
            assert_never(mlp)


def _moe_spec(mlp: MixtureOfExperts, modules: Modules, config: Any) -> Any:
    kind: Any = RaggedExperts if config.moe_grouped_gemm else SequentialMLP
    experts = compat.mlp_spec(
        _latent_experts(kind, mlp.latent_width) if mlp.latent_width else kind,
        None if config.moe_grouped_gemm else _mlp(modules),
    )
    shared = compat.mlp_spec(modules.shared_experts, _mlp(modules))
    return compat.mlp_spec(
        modules.moe_layer,
        MoESubmodules(experts=experts, shared_experts=shared, router=modules.router),
    )


@functools.cache
def _latent_experts(experts: Any, width: int) -> Any:
    """Subclass `experts` for latent MoE, where their hidden size is `width`, not the model's."""

    class LatentExperts(experts):
        def __init__(self, count: int, config: Any, **more: Any) -> None:
            narrow = copy.copy(config)
            narrow.hidden_size = width
            super().__init__(count, narrow, **more)

    return LatentExperts


def _mlp(modules: Modules) -> Any:
    return MLPSubmodules(linear_fc1=modules.column_linear, linear_fc2=modules.row_linear)


def _add_extras(
    layer: Any, spec: LayerSpec, model: Model, config: Any, longest_sequence: int
) -> None:
    """Add to a built layer what its `LayerSpec` has but Megatron's config cannot ask for.

    Megatron's `add_bias_linear` applies to all projections or none, and refuses ETP. Its latent
    projections need Transformer Engine.
    """
    if streams := spec.streams:
        connection = _stream_modules(streams)[0]
        layer.attention_connection = connection(config, streams)
        layer.mlp_connection = connection(config, streams)
    if spec.ngrams:
        layer.ngrams = NgramLayer(config, layer.layer_number, spec.ngrams)
    if isinstance(mixer := spec.mixer, GroupedQueryAttention):
        core = layer.self_attention.core_attention
        core.window, core.clip = mixer.window_within(longest_sequence), mixer.clip
        if mixer.choice:
            indexer = BlockIndexer(config, layer.layer_number, mixer.choice, model)
            layer.self_attention.indexer = indexer
        if mixer.sinks:
            core.sinks = local_parameter(config, mixer.heads // config.tensor_model_parallel_size)
    if isinstance(mlp := spec.mlp, MixtureOfExperts):
        if mlp.bias:
            layer.mlp.router.bias = replicated_parameter(config, mlp.experts)
        if mlp.table:
            router = layer.mlp.router
            router.register_buffer("table", router.weight.new_zeros(mlp.table, dtype=torch.long))
        if mlp.latent_width:
            config.moe_latent_size = mlp.latent_width  # then Megatron's layer calls these two
            layer.mlp.fc1_latent_proj = ReplicatedLinear(spec.hidden, mlp.latent_width, config)
            layer.mlp.fc2_latent_proj = ReplicatedLinear(mlp.latent_width, spec.hidden, config)
    for linear in spec.linears:
        for module, _ in modules_of(layer, linear) if linear.bias else ():
            if module.bias is None:
                _add_bias(module, linear, config)


def _freeze(layer: Any, spec: LayerSpec) -> None:
    """Keep the weights that get no gradient out of the optimizer, which would decay them."""
    for tensor in spec.replicated:
        if tensor.role == "frozen":
            layer.get_parameter(tensor.name).requires_grad_(False)
    for linear in spec.linears:
        if linear.frozen:
            layer.get_submodule(linear.name).requires_grad_(False)


def _add_bias(module: Any, linear: Linear, config: Any) -> None:
    sees_some_tokens = linear.split == "in" and not linear.experts
    make = replicated_parameter if sees_some_tokens else local_parameter
    module.bias = make(config, *module.weight.shape[:-1])
    # An expert's output is weighted before its second projection, so the caller adds that bias.
    module.skip_bias_add = bool(linear.experts) and linear.split == "in"
    if module.skip_bias_add and config.expert_tensor_parallel_size > 1:
        module.register_forward_hook(_divide_bias_by_etp)


def _divide_bias_by_etp(
    _module: Any, _inputs: Any, output: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Divide an expert's output bias by the ETP size, since the ranks' outputs are summed."""
    group = parallel_state.get_expert_tensor_parallel_group()
    bias = tensor_parallel.copy_to_tensor_model_parallel_region(output[1], group)
    return output[0], bias / group.size()
