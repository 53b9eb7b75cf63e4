"""Weight updates reach vLLM exactly, in every family that its CPU build runs."""

import pytest

from tests.distributed.test_layouts import LORA
from tests.support.families import family
from tests.support.vllm import VLLM, assert_engines_agree

WIDE = {"hidden_size": 128, "head_dim": 32}
CASES = {
    "mixtral": family("mixtral"),
    "olmoe": family("olmoe", clip_qkv=None, attention_bias=False, **WIDE),
    "qwen2_moe": family("qwen2_moe", use_sliding_window=False, **WIDE),
    "glm4_moe": family("glm4_moe"),
    "gpt_oss": [*family("gpt_oss", swiglu_limit=7.0), *LORA],
    "minimax_m2": family("minimax_m2"),
    "kimi_k2": family("kimi_k2", qk_nope_head_dim=24),
    "qwen3_next": family("qwen3_next"),
    "qwen3_5": family("qwen3_5"),
    "qwen3_5_moe": family("qwen3_5_moe"),
    "nemotron_h": family("nemotron_h"),
    "dense_nemotron_h": family("dense_nemotron_h"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_engines_agree_at_every_step(rig, name):
    assert_engines_agree(rig.trace(*VLLM, *CASES[name]).metrics)
