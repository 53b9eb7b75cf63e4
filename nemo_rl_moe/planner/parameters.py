"""The parameters that one rank holds."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.spec.capacity import head_widths
from nemo_rl_moe.spec.layout import Layout


class Counts(NamedTuple):
    dense: int = 0
    expert: int = 0
    trained_dense: int = 0
    trained_expert: int = 0

    def plus(self, other: "Counts", times: int = 1) -> "Counts":
        return Counts(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def held(self) -> int:
        return self.dense + self.expert

    @property
    def trained(self) -> int:
        return self.trained_dense + self.trained_expert


def _attention(case: Case) -> Iterator[tuple[str, int, int]]:
    """Each projection's name, and this rank's rows and columns of it."""
    fields, tp, hidden = case.fields, case.layout.tp, case.fields.hidden_size
    heads, (key, value) = fields.num_attention_heads, head_widths(fields)
    yield "proj", hidden, heads * value // tp
    if not fields.multi_latent_attention:
        yield "qkv", (heads + 2 * fields.num_query_groups) * key // tp, hidden
        return
    if rank := fields.q_lora_rank:
        yield "q_down_proj", rank, hidden
    yield "q_up_proj" if rank else "q_proj", heads * key // tp, rank or hidden
    yield "kv_down_proj", fields.kv_lora_rank + fields.qk_pos_emb_head_dim, hidden
    yield "kv_up_proj", heads * (fields.qk_head_dim + value) // tp, fields.kv_lora_rank


def _mlp(name: str, hidden: int, width: int) -> list[tuple[str, int, int]]:
    return [(f"{name}.linear_fc1", 2 * width, hidden), (f"{name}.linear_fc2", hidden, width)]


def layer_counts(case: Case, kind: LayerKind) -> Counts:
    fields, layout, hidden, rank = case.fields, case.layout, case.fields.hidden_size, case.lora_rank
    matrices = [
        (f"self_attention.linear_{name}", rows, columns) for name, rows, columns in _attention(case)
    ]
    vectors = (
        2 * hidden
        + fields.qk_layernorm * 2 * fields.kv_channels
        + fields.add_qkv_bias * matrices[1][1]
    )
    if fields.multi_latent_attention:
        vectors += (fields.q_lora_rank or 0) + fields.kv_lora_rank
    name, width = (
        ("mlp.shared_experts", "moe_shared_expert_intermediate_size")
        if kind.sparse
        else ("mlp", "ffn_hidden_size")
    )
    matrices += (
        _mlp(name, hidden, fields.values[width] // layout.tp) if fields.values[width] else []
    )
    router = kind.sparse * hidden * (fields.num_moe_experts or 0)
    base = vectors + router + sum(rows * columns for _, rows, columns in matrices)
    adapters = sum(
        rank * (rows + columns) for name, rows, columns in matrices if name in kind.adapted
    )
    experts = expert_adapters = 0
    if kind.sparse:
        local, copies = (
            fields.num_moe_experts // layout.ep,
            layout.edp if fields.moe_shard_expert_weights else 1,
        )
        for name, rows, columns in _mlp(
            "mlp.experts", hidden, fields.moe_ffn_hidden_size // layout.etp
        ):
            own_rows, own_a_rows = (
                math.ceil(local * rows / copies),
                math.ceil(local * rank / copies),
            )
            experts += own_rows * columns
            expert_adapters += (name in kind.adapted) * (own_a_rows * columns + own_rows * rank)
    if rank:
        return Counts(base + adapters, experts + expert_adapters, adapters, expert_adapters)
    return Counts(
        base,
        experts,
        base - router * case.settings["policy"]["megatron_cfg"]["freeze_moe_router"],
        experts,
    )


def vocabulary_rows(case: Case) -> int:
    return math.ceil(case.model.vocab_size / case.layout.tp)


def stage_counts(case: Case, stage: int) -> Counts:
    """Tied embeddings are held twice where the first stage is not the last."""
    first, last, hidden = stage == 0, stage == len(case.stages) - 1, case.fields.hidden_size
    tables = first + last - (first and last and case.model.tied_embeddings)
    ends = (tables * vocabulary_rows(case) + last) * hidden
    counts = Counts(dense=ends, trained_dense=0 if case.lora_rank else ends)
    for kind, times in case.stage_kinds(stage).items():
        counts = counts.plus(layer_counts(case, kind), times)
    return counts


def model_counts(case: Case) -> Counts:
    """Of the whole model, with any adapters."""
    return stage_counts(replace(case, layout=Layout(1), stages=[len(case.layers)]), 0)
