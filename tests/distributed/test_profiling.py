"""`logger.profile_steps` puts the driver, the episodes and the ranks on one timeline."""

import gzip
import json
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest

from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer import profiling
from tests.distributed.test_turns import TURNS
from tests.support.rig import apart
from tests.support.runs import Run

MAIN = ("driver", "MainThread")


def read_trace(path):
    """The spans as (name, start, end), by the names of their group and row."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = {
        (each["name"], each["pid"], each["tid"]): each["args"]["name"]
        for each in events
        if each["name"] in ("process_name", "thread_name")
    }
    rows = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            row = tuple(
                names[f"{kind}_name", each["pid"], each["tid"]] for kind in ("process", "thread")
            )
            rows[row].append((each["name"], each["ts"], each["ts"] + each["dur"]))
    return rows


def named(spans, name):
    return [each for each in spans if each[0] == name]


def operations(rows, group):
    return [
        each for row, own in rows.items() if row[0] == group and row[1] != "calls" for each in own
    ]


def is_inside(span, others):
    """Kineto converts its own counter to the clock, which can be off by some microseconds."""
    return any(start - 200 <= span[1] and span[2] <= end + 200 for _, start, end in others)


def test_the_chosen_steps_are_on_one_clock_and_train_as_they_would_have(rig, tmp_path):
    stated = ["logger.profile_steps=[2,4]", "grpo.val_period=4", "grpo.max_val_samples=2"]
    run = Run(rig, tmp_path / "a", *stated).train(layout=Layout(2, ep=2))
    rows = read_trace(run.folder / "trace.json.gz")
    driver = rows[MAIN]
    steps = [each for each in driver if each[0].startswith("step")]
    assert [name for name, *_ in steps] == ["step 2", "step 4"]
    phases = {"generation", "reward_calculation", "policy_training", "weight_update", "validation"}
    assert {name for name, *_ in driver} >= phases | {"save"}
    assert all(is_inside(each, steps) for own in rows.values() for each in own)

    episodes = [own for (group, _), own in rows.items() if group == "episodes of rollout 2"]
    assert [[name for name, *_ in own] for own in episodes] == [["episode"]] * 15
    assert all(is_inside(own[0], steps[:1]) for own in episodes)

    for rank in ("policy rank 0", "policy rank 1"):
        calls, own = rows[rank, "calls"], operations(rows, rank)
        trained = named(calls, "train")
        assert [is_inside(each, named(driver, "policy_training")) for each in trained] == [True] * 2
        backward = [each for each in own if "Backward" in each[0]]
        assert backward and all(is_inside(each, trained) for each in backward)
        assert any(is_inside(each, named(calls, "generate")) for each in own)

    plain = Run(rig, tmp_path / "b", *stated[1:]).train(layout=Layout(2, ep=2))
    assert plain.metrics() == run.metrics()
    assert not list(plain.folder.glob("trace*"))


@pytest.mark.rotating
def test_an_engine_that_runs_ahead_and_each_turn_are_in_the_trace(rig, tmp_path):
    ahead = ["grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=true"]
    Run(rig, tmp_path, *TURNS, *ahead, *apart(1), "logger.profile_steps=[1,2]").train()
    rows = read_trace(tmp_path / "trace.json.gz")
    assert named(rows["engine rank 0", "calls"], "receive_weights")
    assert operations(rows, "engine rank 0")
    episodes = [own for (group, _), own in rows.items() if group == "episodes of rollout 1"]
    assert max(len(named(own, "turn")) for own in episodes) > 1
    assert all(is_inside(each, named(own, "episode")) for own in episodes for each in own)


@pytest.mark.rotating
def test_a_trace_stays_small_and_replaces_no_other(rig, tmp_path, capsys):
    (tmp_path / "trace.json.gz").write_text("an earlier one")
    long = ["max_total_sequence_length=90", "sequence_packing.train_mb_tokens=90"]
    long += ["generation.max_new_tokens=80", "generation.ignore_eos=true"]
    stated = ["grpo.max_num_steps=1", "logger.profile_steps=[1,9]", "logger.profile_ranks=[1]"]
    Run(rig, tmp_path, *stated, *(f"policy.{each}" for each in long)).train(layout=Layout(2))
    assert "profile_steps has [9], but the run ends at step 1" in capsys.readouterr().out
    assert (tmp_path / "trace.json.gz").read_text() == "an earlier one"
    rows = read_trace(tmp_path / "trace-2.json.gz")
    assert named(rows["policy rank 0", "calls"], "train") and not operations(rows, "policy rank 0")
    generating = named(rows["policy rank 1", "calls"], "generate")
    passes = named(operations(rows, "policy rank 1"), "aten::embedding")
    assert sum(is_inside(each, generating) for each in passes) == 32


def test_a_clock_that_is_wrong_is_corrected_and_one_that_is_right_is_left():
    leads = [0, 5 * 10**9, -(10**9)]
    ranks = SimpleNamespace(call=lambda *_: [time.time_ns() + lead for lead in leads])
    found = profiling.clock_leads(ranks, 3)
    assert found[0] == 0
    assert found == pytest.approx(leads, abs=10**7)
