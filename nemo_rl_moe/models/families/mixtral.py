"""Mixtral."""

from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.naming import Naming

PUBLISHED = (
    (".mlp.", ".block_sparse_moe."),
    (".gate_proj.", ".w1."),
    (".up_proj.", ".w3."),
    (".down_proj.", ".w2."),
)


def describe(hf: HfConfig) -> Model:
    hf.require("router_jitter_noise", 0)
    fields = reading.experts(hf, "num_local_experts", "intermediate_size")
    options = Options(windows=reading.window_everywhere(hf))
    return decoder(hf, fields, options, naming=Naming(PUBLISHED))


FAMILY = Family(
    describe,
    {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    aliases={"num_experts": "num_local_experts"},
)
