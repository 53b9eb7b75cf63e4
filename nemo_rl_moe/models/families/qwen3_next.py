"""Qwen3-Next: Gated DeltaNet layers, with gated attention in every fourth layer."""

from typing import Any

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families.qwen2_moe import NAMING
from nemo_rl_moe.models.layers import ATTENTION, RECURRENCE, Options
from nemo_rl_moe.models.mixers import GatedDeltaNet
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.mtp import Mtp, MtpNames

MTP_NAMES = MtpNames(
    "mtp.layers", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
)
TINY_MIXERS = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
TINY_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


def mixers(hf: HfConfig, fused_inputs: bool) -> tuple[dict[str, Any], Options]:
    """Read the fields and options of both mixers and of the norms. Qwen3.5 uses this too."""
    hf.require("attn_output_gate", True)
    delta_net = GatedDeltaNet(
        groups=hf.size("linear_num_key_heads", 16),
        heads=hf.size("linear_num_value_heads", 32),
        key_width=hf.size("linear_key_head_dim", 128),
        value_width=hf.size("linear_value_head_dim", 128),
        kernel=hf.size("linear_conv_kernel_dim", 4, least=2),
        fused_inputs=fused_inputs,
    )
    if delta_net.heads % delta_net.groups:
        raise InputError("its linear_num_value_heads is not a multiple of linear_num_key_heads")
    every = hf.size("full_attention_interval", 4)
    recurrent = reading.layers_of_type(hf, "linear_attention", lambda i: (i + 1) % every > 0)
    fields = {
        "qk_layernorm": True,
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
        **reading.qkv_bias(hf),
    }
    return fields, Options(
        out_bias=hf.flag("attention_bias"),
        recurrent=delta_net,
        pattern="".join(RECURRENCE if each else ATTENTION for each in recurrent),
    )


def describe(hf: HfConfig) -> Model:
    fields, options = mixers(hf, fused_inputs=True)
    fields |= {
        **reading.experts(hf, "num_experts", "moe_intermediate_size"),
        **reading.sparse_layers(hf),
        **reading.softmax_router(hf),
        **reading.gated_shared_expert(hf),
    }
    # Its files have one MTP layer, which its config does not state.
    return decoder(hf, fields, options, naming=NAMING, mtp=Mtp(1, MTP_NAMES, {}))


FAMILY = Family(
    describe,
    TINY_MIXERS | TINY_EXPERTS,
    defaults=DEFAULTS | {"norm_topk_prob": True},
    has_untrained_parts=True,
    as_trained=reading.softmax_router_as_trained,
    tiny_like=reading.softmax_router_tiny_like,
    vllm_assumes={"attention_bias": False},
)
