"""A rough estimate of a step's time. It only ranks layouts, and is not calibrated on a GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from nemo_rl_moe.models.layers import head_widths
from nemo_rl_moe.models.mixers import Attention
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import Device
from nemo_rl_moe.planner.memory import gradient_width
from nemo_rl_moe.planner.parameters import Counts, per_layer_table

_EFFICIENCY = 0.4  # of the peak FLOPs, in large products
LAYER_SECONDS = 5e-4  # to launch one layer's kernels
# For one small collective, by whether it stays inside a node.
WAIT_SECONDS = {True: 3e-5, False: 1e-4}


class _Exchange(NamedTuple):
    size: float  # in bytes
    group: int  # the ranks that take part
    span: int  # the consecutive ranks that they lie among


def step_seconds(case: Case, whole: Counts, device: Device) -> dict[str, float]:
    """One step's seconds by cause. `whole` counts the whole model."""
    layout, batch = case.layout, case.microbatch
    other_passes = [
        case.has_reference,
        case.fields.recompute_granularity == "full",
        case.batch < case.rollout,  # for the old log-probabilities
    ].count(True)
    updates = case.rollout // case.batch
    microbatches = batch.count * updates
    passes = (2 if case.lora_rank else 3) + other_passes
    compute = microbatches * _forward_seconds(case, whole, device) * passes

    exchanges = [*_activation_exchanges(case, whole), weight_gather(case, whole)]
    inside, between = (
        microbatches * (2 + other_passes) * seconds for seconds in traffic(case, device, exchanges)
    )
    reduced_inside, reduced_between = traffic(case, device, _reductions(case, whole, updates))
    return {
        "generation": case.generation.seconds(whole, device) if case.algorithm.generates else 0.0,
        "compute": compute,
        "bubble": (compute + inside + between) * (layout.pp - 1) / batch.count,
        "traffic inside nodes": inside + reduced_inside,
        "traffic between nodes": between + reduced_between,
    }


def training_seconds(seconds: Mapping[str, float]) -> float:
    """All of `step_seconds` but generation."""
    return sum(value for cause, value in seconds.items() if cause != "generation")


def total_seconds(seconds: Mapping[str, float], overlapped: bool) -> float:
    """A step's time. If generation and training overlap, it is that of the slower one."""
    sides = seconds["generation"], training_seconds(seconds)
    return max(sides) if overlapped else sum(sides)


def stage_share(case: Case) -> float:
    """The largest stage's share of the layers."""
    return max(case.stages) / len(case.layers)


def topk(case: Case, whole: Counts) -> int:
    return case.fields.moe_router_topk if whole.expert else 0


def expert_bytes(case: Case, whole: Counts) -> float:
    """One rank's expert weights, through all stages and before any sharding."""
    return whole.expert * case.width / (case.layout.ep * case.layout.etp)


def _forward_seconds(case: Case, whole: Counts, device: Device) -> float:
    """One microbatch's forward pass through the largest stage, on one rank."""
    fields, layout, layers = case.fields, case.layout, len(case.layers)
    context = (case.prompt + case.completion) / 2
    busiest = min(case.imbalance, layout.ep)
    chosen = whole.expert * topk(case, whole) / (fields.num_moe_experts or 1) * busiest
    attention = (
        2 * context * sum(each.heads * sum(each.head_widths) for each in case.full_attention)
    )
    flops = 2 * (whole.dense - per_layer_table(case) + chosen) + attention
    seconds = case.microbatch.tokens * flops / layout.tp / device.flops / _EFFICIENCY
    return stage_share(case) * max(seconds, layers * LAYER_SECONDS)


def _activation_exchanges(case: Case, whole: Counts) -> list[_Exchange]:
    """What one pass of a microbatch sends for TP, CP, the experts and PP."""
    fields, layout, tokens = case.fields, case.layout, case.microbatch.tokens
    layers = max(case.stages)
    experts = layout.ep * layout.etp
    hidden = tokens * fields.hidden_size * case.width
    of_a_token = max(fields.num_query_groups // layout.tp, 1) * sum(head_widths(fields))
    attending = sum(isinstance(kind.spec.mixer, Attention) for kind in case.layers)
    keys = tokens * layout.cp * of_a_token * case.width * attending * stage_share(case)
    copies: float = experts
    if fields.moe_token_dispatcher_type != "allgather":
        copies = topk(case, whole) * layout.etp * min(case.imbalance, layout.ep)
    return [
        _Exchange(4 * hidden * layers, layout.tp, layout.tp),
        _Exchange(keys, layout.cp, layout.tp * layout.cp),
        _Exchange(2 * hidden / layout.tp * copies * layers, experts, experts),
        _Exchange(hidden * case.model.stream_count / layout.tp, layout.pp, layout.ranks),
    ]


def weight_gather(case: Case, whole: Counts) -> _Exchange:
    size = 0.0
    if case.fields.moe_shard_expert_weights:
        size = expert_bytes(case, whole) * stage_share(case)
    return _Exchange(size, case.layout.edp, case.layout.ranks // case.layout.pp)


def _reductions(case: Case, whole: Counts, updates: int) -> list[_Exchange]:
    """A step's gradient reductions. Sharded experts reduce theirs with each pass instead."""
    layout = case.layout
    stage = layout.ranks // layout.pp
    each = 2 * stage_share(case) * gradient_width(case) * updates
    reductions = [_Exchange(each * whole.trained_dense / layout.tp, layout.replicas, stage)]
    if not case.fields.moe_shard_expert_weights:
        size = each * whole.trained_expert / (layout.ep * layout.etp)
        reductions.append(_Exchange(size, layout.edp, stage))
    return reductions


def traffic(case: Case, device: Device, exchanges: list[_Exchange]) -> tuple[float, float]:
    """The seconds that the exchanges take inside nodes, and between nodes."""
    per_node = case.settings["cluster"]["gpus_per_node"]
    inside = sum(size * (1 - 1 / group) for size, group, span in exchanges if span <= per_node)
    between = sum(size * (1 - 1 / group) for size, group, span in exchanges if span > per_node)
    return inside / device.inside_node, between / device.between_nodes
