"""Build the `config.json` of the model as trained, including the recipe's backend overrides."""

import math
from collections.abc import Mapping
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.layers import head_widths
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.source import describe

# The fields that a recipe can change and that change the logits, with Megatron's defaults.
_NUMERICS: dict[str, Any] = {"num_layers": None, "layernorm_epsilon": None, "softmax_scale": None}
_ROUTER: dict[str, Any] = {
    "moe_router_topk": None,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_enable_expert_bias": False,
}
# Keys dropped on export. They describe tensors or code that it lacks, or follow from other keys.
_OUTDATED = ("quantization_config", "auto_map", "torch_dtype", "layer_types")


def config_as_trained(
    config: Mapping[str, Any], fields: BackendFields
) -> tuple[dict[str, Any], list[str]]:
    """Return a config for the effective `fields`, and the fields that it cannot express."""
    model = describe(config).model
    wanted = _numerics(model, fields)
    common = {
        "num_hidden_layers": fields.num_layers,
        "rms_norm_eps": fields.layernorm_epsilon,
        "num_experts_per_tok": fields.moe_router_topk,
        "num_key_value_heads": fields.num_query_groups,
        "tie_word_embeddings": model.tied_embeddings,
    }
    unread = describe(config, common).unread_overrides
    result = {name: value for name, value in config.items() if name not in _OUTDATED}
    result = {name: value for name, value in result.items() if not name.startswith("mtp_")}
    result |= {name: value for name, value in common.items() if name not in unread}
    if len(kinds := config.get("layer_types") or ()) >= fields.num_layers:
        result["layer_types"] = list(kinds[: fields.num_layers])
    family = families()[model.family]
    result = dict(family.as_trained(result, fields.changed(_ROUTER | wanted)))
    result["model_type"] = family.exported_type or model.family

    exported = describe(result).model
    found = _numerics(exported, exported.own_fields)
    if found.get("moe_router_enable_expert_bias"):
        wanted["moe_router_enable_expert_bias"] = True  # a zero bias is the same as no bias
    return result, [name for name in wanted if not _same(wanted[name], found.get(name))]


def differences(then: Model, now: Model) -> dict[str, tuple[Any, Any]]:
    """Return the attributes in which two models differ, each with its old and new value."""
    if then.family != now.family:
        return {"family": (then.family, now.family)}
    old, new = ({**vars(model), **vars(model.options), **model.fields} for model in (then, now))
    ignored = ("fields", "own_fields", "max_positions", "mtp", "naming", "options")
    return {
        name: (old.get(name), new.get(name))
        for name in old | new
        if name not in ignored and old.get(name) != new.get(name)
    }


def _numerics(model: Model, fields: BackendFields) -> dict[str, Any]:
    """Return the fields that change the logits, normalised so that equivalent values match."""
    routes = any(layer.is_moe for layer in model.layers(fields))
    defaults = _NUMERICS | _ROUTER if routes else _NUMERICS
    values = {name: fields.values.get(name, default) for name, default in defaults.items()}
    key_width, _ = head_widths(fields)
    values["softmax_scale"] = values["softmax_scale"] or key_width**-0.5
    if routes:
        values["moe_router_topk_scaling_factor"] = values["moe_router_topk_scaling_factor"] or 1.0
        values["moe_router_pre_softmax"] &= values["moe_router_score_function"] == "softmax"
        if not values["moe_router_group_topk"]:
            values["moe_router_num_groups"] = None
        if values["moe_router_num_groups"] == 1:
            values["moe_router_num_groups"] = values["moe_router_group_topk"] = None
    return values


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-9)
    return a == b
