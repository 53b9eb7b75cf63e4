"""FP8 rollouts in vLLM. Its CPU kernels need AMX, so each test also runs with stand-ins."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.engines.vllm import backend, spec
from nemo_rl_moe.engines.vllm.install import has_amx
from nemo_rl_moe.models.families import families
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import RankInfo, Request, Sampling, TimeSlice
from tests.distributed.test_export import export
from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LORA
from tests.support.official_vllm import VERSIONS, variables, with_plugin
from tests.support.rig import apart, cfg
from tests.support.runs import Run
from tests.support.vllm import VLLM, send_whole, vllm_cfg

SIZES = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 256}
IN_BLOCKS = [
    "policy.precision=bfloat16",
    "policy.hf_config_overrides.initializer_range=0.05",
    *(f"policy.hf_config_overrides.{name}={size}" for name, size in SIZES.items()),
]
EXPERTS = "policy.hf_config_overrides.moe_intermediate_size=256"


@pytest.fixture(params=["stand-in", "amx"])
def in_fp8(request, tmp_path, monkeypatch):
    """A function that gives the overrides for FP8 rollouts, in the CPU build or in a version."""

    def overrides(version=None):
        if request.param == "stand-in":
            monkeypatch.setattr(spec, "has_amx", lambda: True)
            env = with_plugin("fp8", tmp_path, version)
        elif not has_amx():
            pytest.skip("this CPU lacks AMX")
        else:
            env = variables(version, "cpu", tmp_path) if version else {}
        return [*VLLM, *IN_BLOCKS, *vllm_cfg(precision="fp8", env_vars=env)]

    return overrides


def sampled(policy, rendezvous, updates=()):
    """The samples of a new vLLM that has been sent each of `updates`."""
    place = SimpleNamespace(spec=policy, rank_info=RankInfo(0, None, 1), device=torch.device("cpu"))
    engine = backend.VllmBackend(place)
    engine.start(rendezvous)
    engine.has_weights = not updates  # then vLLM has loaded a folder by itself
    try:
        for weights in updates:
            send_whole(engine, weights.read)
        request = Request(np.array([3, 4, 5], np.int32), (0,), range(2))
        ended = engine.step({0: request}, TimeSlice(math.inf, Sampling(), 0))
        assert engine.fault() is None, engine.fault()
        return ended[0]
    finally:
        engine.stop()


# name: the model, the keywords of what stays unquantised, and the official version of vLLM
MODELS = {
    "qwen3_moe": ([EXPERTS], ["layers.0.mlp", "layers.1.self_attn.q_proj"], None),
    "granite": (GRANITE, [], None),
    "deepseek-newest": (
        [*DEEPSEEK, EXPERTS, "policy.hf_config_overrides.qk_nope_head_dim=24"],
        ["a_proj", "b_proj"],
        VERSIONS[-1],
    ),
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", MODELS)
def test_an_updated_engine_equals_a_fresh_load_of_the_export(
    rig, tmp_path, monkeypatch, in_fp8, name
):
    model, keywords, version = MODELS[name]
    rollouts = [*in_fp8(version), *model, *vllm_cfg(quantization_ignored_layer_kws=keywords)]
    run = Run(rig, tmp_path / "run", *rollouts, "grpo.max_num_steps=1")
    run.train("policy.generation.backend=megatron")
    kept = [word for keyword in keywords for word in ("--unquantised", keyword)]
    export(run.checkpoints, tmp_path / "fp8", "--dtype", "fp8", *kept)
    export(run.checkpoints, tmp_path / "plain")

    policy = prepare(run.recipe()).spec
    updates = [BaseWeights(policy.model, policy.fields, at, 1) for at in (None, tmp_path / "plain")]
    updated = sampled(policy, tmp_path / "first", updates)
    files = {"model": str(tmp_path / "fp8"), "load_format": "safetensors"}
    files["hf_overrides"] = dict(families()[policy.model.family].for_vllm)  # as publishers state
    monkeypatch.setattr(backend, "write_model_files", lambda *_: files)
    for ours, fresh in zip(updated, sampled(policy, tmp_path / "second"), strict=True):
        np.testing.assert_array_equal(ours.tokens, fresh.tokens)
        np.testing.assert_array_equal(ours.logprobs, fresh.logprobs)


@pytest.mark.rotating
def test_a_split_engine_trains_with_adapters_on_its_fp8_weights(rig, in_fp8):
    split = [*apart(2), *vllm_cfg(tensor_parallel_size=2, expert_parallel_size=2)]
    adapters = [*LORA, *cfg(peft__target_modules=["linear_qkv", "linear_proj"])]
    metrics = rig.trace(*in_fp8(), EXPERTS, *split, *adapters).metrics
    assert all(1.01 < step["train/token_mult_prob_error"] < 1.15 for step in metrics)
