"""The bytes that autograd saves for one microbatch, module by module, and what a pass needs besides."""

from dataclasses import dataclass
from functools import cached_property

from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.planner.parameters import layer_counts, vocabulary_rows
from nemo_rl_moe.spec.capacity import head_widths

_INDEX = 8


@dataclass(frozen=True)
class Pass:
    """`tokens` go through attention. Under sequence parallelism a rank has a part of them everywhere else."""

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
        """Bytes of the hidden states between layers."""
        return self.own * self.case.fields.hidden_size * self.case.width

    @cached_property
    def rows(self) -> float:
        """That reach this rank's experts."""
        fields, layout = self.case.fields, self.case.layout
        rows = self.own * fields.moe_router_topk * layout.etp * min(self.case.imbalance, layout.ep)
        return (
            rows
            + bool(fields.moe_expert_precision)
            * (32 if self.case.on_cpu else 128)
            * self._local_experts
        )

    @property
    def _local_experts(self) -> int:
        return self.case.fields.num_moe_experts // self.case.layout.ep

    def norm(self, values: float) -> float:
        """CUDA's fused norm keeps its input. The CPU's keeps that in float32, and its result if the weight trains."""
        return values * ((4 if self.case.lora_rank else 8) if self.case.on_cpu else self.case.width)

    def _keeps_input(self, kind: LayerKind, *names: str) -> bool:
        """A frozen projection has no use for its input, unless it has an adapter."""
        return not self.case.lora_rank or not kind.adapted.isdisjoint(names)

    def layer(self, kind: LayerKind, recomputed: frozenset[str] = frozenset()) -> float:
        """`recomputed` are the modules of selective recomputation."""
        fields = self.case.fields
        firsts = [
            f"self_attention.linear_{name}"
            for name in ("qkv", "q_proj", "q_down_proj", "kv_down_proj")
        ]
        if "layernorm" in recomputed:
            inputs = 2 * self.hidden
        else:
            mlp_input = (
                kind.sparse or "mlp" in recomputed or self._keeps_input(kind, "mlp.linear_fc1")
            )
            inputs = 2 * self.norm(self.own * fields.hidden_size)
            inputs += self.hidden * (self._keeps_input(kind, *firsts) + mlp_input)
        adapters = (
            sum(self.rows if ".experts." in name else self.tokens for name in kind.adapted)
            * self.case.lora_rank
        )
        saved = inputs + self._attention(kind, recomputed) + adapters * self.case.width
        if not kind.sparse:
            return saved + ("mlp" not in recomputed) * self._mlp(
                kind, "mlp", fields.ffn_hidden_size
            )
        if "moe" in recomputed:
            return saved
        shared = ("shared_experts" not in recomputed) * (
            fields.moe_shared_expert_intermediate_size or 0
        )
        return (
            saved
            + self._mlp(kind, "mlp.shared_experts", shared)
            + self._routing()
            + self._experts(kind, recomputed)
        )

    def _attention(self, kind: LayerKind, recomputed: frozenset[str]) -> float:
        fields, tp, size = self.case.fields, self.case.layout.tp, self.case.width
        heads, kv_heads = fields.num_attention_heads // tp, max(fields.num_query_groups // tp, 1)
        key, value = head_widths(fields)
        # Only flash attention, of CUDA's kernels, takes grouped heads.
        grouped = self.case.on_cpu or (fields.bf16 and key == value)
        core = (
            (self.tokens * heads + self.keys * (kv_heads if grouped else heads))
            * (key + value)
            * size
        )
        core += self.tokens * heads * 4
        if (
            self.case.on_cpu
        ):  # a completion's mask is spelled out; with unequal widths, so is every head's softmax
            masked, scored = self.case.microbatch.score_counts
            core += masked * size if key == value else scored * heads * 4
        if "core_attn" in recomputed:
            core = self.tokens * (heads * key + kv_heads * (key + value)) * size
        saved = (
            self._keeps_input(kind, "self_attention.linear_proj")
            * self.tokens
            * heads
            * value
            * size
        )
        if fields.qk_layernorm:  # the keys are a view, which keeps the projection's whole output
            saved += (
                self.norm(self.tokens * (heads + kv_heads) * key)
                + self.tokens * (heads + kv_heads) * key * size
            )
        if fields.multi_latent_attention:
            latents = self.own * ((fields.q_lora_rank or 0) + fields.kv_lora_rank)
            saved += self.norm(latents) + latents * size
            core *= "mla_up_proj" not in recomputed
        return saved + core

    def _mlp(self, kind: LayerKind, name: str, width: int) -> float:
        """Gate and up, both factors of their product, and the second projection's input."""
        copies = 4 + self._keeps_input(kind, f"{name}.linear_fc2")
        return copies * self.tokens * width / self.case.layout.tp * self.case.width

    def _routing(self) -> float:
        fields, layout = self.case.fields, self.case.layout
        size = {"fp64": 8, "fp32": 4, None: self.case.width}[fields.moe_router_dtype]
        scores = self.own * fields.num_moe_experts * size
        gathered = layout.ep * layout.etp if fields.moe_token_dispatcher_type == "allgather" else 1
        return scores * (1 + gathered) + self.rows * (4 * _INDEX + 2 * size)

    def _experts(self, kind: LayerKind, recomputed: frozenset[str]) -> float:
        fields, size = self.case.fields, self.case.width
        width = fields.moe_ffn_hidden_size / self.case.layout.etp
        first, second = (self._keeps_input(kind, f"mlp.experts.linear_fc{n}") for n in (1, 2))
        # Ours keep gate and up. Megatron's also keep both factors, and their product before its weighting.
        copies = (2 if fields.moe_grouped_gemm else 5) + (second and "moe_act" not in recomputed)
        weights = self.gathered_weights(kind) * (2 / 3 if "moe_act" in recomputed else 1)
        return self.rows * (first * fields.hidden_size + copies * width) * size + weights

    def gathered_weights(self, kind: LayerKind) -> float:
        if not self.case.fields.moe_shard_expert_weights:
            return 0
        return layer_counts(self.case, kind).expert * self.case.layout.edp * self.case.width

    def working(self, kind: LayerKind) -> float:
        """What one layer has alive at once beyond what it saves, in either direction: its widest few tensors."""
        fields, layout, size = self.case.fields, self.case.layout, self.case.width
        attention = (
            (self.tokens + self.keys)
            * fields.num_attention_heads
            / layout.tp
            * sum(head_widths(fields))
        )
        mlp = 4 * self.tokens * fields.ffn_hidden_size / layout.tp
        if kind.sparse:
            moved = 3 if layout.ep * layout.etp > 1 else 2
            mlp = self.rows * (
                moved * fields.hidden_size + 3 * fields.moe_ffn_hidden_size / layout.etp
            )
            if fields.moe_token_dispatcher_type == "allgather":
                mlp += 2 * self.own * layout.ep * layout.etp * fields.hidden_size
        return 4 * self.hidden + max(2 * attention, mlp) * size + 2 * self.gathered_weights(kind)


