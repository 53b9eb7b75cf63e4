"""The built-in engine's emulation of FP8 rollouts, and FP8 exports."""

import numpy as np
import pytest
import torch

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models.source import find_model
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.launch import launch
from nemo_rl_moe.trainer.prepare import prepare
from tests.distributed.test_engine_apart import engine_in
from tests.distributed.test_export import PROMPT, export, load
from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LORA, SHARD
from tests.support.rig import Policy, cfg
from tests.support.runs import Run
from tests.support.tiny_models import hf_logprobs
from tests.unit.test_fp8 import EMULATED

WIDE = ["policy.hf_config_overrides.hidden_size=256"]  # two blocks, which TP splits between ranks
IN_BLOCKS = [  # Transformers reads only whole blocks
    *WIDE,
    "policy.hf_config_overrides.head_dim=64",
    "policy.hf_config_overrides.moe_intermediate_size=128",
]
SPLIT = Layout(2, tp=2, etp=2)
# name: what defines the run, the policy's layout, and its switches
CASES = {
    "split": ([], SPLIT, []),
    "apart": (DEEPSEEK, Layout(2, pp=2), engine_in(SPLIT, Layout(2, pp=2))),
    "sharded-lora": (LORA, Layout(3), SHARD),
}


@pytest.mark.rotating(core=["split"])
@pytest.mark.parametrize("name", CASES)
def test_the_mismatch_shows_and_is_the_same_in_every_layout(rig, name):
    run, layout, switches = CASES[name]
    # Rounding to FP8 magnifies a last bit's difference in the weights, so just one step is equal.
    run = [*run, *WIDE, EMULATED, "grpo.max_num_steps=1"]
    found = rig.trace(*run, *switches, layout=layout)
    assert difference(rig.reference(*run), found).agrees
    assert found.metrics[0]["train/token_mult_prob_error"] > 1.01


def test_an_updated_engine_samples_as_transformers_does_from_the_export(rig, tmp_path):
    run = Run(rig, tmp_path, *IN_BLOCKS, EMULATED, "grpo.max_num_steps=2").train()
    (episodes,) = Policy(rig.cluster, prepare(run.recipe()).spec).generate([PROMPT], count=4)
    export(run.checkpoints, tmp_path / "fp8", "--dtype", "fp8")
    export(run.checkpoints, tmp_path / "plain")
    model, plain = load(tmp_path / "fp8", dtype=torch.float32), load(tmp_path / "plain")

    # The export has the other tensors in bfloat16, and this engine has them in float32.
    kept = set()
    for (name, ours), exact in zip(model.named_parameters(), plain.parameters(), strict=True):
        if torch.equal(ours, exact.bfloat16().float()):
            kept.add(name.split(".")[-2])
            ours.data = exact.data
    assert {name for name in kept if "norm" not in name} == {"embed_tokens", "lm_head", "gate"}
    for episode in episodes:
        expected = hf_logprobs(model, PROMPT, episode.tokens).detach()
        np.testing.assert_allclose(episode.logprobs, expected, atol=1e-4)


@pytest.mark.rotating
@pytest.mark.parametrize("model", [DEEPSEEK, [*GRANITE, *LORA]], ids=["deepseek", "granite-lora"])
def test_training_reads_an_export_again(rig, tmp_path, model):
    run = Run(rig, tmp_path, *model, *WIDE, "grpo.max_num_steps=1").train()
    export(run.checkpoints, tmp_path / "fp8", "--dtype", "fp8", "--unquantised", "o_proj")
    export(run.checkpoints, tmp_path / "plain")
    described = [find_model(str(tmp_path / name)).model for name in ("fp8", "plain")]
    fp8, plain = (
        BaseWeights(each, each.own_fields, tmp_path / name, 0)
        for each, name in zip(described, ("fp8", "plain"), strict=True)
    )
    for name in plain.shapes:
        exact = plain.read(name)
        error = float((fp8.read(name) - exact).norm() / exact.norm().clamp(min=1e-9))
        assert error < 0.03
        assert (error > 0.01) == ("_proj" in name and "o_proj" not in name), name


def test_an_export_refuses_options_that_contradict_fp8(rig, tmp_path):
    checkpoints = Run(rig, tmp_path, *LORA, "grpo.max_num_steps=1").train().checkpoints
    out = tmp_path / "out"
    assert "cannot be FP8" in export(checkpoints, out, "--dtype", "fp8", "--adapter", status=2)
    assert "without --dtype fp8" in export(checkpoints, out, "--unquantised", "mlp", status=2)
    said = export(checkpoints, out, "--dtype=fp8", "--unquantised=mlp", "--unquantised=o_prj")
    assert "o_prj has no effect" in said
    assert "mlp has no effect" not in said


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_quickstart_learns_from_fp8_rollouts(rig, tmp_path):
    alone = ["cluster.gpus_per_node=1", *cfg(expert_model_parallel_size=1)]
    recipe = read_recipe("quickstart", [EMULATED, *alone, f"logger.log_dir={tmp_path}"])
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[0]["train/reward"] < 0.15
    assert steps[-1]["validation/accuracy"] > 0.9
    assert min(step["train/token_mult_prob_error"] for step in steps[:100]) > 1.001
