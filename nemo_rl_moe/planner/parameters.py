"""The parameters that one rank holds."""

import math
from dataclasses import replace
from typing import NamedTuple

from nemo_rl_moe.models.weights import Linear, Table
from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.spec.layout import Layout


class Counts(NamedTuple):
    dense: int = 0
    expert: int = 0
    trained_dense: int = 0
    trained_expert: int = 0  # with the tables, which train as experts do
    table: int = 0  # of n-grams. A token reads only a few of their rows

    def plus(self, other: "Counts", times: int = 1) -> "Counts":
        return Counts(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def held(self) -> int:
        return self.dense + self.expert + self.table

    @property
    def trained(self) -> int:
        return self.trained_dense + self.trained_expert


def layer_counts(case: Case, kind: LayerKind) -> Counts:
    dense = expert = dense_adapters = expert_adapters = routers = frozen = 0
    for tensor in kind.spec.replicated:
        if tensor.role != "buffer":
            dense += math.prod(tensor.shape)
        if tensor.role == "router":
            routers += math.prod(tensor.shape)
        if tensor.role == "frozen":
            frozen += math.prod(tensor.shape)
    dense += sum(math.prod(each.shape) for each in kind.spec.per_head) // case.layout.tp
    for linear in kind.spec.linears:
        lora_rank = case.lora_rank if linear.name in kind.adapted else 0
        base, adapter = _linear_counts(case, linear, lora_rank)
        if linear.experts:
            expert += base
            expert_adapters += adapter
        else:
            dense += base
            dense_adapters += adapter
            frozen += base if linear.frozen else 0
    table = sum(_table_count(case, each) for each in kind.spec.tables)
    if case.lora_rank:
        return Counts(
            dense + dense_adapters, expert + expert_adapters, dense_adapters, expert_adapters, table
        )
    frozen += routers if case.settings["policy"]["megatron_cfg"]["freeze_moe_router"] else 0
    return Counts(dense, expert, dense - frozen, expert + table, table)


def _table_count(case: Case, table: Table) -> int:
    layout, (rows, width) = case.layout, table.shape
    ranks = layout.ep * layout.etp * (layout.edp if case.fields.moe_shard_expert_weights else 1)
    return math.ceil(rows / ranks) * width


def _linear_counts(case: Case, linear: Linear, lora_rank: int) -> tuple[int, int]:
    """One rank's parameters of a linear layer, and of an adapter on it."""
    layout = case.layout
    rows, columns = linear.local_shape(layout.etp if linear.experts else layout.tp)
    a_rows = lora_rank
    if linear.experts:
        # The local experts' rows are stacked, and sharding cuts that stack over their copies.
        local = linear.experts // layout.ep
        shards = layout.edp if case.fields.moe_shard_expert_weights else 1
        rows = math.ceil(local * rows / shards)
        a_rows = math.ceil(local * lora_rank / shards)
    bias = rows if linear.bias else 0
    return rows * columns + bias, a_rows * columns + rows * lora_rank


def vocabulary_rows(case: Case) -> int:
    return math.ceil(case.model.vocab_size / case.layout.tp)


def per_layer_table(case: Case) -> int:
    """The parameters of any table of per-layer embeddings, which cost no FLOPs."""
    inputs = case.model.per_layer_inputs
    return inputs.table_size if inputs else 0


def head_rows(case: Case) -> int:
    """The outputs of one rank's part of the output layer."""
    return 1 if case.model.scalar_head else vocabulary_rows(case)


def stage_counts(case: Case, stage: int) -> Counts:
    """Count one rank's parameters in a stage. With PP, tied embeddings are held at both ends."""
    first = stage == 0
    last = stage == len(case.stages) - 1
    hidden = case.fields.hidden_size
    ends = vocabulary_rows(case) * hidden if first else 0
    if first and (inputs := case.model.per_layer_inputs):
        ends += inputs.parameters(hidden, case.layout.tp)
    if last:
        ends += sum(math.prod(each.shape) for each in case.model.final_weights(hidden))
        if not (first and case.model.head_is_embedding):
            ends += head_rows(case) * hidden
    with_lora = hidden if last and case.model.scalar_head else 0  # such a head trains whole
    counts = Counts(dense=ends, trained_dense=with_lora if case.lora_rank else ends)
    for kind, times in case.stage_kinds(stage).items():
        counts = counts.plus(layer_counts(case, kind), times)
    return counts.plus(_mtp_counts(case)) if last and case.held_mtp_layers else counts


def mtp_own_parameters(case: Case) -> int:
    """The parameters of a multi-token-prediction layer outside its blocks, on any rank."""
    assert case.model.mtp is not None
    return sum(math.prod(each.shape) for each in case.model.mtp.weights(0, case.fields.hidden_size))


def _mtp_counts(case: Case) -> Counts:
    """What multi-token prediction adds to a rank of the last stage."""
    mtp, own = case.fields.mtp, mtp_own_parameters(case)
    layer = Counts(dense=own, trained_dense=own)
    for kind in case.mtp_blocks:
        layer = layer.plus(layer_counts(case, kind))
    if not mtp.num_layers:  # it is held only for the engine's drafter
        return Counts(layer.dense, layer.expert)
    is_copied = mtp.needs_embedding_copy(len(case.stages), case.model.head_is_embedding)
    copy = vocabulary_rows(case) * case.fields.hidden_size * is_copied
    return Counts(dense=copy, trained_dense=copy).plus(layer, case.held_mtp_layers)


def model_counts(case: Case) -> Counts:
    """Count the parameters of the whole model, with any adapters."""
    return stage_counts(replace(case, layout=Layout(1), stages=[len(case.layers)]), 0)
