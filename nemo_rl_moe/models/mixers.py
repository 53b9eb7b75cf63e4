"""Specs of the token mixers (attention or a recurrence). Each spec lists its weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from nemo_rl_moe.models.weights import Linear, PerHead, Replicated, Split, Weight, norm

# The Hugging Face modules that Megatron stacks into one linear layer.
QKV = ("q_proj", "k_proj", "v_proj")
DELTA_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
FUSED_DELTA_INPUTS = ("in_proj_qkvz", "in_proj_ba")


@dataclass(frozen=True)
class KeyChoice:
    """What an indexer does: it scores a query's entries with `heads` heads, and takes `top`."""

    heads: int
    width: int
    top: int
    every: int = 1  # the tokens in an entry


@dataclass(frozen=True)
class GroupedQueryAttention:
    heads: int
    kv_heads: int
    head_width: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # normalise each query and key head
    norms_all_heads: bool = False  # apply that norm across all heads together instead
    clip: float | None = None  # clamps queries, keys and values, after any norm
    window: int = 0  # sliding window in tokens, including the query's own; 0 is off
    sinks: bool = False  # attention sinks: one extra softmax logit per head, with no value
    gated: bool = False  # each query head is followed by a sigmoid gate on its output
    choice: KeyChoice | None = None  # of blocks of tokens, to which a query's attention is limited

    @property
    def head_widths(self) -> tuple[int, int]:
        """The width of a query or key head, and the width of a value head."""
        return self.head_width, self.head_width

    def cached_values(self, ranks: int) -> int:
        """Return the KV-cache elements per token on one of `ranks` TP ranks."""
        # An indexer caches a key for each token, and one for each block.
        indexed = self.choice.width + self.choice.width // self.choice.every if self.choice else 0
        return max(self.kv_heads // ranks, 1) * 2 * self.head_width + indexed

    def window_within(self, longest_sequence: int) -> int:
        """Return the sliding window, or 0 if no sequence is long enough to exceed it."""
        return self.window if self.window < longest_sequence else 0

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows = self.heads * self.head_width
        kv_rows = self.kv_heads * self.head_width
        query, key, value = (f"self_attn.{name}" for name in QKV)
        yield Linear(
            "self_attention.linear_qkv",
            ((query, query_rows * (1 + self.gated)), (key, kv_rows), (value, kv_rows)),
            hidden,
            "out",
            bias=self.qkv_bias,
            groups=self.kv_heads,  # each KV head follows its query heads
        )
        if self.qk_norm:
            for side, rows in (("q", query_rows), ("k", kv_rows)):
                width = rows if self.norms_all_heads else self.head_width
                yield norm(f"self_attention.{side}_layernorm", f"self_attn.{side}_norm", width)
        if self.sinks:
            yield PerHead("self_attention.core_attention.sinks", "self_attn.sinks", (self.heads,))
        output = (("self_attn.o_proj", hidden),)
        yield Linear("self_attention.linear_proj", output, query_rows, "in", bias=self.out_bias)
        if self.choice:
            yield from _block_indexer(self.choice, hidden)


def _block_indexer(choice: KeyChoice, hidden: int) -> Iterator[Replicated]:
    """The weights of Qwen4's indexer, whose projection gives its query heads and then one key."""
    for name, hf_name, shape in (
        ("weight", "index_qk_proj", ((choice.heads + 1) * choice.width, hidden)),
        ("q_norm.weight", "q_layernorm", (choice.width,)),
        ("k_norm.weight", "k_layernorm", (choice.width,)),
    ):
        names = f"self_attention.indexer.{name}", f"self_attn.indexer.{hf_name}.weight"
        yield Replicated(*names, shape, "frozen")


@dataclass(frozen=True)
class LatentChoice(KeyChoice):
    """DeepSeek-V3.2's indexer of single tokens."""

    interleaved: bool = False  # the two values of a rotary pair are adjacent

    def weights(self, hidden: int, q_rank: int) -> Iterator[Weight]:
        """Only the first is a `Linear`, which FP8 quantises. vLLM runs the others in bfloat16."""
        ours, theirs = "self_attention.indexer", "self_attn.indexer"
        queries = ((f"{theirs}.wq_b", self.heads * self.width),)
        yield Linear(f"{ours}.wq_b", queries, q_rank, None, frozen=True)
        for name, hf_name, shape in (
            ("wk", "wk.weight", (self.width, hidden)),
            ("k_norm_weight", "k_norm.weight", (self.width,)),
            ("k_norm_bias", "k_norm.bias", (self.width,)),
            ("weights_proj", "weights_proj.weight", (self.heads, hidden)),
        ):
            yield Replicated(f"{ours}.{name}", f"{theirs}.{hf_name}", shape, "frozen")


@dataclass(frozen=True)
class MultiLatentAttention:
    heads: int
    q_rank: int  # 0 where the queries are projected in one step
    kv_rank: int
    nope_width: int  # the dimensions of a query or key head without RoPE
    rotary_width: int
    value_width: int
    indexer: LatentChoice | None = None  # makes it sparse
    reuses_choice: bool = False  # of the layer before it, and so has no indexer of its own
    passes_choice: bool = False  # the next layer reuses it

    @property
    def choice(self) -> LatentChoice | None:
        """What the layer's own indexer chooses."""
        return None if self.reuses_choice else self.indexer

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_widths(self) -> tuple[int, int]:
        """The width of a query or key head, and the width of a value head."""
        return self.nope_width + self.rotary_width, self.value_width

    def cached_values(self, _ranks: int) -> int:
        """Return the KV-cache elements per token. Every TP rank caches the whole latent."""
        return self.kv_rank + self.rotary_width + (self.choice.width if self.choice else 0)

    def window_within(self, _longest_sequence: int) -> int:
        return 0

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows = self.heads * (self.nope_width + self.rotary_width)
        latent_rows = self.kv_rank + self.rotary_width
        kv_rows = self.heads * (self.nope_width + self.value_width)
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
        if self.choice:
            yield from self.choice.weights(hidden, self.q_rank)


def _attention_linear(name: str, hf_name: str, rows: int, columns: int, split: Split) -> Linear:
    return Linear(f"self_attention.{name}", ((f"self_attn.{hf_name}", rows),), columns, split)


@dataclass(frozen=True)
class Compression:
    """What a compressor does: it pools each block of `every` tokens into one entry."""

    every: int
    width: int
    overlaps: bool = False  # an entry also pools the block before its own

    ROPE: ClassVar[str] = "compress"  # the RoPE of a layer that compresses

    @property
    def reach(self) -> int:
        """The tokens that an entry pools."""
        return self.every * (1 + self.overlaps)

    @property
    def projected(self) -> int:
        """The width of a token's values, and of its gates."""
        return self.width * (1 + self.overlaps)

    def weights(self, name: str, hf_name: str, hidden: int) -> Iterator[Linear | Replicated]:
        for part in ("kv", "gate"):
            rows = ((f"{hf_name}.{part}_proj", self.projected),)
            yield Linear(f"{name}.linear_{part}", rows, hidden, None)
        shape = self.every, self.projected
        yield Replicated(f"{name}.position_bias", f"{hf_name}.position_bias", shape)
        yield norm(f"{name}.norm", f"{hf_name}.kv_norm", self.width)


@dataclass(frozen=True)
class CompressedAttention:
    """DeepSeek-V4's attention: one key head, in a sliding window and in any compressed entries."""

    heads: int
    head_width: int
    q_rank: int
    output_groups: int  # of heads, each with a projection of its own to `output_rank` values
    output_rank: int
    window: int
    compression: Compression | None = None
    choice: KeyChoice | None = None  # without an indexer, a query attends to every entry

    kv_heads: ClassVar[int] = 1
    ROPE: ClassVar[str] = "main"  # unless the layer compresses

    @property
    def head_widths(self) -> tuple[int, int]:
        return self.head_width, self.head_width

    @property
    def group_width(self) -> int:
        return self.heads // self.output_groups * self.head_width

    @property
    def indexer_compression(self) -> Compression | None:
        if not (self.compression and self.choice):
            return None
        return replace(self.compression, width=self.choice.width)

    @property
    def compressions(self) -> list[Compression]:
        return [each for each in (self.compression, self.indexer_compression) if each]

    def cached_values(self, _ranks: int) -> int:
        """Return the entries' elements per token. Even the smallest page has room for an entry."""
        return sum(each.width // math.gcd(each.every, 16) for each in self.compressions)

    @property
    def state_values(self) -> int:
        """The elements cached per sequence: the window, and the tokens that await compression."""
        waiting = sum(each.reach * 2 * each.projected for each in self.compressions)
        return self.window * self.head_width + waiting

    def window_within(self, longest_sequence: int) -> int:
        """Return the most keys that a query attends to, which costs as a window of that size."""
        entries = longest_sequence // self.compression.every if self.compression else 0
        return self.window + (min(entries, self.choice.top) if self.choice else entries)

    def weights(self, hidden: int) -> Iterator[Weight]:
        query_rows, outputs = self.heads * self.head_width, self.output_groups * self.output_rank
        yield _attention_linear("linear_q_down_proj", "q_a_proj", self.q_rank, hidden, None)
        yield norm("self_attention.q_latent_norm", "self_attn.q_a_norm", self.q_rank)
        yield _attention_linear("linear_q_up_proj", "q_b_proj", query_rows, self.q_rank, "out")
        yield _attention_linear("linear_kv_proj", "kv_proj", self.head_width, hidden, None)
        yield norm("self_attention.kv_norm", "self_attn.kv_norm", self.head_width)
        if self.compression:
            names = "self_attention.compressor", "self_attn.compressor"
            yield from self.compression.weights(*names, hidden)
        yield from self._indexer_weights(hidden)
        yield PerHead("self_attention.sinks", "self_attn.sinks", (self.heads,))
        # Not a `Linear`, as each group's rows have other inputs: LoRA and PEFT cannot adapt it.
        grouped = "self_attention.grouped_output", "self_attn.o_a_proj.weight"
        yield PerHead(*grouped, (outputs,), (self.group_width,))
        yield _attention_linear("linear_proj", "o_b_proj", hidden, outputs, "in")

    def _indexer_weights(self, hidden: int) -> Iterator[Weight]:
        if not (self.choice and (keys := self.indexer_compression)):
            return
        name, hf_name = "self_attention.indexer", "self_attn.compressor.indexer"
        for x in keys.weights(f"{name}.compressor", hf_name, hidden):
            yield replace(x, frozen=True) if isinstance(x, Linear) else replace(x, role="frozen")
        queries = ((f"{hf_name}.q_b_proj", self.choice.heads * self.choice.width),)
        yield Linear(f"{name}.linear_q", queries, self.q_rank, None, frozen=True)
        of_heads = ((f"{hf_name}.scorer.weights_proj", self.choice.heads),)
        yield Linear(f"{name}.linear_weights", of_heads, hidden, None, frozen=True)


@dataclass(frozen=True)
class _Recurrence:
    """A recurrent mixer: a short convolution, then a [value_width, key_width] state per head.

    A group's heads share one query and key. Every weight is interleaved by group, so that TP and
    CP cut between groups.
    """

    groups: int
    heads: int
    key_width: int
    value_width: int
    kernel: int  # the convolution's kernel size, in tokens

    @property
    def key_rows(self) -> int:
        return self.groups * self.key_width

    @property
    def value_rows(self) -> int:
        return self.heads * self.value_width

    @property
    def channels(self) -> int:
        """The number of channels of the convolution."""
        return 2 * self.key_rows + self.value_rows

    @property
    def state_values(self) -> int:
        """The elements cached per sequence: the states and the convolution's last inputs."""
        return self.value_rows * self.key_width + (self.kernel - 1) * self.channels

    def _weights(
        self,
        module: str,
        hidden: int,
        inputs: tuple[tuple[str, int], ...],
        channels: tuple[int, ...],
    ) -> Iterator[Weight]:
        parts = tuple((f"{module}.{name}", rows) for name, rows in inputs)
        yield Linear("self_attention.in_proj", parts, hidden, "out", groups=self.groups)
        yield PerHead(
            "self_attention.conv_weight",
            f"{module}.conv1d.weight",
            channels,
            (1, self.kernel),
            self.groups,
        )
        for name in ("A_log", "dt_bias"):
            yield PerHead(f"self_attention.{name}", f"{module}.{name}", (self.heads,))
        output = ((f"{module}.out_proj", hidden),)
        yield Linear("self_attention.out_proj", output, self.value_rows, "in")


@dataclass(frozen=True)
class GatedDeltaNet(_Recurrence):
    """The Gated DeltaNet mixer.

    Each group's input projection holds its query, key, values, output gates, betas and decays.
    """

    fused_inputs: bool  # the files store the input projection as two tensors, already interleaved
    sigmoid_gate: bool = False  # on the output, in the place of SiLU

    def weights(self, hidden: int) -> Iterator[Weight]:
        channels = self.key_rows, self.key_rows, self.value_rows
        if self.fused_inputs:
            names: tuple[str, ...] = FUSED_DELTA_INPUTS
            rows: tuple[int, ...] = self.channels + self.value_rows, 2 * self.heads
        else:
            names = DELTA_INPUTS[:1] * 2 + DELTA_INPUTS
            rows = *channels, self.value_rows, self.heads, self.heads
        inputs = tuple(zip(names, rows, strict=True))
        yield from self._weights("linear_attn", hidden, inputs, channels)
        yield Replicated(
            "self_attention.norm_weight", "linear_attn.norm.weight", (self.value_width,)
        )


@dataclass(frozen=True)
class Mamba2(_Recurrence):
    """The Mamba-2 mixer.

    Each group's input projection holds its output gates, values (x), key (B), query (C) and time
    steps.
    """

    conv_bias: bool

    def weights(self, hidden: int) -> Iterator[Weight]:
        channels = self.value_rows, self.key_rows, self.key_rows
        inputs = tuple(("in_proj", rows) for rows in (self.value_rows, *channels, self.heads))
        yield from self._weights("mixer", hidden, inputs, channels)
        if self.conv_bias:
            yield PerHead(
                "self_attention.conv_bias", "mixer.conv1d.bias", channels, (), self.groups
            )
        yield PerHead("self_attention.D", "mixer.D", (self.heads,))
        yield PerHead("self_attention.norm_weight", "mixer.norm.weight", (self.value_rows,))


Attention = GroupedQueryAttention | MultiLatentAttention | CompressedAttention
Recurrent = GatedDeltaNet | Mamba2
Mixer = Attention | Recurrent
