"""The built-in shapes, held to their models' published parameter counts and to Transformers."""

import json
import math

import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models import source
from nemo_rl_moe.models.mlps import BUFFERS
from nemo_rl_moe.models.tensors import tensor_shapes
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.parameters import model_counts
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.rig import ONE, laid_out
from tests.unit.test_families import in_transformers

# A tied head counts once. A router's bias, a vision tower and multi-token prediction do not count.
PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 361_821_120,
    "Qwen/Qwen2.5-0.5B": 494_032_768,
    "Qwen/Qwen2.5-1.5B": 1_543_714_304,
    "Qwen/Qwen2.5-Math-1.5B-Instruct": 1_543_714_304,
    "Qwen/Qwen2.5-7B-Instruct": 7_615_616_512,
    "Qwen/Qwen2.5-1.5B-Instruct": 1_543_714_304,
    "Qwen/Qwen2.5-32B": 32_763_876_352,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "Qwen/Qwen3-1.7B-Base": 1_720_574_976,
    "Qwen/Qwen3-4B": 4_022_468_096,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-8B-Base": 8_190_735_360,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "Qwen/Qwen3-235B-A22B": 235_093_634_560,
    "deepseek-ai/DeepSeek-V3": 671_026_404_352,
    "deepseek-ai/DeepSeek-V3.2": 671_877_929_216,
    "deepseek-ai/DeepSeek-V4-Flash": 284_332_230_231,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": 1_777_088_000,
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": 7_615_616_512,
    "meta-llama/Llama-3.1-8B": 8_030_261_248,
    "meta-llama/Llama-3.2-3B": 3_212_749_824,
    "ibm-granite/granite-3.1-1b-a400m-instruct": 1_334_628_352,
    "ibm-granite/granite-4.0-h-tiny": 6_939_037_248,
    "meta-llama/Llama-3.1-8B-Instruct": 8_030_261_248,
    "meta-llama/Llama-3.2-1B": 1_235_814_400,
    "meta-llama/Llama-3.2-1B-Instruct": 1_235_814_400,
    "meta-llama/Llama-3.3-70B-Instruct": 70_553_706_496,
    "moonshotai/Moonlight-16B-A3B-Instruct": 15_960_108_544,  # and 3,392 more on the hub
    "moonshotai/Kimi-K2-Instruct": 1_026_408_209_408,
    "moonshotai/Kimi-K2.5": 1_026_408_209_408,
    "mistralai/Mixtral-8x7B-Instruct-v0.1": 46_702_792_704,
    "allenai/OLMoE-1B-7B-0924": 6_919_161_856,
    "allenai/OLMoE-1B-7B-0125-Instruct": 6_919_161_856,
    "Qwen/Qwen1.5-MoE-A2.7B": 14_315_784_192,
    "zai-org/GLM-4.5-Air": 106_852_245_504,
    "zai-org/GLM-4.5": 352_797_814_784,
    "zai-org/GLM-4.7-Flash": 29_943_390_976,
    "zai-org/GLM-5": 743_911_199_232,
    "zai-org/GLM-5.1": 743_911_199_232,
    "zai-org/GLM-5.2": 743_377_000_704,
    "google/gemma-4-E2B-it": 4_628_569_344,
    "google/gemma-4-E4B-it": 7_463_013_376,
    "google/gemma-4-26B-A4B-it": 25_233_141_760,
    "google/gemma-4-31B-it": 30_697_345_280,
    "openai/gpt-oss-20b": 20_914_757_184,
    "openai/gpt-oss-120b": 116_829_156_672,
    "MiniMaxAI/MiniMax-M2": 228_689_748_992,
    "Qwen/Qwen3-Next-80B-A3B-Instruct": 79_674_391_296,
    "Qwen/Qwen3.5-9B": 8_953_803_264,
    "Qwen/Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen/Qwen3.5-397B-A17B": 396_346_350_336,
    "Qwen/Qwen3.8-Flash-Next": 176_943_899_520,
    "nvidia/NVIDIA-Nemotron-Nano-12B-v2": 12_310_001_152,
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": 31_577_937_344,
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": 120_668_687_360,
}


@pytest.mark.rotating(core=["Qwen--Qwen3-30B-A3B", "deepseek-ai--DeepSeek-V3"])
@pytest.mark.parametrize("file", sorted(source._SHAPES.iterdir()), ids=lambda file: file.stem)
def test_a_shape_gives_the_published_count_here_and_in_transformers(file, monkeypatch):
    monkeypatch.setattr(source, "hub_file", lambda *_: pytest.fail("The hub was asked."))
    name = file.stem.replace("--", "/")
    resolved = ResolvedConfig.of(
        read_recipe("quickstart", [f"policy.model_name={name}", *laid_out(ONE)])
    )
    shapes = tensor_shapes(resolved.model, resolved.fields)
    shapes = {key: shape for key, shape in shapes.items() if not key.endswith("layer_scalar")}
    ours = sum(math.prod(shape) for key, shape in shapes.items() if not key.endswith(BUFFERS))
    assert ours == PUBLISHED[name]
    assert model_counts(Case.of(resolved)).held == ours
    config = json.loads(file.read_text().replace('"kimi_k2"', '"deepseek_v3"'))
    if config["model_type"] == "kimi_k25":  # Transformers has no text-only class for the wrapper
        config = config["text_config"]
    assert in_transformers(config).num_parameters() == PUBLISHED[name]
