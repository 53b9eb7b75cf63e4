"""Each kind of finding, planted in a real run; and the messages that a run keeps."""

import itertools
import json

import pytest

from nemo_rl_moe.cluster.engine_group import EngineGroup
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.trainer.launch import launch
from tests.support.commands import document, run
from tests.support.rig import ONE, apart, cfg, laid_out
from tests.support.runs import Interfering, Run

REWARDS = "tests.support.planted_rewards"
DENSE = "policy.model_name=random:qwen3"  # a model that only writes 1 would also idle its experts


def paid_by(name):
    return f"data.default.env_name={REWARDS}:{name}"


def train(rig, folder, steps, *stated, recipe="quickstart"):
    section = "sft" if recipe == "quickstart-sft" else "grpo"
    stated = [*laid_out(ONE), f"{section}.max_num_steps={steps}", *stated]
    launch(read_recipe(recipe, [*stated, f"logger.log_dir={folder}"]), rig.cluster)
    return document("diagnose", folder)["findings"]


def messages(folder):
    return [json.loads(line) for line in (folder / "messages.jsonl").read_text().splitlines()]


def test_a_dead_run_says_so_once_as_it_happens_and_its_report_opens_with_that(
    rig, tmp_path, capsys
):
    stated = [*cfg(optimizer__lr=0.3), "checkpointing.enabled=true"]
    train(rig, tmp_path, 9, *stated)
    findings = train(rig, tmp_path, 14, *stated)
    assert [each["kind"] for each in findings[:2]] == ["entropy_collapse", "no_signal"]
    assert findings[0]["step"] <= findings[1]["step"] <= 8

    said, kept = capsys.readouterr().out, [each["message"] for each in messages(tmp_path)]
    for each in findings[:2]:
        line = f"{each['kind']} from step {each['step']}: {each['message']}"
        assert (said.count(f"warning: {line}\n"), kept.count(line)) == (1, 1)
    assert said.rindex("Done: 5 steps") < said.rindex("findings (entropy_collapse, no_signal")

    run("report", tmp_path, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("entropy_collapse, from step") < page.index("<table")


PLANTS = {
    "no_signal": (6, paid_by("constant")),
    "unscored": (4, paid_by("flaky")),
    "gradient_spike": (7, paid_by("outlying"), "grpo.normalize_rewards=false"),
    "truncation": (6, paid_by("only_if_ended"), "policy.generation.ignore_eos=true"),
    "expert_collapse": (
        16,
        "policy.hf_config_overrides.num_experts=32",
        *cfg(freeze_moe_router=False, optimizer__lr=0.01),
    ),
    "reward_falls": (22, paid_by("fading"), "grpo.num_prompts_per_step=2", DENSE),
    "validation_falls": (
        10,
        paid_by("ones"),
        DENSE,
        "grpo.val_at_start=true",
        "grpo.max_val_samples=40",
        f"data.validation={{dataset_name: DigitReversal, env_name: '{REWARDS}:without_ones'}}",
        "data.train.split_validation_size=0",
        *cfg(optimizer__lr=0.004),
    ),
}


@pytest.mark.rotating
@pytest.mark.parametrize("kind", PLANTS)
def test_a_planted_fault_is_named_first(rig, tmp_path, kind):
    assert train(rig, tmp_path, *PLANTS[kind])[0]["kind"] == kind


@pytest.mark.rotating
def test_an_engine_that_stops_taking_weights_is_a_mismatch(rig, tmp_path, monkeypatch):
    update, updates = EngineGroup.update_weights, itertools.count()
    monkeypatch.setattr(
        EngineGroup, "update_weights", lambda self: next(updates) > 2 or update(self)
    )
    first, *_ = train(rig, tmp_path, 8, *apart(1), *cfg(optimizer__lr=0.005))
    assert (first["kind"], first["step"]) == ("mismatch", 4)


@pytest.mark.rotating
def test_a_supervised_run_that_diverges_has_a_rising_loss(rig, tmp_path):
    warm_up = cfg(optimizer__lr=3.0, scheduler__lr_warmup_iters=100, scheduler__lr_warmup_init=0)
    assert train(rig, tmp_path, 60, *warm_up, recipe="quickstart-sft")[0]["kind"] == "loss_rises"


def test_the_log_folder_keeps_a_runs_messages_and_its_error_without_secrets(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setenv("NRM_TOKEN", "hunter2-hunter2")
    saving = Run(rig, tmp_path, "policy.megatron_cfg.env_vars.A=${oc.env:NRM_TOKEN}")

    def fail(_):
        raise RunError("hunter2-hunter2 was refused")

    with pytest.raises(RunError):
        saving.train(cluster=Interfering(rig.cluster, "train", 3, fail))
    first, *_, last = before = messages(tmp_path)
    assert (first["step"], first["level"], first["format_version"]) == (0, "info", 1)
    assert (last["step"], last["level"]) == (2, "error")
    assert last["message"] == "${oc.env:NRM_TOKEN} was refused"
    assert not any(each["message"].startswith("step ") for each in before)
    (finding,) = document("diagnose", tmp_path)["findings"]
    assert (finding["kind"], finding["step"]) == ("failed", 2)
    assert last["message"] in finding["message"]

    with pytest.raises(InputError):
        saving.train("grpo.seed=1")
    assert messages(tmp_path) == before

    saving.train()
    resumed = messages(tmp_path)
    assert resumed[: len(before)] == before
    assert resumed[-1]["message"].startswith("Done: 2 steps")
    assert document("diagnose", tmp_path) == {"findings": []}

    saving.train("checkpointing.enabled=false", "grpo.max_num_steps=1")
    assert messages(tmp_path / "earlier-1") == resumed
    assert "->" not in messages(tmp_path)[-1]["message"]
    assert not any(each["level"] == "error" for each in messages(tmp_path))


@pytest.mark.rotating
def test_a_run_that_fails_before_its_first_step_can_be_diagnosed(rig, tmp_path):
    def fail(_):
        raise RunError("no memory")

    with pytest.raises(RunError):
        Run(rig, tmp_path).train(cluster=Interfering(rig.cluster, "describe", 1, fail))
    assert (
        "failed, from step 0\n  The run ended with an error: no memory"
        in run("diagnose", tmp_path).stdout
    )
    run("report", tmp_path, "-o", tmp_path / "report.html")
    assert "no memory" in (tmp_path / "report.html").read_text()
