"""Qwen3-MoE, such as Qwen3-30B-A3B and Qwen3-235B-A22B."""

from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    fields = {
        "qk_layernorm": True,
        **reading.qkv_bias(hf),
        **reading.experts(hf, "num_experts", "moe_intermediate_size"),
        **reading.sparse_layers(hf),
        **reading.softmax_router(hf),
    }
    windows = reading.window_everywhere(hf, hf.flag("use_sliding_window"))
    return decoder(hf, fields, Options(windows=windows, out_bias=hf.flag("attention_bias")))


FAMILY = Family(
    describe,
    {
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    defaults={
        "num_experts": 128,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    },
    aliases={"num_local_experts": "num_experts"},
    as_trained=reading.softmax_router_as_trained,
    tiny_like=reading.softmax_router_tiny_like,
    vllm_assumes={"use_sliding_window": False, "attention_bias": False},
)
