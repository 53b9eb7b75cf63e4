"""Parsers for the groups of `config.json` keys that several families share."""

from collections.abc import Callable, Sequence
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models.layers import ATTENTION, RECURRENCE
from nemo_rl_moe.models.model import Config, HfConfig
from nemo_rl_moe.models.mtp import MTP_COUNTS, Mtp, MtpNames

# RL must not add a term to the objective, or move a router's bias, unless the recipe asks.
_MOE_DEFAULTS = {
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
    "moe_router_bias_update_rate": 0.0,
}
_FULL = "full_attention"
# A Mamba hybrid's mixers, by their names in Transformers 5 and in Transformers 4.
MIXERS = {
    "linear_attention": RECURRENCE,
    _FULL: ATTENTION,
    "mamba": RECURRENCE,
    "attention": ATTENTION,
}


def experts(
    hf: HfConfig, count: str, width: str, top_k: str = "num_experts_per_tok"
) -> dict[str, Any]:
    """Read the routed experts' fields. The other arguments name the config keys to read."""
    return _MOE_DEFAULTS | {
        "num_moe_experts": hf.experts(count),
        "moe_ffn_hidden_size": hf.size(width),
        "moe_router_topk": hf.size(top_k),
    }


def softmax_router(hf: HfConfig) -> dict[str, Any]:
    # A softmax over the chosen experts equals a softmax over all of them, normalised again.
    return {"moe_router_pre_softmax": not hf.flag("norm_topk_prob")}


def softmax_router_as_trained(config: Config, fields: BackendFields) -> Config:
    result = {**config, "norm_topk_prob": not fields.moe_router_pre_softmax}
    if dense := config.get("mlp_only_layers"):
        result["mlp_only_layers"] = [layer for layer in dense if layer in range(fields.num_layers)]
    return result


def softmax_router_tiny_like(config: Config, fields: BackendFields) -> Config:
    """Make a tiny model keep the real one's `norm_topk_prob`, and a dense layer if it has any."""
    changes = {}
    if not config.get("norm_topk_prob"):
        changes["norm_topk_prob"] = config.get("norm_topk_prob")
    if isinstance(fields.moe_layer_freq, list):
        changes |= {"decoder_sparse_step": 1, "mlp_only_layers": [0]}
    return changes


def sparse_layers(hf: HfConfig) -> dict[str, Any]:
    """Read which layers are MoE layers from Qwen's keys."""
    every, dense = hf.size("decoder_sparse_step", 1), hf.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise InputError(f"its mlp_only_layers is {dense!r}, and must be a list")
    sparse = [int((layer + 1) % every == 0 and layer not in dense) for layer in range(hf.layers)]
    return {"moe_layer_freq": 1 if all(sparse) else sparse}


def gated_shared_expert(hf: HfConfig) -> dict[str, Any]:
    return {
        "moe_shared_expert_intermediate_size": hf.size("shared_expert_intermediate_size"),
        "moe_shared_expert_gate": True,
    }


SIGMOID_ROUTER = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}


def grouped_router(hf: HfConfig) -> dict[str, Any]:
    """Read DeepSeek-V3's router: biased sigmoid scores, group-limited top-k, and scaling."""
    hf.require("norm_topk_prob", True)
    groups, chosen = hf.size("n_group", 1), hf.size("topk_group", 1)
    return SIGMOID_ROUTER | {
        "moe_router_num_groups": groups if groups > 1 else None,
        "moe_router_group_topk": chosen if groups > 1 else None,
        "moe_router_topk_scaling_factor": hf.number("routed_scaling_factor", 1.0),
    }


def grouped_router_as_trained(config: Config, fields: BackendFields) -> Config:
    """Write the trained router's keys, and state no MTP layers, as the text model has none."""
    return {name: value for name, value in config.items() if name != "num_mtp_layers"} | {
        "norm_topk_prob": True,
        "routed_scaling_factor": fields.moe_router_topk_scaling_factor or 1.0,
        "n_group": fields.moe_router_num_groups or 1,
        "topk_group": fields.moe_router_group_topk or 1,
        "num_nextn_predict_layers": 0,
    }