def saved_by_layers(case: Case, stage: int) -> tuple[float, float]:
    """For one microbatch: what stays until its backward pass, and the most that a recomputation brings back at once."""
    fields, kinds = case.fields, case.stage_kinds(stage)
    one, count = (
        Pass(case, case.microbatch.tokens, case.microbatch.keys),
        fields.recompute_num_layers,
    )
    whole = {kind: one.layer(kind) for kind in kinds}
    if fields.recompute_granularity == "selective":
        kept = {kind: one.layer(kind, frozenset(fields.recompute_modules)) for kind in kinds}
        return sum(kept[kind] * times for kind, times in kinds.items()), max(
            whole[k] - kept[k] for k in kinds
        )
    if fields.recompute_granularity != "full":
        return sum(whole[kind] * times for kind, times in kinds.items()), 0
    if fields.recompute_method == "uniform":
        return -(-case.stages[stage] // count) * one.hidden, count * max(whole.values())
    layers = case.stage_layers(stage)
    return len(layers[:count]) * one.hidden + sum(whole[kind] for kind in layers[count:]), max(
        whole.values()
    )


def logits_at_peak(case: Case) -> float:
    """Of a chunk, in either direction: what it saves, and a float32 copy for the temperature."""
    batch, chunk = case.microbatch, case.settings["policy"]["logprob_chunk_size"]
    sorted_for_cut = _cuts(case) * case.model.vocab_size * 24
    rows = min(chunk or batch.loss_tokens, batch.loss_tokens)
    return rows * (_saved_by_logits(case) + vocabulary_rows(case) * 4 + sorted_for_cut)


def saved_by_head(case: Case) -> tuple[float, float]:
    """On the last stage: what the final norm and the log-probabilities keep, and what the logits need for a moment."""
    batch, chunk, hidden = (
        case.microbatch,
        case.settings["policy"]["logprob_chunk_size"],
        case.fields.hidden_size,
    )
    one = Pass(case, batch.tokens, batch.keys)
    inputs = (
        one.norm(one.own * hidden)
        + bool(chunk or not case.lora_rank) * batch.loss_tokens * hidden * case.width
    )
    logits = 0 if chunk else batch.loss_tokens * _saved_by_logits(case)
    return inputs + logits, logits_at_peak(case) - logits


def _cuts(case: Case) -> bool:
    generation = case.settings["policy"]["generation"]
    return generation["top_p"] < 1 or (generation["top_k"] or 0) > 0


def _saved_by_logits(case: Case) -> int:
    """For one token: a float32 softmax; with a cut, two and a mask."""
    return vocabulary_rows(case) * (9 if _cuts(case) else 4)
