"""The bytes that autograd saves for one microbatch, by module, and what a pass needs besides."""

import math
from dataclasses import dataclass
from functools import cached_property

from nemo_rl_moe.models.mixers import (
    Attention,
    CompressedAttention,
    GatedDeltaNet,
    GroupedQueryAttention,
    KeyChoice,
    MultiLatentAttention,
    Recurrent,
)
from nemo_rl_moe.models.mlps import DenseMLP, MixtureOfExperts
from nemo_rl_moe.models.ngrams import NgramEmbedding
from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.planner.parameters import head_rows, layer_counts, vocabulary_rows
from nemo_rl_moe.spec.batching import mtp_chunk_size
from nemo_rl_moe.spec.sparse_tiles import tile_elements

_INDEX = 8  # bytes
_CHUNK = 64  # tokens, of a recurrence
_WIDEST_FLASH_HEAD = 256
_IN_BLOCKS = 1  # byte a logit: a few float32 temporaries, of a sixteenth of the rows
_READ_THE_LAYERS_INPUT = [
    f"self_attention.{name}"
    for name in (
        "linear_qkv",
        "linear_q_proj",
        "linear_q_down_proj",
        "linear_kv_down_proj",
        "in_proj",
    )
]


@dataclass(frozen=True)
class PassMemory:
    """Estimates the memory of one forward and backward pass on one rank.

    `tokens` go through attention. Under sequence parallelism a rank has a part of them elsewhere.
    """

    case: Case
    tokens: float
    keys: float

    @cached_property
    def own(self) -> float:
        return (
            self.tokens / self.case.layout.tp if self.case.fields.sequence_parallel else self.tokens
        )

    @cached_property
    def hidden(self) -> float:
        """Bytes of a block's input or output."""
        return self.own * self.case.fields.hidden_size * self.case.width

    @cached_property
    def streams(self) -> float:
        """Bytes of the hidden states between layers, in all the residual streams.

        What is carried beside them narrows from layer to layer, so the middle one's is taken.
        """
        width = self.case.model.width_before(self.case.fields, len(self.case.layers) // 2)
        return self.own * width * self.case.width

    @cached_property
    def before_a_block(self) -> float:
        """What a block's norm and any hyper-connection save, as do those of the output layer."""
        hidden, streams = self.case.fields.hidden_size, self.case.model.options.streams
        if not streams:
            return self.norm(self.own * hidden)
        connection = self.own * streams.saved_bytes(hidden, self.case.width)
        return connection + streams.has_norms * self.norm(self.own * hidden)

    @cached_property
    def rows(self) -> float:
        """The number of token rows that reach this rank's experts."""
        fields, layout = self.case.fields, self.case.layout
        rows = self.own * fields.moe_router_topk * layout.etp * min(self.case.imbalance, layout.ep)
        if fields.moe_expert_precision:  # each expert's rows are padded
            rows += (32 if self.case.on_cpu else 128) * self._local_experts
        return rows

    @property
    def _local_experts(self) -> int:
        return self.case.fields.num_moe_experts // self.case.layout.ep

    def norm(self, values: float) -> float:
        """What a norm over so many values saves.

        CUDA's fused norm keeps its input. The CPU's keeps that in float32, and its result if the
        weight trains.
        """
        if not self.case.on_cpu:
            return values * self.case.width
        return values * (4 if self.case.lora_rank else 8)

    def _keeps_input(self, kind: LayerKind, *names: str) -> bool:
        """Whether a projection in `names` saves its input. A frozen one without LoRA does not."""
        return not self.case.lora_rank or not kind.adapted.isdisjoint(names)

    def layer(self, kind: LayerKind, recomputed: frozenset[str] = frozenset()) -> float:
        """What one layer saves. `recomputed` are the modules of selective recomputation."""
        mixer, mlp = kind.spec.mixer, kind.spec.mlp
        adapter_rows = sum(
            self.rows if ".experts." in name else self.tokens for name in kind.adapted
        )
        saved = (
            self._inputs(kind, recomputed) + adapter_rows * self.case.lora_rank * self.case.width
        )
        if kind.spec.sandwich:
            saved += self._sandwich(kind, recomputed)
        if kind.spec.ngrams:
            saved += self._ngrams(kind.spec.ngrams)
        if isinstance(mixer, CompressedAttention):
            saved += self._compressed_attention(kind, mixer, recomputed)
        elif isinstance(mixer, Attention):
            saved += self._attention(kind, mixer, recomputed)
        elif mixer:
            saved += self._recurrence(kind, mixer, recomputed)
        if mlp is None:
            return saved
        if isinstance(mlp, DenseMLP):
            return saved if "mlp" in recomputed else saved + self._mlp(kind, "mlp", mlp.width)
        if "moe" in recomputed:
            return saved
        if "shared_experts" not in recomputed:
            saved += self._mlp(kind, "mlp.shared_experts", mlp.shared_width)
        return saved + self._routing() + self._experts(kind, mlp, recomputed)

    def _inputs(self, kind: LayerKind, recomputed: frozenset[str]) -> float:
        """The layer's norms, and their outputs where the mixer and the MLP keep them."""
        spec, kept = kind.spec, []
        if spec.mixer:
            kept.append(self._keeps_input(kind, *_READ_THE_LAYERS_INPUT))
        if spec.mlp:
            kept.append(
                spec.is_moe or "mlp" in recomputed or self._keeps_input(kind, "mlp.linear_fc1")
            )
        if "layernorm" in recomputed:
            # A hyper-connection keeps the streams, and its block's input and output.
            return len(kept) * (self.streams + 2 * self.hidden if spec.streams else self.hidden)
        return len(kept) * self.before_a_block + self.hidden * kept.count(True)

    def _ngrams(self, ngrams: NgramEmbedding) -> float:
        """What an n-gram embedding saves: its rows, three norms, and a float32 convolution."""
        wide, size = ngrams.streams * self.case.fields.hidden_size, self.case.width
        return self.own * (ngrams.width * size + wide * (3 * 8 + 2 * size + 2 * 4))

    def _sandwich(self, kind: LayerKind, recomputed: frozenset[str]) -> float:
        """What the norms after the blocks and inside an MoE block save, and a per-layer input."""
        spec, size = kind.spec, self.case.width
        norm = self.norm(self.own * spec.hidden)
        saved = 2 * norm
        if spec.is_moe and "moe" not in recomputed:
            # On CUDA the three norms before its parts keep one and the same input.
            saved += (4 if self.case.on_cpu else 2) * norm + 2 * self.hidden
        if inputs := self.case.model.per_layer_inputs:
            saved += norm + self.hidden + 4 * self.own * inputs.width * size
        return saved

    def _recurrence(self, kind: LayerKind, mixer: Recurrent, recomputed: frozenset[str]) -> float:
        """What a recurrent layer saves on the portable path. The fused kernels save less."""
        share, size = self.tokens / self.case.layout.tp, self.case.width
        saved = (mixer.channels + mixer.value_rows) * size
        if self._keeps_input(kind, "self_attention.out_proj"):
            saved += mixer.value_rows * size
        return share * saved + (0 if "core_attn" in recomputed else self._scan(mixer))

    def _scan(self, mixer: Recurrent) -> float:
        """What the scan saves in float32: convolution, chunk operands and states, and gate."""
        erases = isinstance(mixer, GatedDeltaNet)
        values = (
            (2 + erases) * mixer.channels
            + 2 * mixer.key_rows
            + 10 * mixer.value_rows
            + (4 if erases else 2) * mixer.heads * _CHUNK
            + mixer.value_rows * mixer.key_width / _CHUNK
        )
        return self.tokens / self.case.layout.tp * values * 4

    def _attention(self, kind: LayerKind, mixer: Attention, recomputed: frozenset[str]) -> float:
        tp, size = self.case.layout.tp, self.case.width
        heads = mixer.heads // tp
        kv_heads = max(mixer.kv_heads // tp, 1)
        key, value = mixer.head_widths
        is_varlen = self.case.fields.bf16 and max(key, value) <= _WIDEST_FLASH_HEAD
        is_varlen &= not (self.case.on_cpu or "core_attn" in recomputed or self._sparsity(mixer))
        if "core_attn" in recomputed:
            core = self.tokens * (heads * key + kv_heads * (key + value)) * size
        elif self._sparsity(mixer):  # its inputs alone, with the keys of every CP rank
            core = (
                self.tokens * (heads * key + self.case.layout.cp * kv_heads * (key + value)) * size
            )
        elif is_varlen:  # its inputs and output at one width, and no copy of a shared prompt's keys
            rows = self.tokens * (heads + self.case.layout.cp * kv_heads)
            core = 2 * rows * max(key, value) * size + self.tokens * heads * 4
        else:
            core = self._core_attention(mixer, heads, kv_heads)
        saved = self.choice(kind)
        is_gated = isinstance(mixer, GroupedQueryAttention) and mixer.gated
        projects_its_output = is_varlen and key <= value and not is_gated
        if self._keeps_input(kind, "self_attention.linear_proj") and not projects_its_output:
            saved += self.tokens * heads * value * size
        if isinstance(mixer, GroupedQueryAttention) and mixer.qk_norm:
            # The keys are a view, which keeps the projection's whole output.
            normed = self.tokens * (heads + kv_heads) * key
            saved += normed * size
            if self.case.on_cpu or is_gated or mixer.norms_all_heads or kind.spec.sandwich:
                saved += self.norm(normed)  # the fused kernel needs only that output
        if is_gated:
            saved += self.tokens * heads * value * (4 + size)
        if isinstance(mixer, MultiLatentAttention):
            latents = self.own * (mixer.q_rank + mixer.kv_rank)
            saved += self.norm(latents) + latents * size
            if "mla_up_proj" in recomputed:
                return saved
        return saved + core

    def _sparsity(self, mixer: object) -> KeyChoice | None:
        """The choice that limits a mixer's attention, if the sequences are longer than it."""
        choice = getattr(mixer, "indexer", None) or getattr(mixer, "choice", None)
        length = self.case.prompt + self.case.completion
        return choice if choice and length > choice.top * choice.every else None

    def choice(self, kind: LayerKind) -> float:
        """Bytes of the positions that a layer's own indexer chooses."""
        choice = getattr(kind.spec.mixer, "choice", None)
        return 4 * self.tokens * choice.top * choice.every if choice else 0

    def _choosing(self, kind: LayerKind) -> float:
        """The temporary bytes of an indexer, or of the tiles of the attention that it limits."""
        if not (choice := self._sparsity(kind.spec.mixer)):
            return 0
        entries = (self.case.prompt + self.case.completion) // choice.every
        most = tile_elements("cpu" if self.case.on_cpu else "cuda")
        queries = 3 * self.tokens * choice.heads * choice.width * self.case.width
        # A score is a float32, and so is a gathered value's gradient. Either has a few copies.
        return (
            queries + 2 * self.choice(kind) + 12 * min(most, self.tokens * entries * choice.heads)
        )

    def _compressed_attention(
        self, kind: LayerKind, mixer: CompressedAttention, recomputed: frozenset[str]
    ) -> float:
        """What it saves: its stores, each query's rows of them, and copies of the query heads."""
        layout, size = self.case.layout, self.case.width
        stored = mixer.head_width
        if mixer.compression:
            stored += 2 * mixer.compression.projected + mixer.head_width
        saved = self.tokens * (layout.cp * stored * size + self.case.window(mixer) * _INDEX)
        saved += self.norm(self.own * (mixer.q_rank + mixer.head_width))
        saved += self.own * mixer.q_rank * size
        if self._keeps_input(kind, "self_attention.linear_proj"):
            saved += self.tokens * mixer.output_groups * mixer.output_rank / layout.tp * size
        heads = self.tokens * mixer.heads / layout.tp * mixer.head_width
        if "core_attn" in recomputed:
            return saved + heads * size
        normed = heads * (4 if self.case.on_cpu else size)  # its norm has no weight
        return saved + normed + heads * size * (1 if self.case.lora_rank else 2)

    def _core_attention(self, mixer: Attention, heads: int, kv_heads: int) -> float:
        """What attention saves for this rank's heads, where it takes a call for each span."""
        size, (key, value) = self.case.width, mixer.head_widths
        if isinstance(mixer, GroupedQueryAttention) and mixer.sinks:
            key = value = key + 8
        if window := self.case.window(mixer):
            seen = max(window, 64) + window  # by a tile of queries, which has a mask
            keys = self.tokens * seen / (seen - window) * (kv_heads if self.case.on_cpu else heads)
            return ((self.tokens * heads + keys) * (key + value) + self.tokens * seen) * size
        key_heads = kv_heads if self.case.on_cpu else heads  # CUDA's kernel takes no grouped heads
        core = (self.tokens * heads + self.keys * key_heads) * (key + value) * size
        core += self.tokens * heads * 4
        if self.case.on_cpu:
            # A completion's mask is spelled out; with unequal widths, so is every head's softmax.
            masked, scored = self.case.microbatch.score_counts
            core += masked * size if key == value else scored * heads * 4
        return core

    def _mlp(self, kind: LayerKind, name: str, width: int) -> float:
        """What an MLP saves: gate and up, both factors of their product, and fc2's input.

        The fused SwiGLU of a GPU does not save the factors.
        """
        options = self.case.model.options
        is_fused = not (self.case.on_cpu or options.gelu or options.swiglu_limit)
        copies = (2 if is_fused else 4) if self.case.fields.gated_linear_unit else 1
        copies += self._keeps_input(kind, f"{name}.linear_fc2")
        return copies * self.tokens * width / self.case.layout.tp * self.case.width

    def _routing(self) -> float:
        fields, layout = self.case.fields, self.case.layout
        size = {"fp64": 8, "fp32": 4, None: self.case.width}[fields.moe_router_dtype]
        scores = self.own * fields.num_moe_experts * size
        gathered = layout.ep * layout.etp if fields.moe_token_dispatcher_type == "allgather" else 1
        return scores * (1 + gathered) + self.rows * (4 * _INDEX + 2 * size)

    def _experts(self, kind: LayerKind, mlp: MixtureOfExperts, recomputed: frozenset[str]) -> float:
        fields, size = self.case.fields, self.case.width
        width = fields.moe_ffn_hidden_size / self.case.layout.etp
        # Ours keep gate and up. Megatron's also keep both factors, and their unweighted product.
        copies = 1 + mlp.gated if fields.moe_grouped_gemm else 2 + 3 * mlp.gated
        if self._keeps_input(kind, "mlp.experts.linear_fc2") and "moe_act" not in recomputed:
            copies += 1
        inputs = mlp.latent_width or fields.hidden_size
        inputs *= self._keeps_input(kind, "mlp.experts.linear_fc1")
        weights = self.gathered_weights(kind) * (2 / 3 if "moe_act" in recomputed else 1)
        return self.rows * (inputs + copies * width) * size + weights

    def gathered_weights(self, kind: LayerKind) -> float:
        if not self.case.fields.moe_shard_expert_weights:
            return 0
        return layer_counts(self.case, kind).expert * self.case.layout.edp * self.case.width

    def working(self, kind: LayerKind) -> float:
        """The bytes of a layer's largest temporary tensors, in the forward or backward pass."""
        fields, layout, size = self.case.fields, self.case.layout, self.case.width
        mixer, attention, mlp = kind.spec.mixer, 0.0, 0.0
        if isinstance(mixer, CompressedAttention):  # its keys are gathered one tile at a time
            attention = 2 * self.tokens * mixer.heads / layout.tp * mixer.head_width
            tile = tile_elements("cpu" if self.case.on_cpu else "cuda")
            attention += 3 * min(tile, self.tokens * self.case.window(mixer) * mixer.head_width)
        elif isinstance(mixer, Attention):
            attention = (self.tokens + self.keys) * mixer.heads / layout.tp * sum(mixer.head_widths)
        elif mixer:
            attention = 3 * self.tokens * mixer.channels / layout.tp * 4 / size
        if isinstance(kind.spec.mlp, DenseMLP):
            mlp = 4 * self.tokens * kind.spec.mlp.width / layout.tp
        elif kind.spec.mlp:
            moved = 3 if layout.ep * layout.etp > 1 else 2
            inner = 3 * kind.spec.mlp.expert_width / layout.etp
            mlp = self.rows * (moved * (kind.spec.mlp.latent_width or fields.hidden_size) + inner)
            if fields.moe_token_dispatcher_type == "allgather":
                mlp += 2 * self.own * layout.ep * layout.etp * fields.hidden_size
        largest = max(2 * attention * size + self._choosing(kind), mlp * size)
        return 4 * self.streams + largest + 2 * self.gathered_weights(kind)


def saved_by_layers(case: Case, stage: int) -> tuple[float, float]:
    """What a microbatch keeps for its backward pass, and the most that is recomputed at once."""
    fields, kinds = case.fields, case.stage_kinds(stage)
    one = PassMemory(case, case.microbatch.tokens, case.microbatch.keys)
    whole = {kind: one.layer(kind) for kind in kinds}
    if fields.recompute_granularity == "selective":
        kept = {kind: one.layer(kind, frozenset(fields.recompute_modules)) for kind in kinds}
        recomputed = max(whole[kind] - kept[kind] for kind in kinds)
        return sum(kept[kind] * times for kind, times in kinds.items()), recomputed
    if fields.recompute_granularity != "full":
        return sum(whole[kind] * times for kind, times in kinds.items()), 0
    count, largest = fields.recompute_num_layers, max(whole.values())
    layers = case.stage_layers(stage)
    shared = sum(one.choice(k) for k in layers if getattr(k.spec.mixer, "passes_choice", False))
    if fields.recompute_method == "uniform":
        return shared + math.ceil(case.stages[stage] / count) * one.streams, count * largest
    others = sum(whole[kind] for kind in layers[count:])
    return shared + len(layers[:count]) * one.streams + others, largest


def saved_by_mtp(case: Case) -> tuple[float, float]:
    """What multi-token prediction keeps for the backward pass, and what it needs briefly."""
    fields, batch = case.fields, case.microbatch
    if not (fields.mtp.num_layers and case.mtp_blocks):
        return 0, 0
    one = PassMemory(case, batch.tokens, batch.keys)
    around = 2 * one.hidden + 3 * one.norm(one.own * fields.hidden_size)
    whole = kept = around + sum(map(one.layer, case.mtp_blocks))
    if fields.recompute_granularity == "full":
        kept = one.hidden
    elif fields.recompute_granularity:
        modules = frozenset(fields.recompute_modules)
        kept = around + sum(one.layer(kind, modules) for kind in case.mtp_blocks)
    head_inputs = batch.loss_tokens * fields.hidden_size * case.width
    rows = min(mtp_chunk_size(case.settings), batch.loss_tokens)
    logits = rows * vocabulary_rows(case) * (_logit_bytes(case) + _IN_BLOCKS)
    recomputed = whole - kept + max(map(one.working, case.mtp_blocks))
    # The hidden states of the whole microbatch are gathered, and their gradient is float32.
    gathered = batch.tokens * case.layout.cp * fields.hidden_size * (4 + case.width)
    passing = max(logits, recomputed, gathered)
    return one.hidden + fields.mtp.num_layers * (kept + head_inputs), passing


def logits_at_peak(case: Case) -> float:
    """The peak bytes of one chunk of logits: what it saves, and its working copies."""
    batch, chunk = case.microbatch, case.settings["policy"]["logprob_chunk_size"]
    sorted_for_cut = case.model.vocab_size * 24 if _cuts(case) else 0
    rows = min(chunk or batch.loss_tokens, batch.loss_tokens)
    copies = head_rows(case) * case.width
    if not _widens_logits(case):
        copies = head_rows(case) * _IN_BLOCKS * case.on_cpu
    return rows * (_saved_by_logits(case) + copies + sorted_for_cut)


def saved_by_head(case: Case) -> tuple[float, float]:
    """What the final norm and the log-probabilities keep, and what the logits need briefly."""
    batch, hidden = case.microbatch, case.fields.hidden_size
    chunk = case.settings["policy"]["logprob_chunk_size"]
    one = PassMemory(case, batch.tokens, batch.keys)
    inputs = one.before_a_block
    if chunk or not case.lora_rank:
        inputs += batch.loss_tokens * hidden * case.width
    logits = 0 if chunk else batch.loss_tokens * _saved_by_logits(case)
    return inputs + logits, logits_at_peak(case) - logits


def _cuts(case: Case) -> bool:
    generation = case.settings["policy"]["generation"]
    return generation["top_p"] < 1 or (generation["top_k"] or 0) > 0


def _widens_logits(case: Case) -> bool:
    """Whether the loss needs more than its targets' log-probabilities and the entropy."""
    centers = case.settings["loss_fn"]["score_centering"]
    return _cuts(case) or centers or case.algorithm.reads_top_logits


def _logit_bytes(case: Case) -> int:
    return 4 if case.settings["policy"]["megatron_cfg"]["fp32_lm_head"] else case.width


def _saved_by_logits(case: Case) -> int:
    """The bytes that a token's logits save: themselves, or a float32 softmax and more."""
    if case.model.scalar_head:
        return 4 * case.fields.hidden_size  # its input, in float32
    if not _widens_logits(case):
        return vocabulary_rows(case) * _logit_bytes(case)
    saved = 9 if _cuts(case) else 4
    if case.model.logit_cap:  # which keeps the output layer's result
        saved += _logit_bytes(case)
    return vocabulary_rows(case) * saved
