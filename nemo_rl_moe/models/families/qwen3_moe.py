"""Qwen3-MoE, such as Qwen3-30B-A3B and Qwen3-235B-A22B."""

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.model import MOE_DEFAULTS, Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    every, dense = hf.size("decoder_sparse_step", 1), hf.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise InputError(f"its mlp_only_layers is {dense!r}, and must be a list")
    sparse = [int((layer + 1) % every == 0 and layer not in dense) for layer in range(hf.layers)]
    fields = {
        "qk_layernorm": True,
        "num_moe_experts": hf.experts("num_experts"),
        "moe_ffn_hidden_size": hf.size("moe_intermediate_size"),
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_router_topk": hf.size("num_experts_per_tok"),
        # A softmax over the chosen experts equals a softmax over all of them, normalised again.
        "moe_router_pre_softmax": not hf.get("norm_topk_prob", False),
    }
    return decoder(hf, MOE_DEFAULTS | fields)


FAMILY = Family(
    describe,
    {
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    defaults={"num_experts": 128, "num_key_value_heads": 4, "max_position_embeddings": 32768},
    aliases={"num_local_experts": "num_experts"},
)
