"""The projections in a model's layers, by Megatron's names, and which of them LoRA adapts."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.schema.megatron import PeftConfig


def is_moe_layer(fields: BackendFields, layer: int) -> bool:
    pattern = fields.moe_layer_freq
    return bool(
        fields.num_moe_experts
        and (pattern[layer] if isinstance(pattern, list) else layer % pattern == 0)
    )


def projections(fields: BackendFields, layer: int) -> Iterator[str]:
    """`layer` counts from 0 over the whole model, so a name means the same in every layout."""
    if fields.multi_latent_attention:
        query = ["q_down_proj", "q_up_proj"] if fields.q_lora_rank else ["q_proj"]
        attention = [*query, "kv_down_proj", "kv_up_proj", "proj"]
    else:
        attention = ["qkv", "proj"]
    mlps = ["mlp"]
    if is_moe_layer(fields, layer):
        mlps = [
            "mlp.experts",
            *(["mlp.shared_experts"] if fields.moe_shared_expert_intermediate_size else []),
        ]
    yield from (f"decoder.layers.{layer}.self_attention.linear_{name}" for name in attention)
    yield from (
        f"decoder.layers.{layer}.{mlp}.linear_{name}" for mlp in mlps for name in ("fc1", "fc2")
    )


def matches(projection: str, pattern: str) -> bool:
    return fnmatchcase(projection, pattern) or fnmatchcase(projection, f"*.{pattern}")


def is_adapted(projection: str, peft: PeftConfig) -> bool:
    wanted = any(matches(projection, pattern) for pattern in peft["target_modules"] or ["*"])
    return wanted and not any(matches(projection, pattern) for pattern in peft["exclude_modules"])
