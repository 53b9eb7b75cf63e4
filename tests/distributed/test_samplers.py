"""A slow episode holds up no step under `ready_first` and `windowed`."""

import json

import pytest

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.rollout import engine as rollout_engine
from nemo_rl_moe.trainer.launch import launch
from tests.support.aborts import assert_that_requests_are_aborted
from tests.support.asynchrony import CORRECTED, long_in_flight
from tests.support.probes import holds_a_cache
from tests.support.rig import apart
from tests.support.runs import Run


def with_a_straggler(rig, write, tmp_path, name, rows=range(15)):
    source = {
        "data_path": str(write("rows.jsonl", "".join(f'{{"input": "{n}"}}\n' for n in rows))),
        "environment": "tests.support.stragglers:Waits",
        "environment_kwargs": {"gate": str(tmp_path / "gate")},
        "timeout_seconds": 600,
    }
    data = ["data=null", f"data={json.dumps({'train': source, 'shuffle': False})}"]
    steps = ["grpo.max_num_epochs=1", "grpo.max_num_steps=9", "policy.generation.ignore_eos=true"]
    sampler = f"async_rl.sampler.name={name}"
    return Run(rig, tmp_path / "run", *data, *steps, sampler, *CORRECTED, *apart(1))


def rows_by_step(run, *more, then=lambda step: None):
    seen = []

    def note(step):
        seen.append(sorted({int(each["prompt"]) for each in step.episodes}))
        then(step)

    launch(run.recipe(*more), run.rig.cluster, callbacks=[note])
    return seen


def test_ready_first_trains_on_each_prompt_once_across_a_resume(rig, write, tmp_path):
    run, gate = with_a_straggler(rig, write, tmp_path, "ready_first"), tmp_path / "gate"
    steps = rows_by_step(run, "grpo.max_num_steps=2")
    steps += rows_by_step(run, then=lambda step: step.number == 4 and gate.touch())
    assert sorted(row for step in steps for row in step) == list(range(15))
    assert 0 in steps[4] and run.metrics()[4]["train/trajectory_age_max"] == 2
    assert sum(step["train/environment_errors"] for step in run.metrics()) == 5


@pytest.mark.rotating
def test_windowed_drops_the_straggler_and_counts_its_tokens(rig, write, tmp_path):
    run = with_a_straggler(rig, write, tmp_path, "windowed", range(40))
    validating = ["data.validation={dataset_name: DigitReversal}", "grpo.val_period=2"]
    steps = rows_by_step(run, "grpo.max_num_steps=4", "grpo.max_val_samples=2", *validating)
    assert len(steps) == 4 and not any(0 in step for step in steps)
    metrics = run.metrics()
    assert max(step["train/trajectory_age_max"] for step in metrics) == 1
    counted = {name.removeprefix("train/"): value for name, value in metrics[2].items()}
    assert counted["aborted_stale_inflight_groups"] >= 1
    dropped = counted["aborted_stale_inflight_groups"] + counted["evicted_stale_prompt_groups"]
    assert 5 * 7 <= counted["stale_gen_tokens"] <= 5 * 7 * dropped
    assert counted["stale_gen_tokens_per_sample"] == counted["stale_gen_tokens"] / (5 * dropped)


@pytest.mark.rotating
def test_an_environment_that_fails_in_a_whole_step_still_stops_the_run(rig, write, tmp_path):
    run = with_a_straggler(rig, write, tmp_path, "ready_first", [1] * 9)
    with pytest.raises(RunError, match=r"environment failed in all.*a bad row"):
        run.train("data.train.failure_score=0")


@pytest.mark.rotating
def test_the_engine_aborts_requests_and_frees_their_cache(rig, monkeypatch):
    monkeypatch.setitem(rollout_engine._SHORT_SLICE_SECONDS, "cpu", 1e-6)
    recipe = rig.recipe(*long_in_flight(recompute=False))
    assert assert_that_requests_are_aborted(recipe, rig.cluster, holds_a_cache) == [False]
