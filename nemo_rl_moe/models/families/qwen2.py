"""Qwen2 and Qwen2.5: Llama with a bias on the query, key and value."""

from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, decoder
from nemo_rl_moe.models.reading import later_windows

FAMILY = Family(
    lambda hf: decoder(hf, {"add_qkv_bias": True}, Options(windows=later_windows(hf))),
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
    vllm_assumes={"use_sliding_window": False},
)
