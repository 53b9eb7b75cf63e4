"""Qwen3.5 with experts, such as Qwen3.5-35B-A3B. Only the text model is built."""

from dataclasses import replace

from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families.qwen2_moe import NAMING
from nemo_rl_moe.models.families.qwen3_5 import (
    MTP_COUNT,
    MULTIMODAL_RENAMES,
    TEXT_SECTION,
    VLLM_LIMITS,
    mtp,
    text_model,
)
from nemo_rl_moe.models.families.qwen3_next import DEFAULTS, TINY_EXPERTS, TINY_MIXERS, mixers
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    hf.require("norm_topk_prob", True)
    hf.require("mlp_only_layers", [])
    hf.assume(intermediate_size=hf.size("moe_intermediate_size"))  # no layer is dense
    fields, options = mixers(hf, fused_inputs=False)
    fields |= reading.experts(hf, "num_experts", "moe_intermediate_size")
    fields |= reading.gated_shared_expert(hf)
    naming = replace(NAMING, multimodal=MULTIMODAL_RENAMES)
    return decoder(hf, fields, options, naming=naming, mtp=mtp(hf))


FAMILY = Family(
    describe,
    TINY_MIXERS | TINY_EXPERTS | {MTP_COUNT: 1},
    defaults=DEFAULTS,
    respell=text_model,
    text_section=TEXT_SECTION,
    has_untrained_parts=True,
    exported_type="qwen3_5_moe_text",
    vllm_assumes={"attention_bias": False},
    vllm_limits=VLLM_LIMITS,
)
