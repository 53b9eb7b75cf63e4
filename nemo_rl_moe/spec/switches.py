"""The MoE switches that turn themselves off where a model or a layout has no use for them."""

from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.keys import keys_of
from nemo_rl_moe.config.schema.marks import Backend
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.spec.layout import Layout

SHARD, WEIGHT_GATHER, TOKEN_GATHER = (
    "moe_shard_expert_weights",
    "moe_offload_fsdp_all_gather",
    "moe_offload_ep_all_gather",
)
_REPLACED = {
    name: key.mark.replaces
    for name, key in keys_of(MegatronConfig).items()
    if isinstance(key.mark, Backend)
}


def reasons_off(fields: BackendFields, layout: Layout) -> dict[str, str]:
    """Each switch that is set and cannot act, and why."""
    dispatcher, dense = fields.moe_token_dispatcher_type, not fields.num_moe_experts
    grid = (
        f"pipeline {layout.pp} x expert {layout.ep} x expert-tensor {layout.etp} "
        f"takes all {layout.ranks} ranks"
    )
    unsharded = [
        (dense, "the model has no experts"),
        (
            not fields.moe_grouped_gemm,
            "only grouped experts are sharded, and moe_grouped_gemm is false",
        ),
        (layout.edp < 2, f"no expert has a second copy to share its weights with ({grid})"),
    ]
    obstacles = {
        SHARD: unsharded,
        WEIGHT_GATHER: [
            (not fields.values[SHARD], f"there is no weight gather without {SHARD}"),
            *unsharded,
        ],
        TOKEN_GATHER: [
            (dense, "the model has no experts"),
            (
                dispatcher != "allgather",
                f"the {dispatcher} dispatcher gathers no tokens; allgather does",
            ),
            (
                layout.ep * layout.etp == 1,
                "every rank holds every expert, so no tokens are gathered",
            ),
        ],
    }
    first = {
        name: next((why for holds, why in each if holds), None) for name, each in obstacles.items()
    }
    return {name: why for name, why in first.items() if why and fields.values[name]}


def replacements(fields: BackendFields, layout: Layout) -> dict[str, Any]:
    """The value that runs, for each field whose own cannot."""
    replaced = {
        name: values[fields.values[name]]
        for name, values in _REPLACED.items()
        if fields.values[name] in values
    }
    return replaced | dict.fromkeys(reasons_off(fields, layout), False)


def in_force(fields: BackendFields, layout: Layout) -> BackendFields:
    """The values that the ranks end up with."""
    return fields.changed(replacements(fields, layout))
