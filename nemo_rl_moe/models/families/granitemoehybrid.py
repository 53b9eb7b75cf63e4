"""Granite 4: Granite-MoE with a shared expert, and with Mamba-2 in most layers.

Its attention usually has no positions. In a model without experts, the shared expert is the MLP.
"""

from dataclasses import replace
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families import granitemoe
from nemo_rl_moe.models.layers import ATTENTION, RECURRENCE, Options
from nemo_rl_moe.models.mixers import Mamba2
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model
from nemo_rl_moe.models.naming import Naming
from nemo_rl_moe.models.rope import NO_ROTATION

_MAMBA = (".mixer.", ".mamba.")
_OF_MOE = (_MAMBA, (".mlp.shared_experts.", ".shared_mlp."))
_OF_DENSE = (_MAMBA, (".mlp.", ".shared_mlp."))
_MOE_NAMING = replace(
    granitemoe.NAMING,
    published=_OF_MOE + granitemoe.NAMING.published,
    in_transformers=_OF_MOE + granitemoe.NAMING.in_transformers,
    in_vllm=_OF_MOE + granitemoe.NAMING.for_vllm,
)


def describe(hf: HfConfig) -> Model:
    reading.require_no_time_step_limit(hf)
    shared_width, pattern = hf.size("shared_intermediate_size", 1024), _pattern(hf)
    fields: dict[str, Any] = {"ffn_hidden_size": shared_width}
    naming = Naming(_OF_DENSE, _OF_DENSE)
    if hf.size("num_local_experts", least=0):
        fields = reading.experts(hf, "num_local_experts", "intermediate_size")
        fields["moe_shared_expert_intermediate_size"], naming = shared_width, _MOE_NAMING
    mamba = _mamba(hf) if RECURRENCE in pattern else None
    options = Options(recurrent=mamba, pattern=pattern, fused_mlp_inputs=True)
    model = granitemoe.scaled_decoder(hf, fields, options, naming)
    has_positions = hf.get("position_embedding_type") == "rope"
    return model if has_positions else replace(model, rope=NO_ROTATION)


def _pattern(hf: HfConfig) -> str:
    kinds = hf.get("layer_types", ["linear_attention"] * hf.layers)
    letters = [reading.MIXERS.get(str(kind), "") for kind in kinds] if type(kinds) is list else []
    if len(letters) < hf.layers or not all(letters):
        raise InputError(
            f"its layer_types must name one of {', '.join(reading.MIXERS)} for each of its "
            f"{hf.layers} layers"
        )
    return "".join(letters[: hf.layers])


def _mamba(hf: HfConfig) -> Mamba2:
    hf.require("mamba_proj_bias", False)
    heads, groups = hf.size("mamba_n_heads", 128), hf.size("mamba_n_groups", 1)
    width, left_over = divmod(hf.size("mamba_expand", 2) * hf.size("hidden_size"), heads)
    if left_over or hf.get("mamba_d_head", "auto") not in ("auto", width):
        raise InputError("its mamba_n_heads x mamba_d_head is not mamba_expand x hidden_size")
    if heads % groups:
        raise InputError("its mamba_n_heads is not a multiple of mamba_n_groups")
    return Mamba2(
        groups=groups,
        heads=heads,
        key_width=hf.size("mamba_d_state", 256),
        value_width=width,
        kernel=hf.size("mamba_d_conv", 4, least=2),
        conv_bias=hf.flag("mamba_conv_bias"),
    )


def tiny_like(config: Config, fields: BackendFields) -> Config:
    """Give a tiny model the real one's mixers, in three layers to allow uneven PP stages."""
    has_mamba = set(_pattern(HfConfig(config))) != {ATTENTION}
    mixer = "linear_attention" if has_mamba else "full_attention"
    dense = {} if fields.num_moe_experts else {"num_local_experts": 0}
    return {"layer_types": [mixer, "full_attention", mixer], **dense}


FAMILY = Family(
    describe,
    {
        **granitemoe.FAMILY.tiny,
        "shared_intermediate_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_groups": 4,
        "mamba_n_heads": 8,
        "mamba_d_head": "auto",
        "mamba_d_state": 16,
    },
    defaults={"num_local_experts": 8, "mamba_conv_bias": True},
    aliases={"layers_block_type": "layer_types"},
    as_trained=granitemoe.as_trained,
    vllm_assumes={"head_dim": None},
    tiny_like=tiny_like,
)
