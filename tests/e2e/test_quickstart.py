"""The quickstarts, whole."""

import ipaddress
import json

import numpy as np
import pytest

from nemo_rl_moe.config import load_recipe
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.report.page import page
from nemo_rl_moe.report.runs import read_run
from nemo_rl_moe.trainer.launch import launch
from tests.support.runs import Driver

REQUIRED = {
    "step",
    "train/reward",
    "train/loss",
    "train/grad_norm",
    "train/lr",
    "timing/train/total_step_time",
}


def is_loopback(address):
    ip = ipaddress.ip_address(address)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_the_quickstart_learns_on_loopback_and_leaves_nothing_behind(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("NRM_SECRET", "hunter2-hunter2")
    log = tmp_path / "logs/quickstart"
    log.mkdir(parents=True)
    (log / "metrics.jsonl").write_text("an earlier run\n")
    secret, addresses = "policy.megatron_cfg.env_vars.A=${oc.env:NRM_SECRET}", set()

    def note_sockets(process):
        addresses.update(
            end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
        )

    driver = Driver(tmp_path, ["train", "quickstart", secret])
    assert driver.watch(each=note_sockets, period=1) == 0, driver.said
    assert (
        "Experts: RaggedExperts, because moe_grouped_gemm is true "
        "(the default of the qwen3_moe family)"
    ) in driver.said
    assert len(driver.seen) > 4
    assert driver.left_behind() == []
    assert list(temporary.iterdir()) == []
    assert addresses
    assert all(map(is_loopback, addresses)), addresses

    steps = [json.loads(line) for line in (log / "metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, 251))
    assert all(
        step.keys() > REQUIRED and step["train/token_mult_prob_error"] < 1.001 for step in steps
    )
    assert steps[0]["train/reward"] < 0.3
    assert np.mean([step["train/reward"] for step in steps[-10:]]) >= 0.9
    assert steps[-1]["validation/accuracy"] >= 0.9
    assert read_run(log).findings == []
    assert (log / "earlier-1/metrics.jsonl").read_text() == "an earlier run\n"
    assert "hunter2" not in (log / "recipe.yaml").read_text()
    assert load_recipe(log / "recipe.yaml") == load_recipe("quickstart", [secret])


@pytest.mark.slow
def test_the_dapo_quickstart_learns_and_drops_groups(rig, tmp_path):
    steps = launch(
        read_recipe("quickstart-dapo", [f"logger.log_dir={tmp_path}"]), rig.cluster, quiet=True
    )
    assert steps[0]["train/reward"] < 0.3
    assert np.mean([step["train/reward"] for step in steps[-10:]]) >= 0.9
    assert sum(step["train/groups_dropped"] for step in steps) > 100


@pytest.mark.slow
def test_the_asynchronous_quickstart_learns_one_step_off_policy(rig, tmp_path):
    steps = launch(
        read_recipe("quickstart-async", [f"logger.log_dir={tmp_path}"]), rig.cluster, quiet=True
    )
    assert steps[0]["train/reward"] < 0.3
    assert np.mean([step["train/reward"] for step in steps[-10:]]) >= 0.9
    assert {step["train/trajectory_age_mean"] for step in steps[1:]} == {1}
    text = page([read_run(tmp_path)])
    assert "Trajectory age: mean" in text and "Idle share: generation" in text


@pytest.mark.slow
def test_the_model_of_the_tools_quickstart_learns_to_call_its_tool(rig, tmp_path):
    def stop_when_learned(step):
        if step.metrics.get("validation/reward/right_secret", 0) >= 0.9:
            step.stop()

    recipe = read_recipe("quickstart-tools", [f"logger.log_dir={tmp_path}"])
    steps = launch(recipe, rig.cluster, quiet=True, callbacks=[stop_when_learned])
    assert steps[0]["validation_at_start/reward/right_secret"] < 0.3
    assert steps[-1]["validation/reward/right_secret"] >= 0.9


@pytest.mark.slow
def test_the_agent_quickstart_learns_through_the_endpoint(rig, tmp_path):
    recipe = read_recipe("quickstart-agent", [f"logger.log_dir={tmp_path}"])
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[0]["validation_at_start/accuracy"] < 0.3
    assert np.mean([step["train/reward"] for step in steps[-10:]]) >= 0.9
    assert steps[-1]["validation/accuracy"] >= 0.9


@pytest.mark.slow
def test_the_student_of_the_distillation_quickstart_learns_what_its_teacher_can(rig, tmp_path):
    recipe = read_recipe("quickstart-distillation", [f"logger.log_dir={tmp_path}"])
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[0]["train/reward"] < 0.3
    assert steps[-1]["train/teacher_kl"] < steps[0]["train/teacher_kl"] / 10
    assert steps[-1]["validation/accuracy"] >= 0.8
    assert "KL to the teacher" in page([read_run(tmp_path)])


@pytest.mark.rotating
def test_the_supervised_quickstart_cuts_its_loss_tenfold(rig, tmp_path):
    recipe = read_recipe("quickstart-sft", [f"logger.log_dir={tmp_path}"]).for_command("sft")
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[-1]["train/loss"] < steps[0]["train/loss"] / 10
    assert steps[-1]["validation/loss"] < steps[0]["validation_at_start/loss"] / 10


@pytest.mark.slow
def test_the_ppo_quickstart_learns_with_a_critic_that_predicts_its_returns(rig, tmp_path):
    steps = launch(read_recipe("quickstart-ppo", [f"logger.log_dir={tmp_path}"]), rig.cluster)
    assert steps[0]["train/reward"] < 0.2
    assert min(steps[-1]["train/reward"], steps[-1]["validation/accuracy"]) >= 0.9
    assert max(step["train/critic/explained_var"] for step in steps) > 0.3
    assert not read_run(tmp_path).findings


@pytest.mark.slow
@pytest.mark.parametrize("section", ["dpo", "rm"])
def test_the_quickstarts_on_pairs_learn_to_order_unseen_ones(rig, tmp_path, section):
    recipe = read_recipe(f"quickstart-{section}", [f"logger.log_dir={tmp_path}"])
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[0]["validation_at_start/accuracy"] < 0.7
    assert steps[-1]["validation/accuracy"] >= {"dpo": 0.95, "rm": 0.85}[section]
    assert steps[-1]["validation/loss"] < steps[0]["validation_at_start/loss"] / 2


@pytest.mark.rotating
def test_the_example_with_its_own_rewards_learns(rig, tmp_path):
    recipe = read_recipe(
        "quickstart-own-reward", [f"logger.log_dir={tmp_path}", "grpo.max_num_steps=60"]
    )
    steps = launch(recipe, rig.cluster, quiet=True)
    assert steps[-1]["train/reward/in_order"] > steps[0]["train/reward/in_order"] + 0.3


def test_the_run_says_why_it_built_megatrons_experts(rig, tmp_path, capsys):
    launch(
        rig.recipe("policy.megatron_cfg.moe_grouped_gemm=false", f"logger.log_dir={tmp_path}"),
        rig.cluster,
    )
    assert (
        "Experts: SequentialMLP, because moe_grouped_gemm is false (stated: command line)"
        in capsys.readouterr().out
    )
