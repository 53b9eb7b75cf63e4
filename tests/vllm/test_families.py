"""Weight updates reach vLLM exactly, in every family that its CPU build runs."""

import pytest
import torch

from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LORA
from tests.support import official_vllm
from tests.support.families import family
from tests.support.vllm import VLLM, assert_engines_agree, vllm_cfg

WIDE = {"hidden_size": 128, "head_dim": 32}
GEMMA = WIDE | {"global_head_dim": 64}
CASES = {
    "mixtral": family("mixtral"),
    "olmoe": family("olmoe", clip_qkv=None, attention_bias=False, **WIDE),
    "qwen2_moe": family("qwen2_moe", use_sliding_window=False, **WIDE),
    "glm4_moe": family("glm4_moe"),
    "gpt_oss": [*family("gpt_oss", swiglu_limit=7.0), *LORA],
    "minimax_m2": family("minimax_m2"),
    "kimi_k2": family("kimi_k2", qk_nope_head_dim=24),
    "kimi_k25": [*family("kimi_k25", qk_nope_head_dim=24), *LORA],
    "glm4_moe_lite": family("glm4_moe_lite", qk_nope_head_dim=24, v_head_dim=32),
    "granitemoehybrid": [*family("granitemoehybrid", hidden_size=128), *LORA],
    "dense_nemotron_h": family("dense_nemotron_h"),
    "gemma4": family("gemma4", **GEMMA),
    "gemma4_with_lora": [*family("gemma4", **GEMMA), *LORA],
    "small_gemma4": family("small_gemma4", **GEMMA),
    "small_gemma4_with_lora": [*family("small_gemma4", **GEMMA), *LORA],
}
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.05}
# vLLM's Qwen3.5 imports these for images. They need torchvision, which has no build for this torch.
WITHOUT_TORCHVISION = """
import sys
from unittest.mock import Mock
for name in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
    sys.modules[f"transformers.models.{name}"] = Mock()
"""


@pytest.mark.rotating
@pytest.mark.parametrize("name", CASES)
def test_the_engines_agree_at_every_step(rig, name):
    assert_engines_agree(rig.trace(*VLLM, *CASES[name]).metrics)


@pytest.mark.rotating
@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe"])
def test_delta_nets_agree_as_far_as_bfloat16_allows(rig, write, tmp_path, name):
    write("sitecustomize.py", WITHOUT_TORCHVISION)
    stated = *family(name, **DELTA_NET), *vllm_cfg(env_vars={"PYTHONPATH": str(tmp_path)})
    metrics = rig.trace(*VLLM, *stated, "policy.precision=bfloat16").metrics
    assert_engines_agree(metrics, limit=1.01)


# Those whose tensors need our help to load: renamed, derived, or tied.
ON_THE_NEWEST = {
    "gpt_oss": CASES["gpt_oss"],
    "deepseek": [*DEEPSEEK, "policy.hf_config_overrides.qk_nope_head_dim=24"],
    "granite": [*GRANITE, "policy.hf_config_overrides.hidden_size=128"],
    "minimax_m2": CASES["minimax_m2"],
    "gemma4": CASES["gemma4"],
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", ON_THE_NEWEST)
def test_the_newest_vllm_takes_the_updates_too(rig, tmp_path, name):
    newest = official_vllm.VERSIONS[-1]
    in_its_place = vllm_cfg(env_vars=official_vllm.variables(newest, "cpu", tmp_path))
    brief = ["grpo.max_num_steps=2", "policy.generation.max_new_tokens=3"]
    assert_engines_agree(rig.trace(*VLLM, *ON_THE_NEWEST[name], *in_its_place, *brief).metrics)
    assert official_vllm.version_that_ran(tmp_path) == newest
