"""Nemotron-H, Nano 2, Nano 3 and Super.

Each layer is one block: Mamba-2, attention without positions, or experts or a dense MLP with a
squared ReLU.
"""

from dataclasses import replace
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.mixers import Mamba2
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, decoder
from nemo_rl_moe.models.mtp import MTP_COUNTS, Mtp, MtpNames
from nemo_rl_moe.models.naming import Naming
from nemo_rl_moe.models.rope import NO_ROTATION, ROPE_KEYS

_PATTERN, _EXPERTS, _DENSE = "hybrid_override_pattern", "E", "-"
_MTP_PATTERN, _MTP_LIST = f"mtp_{_PATTERN}", "mtp_layers_block_type"
_LISTS = ("layers_block_type", "layer_types")
_LETTERS = reading.MIXERS | {"moe": _EXPERTS, "mlp": _DENSE}
_MODULES = (
    (".embed_tokens.", ".embeddings."),
    ("model.norm.", "model.norm_f."),
    (".input_layernorm.", ".norm."),
    (".post_attention_layernorm.", ".norm."),
    (".self_attn.", ".mixer."),
    (".mlp.", ".mixer."),
)
_NAMING = Naming((*_MODULES, ("model.", "backbone.")), _MODULES)


def describe(hf: HfConfig) -> Model:
    hf.require("mlp_hidden_act", "relu2")
    hf.require("mamba_hidden_act", "silu")
    hf.require("sliding_window", None)
    for name in ("use_bias", "mamba_proj_bias", "residual_in_fp32"):
        hf.require(name, False)
    pattern = _pattern(hf)
    fields = {"gated_linear_unit": False} | (_experts(hf, pattern) if _EXPERTS in pattern else {})
    is_latent = _EXPERTS in pattern and hf.get("moe_latent_size") is not None
    options = Options(
        recurrent=_mamba(hf),
        pattern=pattern,
        one_block_a_layer=True,
        latent_width=hf.size("moe_latent_size") if is_latent else 0,
    )
    return replace(decoder(hf, fields, options, naming=_NAMING, mtp=_mtp(hf)), rope=NO_ROTATION)


def _mtp(hf: HfConfig) -> Mtp | None:
    """Read the MTP layers, which are built where their blocks are attention and then experts."""
    count, pattern = reading.mtp_count(hf, MTP_COUNTS, 0), hf.get(_MTP_PATTERN, "*E")
    if not count or pattern != "*E" or _EXPERTS not in hf.get(_PATTERN):
        return None
    names = MtpNames("mtp.layers", final_norm="{last}final_layernorm")
    return Mtp(count, names, {MTP_COUNTS[0]: count, _MTP_PATTERN: pattern}, pattern=pattern)


def _pattern(hf: HfConfig) -> str:
    """Read the layer pattern, truncated to `num_hidden_layers` if an override sets that."""
    pattern = hf.get(_PATTERN)
    if not (pattern and isinstance(pattern, str) and set(pattern) <= set(_LETTERS.values())):
        raise InputError(f"its {_PATTERN} is {pattern!r}, and must be a text of M, *, E and -")
    hf.assume(num_hidden_layers=len(pattern))
    if hf.layers > len(pattern):
        raise InputError(f"its {_PATTERN} names {len(pattern)} of its {hf.layers} layers")
    hf.values[_PATTERN] = pattern[: hf.layers]
    return pattern[: hf.layers]


def _mamba(hf: HfConfig) -> Mamba2:
    reading.require_no_time_step_limit(hf)
    mamba = Mamba2(
        groups=hf.size("n_groups", 8),
        heads=hf.size("mamba_num_heads", 128),
        key_width=hf.size("ssm_state_size", 128),
        value_width=hf.size("mamba_head_dim", 64),
        kernel=hf.size("conv_kernel", 4, least=2),
        conv_bias=hf.flag("use_conv_bias"),
    )
    if mamba.heads % mamba.groups:
        raise InputError("its mamba_num_heads is not a multiple of n_groups")
    return mamba


def _experts(hf: HfConfig, pattern: str) -> dict[str, Any]:
    hf.require("n_shared_experts", 1)
    return {
        **reading.experts(hf, "n_routed_experts", "moe_intermediate_size"),
        **reading.grouped_router(hf),
        "moe_shared_expert_intermediate_size": hf.size("moe_shared_expert_intermediate_size"),
        "moe_layer_freq": [int(letter == _EXPERTS) for letter in pattern],
    }


def respell(file: Config) -> Config:
    """Convert a list of layer types to a pattern, which sets the depth, as in Transformers."""
    dropped = (*_LISTS, _MTP_LIST, *ROPE_KEYS, "num_hidden_layers")
    config = {name: value for name, value in file.items() if name not in dropped}
    for name, key in (dict.fromkeys(_LISTS, _PATTERN) | {_MTP_LIST: _MTP_PATTERN}).items():
        if isinstance(kinds := file.get(name), list):
            config[key] = "".join(_LETTERS.get(str(kind), "?") for kind in kinds)
    return config


def as_trained(config: Config, fields: BackendFields) -> Config:
    kept = {name: value for name, value in config.items() if name not in ROPE_KEYS}
    kept["layer_norm_epsilon"] = kept.pop("rms_norm_eps")
    kept |= {_PATTERN: config[_PATTERN][: fields.num_layers], "num_nextn_predict_layers": 0}
    return reading.grouped_router_as_trained(kept, fields) if fields.num_moe_experts else kept


def tiny_like(config: Config, fields: BackendFields) -> Config:
    """Give a tiny model the real one's block kinds, in five layers to allow uneven PP stages."""
    return {
        _PATTERN: "ME*EM" if fields.num_moe_experts else "M-*-M",
        "moe_latent_size": config.get("moe_latent_size") and 32,
        **reading.grouped_router_tiny_like(config, fields),
    }


FAMILY = Family(
    describe,
    {
        _PATTERN: "ME*E",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "n_groups": 4,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
    },
    defaults={
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "use_conv_bias": True,
    },
    aliases={
        "layer_norm_epsilon": "rms_norm_eps",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    },
    respell=respell,
    why_no_mtp="the model has no multi-token-prediction layer of attention and experts",
    as_trained=as_trained,
    tiny_like=tiny_like,
)
