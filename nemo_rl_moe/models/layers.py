"""The one description of a transformer layer: its mixer, its MLP, and their weights.

Building, loading, checkpoints, export, LoRA and `plan` all read a `LayerSpec`. A new kind of mixer
or MLP is a class that lists its weights, and a case in `mcore.build` that names its modules.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.mixers import (
    Attention,
    GroupedQueryAttention,
    KeyChoice,
    LatentChoice,
    Mixer,
    MultiLatentAttention,
    Recurrent,
)
from nemo_rl_moe.models.mlps import DenseMLP, FeedForward, MixtureOfExperts
from nemo_rl_moe.models.ngrams import NgramEmbedding
from nemo_rl_moe.models.sandwich import PER_LAYER_INPUTS, NormedAttention, Sandwich
from nemo_rl_moe.models.streams import Block, Streams
from nemo_rl_moe.models.weights import Linear, PerHead, Replicated, Table, Weight, norm

ATTENTION, RECURRENCE = "*", "M"


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm layer: a norm and the mixer, then a norm and the MLP, each with a residual."""

    hidden: int
    mixer: Mixer | None
    mlp: FeedForward | None
    streams: Streams | None = None  # hyper-connections, which replace the two residuals
    ngrams: NgramEmbedding | None = None  # which is added to the streams before the mixer
    sandwich: Sandwich | None = None  # set if each block's output is normalised too

    @property
    def is_moe(self) -> bool:
        return isinstance(self.mlp, MixtureOfExperts)

    @property
    def has_norms(self) -> bool:
        return not self.streams or self.streams.has_norms

    def _before(self, block: Block, name: str, hf_name: str) -> Iterator[Weight]:
        """The weights that prepare a block's input: any hyper-connection, and the named norm."""
        if self.streams:
            yield from self.streams.weights(self.hidden, block)
        if self.has_norms:
            yield norm(name, hf_name, self.hidden)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """The layer's weights, in the order of the forward pass."""
        weights = list(self.ngrams.weights(self.hidden)) if self.ngrams else []
        if self.mixer:
            weights += self._before("attention", "input_layernorm", "input_layernorm")
            weights += self.mixer.weights(self.hidden)
        if self.mlp and self.sandwich:
            weights += self.sandwich.weights(self.hidden, self.mlp)
        elif self.mlp:
            weights += self._before("mlp", "pre_mlp_layernorm", "post_attention_layernorm")
            weights += self.mlp.weights(self.hidden)
        return tuple(weights)

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Linear))

    @cached_property
    def replicated(self) -> tuple[Replicated, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Replicated))

    @cached_property
    def per_head(self) -> tuple[PerHead, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, PerHead))

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Table))


