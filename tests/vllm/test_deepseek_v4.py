"""The official vLLM builds DeepSeek-V4 from our config, and an update fills every parameter."""

import dataclasses
import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm.process import engine_arguments, environment, write_model_files
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import _hf_config
from nemo_rl_moe.transfer.buckets import tensors_of
from nemo_rl_moe.types import RankInfo
from tests.support import official_vllm
from tests.support.families import family
from tests.support.rig import ONE, laid_out

# vLLM's kernels take only the published heads and rates.
SIZES = {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128}
SIZES |= {"compress_rates": None, "sliding_window": 128, "hidden_size": 128, "index_topk": 512}
IN_VLLM = {
    "lm_head.weight": "lm_head.weight",
    "model.hc_head_fn": "model.hc_head.hc_fn",
    "model.layers.0.attn.attn_sink": "model.layers.0.self_attn.sinks",
    "model.layers.0.hc_ffn_base": "model.layers.0.ffn_hc.base",
    "model.layers.1.ffn.gate.tid2eid": "model.layers.1.mlp.gate.tid2eid",
    "model.layers.2.attn.wo_a.weight": "model.layers.2.self_attn.o_a_proj.weight",
    "model.layers.3.attn.indexer.compressor.ape": (
        "model.layers.3.self_attn.compressor.indexer.position_bias"
    ),
}


@pytest.mark.rotating
@pytest.mark.parametrize("version", official_vllm.VERSIONS)
def test_an_update_reaches_every_parameter(tmp_path, tmp_path_factory, version):
    stated = *family("deepseek_v4", **SIZES), *laid_out(ONE), "policy.precision=bfloat16"
    resolved = ResolvedConfig.of(read_recipe("quickstart-vllm", stated))
    spec = PolicySpec.of(resolved, None, None, frozenset())
    spec = dataclasses.replace(spec, hf_config=_hf_config(resolved, resolved.source.config))
    base = BaseWeights(spec.model, spec.fields, None, 0)
    ours = {
        entry.name: base.read_as(entry.name, getattr(torch, entry.dtype))
        for entry in tensors_of(spec)
    }
    sent = {renamed(name, spec.model.naming.for_vllm): each for name, each in ours.items()}
    save_file(sent, tmp_path / "sent.safetensors")

    python = official_vllm.interpreter(version, "cpu", tmp_path)
    env = environment(spec.engine, RankInfo(0, None, 1), python, on_cpu=True)
    files = write_model_files(spec, env, tmp_path_factory.mktemp("scratch"))
    done = subprocess.run(
        [python, "-m", "tests.vllm.deepseek_v4_probe"],
        cwd=Path(__file__).parents[2],
        env=env,
        input=json.dumps(engine_arguments(spec, spec.engine) | files),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    held = load_file(tmp_path / "held.safetensors")
    for theirs, name in IN_VLLM.items():
        assert torch.equal(held[theirs][: len(ours[name])].float(), ours[name].float()), name
