"""The `config.json` of a model as it trains: with what the recipe's backend keys changed in it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import is_moe_layer
from nemo_rl_moe.models.source import describe

# Of the fields that a recipe can change, those that change the logits, and Megatron's defaults for them.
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
# They describe tensors or code that an export does not have, or follow from other keys.
_OUTDATED = (
    "quantization_config",
    "auto_map",
    "torch_dtype",
    "layer_types",
    "qk_head_dim",
    "num_mtp_layers",
)


def config_as_trained(
    config: Mapping[str, Any], fields: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """A config for the backend values `fields`, and the fields that its family has no way to state."""
    model = describe(config).model
    wanted = _numerics(model, fields)
    keys = {
        "num_hidden_layers": fields["num_layers"],
        "rms_norm_eps": fields["layernorm_epsilon"],
        "attention_multiplier": wanted["softmax_scale"],
        "num_experts_per_tok": fields["moe_router_topk"],
        "norm_topk_prob": not wanted.get("moe_router_pre_softmax"),
        "routed_scaling_factor": wanted.get("moe_router_topk_scaling_factor", 1.0),
        "n_group": wanted.get("moe_router_num_groups") or 1,
        "topk_group": wanted.get("moe_router_group_topk") or 1,
        "num_key_value_heads": fields["num_query_groups"],
        "tie_word_embeddings": model.tied_embeddings,
    }
    unread = describe(config, keys).unread_overrides
    result = {name: value for name, value in config.items() if name not in _OUTDATED}
    result |= {name: value for name, value in keys.items() if name not in unread}
    if fields["multi_latent_attention"]:
        result.pop("head_dim", None)
        result["num_nextn_predict_layers"] = 0
    if result.get("mlp_only_layers"):
        result["mlp_only_layers"] = [
            layer for layer in result["mlp_only_layers"] if layer in range(fields["num_layers"])
        ]

    exported = describe(result).model
    found = _numerics(exported, exported.fields)
    if found.get("moe_router_enable_expert_bias"):
        wanted["moe_router_enable_expert_bias"] = True  # a bias of zeros is none
    return result, [name for name in wanted if not _same(wanted[name], found.get(name))]


def differences(then: Model, now: Model) -> dict[str, tuple[Any, Any]]:
    """What makes two descriptions different models."""
    if then.family != now.family:
        return {"family": (then.family, now.family)}
    old, new = ({**dataclasses.asdict(model), **model.fields} for model in (then, now))
    ignored = ("fields", "max_positions", "stored_names")
    return {
        name: (old[name], new[name])
        for name in old
        if name not in ignored and old[name] != new[name]
    }


def _numerics(model: Model, fields: Mapping[str, Any]) -> dict[str, Any]:
    """With one spelling for each behaviour."""
    family = {"num_moe_experts": None, "moe_layer_freq": 1, **model.fields}
    layers = range(min(fields["num_layers"], family["num_layers"]))
    routes = any(is_moe_layer(BackendFields.of(family), layer) for layer in layers)
    values = {
        name: fields.get(name, default)
        for name, default in (_NUMERICS | _ROUTER if routes else _NUMERICS).items()
    }
    latent = family.get("multi_latent_attention")
    key_width = (
        family["qk_head_dim"] + family["qk_pos_emb_head_dim"] if latent else family["kv_channels"]
    )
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
    return (
        math.isclose(a, b, rel_tol=1e-9)
        if isinstance(a, float) and isinstance(b, float)
        else a == b
    )
