"""The seconds of a step, roughly. It ranks layouts, and has not been held to a GPU."""

import math

from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import Device
from nemo_rl_moe.planner.memory import gradient_width
from nemo_rl_moe.planner.parameters import Counts
from nemo_rl_moe.spec.capacity import cache_bytes_per_token, head_widths

_EFFICIENCY = 0.4  # of the peak FLOPs, in large products
_LAYER_SECONDS = 5e-4  # to launch one layer's kernels
_WAIT_SECONDS = {
    True: 3e-5,
    False: 1e-4,
}  # for one small collective, inside a node and between nodes


def step_seconds(case: Case, whole: Counts, device: Device) -> dict[str, float]:
    fields, layout, batch, layers = case.fields, case.layout, case.microbatch, len(case.layers)
    per_node, experts = case.settings["cluster"]["gpus_per_node"], layout.ep * layout.etp
    topk = fields.moe_router_topk if whole.expert else 0
    kl = bool(case.settings["loss_fn"]["reference_policy_kl_penalty"])
    other_passes = kl + (fields.recompute_granularity == "full") + (case.batch < case.rollout)

    # One microbatch's forward pass through the largest stage, on one rank.
    share, context = max(case.stages) / layers, (case.prompt + case.completion) / 2
    busiest = min(case.imbalance, layout.ep)
    active = whole.dense + whole.expert * topk / (fields.num_moe_experts or 1) * busiest
    flops = (
        2 * active + 2 * layers * fields.num_attention_heads * sum(head_widths(fields)) * context
    )
    forward = share * max(
        batch.tokens * flops / layout.tp / device.flops / _EFFICIENCY, layers * _LAYER_SECONDS
    )
    hidden, expert_bytes = (
        batch.tokens * fields.hidden_size * case.width,
        whole.expert * case.width / experts,
    )
    gathered = expert_bytes * share * fields.moe_shard_expert_weights
    tokens_sent = (
        experts if fields.moe_token_dispatcher_type == "allgather" else topk * layout.etp * busiest
    )
    exchanges = [  # bytes, the group's size, and the ranks that it spans
        (4 * hidden * max(case.stages), layout.tp, layout.tp),
        (
            batch.tokens * layout.cp * cache_bytes_per_token(fields, max(case.stages)),
            layout.cp,
            layout.tp * layout.cp,
        ),
        (2 * hidden / layout.tp * tokens_sent * max(case.stages), experts, experts),
        (hidden / layout.tp, layout.pp, layout.ranks),
        (gathered, layout.edp, layout.ranks // layout.pp),
    ]
    updates = case.rollout // case.batch
    summed = 2 * share * gradient_width(case) * updates
    gradients = [
        (summed * whole.trained_dense / layout.tp, layout.replicas, layout.ranks // layout.pp),
        (
            summed * whole.trained_expert / experts * (not gathered),
            layout.edp,
            layout.ranks // layout.pp,
        ),
    ]

    def traffic(parts: list[tuple[float, int, int]], inside: bool) -> float:
        rate = device.inside_node if inside else device.between_nodes
        return (
            sum(
                size * (1 - 1 / group)
                for size, group, span in parts
                if (span <= per_node) == inside
            )
            / rate
        )

    microbatches = batch.count * updates
    compute = microbatches * forward * ((2 if case.lora_rank else 3) + other_passes)
    inside, between = (
        microbatches * (2 + other_passes) * traffic(exchanges, near) for near in (True, False)
    )

    # Decoding visits the stages one after another, reading their weights and caches.
    cache, waits = (
        case.cache,
        sum(
            calls * _WAIT_SECONDS[group <= per_node]
            for calls, group in ((4, layout.tp), (4, experts))
            if group > 1
        ),
    )
    touched = min(
        cache.sequences_at_last
        * topk
        * max(layout.ep / layout.tp, 1)
        / (fields.num_moe_experts or 1),
        1,
    )
    read = whole.dense * case.width / layout.tp + expert_bytes * touched
    read += cache.held / 2 * cache_bytes_per_token(fields, layers)
    token = read / device.bandwidth + layers * (_LAYER_SECONDS + waits)
    token += (traffic(exchanges[-1:], True) + traffic(exchanges[-1:], False)) / share
    return {
        "generation": math.ceil(case.replica_sequences / cache.sequences_at_last)
        * case.completion
        * token,
        "compute": compute,
        "bubble": (compute + inside + between) * (layout.pp - 1) / batch.count,
        "traffic inside nodes": inside + traffic(gradients, True),
        "traffic between nodes": between + traffic(gradients, False),
    }
