"""DeepSeek-V3 and Moonlight.

They have latent attention, leading dense layers, shared experts and a sigmoid router.
"""

import math

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    hf.require("scoring_func", "sigmoid")
    hf.require("rope_interleave", True)
    hf.require("moe_layer_freq", 1)
    plain = hf.size("qk_nope_head_dim")
    rotary = hf.size("qk_rope_head_dim")
    rope = hf.get("rope_parameters")
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        sharpening += 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])
    fields = {
        "multi_latent_attention": True,
        "num_query_groups": hf.size("num_attention_heads"),
        "q_lora_rank": hf.size("q_lora_rank") if hf.get("q_lora_rank") else None,
        "kv_lora_rank": hf.size("kv_lora_rank"),
        "qk_head_dim": plain,
        "qk_pos_emb_head_dim": rotary,
        "v_head_dim": hf.size("v_head_dim"),
        "kv_channels": hf.size("v_head_dim"),
        "softmax_scale": sharpening**2 / math.sqrt(plain + rotary),
    }
    hf.assume(n_group=8, topk_group=4, routed_scaling_factor=2.5)
    fields |= reading.deepseek_experts(hf, dense_layers=3)
    return decoder(hf, fields, mtp=reading.deepseek_mtp(hf))


def as_trained(config: Config, fields: BackendFields) -> Config:
    derived = ("head_dim", "qk_head_dim")
    kept = {name: value for name, value in config.items() if name not in derived}
    return reading.grouped_router_as_trained(kept, fields)


FAMILY = Family(
    describe,
    {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 32,
    },
    defaults={"n_shared_experts": 1, "q_lora_rank": 1536, "max_position_embeddings": 4096},
    aliases={"num_local_experts": "n_routed_experts"},
    as_trained=as_trained,
    for_vllm={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    tiny_like=reading.grouped_router_tiny_like,
)
