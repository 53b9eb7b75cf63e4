"""Transformers loads an export, and gives the trained policy's log-probabilities."""

import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from nemo_rl_moe.cli import app
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.prepare import prepare
from tests.distributed.test_layouts import LORA
from tests.support.rig import ONE, Policy, cfg, train_group
from tests.support.runs import Run
from tests.support.tiny_models import CONFIGS, hf_logprobs

PROMPT, COMPLETION = [1, 2, 3, 10], [4, 0, 9, 7, 7, 12, 5]
QUICK = [
    "grpo.max_num_steps=1",
    "grpo.num_generations_per_prompt=16",
    *cfg(scheduler=None, optimizer__lr=0.02),
]


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def trained(rig, folder, *overrides, layout=ONE):
    """The run, and the log-probabilities of the policy that its ranks still hold."""
    run = Run(rig, folder, *QUICK, *overrides).train(layout=layout)
    spec = prepare(run.recipe(layout=layout)).spec
    return run, Policy(rig.cluster, spec).logprobs(train_group(PROMPT, [COMPLETION]))


def assert_gives(model, expected):
    np.testing.assert_allclose(
        hf_logprobs(model, PROMPT, COMPLETION).detach(), expected, atol=1e-4, rtol=0
    )


def load(folder, **more):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **more)
    assert not any(report.values()), report
    return model


@pytest.mark.rotating(
    core=[
        "qwen3_moe-whole",
        "qwen3_moe-lora",
        "deepseek_v3-whole",
        "gpt_oss-lora",
        "nemotron_h-whole",
    ]
)
@pytest.mark.parametrize("lora", [[], LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family(rig, tiny, tmp_path, name, lora):
    run, expected = trained(rig, tmp_path / "run", tiny.override(name), *lora)
    assert (
        np.abs(hf_logprobs(tiny.model(name), PROMPT, COMPLETION).detach().numpy() - expected).max()
        > 0.01
    )
    export(run.checkpoints, tmp_path / "out")
    assert_gives(load(tmp_path / "out"), expected)


@pytest.mark.rotating(core=["qwen3_moe"])
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "deepseek_v3"])
def test_a_random_model_from_two_ranks_in_small_shards(rig, tmp_path, family):
    run, expected = trained(
        rig,
        tmp_path / "run",
        f"policy.model_name=random:{family}",
        *LORA,
        layout=Layout(2, tp=2, ep=2),
    )
    export(run.checkpoints / "step_1", tmp_path / "out", "--shard-gib", 300_000 / 2**30)
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 1
    assert max(shard.stat().st_size for shard in shards) < 310_000
    assert_gives(load(tmp_path / "out"), expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("123=") == PROMPT


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", []), ("qwen3_moe", ["linear_qkv", "linear_proj"])]
)
def test_a_peft_adapter(rig, tiny, tmp_path, name, targets):
    run, expected = trained(
        rig,
        tmp_path / "run",
        tiny.override(name),
        *LORA,
        *cfg(peft__target_modules=targets, peft__alpha=2),
    )
    export(run.checkpoints, tmp_path / "out", "--adapter")
    assert_gives(PeftModel.from_pretrained(load(tiny.folder(name)), tmp_path / "out"), expected)


def test_bfloat16_is_exported_as_it_was_trained(rig, tmp_path):
    run, _ = trained(rig, tmp_path / "run", "policy.precision=bfloat16")
    export(run.checkpoints, tmp_path / "out")
    master = torch.from_numpy(run.tensors(1)["weight/lm_head.weight"])
    assert torch.equal(load(tmp_path / "out").lm_head.weight, master.bfloat16())


def test_refusals_leave_nothing_behind(rig, tiny, tmp_path):
    base, out = (
        shutil.copytree(tiny.folder("qwen3_moe"), tmp_path / "base"),
        tmp_path / "exports/out",
    )
    run, expected = trained(rig, tmp_path / "run", f"policy.model_name={base}", *LORA)
    assert "neither a checkpoint" in export(tmp_path / "nothing", out, status=2)
    assert "not an empty folder" in export(run.checkpoints, base, status=2)
    assert "routed experts" in export(run.checkpoints, out, "--adapter", status=2)
    moved = base.rename(tmp_path / "moved")
    assert "--base" in export(run.checkpoints, out, status=2)
    assert "does not hold the weights" in export(
        run.checkpoints, out, "--base", tiny.folder("llama"), status=2
    )
    assert list(out.parent.iterdir()) == []
    export(run.checkpoints, out, "--base", moved)
    assert_gives(load(out), expected)