@dataclass(frozen=True)
class Options:
    """Architecture options of a family that Megatron's TransformerConfig cannot express."""

    windows: tuple[int, ...] = ()  # each layer's sliding window; empty if no layer has one
    out_bias: bool = False  # on attention's output
    norms_all_heads: bool = False
    clip_qkv: float | None = None
    sinks: bool = False
    # Each layer's attention, in a family whose layers differ in more than their windows.
    attention_of_layer: tuple[Attention, ...] = ()

    dense_widths: tuple[int, ...] = ()  # each layer's, if they can differ
    gelu: bool = False  # gated MLPs have GELU's tanh form in the place of SiLU
    mlp_bias: bool = False  # in dense layers
    moe_bias: bool = False
    fused_mlp_inputs: bool = False  # in dense layers and shared experts
    # With a limit, SwiGLU is g * sigmoid(alpha * g) * (u + offset), after clamping the gate g to at
    # most the limit and the up projection u to [-limit, limit].
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    swiglu_offset: float = 1.0
    hashed_tokens: tuple[int, ...] = ()  # by layer: the rows of a hash router's table, or 0
    latent_width: int = 0

    recurrent: Recurrent | None = None
    pattern: str = ""  # by layer: ATTENTION, RECURRENCE, or any other letter for no mixer
    one_block_a_layer: bool = False  # a layer with a mixer has no MLP

    streams: Streams | None = None
    sandwich: Sandwich | None = None
    ngrams: tuple[NgramEmbedding | None, ...] = ()  # by layer; empty if no layer has any
    block_choice: KeyChoice | None = None  # makes grouped-query attention sparse
    indexer: LatentChoice | None = None  # makes latent attention sparse
    reusing_choice: tuple[int, ...] = ()  # the layers that take the choice of the one before

    def layer(self, fields: BackendFields, index: int) -> LayerSpec:
        """Return the spec of layer `index`, counted from 0 over the whole model."""
        kind = self.pattern[index] if self.pattern else ATTENTION
        mixer: Mixer | None = self.recurrent if kind == RECURRENCE else None
        if kind == ATTENTION and self.attention_of_layer:
            mixer = self.attention_of_layer[index]
        elif kind == ATTENTION:
            mixer = self.attention(fields, self.windows[index] if self.windows else 0)
        if isinstance(mixer, MultiLatentAttention):
            reuses, passes = (each in self.reusing_choice for each in (index, index + 1))
            mixer = replace(mixer, reuses_choice=reuses, passes_choice=passes)
        mlp = None if mixer and self.one_block_a_layer else self._mlp(fields, index)
        ngrams = self.ngrams[index] if index < len(self.ngrams) else None
        return LayerSpec(fields.hidden_size, mixer, mlp, self.streams, ngrams, self.sandwich)

    def carried(self, fields: BackendFields, index: int) -> dict[str, int]:
        """The width of each thing that enters layer `index` beside a rank's residual stream."""
        if not self.sandwich or index == fields.num_layers:
            return {}
        inputs, tp = self.sandwich.inputs, fields.tensor_model_parallel_size
        widths = {PER_LAYER_INPUTS: (inputs.layers - index) * inputs.width} if inputs else {}
        for mixer in self.attention_of_layer[:index]:
            if isinstance(mixer, NormedAttention) and mixer.lends:
                # Under sequence parallelism, a row holds the keys and values of `tp` tokens.
                widths[mixer.kind] = mixer.cached_values(tp) * (
                    tp if fields.sequence_parallel else 1
                )
        return widths

    def attention(self, fields: BackendFields, window: int = 0) -> Attention:
        if fields.multi_latent_attention:
            return MultiLatentAttention(
                heads=fields.num_attention_heads,
                q_rank=fields.q_lora_rank,
                kv_rank=fields.kv_lora_rank,
                nope_width=fields.qk_head_dim,
                rotary_width=fields.qk_pos_emb_head_dim,
                value_width=fields.v_head_dim,
                indexer=self.indexer,
            )
        return GroupedQueryAttention(
            heads=fields.num_attention_heads,
            kv_heads=fields.num_query_groups,
            head_width=fields.kv_channels,
            qkv_bias=bool(fields.add_qkv_bias),
            out_bias=self.out_bias,
            qk_norm=bool(fields.qk_layernorm),
            norms_all_heads=self.norms_all_heads,
            clip=self.clip_qkv,
            window=window,
            sinks=self.sinks,
            gated=bool(fields.attention_output_gate),
            choice=self.block_choice,
        )

    def _mlp(self, fields: BackendFields, index: int) -> FeedForward:
        if not fields.num_moe_experts or not _has_experts(fields.moe_layer_freq, index):
            return DenseMLP(
                self.dense_widths[index] if self.dense_widths else fields.ffn_hidden_size,
                fields.gated_linear_unit,
                self.mlp_bias,
                self.fused_mlp_inputs,
            )
        hashed = self.hashed_tokens[index] if self.hashed_tokens else 0
        return MixtureOfExperts(
            experts=fields.num_moe_experts,
            expert_width=fields.moe_ffn_hidden_size,
            shared_width=fields.moe_shared_expert_intermediate_size,
            router_bias=fields.moe_router_enable_expert_bias,
            gated=fields.gated_linear_unit,
            bias=self.moe_bias,
            shared_gate=bool(fields.moe_shared_expert_gate),
            latent_width=self.latent_width,
            fused_shared_inputs=self.fused_mlp_inputs,
            table=(hashed, fields.moe_router_topk) if hashed else None,
        )


def head_widths(fields: BackendFields) -> tuple[int, int]:
    """Return the width of attention's query or key head, and the width of its value head."""
    return Options().attention(fields).head_widths


def _has_experts(pattern: int | list[int], index: int) -> bool:
    return bool(pattern[index]) if isinstance(pattern, list) else index % pattern == 0
