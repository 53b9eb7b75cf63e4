"""Dense Qwen3: Llama with a norm on each query and key head."""

from nemo_rl_moe.models.model import Family, decoder

FAMILY = Family(
    lambda hf: decoder(hf, {"qk_layernorm": True, "kv_channels": hf.size("head_dim", 128)}),
    {"head_dim": 16},
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768},
)
