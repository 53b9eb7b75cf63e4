"""Random models with each kind of layer, for the tests that every family must pass."""

import json

_WINDOW = {"sliding_window": 5}
_SMALL_GEMMA = {
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "num_key_value_heads": 1,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 62,
}
FAMILIES = {
    "mixtral": ("mixtral", _WINDOW),
    "olmoe": ("olmoe", {"clip_qkv": 1.5, "attention_bias": True}),
    "qwen2_moe": ("qwen2_moe", {"use_sliding_window": True} | _WINDOW),
    "glm4_moe": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.0}),
    "minimax_m2": ("minimax_m2", {}),
    "kimi_k2": ("kimi_k2", {"n_group": 1, "topk_group": 1}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "nemotron_h": ("nemotron_h", {"moe_latent_size": 32}),
    "glm4_moe_lite": ("glm4_moe_lite", {"n_group": 1, "topk_group": 1, "v_head_dim": 24}),
    "granitemoehybrid": ("granitemoehybrid", {"attention_multiplier": 0.25}),
    "kimi_k25": ("kimi_k25", {"n_group": 1, "topk_group": 1}),
    "dense_granite_4": ("granitemoehybrid", {"num_local_experts": 0, "attention_multiplier": 0.25}),
    # Its n-grams are in the second layer, and so on a stage without the embedding.
    "qwen4_moe": (
        "qwen4_moe",
        {"layer_types": ["full_attention", "linear_attention"], "ple_layer_ids": [2]},
    ),
    "deepseek_v32": ("deepseek_v32", {}),
    # The third layer reuses the first's choice, and so would the second of two pipeline stages.
    "glm_moe_dsa": ("glm_moe_dsa", {"num_hidden_layers": 4, "index_topk_pattern": "FSSF"}),
    "gemma4": ("gemma4", {}),
    "small_gemma4": ("gemma4", _SMALL_GEMMA),
    "deepseek_v4": ("deepseek_v4", {"swiglu_limit": 1.0}),
    "qwen3_5": ("qwen3_5", {}),
    "dense_nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "llama_with_biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "initializer_range": 0.05},
    ),
}
DENSE = ["qwen3_5", "dense_nemotron_h", "llama_with_biases", "dense_granite_4", "small_gemma4"]
WITH_EXPERTS = [name for name in FAMILIES if name not in DENSE]
WITH_SLOTS = [
    "gpt_oss",
    "small_gemma4",
    "mixtral",
    "qwen3_next",
    "nemotron_h",
    "qwen4_moe",
    "deepseek_v4",
]


def family(name, **more):
    kind, config = FAMILIES[name]
    stated = (config | more).items()
    return [
        f"policy.model_name=random:{kind}",
        *(f"policy.hf_config_overrides.{key}={json.dumps(value)}" for key, value in stated),
    ]
