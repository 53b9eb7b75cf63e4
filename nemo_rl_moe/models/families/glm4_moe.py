"""GLM-4.5, -4.6 and -4.7: DeepSeek-V3's MoE, with RoPE on half of each attention head."""

from nemo_rl_moe.models import reading
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    fields = {
        "qk_layernorm": hf.flag("use_qk_norm"),
        **reading.qkv_bias(hf),
        **reading.deepseek_experts(hf, dense_layers=1),
    }
    return decoder(hf, fields, mtp=reading.deepseek_mtp(hf))


FAMILY = Family(
    describe,
    {
        "head_dim": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 32,
    },
    defaults={
        "n_shared_experts": 1,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    },
    aliases={"num_local_experts": "n_routed_experts"},
    as_trained=reading.grouped_router_as_trained,
    tiny_like=reading.grouped_router_tiny_like,
)
