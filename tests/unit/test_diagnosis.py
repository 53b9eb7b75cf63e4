"""The rules of the diagnosis, on recorded and invented metrics, and the reading of log folders."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.metrics.diagnosis import Diagnosis
from nemo_rl_moe.metrics.symptoms import RULES
from tests.fixtures.quickstarts.record import recorded
from tests.support.commands import document, run

ROOT = Path(__file__).parents[2]
QUICKSTARTS = recorded()


def cluster_run(count, seed=0):
    """A noisy, healthy run of a large model, whose 0/1 reward creeps from 0.3 to 0.5."""
    random = np.random.default_rng(seed)
    chance = np.linspace(0.3, 0.5, count)
    reward = random.binomial(64, chance) / 64
    columns = {
        "reward": reward,
        "reward_std": np.sqrt(reward * (1 - reward)),
        "unscored": random.binomial(512, 0.002, count) / 512,
        "groups_without_signal": random.binomial(64, 0.4, count) / 64,
        "advantage_max": np.full(count, 2.0),
        "approx_entropy": np.linspace(0.6, 0.3, count) * random.lognormal(0, 0.1, count),
        "truncation_rate": random.binomial(64, 0.1, count) / 64,
        "mean_gen_tokens_per_sample": random.normal(3000, 200, count),
        "grad_norm": random.lognormal(-2, 0.4, count),
        # Now and then one token makes the mean huge.
        "token_mult_prob_error": np.where(random.random(count) < 0.003, 1e4, 1.03),
        "expert_load_max": random.normal(6, 0.5, count),
        "experts_unused": np.full(count, 0.02),
    }
    rows = np.column_stack(list(columns.values())).tolist()
    names = [f"train/{name}" for name in columns]
    steps = [{"step": n, **dict(zip(names, row, strict=True))} for n, row in enumerate(rows, 1)]
    for step, level in zip(steps[9::10], chance[9::10], strict=True):
        step |= {"validation/accuracy": random.binomial(500, level) / 500, "validation/rows": 500}
    return steps


def planted(steps, first, **values):
    """From step `first` on, the `train/` metrics have these values."""
    changes = {f"train/{name}": value for name, value in values.items()}
    return [step | changes if step["step"] >= first else step for step in steps]


def found(steps):
    return [(finding.kind, finding.step) for finding in Diagnosis(steps).findings]


def constant(count, **values):
    return planted([{"step": n} for n in range(1, count + 1)], 1, **values)


def as_lines(steps):
    return "".join(json.dumps(step) + "\n" for step in steps)


@pytest.mark.parametrize("name", QUICKSTARTS)
def test_a_quickstart_has_no_finding_whether_its_log_is_whole_or_begins_late(name):
    steps = QUICKSTARTS[name]
    assert found(steps) == []
    assert found(steps[-10:]) == []


def test_noise_gives_no_finding():
    assert [found(cluster_run(500, seed)) for seed in range(10)] == [[]] * 10


@pytest.mark.rotating
def test_noise_gives_no_finding_in_100000_steps(tmp_path, write):
    write("metrics.jsonl", as_lines(cluster_run(100_000)))
    assert document("diagnose", tmp_path) == {"findings": []}


FLAT = {"groups_without_signal": 1.0, "advantage_max": 0.0, "grad_norm": 0.0}
FAULTS = [
    ("unscored", {"unscored": 0.4}),
    ("mismatch", {"token_mult_prob_error": 1.3}),
    ("mismatch", {"token_mult_prob_error": None}),
    ("mismatch", {"token_mult_prob_error": 3.0, "trajectory_age_max": 1}),
    ("mismatch", {"token_mult_prob_error": 1.3, "trajectory_age_max": 1}),
    ("gradient_spike", {"grad_norm": 9.0}),
    ("gradient_spike", {"grad_norm": None}),
    ("gradient_spike", {"grad_norm": math.nan}),
    ("truncation", {"truncation_rate": 0.6}),
    ("truncation", {"truncation_rate": 1.0, "reward": 0.0, "reward_std": 0.0, **FLAT}),
    ("entropy_collapse", {"approx_entropy": 0.02}),
    ("entropy_collapse", {"approx_entropy": 0.0, **FLAT}),
    ("no_signal", FLAT),
    ("no_signal", {"grad_norm": 0.0}),
    ("mismatch", {"logprob_error_masked": 0.6}),
    ("expert_collapse", {"experts_unused": 0.7}),
    ("expert_collapse", {"expert_load_max": 15.0}),
    ("reward_falls", {"reward": 0.02}),
]


@pytest.mark.parametrize(("kind", "values"), FAULTS)
def test_a_fault_in_a_noisy_run_is_named_first_with_its_step(kind, values):
    assert found(planted(cluster_run(100), 60, **values))[0] == (kind, 60)


def test_masking_every_episode_is_a_mismatch_and_no_fall_in_entropy():
    steps = planted(cluster_run(100), 1, logprob_error_masked=0.1)
    nothing_left = {"token_mult_prob_error": 1.0, "approx_entropy": 0.0, "grad_norm": 0.0}
    steps = planted(steps, 60, logprob_error_masked=1.0, **nothing_left)
    assert found(steps) == [("mismatch", 60), ("no_signal", 60)]


def test_a_finding_arises_once_and_later_steps_change_nothing_that_it_said():
    steps = planted(cluster_run(100), 20, **FLAT)[:39] + cluster_run(100)[39:]
    diagnosis = Diagnosis()
    arisen = {step["step"]: new[0].evidence for step in steps if (new := diagnosis.add(step))}
    (finding,) = diagnosis.findings
    assert arisen == {24: finding.evidence}
    assert Diagnosis(steps[:24]).findings[0].evidence == finding.evidence
    assert "last seen at step 39" in finding.message
    assert "last seen" not in Diagnosis(planted(steps, 80, **FLAT)).findings[0].message


def learning(start, end, spread, **last):
    """A run whose reward goes from `start` to `end`, where it stays with no group varying."""
    steps = constant(60, reward_std=0.3, groups_without_signal=0.2, approx_entropy=2.0)
    for step, reward in zip(steps, np.linspace(start, end, 20).tolist() + [end] * 40, strict=True):
        step["train/reward"] = reward
    return planted(steps, 21, reward_std=spread, approx_entropy=0.01, **FLAT, **last)


@pytest.mark.parametrize(("start", "end"), [(0.1, 1), (0.7, 0.95), (-1, 1), (-9, 0), (10, 100)])
def test_a_solved_task_is_healthy_at_any_scale(start, end):
    assert found(learning(start, end, 0.01)) == []


def test_a_penalty_that_has_gone_back_to_0_is_no_unearned_reward():
    steps = planted(learning(0.1, 1.0, 0.0), 1, **{"reward/right": 1, "reward/overlong": 0})
    steps[9]["train/reward/overlong"] = -0.1
    assert found(steps) == []


def test_a_run_that_stops_short_of_solving_its_task_is_not():
    assert found(learning(0.08, 0.17, 0.17)) == [("entropy_collapse", 21), ("no_signal", 21)]
    assert found(learning(-0.33, -0.25, 0.14))[-1] == ("no_signal", 21)
    assert found(learning(0.0, 0.2, 0.0)) == [("no_signal", 21)]
    only_format = planted(learning(0.1, 1.0, 0.0), 1, **{"reward/format": 1, "reward/right": 0})
    (finding,) = Diagnosis(only_format).findings
    assert "The reward right stays at 0" in finding.message


def test_full_marks_from_the_first_step_teach_nothing_unless_the_log_begins_late():
    steps = constant(30, reward=1.0, reward_std=0.0, **FLAT)
    assert found(steps) == [("no_signal", 1)]
    assert found(steps[10:]) == []


def test_the_rules_go_by_what_a_run_learns_from():
    unvaried = {"reward": 0.0, "reward_std": 0.0, "grad_norm": 1.0}
    assert found(constant(9, **unvaried)) == [("no_signal", 1)]
    assert found(constant(9, **unvaried, groups_without_signal=1.0, teacher_kl=0.3)) == []
    one_sample = {"groups_without_signal": 1.0, "advantage_max": 1.0}
    assert found(constant(9, reward=0.3, reward_std=0.4, **one_sample)) == []
    assert found(constant(9, reward=0.3, groups_without_signal=0.97, groups_dropped=500)) == []
    assert found(constant(9, loss=0.69, grad_norm=0.0)) == [("no_signal", 1)]
    for name in ("loss", "teacher_kl"):
        assert found(planted(constant(99, **{name: 1.0}), 70, **{name: 3})) == [("loss_rises", 70)]


@pytest.mark.parametrize(
    ("name", "values", "rows", "step"),
    [
        ("accuracy", [0.3, 0.5, 0.62, 0.61, 0.5], 1319, 40),
        ("accuracy", [0.3, 0.5, 0.62, 0.61, 0.5], 50, None),
        ("accuracy", [0.6, 0.3], None, 10),
        ("loss", [1.0, 0.8, 0.82, 0.95], 50, 30),
        ("loss", [2.5, 0.01, 0.03], 50, None),
    ],
)
def test_validation_falls_only_by_more_than_its_rows_explain(name, values, rows, step):
    steps = [{"step": 1, f"validation_at_start/{name}": values[0]}]
    for index, value in enumerate(values[1:], 1):
        steps.append({"step": 10 * index, f"validation/{name}": value, "validation/rows": rows})
    assert found(steps) == ([("validation_falls", step)] if step else [])


NAMES = sorted(
    {name for steps in QUICKSTARTS.values() for name in (*steps[0], *steps[-1])} - {"step"}
)
ODD = st.sampled_from([None, "a", [1], True, 0, 1, 1.0, -1, 1e308, -1e308, 10**400, 1e-320])


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.dictionaries(st.sampled_from(NAMES), ODD | st.floats())),
        max_size=9,
    )
)
def test_no_value_and_no_gap_breaks_a_rule(stretches):
    values = [each for count, each in stretches for _ in range(count)]
    steps = [{"step": step, **each} for step, each in enumerate(values, 1)]
    assert all(0 <= step <= len(steps) for _, step in found(steps))


def test_the_command_gives_the_contracts_document_and_the_same_as_text(tmp_path, write):
    write("metrics.jsonl", as_lines(planted(cluster_run(30), 8, **FLAT)))
    (finding,) = document("diagnose", tmp_path)["findings"]
    assert finding == {"kind": "no_signal", "step": 8, "message": finding["message"]}
    text = " ".join(run("diagnose", tmp_path).stdout.split())
    assert text == f"{tmp_path}: 1 finding in 30 steps. no_signal, from step 8 {finding['message']}"


def test_damaged_lines_and_steps_that_a_resume_took_again_are_left_out(tmp_path, write):
    healthy = [step | {"step": float(step["step"])} for step in cluster_run(30)]
    damaged = '{"step": NaN}\n{"step": "7"}\n[1]\n\n{"step": 31, "train/rew'
    write("metrics.jsonl", as_lines(planted(healthy[:20], 11, **FLAT) + healthy[10:]) + damaged)
    result = run("diagnose", tmp_path)
    assert "no finding in 30 steps" in result.stdout
    assert "metrics.jsonl:41 is not a whole step, and is left out. In all, 4 lines" in result.stderr


def test_the_command_refuses_what_is_no_log_folder(tmp_path, write):
    write("runs/a/metrics.jsonl", "")
    assert f"such as {tmp_path}/runs/a" in run("diagnose", tmp_path / "runs", status=2).stderr
    assert not document("diagnose", tmp_path / "runs/a", status=2)["ok"]
    write("other/metrics.jsonl", '{"step": 1, "loss": 2.0}\n')
    assert "nothing to diagnose" in run("diagnose", tmp_path / "other", status=2).stderr
    write("runs/a/messages.jsonl", '{"step": 0, "format_version": 2}\n')
    assert "Upgrade" in run("diagnose", tmp_path / "runs/a", status=2).stderr


def test_the_log_folders_of_every_release_are_read():
    logs = sorted((ROOT / "tests/fixtures").glob("**/metrics.jsonl"))
    assert len(logs) >= 10
    for log in logs:
        result = run("diagnose", log.parent)
        assert ("no finding in" in result.stdout, result.stderr) == (True, ""), log


def test_the_manual_has_every_kind():
    manual = (ROOT / "docs/diagnosing.md").read_text()
    assert [rule.__name__ for rule in RULES if f"| `{rule.__name__}` |" not in manual] == []
