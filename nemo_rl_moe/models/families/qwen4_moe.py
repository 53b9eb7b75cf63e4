"""Qwen4 with experts. It is `qwen4_exp` under another name, with defaults for its indexer."""

from dataclasses import replace

from nemo_rl_moe.models.families import qwen4_exp

FAMILY = replace(
    qwen4_exp.FAMILY,
    defaults={
        **qwen4_exp.FAMILY.defaults,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    exported_type="qwen4_moe_text",
    for_vllm={"model_type": qwen4_exp.FAMILY.exported_type},  # vLLM has one model for both
)
