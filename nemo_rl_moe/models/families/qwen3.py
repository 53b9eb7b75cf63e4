"""Dense Qwen3: Llama with a norm on each query and key head."""

from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.reading import later_windows, qkv_bias


def describe(hf: HfConfig) -> Model:
    fields = {"qk_layernorm": True, "kv_channels": hf.size("head_dim", 128), **qkv_bias(hf)}
    options = Options(windows=later_windows(hf), out_bias=hf.flag("attention_bias"))
    return decoder(hf, fields, options)


FAMILY = Family(
    describe,
    {"head_dim": 16},
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
    vllm_assumes={"use_sliding_window": False, "attention_bias": False},
)
