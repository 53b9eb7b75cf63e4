"""Specs of Gemma 4's layers, which normalise each block's output as well as its input.

The small models also give every layer an input of its own, and their later layers attend with the
keys and values of earlier ones. Both are *carried*: between layers they lie beside the residual
stream, so that pipeline stages and recomputation pass them on as they pass that.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_moe.models.mixers import QKV, GroupedQueryAttention, Mixer
from nemo_rl_moe.models.mlps import FeedForward, MixtureOfExperts
from nemo_rl_moe.models.weights import Linear, Replicated, Weight, norm

PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"
PER_LAYER_INPUTS = "per-layer inputs"  # their name among what is carried


@dataclass(frozen=True)
class NormedAttention(GroupedQueryAttention):
    """Attention that normalises its values too, and may not project them or its keys."""

    kind: str = ""  # names its RoPE, and the layers that it shares keys and values with
    # Without v_proj, the values are k_proj's output. Without k_proj too, both are borrowed.
    projections: tuple[str, ...] = QKV
    lends: bool = False  # later layers of its kind borrow its keys and values

    @property
    def borrows(self) -> bool:
        return len(self.projections) == 1

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows, kv_rows = self.heads * self.head_width, self.kv_heads * self.head_width
        rows = zip(self.projections, (query_rows, kv_rows, kv_rows), strict=False)
        parts = tuple((f"self_attn.{name}", count) for name, count in rows)
        yield Linear("self_attention.linear_qkv", parts, hidden, "out", groups=self.kv_heads)
        for side in "q" if self.borrows else "qk":
            name = f"self_attention.{side}_layernorm"
            yield norm(name, f"self_attn.{side}_norm", self.head_width)
        output = (("self_attn.o_proj", hidden),)
        yield Linear("self_attention.linear_proj", output, query_rows, "in")


def borrows(mixer: Mixer | None) -> bool:
    """Whether a layer attends with the keys and values of an earlier one."""
    return isinstance(mixer, NormedAttention) and mixer.borrows


@dataclass(frozen=True)
class PerLayerInputs:
    """Per-layer embeddings: a second table, mixed with a projection of the token's embedding."""

    rows: int  # of the table
    layers: int
    width: int  # of one layer's input

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.rows, self.layers * self.width

    @property
    def table_size(self) -> int:
        return self.rows * self.layers * self.width

    def parameters(self, hidden: int, ranks: int) -> int:
        """The number of its parameters on one of `ranks` TP ranks."""
        rows, columns = self.table_shape
        return -(-rows // ranks) * columns + columns * hidden + self.width

    def replicated(self, hidden: int) -> Iterator[Replicated]:
        """Its weights but the table. Their Hugging Face names are whole."""
        shape = self.layers * self.width, hidden
        yield Replicated("projection.weight", "model.per_layer_model_projection.weight", shape)
        yield norm("norm", "model.per_layer_projection_norm", self.width)


@dataclass(frozen=True)
class Sandwich:
    """A layer with a norm before and after each block, and a fixed factor on its output.

    Beside routed experts, its dense MLP counts as their shared expert. The two have norms of their
    own on both sides.
    """

    inputs: PerLayerInputs | None = None

    def weights(self, hidden: int, mlp: FeedForward) -> Iterator[Weight]:
        """The weights after attention, in the order of the forward pass."""
        yield norm("post_attention_layernorm", "post_attention_layernorm", hidden)
        if isinstance(mlp, MixtureOfExperts):
            yield norm("mlp.pre_shared_layernorm", "pre_feedforward_layernorm", hidden)
            yield norm("mlp.pre_experts_layernorm", "pre_feedforward_layernorm_2", hidden)
            for name, width in (("scale", hidden), ("per_expert_scale", mlp.experts)):
                yield Replicated(f"mlp.router.{name}", f"router.{name}", (width,), "router")
            yield from mlp.weights(hidden)
            yield norm("mlp.post_shared_layernorm", "post_feedforward_layernorm_1", hidden)
            yield norm("mlp.post_experts_layernorm", "post_feedforward_layernorm_2", hidden)
        else:
            yield norm("pre_mlp_layernorm", "pre_feedforward_layernorm", hidden)
            yield from mlp.weights(hidden)
        yield norm("post_mlp_layernorm", "post_feedforward_layernorm", hidden)
        if self.inputs:
            gate, projection = "per_layer_input_gate", "per_layer_projection"
            yield Linear(gate, ((gate, self.inputs.width),), hidden, None)
            yield Linear(projection, ((projection, hidden),), self.inputs.width, None)
            yield norm("post_per_layer_input_norm", "post_per_layer_input_norm", hidden)
        yield Replicated("layer_scalar", "layer_scalar", (1,), "buffer")
