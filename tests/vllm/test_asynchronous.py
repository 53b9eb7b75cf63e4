"""Generation that runs ahead of training, with vLLM."""

import pytest

from nemo_rl_moe.rollout import engine as rollout_engine
from tests.distributed.test_asynchronous import EVERYTHING
from tests.distributed.test_turns import TURNS, assert_turns_were_trained_as_sampled
from tests.support.aborts import assert_that_requests_are_aborted
from tests.support.asynchrony import (
    ahead,
    assert_in_flight_tokens_are_of_their_versions,
    gaps_by_version,
    long_in_flight,
    rollouts_of,
)
from tests.support.rig import apart
from tests.support.runs import Run
from tests.support.vllm import VLLM


@pytest.mark.rotating
@pytest.mark.parametrize("recompute", [True, False])
def test_in_flight_tokens_are_of_their_versions(rig, tmp_path, monkeypatch, recompute):
    monkeypatch.setitem(rollout_engine._SHORT_SLICE_SECONDS, "cpu", 1e-6)
    run = Run(rig, tmp_path, *VLLM, *long_in_flight(recompute))
    assert_in_flight_tokens_are_of_their_versions(run, recompute)


@pytest.mark.rotating
def test_requests_are_aborted(rig, monkeypatch):
    monkeypatch.setitem(rollout_engine._SHORT_SLICE_SECONDS, "cpu", 1e-6)
    replay = "policy.router_replay.enabled=true"
    assert_that_requests_are_aborted(rig.recipe(*VLLM, *long_in_flight(False), replay), rig.cluster)


@pytest.mark.rotating
@pytest.mark.parametrize("is_ahead", [False, True])
def test_episodes_of_several_turns(rig, tmp_path, is_ahead):
    placement = [*ahead(), *apart(1)] if is_ahead else []
    steps = Run(rig, tmp_path, *VLLM, *TURNS, *placement).train().metrics()
    assert len(steps) == 4 and all(step["train/turns_mean"] > 2 for step in steps)
    assert_turns_were_trained_as_sampled(steps[:1] if is_ahead else steps)


@pytest.mark.rotating
def test_without_in_flight_updates_the_versions_are_fixed(rig, tmp_path):
    run = Run(rig, tmp_path, *VLLM, *ahead(), *apart(1), *EVERYTHING)
    rollouts, steps = rollouts_of(run), run.metrics()
    assert [step["train/trajectory_age_mean"] for step in steps] == [0, 1, 1, 1]
    assert steps[0]["train/token_mult_prob_error"] < 1.001
    first, later = gaps_by_version(run, rollouts)
    assert first.max() < 1e-3 and len(later) == 0
    assert [step["step"] for step in steps if "validation/accuracy" in step] == [2, 4]
