"""The one description of a transformer layer: its mixer, its MLP, and their weights.

Building, loading, checkpoints, export, LoRA and `plan` all read a `LayerSpec`. A new kind of mixer
or MLP is a class here that lists its weights, and a case in `mcore.build` that names its modules.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.weights import Linear, Replicated, Split, Weight, norm

# The Hugging Face modules that Megatron stacks into one linear layer.
QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
STACKED = (QKV, GATE_UP)

ROUTER_BIAS = "mlp.gate.e_score_correction_bias"


@dataclass(frozen=True)
class GroupedQueryAttention:
    heads: int
    kv_heads: int
    head_width: int
    qkv_bias: bool = False
    qk_norm: bool = False  # on each query and key head

    @property
    def head_widths(self) -> tuple[int, int]:
        """Of a query or key, and of a value."""
        return self.head_width, self.head_width

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows = self.heads * self.head_width
        kv_rows = self.kv_heads * self.head_width
        query, key, value = (f"self_attn.{name}" for name in QKV)
        yield Linear(
            "self_attention.linear_qkv",
            ((query, query_rows), (key, kv_rows), (value, kv_rows)),
            hidden,
            "out",
            bias=self.qkv_bias,
            groups=self.kv_heads,  # each KV head follows its query heads
        )
        if self.qk_norm:
            yield norm("self_attention.q_layernorm", "self_attn.q_norm", self.head_width)
            yield norm("self_attention.k_layernorm", "self_attn.k_norm", self.head_width)
        yield _attention_linear("linear_proj", "o_proj", hidden, query_rows, "in")


@dataclass(frozen=True)
class MultiLatentAttention:
    heads: int
    q_rank: int  # 0 where the queries are projected in one step
    kv_rank: int
    plain_width: int  # the part of a query or key head that has no position
    rotary_width: int
    value_width: int

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_widths(self) -> tuple[int, int]:
        """Of a query or key, and of a value."""
        return self.plain_width + self.rotary_width, self.value_width

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows = self.heads * (self.plain_width + self.rotary_width)
        latent_rows = self.kv_rank + self.rotary_width
        kv_rows = self.heads * (self.plain_width + self.value_width)
        if self.q_rank:
            yield _attention_linear("linear_q_down_proj", "q_a_proj", self.q_rank, hidden, None)
            yield norm("self_attention.q_latent_norm", "self_attn.q_a_layernorm", self.q_rank)
            yield _attention_linear("linear_q_up_proj", "q_b_proj", query_rows, self.q_rank, "out")
        else:
            yield _attention_linear("linear_q_proj", "q_proj", query_rows, hidden, "out")
        yield _attention_linear(
            "linear_kv_down_proj", "kv_a_proj_with_mqa", latent_rows, hidden, None
        )
        yield norm("self_attention.kv_latent_norm", "self_attn.kv_a_layernorm", self.kv_rank)
        yield _attention_linear("linear_kv_up_proj", "kv_b_proj", kv_rows, self.kv_rank, "out")
        yield _attention_linear(
            "linear_proj", "o_proj", hidden, self.heads * self.value_width, "in"
        )


@dataclass(frozen=True)
class DenseMLP:
    width: int

    def weights(self, hidden: int) -> Iterator[Weight]:
        return _swiglu("mlp", "mlp", hidden, self.width)


@dataclass(frozen=True)
class MixtureOfExperts:
    experts: int
    expert_width: int
    shared_width: int = 0  # of all shared experts together
    router_bias: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield Replicated("mlp.router.weight", "mlp.gate.weight", (self.experts, hidden), "router")
        if self.router_bias:
            yield Replicated("mlp.router.expert_bias", ROUTER_BIAS, (self.experts,), "buffer")
        yield from _swiglu(
            "mlp.experts", "mlp.experts.{expert}", hidden, self.expert_width, self.experts
        )
        if self.shared_width:
            yield from _swiglu(
                "mlp.shared_experts", "mlp.shared_experts", hidden, self.shared_width
            )


Mixer = GroupedQueryAttention | MultiLatentAttention
FeedForward = DenseMLP | MixtureOfExperts


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm layer: a norm and the mixer, then a norm and the MLP, each with a residual."""

    hidden: int
    mixer: Mixer
    mlp: FeedForward

    @property
    def is_moe(self) -> bool:
        return isinstance(self.mlp, MixtureOfExperts)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """In the order of the forward pass."""
        return (
            norm("input_layernorm", "input_layernorm", self.hidden),
            *self.mixer.weights(self.hidden),
            norm("pre_mlp_layernorm", "post_attention_layernorm", self.hidden),
            *self.mlp.weights(self.hidden),
        )

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Linear))

    @cached_property
    def replicated(self) -> tuple[Replicated, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Replicated))


def standard_layer(fields: BackendFields, index: int) -> LayerSpec:
    """The layer that Megatron's fields describe. `index` counts from 0 over the whole model."""
    return LayerSpec(fields.hidden_size, standard_mixer(fields), standard_mlp(fields, index))


def standard_mixer(fields: BackendFields) -> Mixer:
    if fields.multi_latent_attention:
        return MultiLatentAttention(
            heads=fields.num_attention_heads,
            q_rank=fields.q_lora_rank,
            kv_rank=fields.kv_lora_rank,
            plain_width=fields.qk_head_dim,
            rotary_width=fields.qk_pos_emb_head_dim,
            value_width=fields.v_head_dim,
        )
    return GroupedQueryAttention(
        heads=fields.num_attention_heads,
        kv_heads=fields.num_query_groups,
        head_width=fields.kv_channels,
        qkv_bias=fields.add_qkv_bias,
        qk_norm=fields.qk_layernorm,
    )


def standard_mlp(fields: BackendFields, index: int) -> FeedForward:
    if not fields.num_moe_experts or not _has_experts(fields.moe_layer_freq, index):
        return DenseMLP(fields.ffn_hidden_size)
    return MixtureOfExperts(
        experts=fields.num_moe_experts,
        expert_width=fields.moe_ffn_hidden_size,
        shared_width=fields.moe_shared_expert_intermediate_size,
        router_bias=fields.moe_router_enable_expert_bias,
    )


def _has_experts(pattern: int | list[int], index: int) -> bool:
    return bool(pattern[index]) if isinstance(pattern, list) else index % pattern == 0


def _attention_linear(name: str, hf_name: str, rows: int, columns: int, split: Split) -> Linear:
    return Linear(f"self_attention.{name}", ((f"self_attn.{hf_name}", rows),), columns, split)


def _swiglu(name: str, hf_name: str, hidden: int, width: int, experts: int = 0) -> Iterator[Linear]:
    gate_up = tuple((f"{hf_name}.{part}", width) for part in GATE_UP)
    down = ((f"{hf_name}.down_proj", hidden),)
    yield Linear(f"{name}.linear_fc1", gate_up, hidden, "out", experts=experts)
    yield Linear(f"{name}.linear_fc2", down, width, "in", experts=experts)
