"""Qwen3-MoE, such as Qwen3-30B-A3B and Qwen3-235B-A22B."""

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.model import MOE_DEFAULTS, Config, Family, HfConfig, Model, decoder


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


def as_trained(config: Config, fields: BackendFields) -> Config:
    result = {**config, "norm_topk_prob": not fields.moe_router_pre_softmax}
    if dense := config.get("mlp_only_layers"):
        result["mlp_only_layers"] = [layer for layer in dense if layer in range(fields.num_layers)]
    return result


def tiny_like(config: Config, fields: BackendFields) -> Config:
    """Keep the router's weighting, and a dense layer where the real model has any."""
    changes = {}
    if not config.get("norm_topk_prob"):
        changes["norm_topk_prob"] = config.get("norm_topk_prob")
    if isinstance(fields.moe_layer_freq, list):
        changes |= {"decoder_sparse_step": 1, "mlp_only_layers": [0]}
    return changes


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
    as_trained=as_trained,
    tiny_like=tiny_like,
)
