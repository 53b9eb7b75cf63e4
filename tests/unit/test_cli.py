"""The commands that need no workers, as a user runs them."""

import subprocess
import sys

import pytest
import torch

from nemo_rl_moe.cluster import actors
from nemo_rl_moe.spec.megatron_defaults import TRANSFORMER
from tests.support.commands import document, run
from tests.support.rig import CFG, cfg


@pytest.fixture(autouse=True)
def no_workers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(actors, "embedded_ray", lambda **_: pytest.fail("Ray was about to start"))


def test_recipes_lists_the_shipped_ones():
    assert {"quickstart", "dapo-deepseek-v3-64n8g"} < {
        recipe["name"] for recipe in document("recipes")
    }


def test_check_gives_one_document_whatever_the_outcome():
    assert document("check", "quickstart") == {"ok": True, "findings": []}
    for arguments in (
        ["quickstart", "grpo.sed=1"],
        ["quickstart", "policy.is_vlm=true"],
        ["nothing"],
    ):
        found = document("check", *arguments, status=2)
        assert not found["ok"]
        assert list(found["findings"][0]) == ["level", "key", "message", "source"]


def test_notes_are_folded_unless_asked_for():
    arguments = ["check", "quickstart", *cfg(moe_router_fusion=True, moe_permute_fusion=True)]
    assert "2 stated keys have no effect" in run(*arguments).stdout
    assert "rope" not in run(*arguments).stdout
    assert run(*arguments, "--notes").stdout.count("Transformer Engine") == 2


def test_explain_gives_each_origin_and_what_it_overrode(write):
    path = write(
        "a.yaml",
        "defaults: grpo-qwen3-30ba3b-4n8g\n"
        "policy:\n  megatron_cfg:\n    expert_model_parallel_size: 3",
    )
    found = document("explain", path, f"{CFG}.moe_grouped_gemm=false")
    backend = found["backend"]
    assert found["recipe"]["policy"]["megatron_cfg"]["expert_model_parallel_size"] == 3
    assert (
        backend["expert_model_parallel_size"]["origin"],
        backend["expert_model_parallel_size"]["source"],
    ) == (
        "recipe",
        "a.yaml:4",
    )
    chain = [backend["moe_grouped_gemm"], *backend["moe_grouped_gemm"]["overrode"]]
    assert [(e["value"], e["origin"]) for e in chain] == [
        (False, "override"),
        (True, "recipe"),
        (True, "model"),
        (TRANSFORMER["moe_grouped_gemm"], "megatron"),
    ]
    assert (
        backend["moe_token_dispatcher_type"]["origin"],
        backend["moe_aux_loss_coeff"]["origin"],
    ) == (
        "model",
        "megatron",
    )
    assert "overrode 8" in run("explain", path).stdout


def test_null_withdraws_an_inherited_value_or_passes_none():
    backend = document(
        "explain",
        "grpo-qwen3-235b-16n8g",
        *cfg(moe_grouped_gemm=None, moe_router_dtype=None, expert_tensor_parallel_size=None),
    )["backend"]
    assert (backend["moe_grouped_gemm"]["value"], backend["moe_grouped_gemm"]["origin"]) == (
        True,
        "model",
    )
    assert (backend["moe_router_dtype"]["value"], backend["moe_router_dtype"]["origin"]) == (
        None,
        "override",
    )
    assert backend["expert_tensor_parallel_size"]["value"] == 2


def test_explain_works_while_a_value_is_still_missing():
    assert document("explain", "base")["recipe"]["policy"]["model_name"] == "???"


def test_diff_compares_effective_values(write):
    same = write(
        "same.yaml",
        "defaults: quickstart\ngrpo: {seed: 42}\npolicy: {megatron_cfg: {moe_grouped_gemm: true}}",
    )
    assert "No effective value differs" in run("diff", "quickstart", same).stdout
    assert run("diff", "grpo-deepseek-v3-32n8g", "grpo-deepseek-v3-64n8g").stdout.splitlines() == [
        "expert_model_parallel_size: 16 -> 32",
        "logger.log_dir: logs/grpo-deepseek-v3-32n8g -> logs/grpo-deepseek-v3-64n8g",
        "cluster.num_nodes: 32 -> 64",
    ]


def test_no_command_shows_a_value_from_the_environment(write, monkeypatch):
    monkeypatch.setenv("NRM_SECRET", "hunter2-hunter2")
    lines = [
        "defaults: quickstart",
        "policy: {megatron_cfg: {env_vars: {TOKEN: '${oc.env:NRM_SECRET}'}}}",
        "logger: {log_dir: 'logs/${policy.megatron_cfg.env_vars.TOKEN}', "
        "wandb: '${policy.megatron_cfg.env_vars}'}",
    ]
    path = write("a.yaml", "\n".join(lines))
    outputs = [
        run("explain", path).output,
        run("explain", path, "--json").output,
        run("diff", "quickstart", path).output,
        run(
            "check",
            path,
            "grpo.seed=${logger.log_dir}",
            "data.train.data_path=${oc.env:NRM_SECRET}",
            status=2,
        ).output,
    ]
    assert all("${oc.env:NRM_SECRET}" in output and "hunter2" not in output for output in outputs)


@pytest.mark.parametrize("command", ["check", "explain"])
def test_checking_imports_nothing_heavy(command):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "nemo_rl_moe",
        command,
        "dapo-deepseek-v3-64n8g",
    ]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(
            arguments, capture_output=True, text=True, check=True
        ).stderr.splitlines()
    }
    assert "omegaconf" in imported
    assert not imported & {"torch", "ray", "transformers", "megatron", "huggingface_hub", "numpy"}


def test_train_refuses_bad_input_before_any_worker_starts(write, tiny, tmp_path):
    own = ["data.train.dataset_name=ResponseDataset"]
    config = (tiny.folder("qwen3_moe") / "config.json").read_text()
    write("bare/config.json", config)
    cases = {
        "neither a recipe file": ["quickstrat"],
        "does not fit": ["quickstart", *cfg(pipeline_model_parallel_size=2)],
        "neither a folder": ["quickstart", "policy.model_name=./nothing"],
        "No tokenizer": ["quickstart", "policy.model_name=bare"],
        "holds no model.safetensors": [
            "quickstart",
            "policy.model_name=bare",
            "policy.tokenizer.name=random:digits",
        ],
        "is not a file": ["quickstart", *own, "data.train.data_path=nothing.jsonl"],
        "rows.jsonl:1": [
            "quickstart",
            *own,
            f"data.train.data_path={write('rows.jsonl', 'question,answer')}",
        ],
        "cannot be filled: the data has": [
            "quickstart",
            "grpo={max_num_epochs: 1, num_prompts_per_step: 1024}",
        ],
        "cannot be filled: every row is skipped": [
            "quickstart-ppo",
            "ppo.max_num_epochs=-1",
            "data.max_input_seq_length=2",
        ],
        "cannot be written": ["quickstart", f"logger.log_dir={write('file', '')}/logs"],
        f"512 GPUs (64 x 8), and this machine has {torch.cuda.device_count()}": [
            "dapo-deepseek-v3-64n8g"
        ],
    }
    for message, arguments in cases.items():
        assert message in run("train", *arguments, status=2).stderr
    assert not (tmp_path / "logs").exists()
