"""Qwen2 and Qwen2.5: Llama with a bias on the query, key and value."""

from nemo_rl_moe.models.model import Family, decoder

FAMILY = Family(
    lambda hf: decoder(hf, {"add_qkv_bias": True}),
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768},
)
