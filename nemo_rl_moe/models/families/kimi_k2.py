"""Kimi K2: DeepSeek-V3 under another name, which Transformers does not know."""

from dataclasses import replace

from nemo_rl_moe.models.families import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, exported_type="deepseek_v3")
