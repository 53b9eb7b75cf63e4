"""Qwen2-MoE, such as Qwen1.5-MoE-A2.7B: its shared expert has a gate."""

from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.naming import Naming

ONE_SHARED_EXPERT = ((".shared_experts.", ".shared_expert."),)
NAMING = Naming(published=ONE_SHARED_EXPERT, in_transformers=ONE_SHARED_EXPERT)


def describe(hf: HfConfig) -> Model:
    fields = {
        **reading.qkv_bias(hf, "qkv_bias"),
        **reading.experts(hf, "num_experts", "moe_intermediate_size"),
        **reading.sparse_layers(hf),
        **reading.softmax_router(hf),
        **reading.gated_shared_expert(hf),
    }
    last = hf.size("max_window_layers", 28, least=0)
    windows = reading.windows(
        hf, lambda layer: layer % 2 == 0 and layer < last, hf.flag("use_sliding_window")
    )
    return decoder(hf, fields, Options(windows=windows), naming=NAMING)


FAMILY = Family(
    describe,
    {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    defaults={
        "num_key_value_heads": 16,
        "max_position_embeddings": 32768,
        "qkv_bias": True,
        "sliding_window": 4096,
    },
    as_trained=reading.softmax_router_as_trained,
    tiny_like=reading.softmax_router_tiny_like,
    vllm_assumes={"use_sliding_window": False, "qkv_bias": True},
)