def grouped_router_tiny_like(config: Config, fields: BackendFields) -> Config:
    """Switch off in a tiny model what the real one switches off with a size of 0 or null."""
    switches = ("q_lora_rank", "n_shared_experts", "first_k_dense_replace")
    changes = {name: config[name] for name in switches if not config.get(name, True)}
    if not fields.moe_router_group_topk:
        changes |= {"n_group": 1, "topk_group": 1}
    return changes


def deepseek_experts(hf: HfConfig, dense_layers: int) -> dict[str, Any]:
    """Read DeepSeek's MoE: leading dense layers, then routed and shared experts of one width.

    `dense_layers` is the default for `first_k_dense_replace`.
    """
    dense = hf.size("first_k_dense_replace", dense_layers, least=0)
    shared = hf.size("moe_intermediate_size") * hf.size("n_shared_experts", 0, least=0)
    return {
        **experts(hf, "n_routed_experts", "moe_intermediate_size"),
        **grouped_router(hf),
        "moe_shared_expert_intermediate_size": shared or None,
        "moe_layer_freq": [int(layer >= dense) for layer in range(hf.layers)],
    }


def mtp_count(hf: HfConfig, keys: Sequence[str], default: int) -> int:
    """Read the number of multi-token-prediction layers, which few runs need, and so leniently."""
    stated = [value for value in map(hf.get, keys) if type(value) is int]
    return max(stated[0], 0) if stated else default


def deepseek_mtp(hf: HfConfig) -> Mtp | None:
    """Read DeepSeek's multi-token-prediction layers, which are numbered after the last layer."""
    count = mtp_count(hf, MTP_COUNTS, 1)
    config = {MTP_COUNTS[0]: count}
    return Mtp(count, MtpNames("model.layers"), config, first_block=hf.layers) if count else None


def layers_of_type(hf: HfConfig, kind: str, unless_stated: Callable[[int], bool]) -> list[bool]:
    """Return for each layer whether `layer_types` makes it `kind` rather than full attention."""
    derived = list(map(unless_stated, range(hf.layers)))
    if (stated := hf.get("layer_types")) is None:
        return derived
    if not isinstance(stated, list) or any(each not in (_FULL, kind) for each in stated):
        raise UnsupportedModel(f"its layer_types are not all {_FULL} or {kind}, which are built")
    if len(stated) >= hf.layers:
        return [each == kind for each in stated[: hf.layers]]
    if kind in stated or any(derived):
        raise InputError(f"its layer_types name {len(stated)} of its {hf.layers} layers")
    return derived


def windows(hf: HfConfig, slides: Callable[[int], bool], is_on: bool = True) -> tuple[int, ...]:
    """Return each layer's sliding window. `slides` picks the layers if `layer_types` is absent."""
    is_on = is_on and hf.get("sliding_window") is not None
    sliding = layers_of_type(hf, "sliding_attention", lambda layer: is_on and slides(layer))
    if not any(sliding):
        return ()
    if not is_on:
        raise InputError("its layer_types have sliding_attention, and its sliding window is off")
    return tuple(hf.size("sliding_window") * each for each in sliding)


def later_windows(hf: HfConfig) -> tuple[int, ...]:
    """Return sliding windows for the layers from `max_window_layers` on, as in dense Qwen."""
    first = hf.size("max_window_layers", 28, least=0)
    return windows(hf, lambda layer: layer >= first, hf.flag("use_sliding_window"))


def window_everywhere(hf: HfConfig, is_on: bool = True) -> tuple[int, ...]:
    if not is_on or hf.get("sliding_window") is None:
        return ()
    return (hf.size("sliding_window"),) * hf.layers


def require_no_time_step_limit(hf: HfConfig) -> None:
    """Refuse a limit on Mamba's time steps, and drop the key, as JSON has no infinity."""
    limit, infinities = hf.get("time_step_limit"), (float("inf"), {"__float__": "Infinity"})
    if limit and not any(limit in ([0, each], (0, each)) for each in infinities):
        raise UnsupportedModel(f"its time_step_limit is {limit!r}, and only [0, inf] is built")
    hf.values.pop("time_step_limit", None)


def qkv_bias(hf: HfConfig, key: str = "attention_bias") -> dict[str, Any]:
    return {"add_qkv_bias": True} if hf.flag(key) else {}
