"""Each advantage estimator, against hand calculations."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.config.rewards import Reward
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.types import Prompt
from tests.support.rig import findings
from tests.unit.test_algorithms import group, grpo

PROMPT = Prompt(
    None, "", "", (Reward("", "", None, "b", 2.0), Reward("", "", None, "a")), "", "", {}
)


def of_a_batch(groups, cfg, own=None):
    rollout = SimpleNamespace(groups=[replace(each, prompt=PROMPT) for each in groups])
    return np.array([each.advantages for each in with_advantages(rollout, cfg, 99, own).groups])


def advantages(rewards, cfg):
    return of_a_batch([group(rewards)], cfg)[0]


@pytest.mark.parametrize(
    ("rewards", "leave_one_out", "expected"),
    [
        ([1, 0, 0, 0], False, [1.5, -0.5, -0.5, -0.5]),
        ([1, 0, 0, 0], True, [1] + [-(3**-0.5)] * 3),
        ([0] + [0.35] * 7, False, [-2.475] + [0.354] * 7),
        ([0] + [0.35] * 7, True, [-0.35] + [7**-0.5] * 7),
        ([0, 0.1 + 0.2, 0.3, 0.3], True, [-0.3] + [3**-0.5] * 3),
        ([1, 0], True, [1, -1]),
    ],
)
def test_advantages(rewards, leave_one_out, expected):
    found = advantages(np.array(rewards, float), grpo(use_leave_one_out_baseline=leave_one_out))
    assert found == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("leave_one_out", [True, False])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [0.0] * 3, [2.0]])
def test_equal_rewards_give_exactly_zero(rewards, leave_one_out):
    assert not advantages(np.array(rewards), grpo(use_leave_one_out_baseline=leave_one_out)).any()


def test_unnormalised_and_clipped_advantages():
    cfg = grpo(
        adv_estimator={"normalize_rewards": False, "use_leave_one_out_baseline": False},
        advantage_clip_high=2.5,
    )
    assert advantages(np.array([4.0, 0, 0, 0]), cfg).tolist() == [2.5, -1, -1, -1]


@given(st.lists(st.sampled_from([0, 0.25, 0.35, 1]), min_size=2, max_size=16), st.floats(-5, 5))
def test_advantages_are_centred_bounded_and_ignore_a_shift(rewards, shift):
    cfg = grpo(use_leave_one_out_baseline=False)
    found = advantages(np.array(rewards, float), cfg)
    assert abs(found.sum()) < 1e-9
    assert np.abs(found).max() <= math.sqrt(len(rewards))
    assert advantages(np.array(rewards) + shift, cfg) == pytest.approx(found, abs=1e-9)


@pytest.mark.parametrize("minus_baseline", [True, False])
def test_reinforce_plus_plus_standardises_over_the_batchs_tokens(minus_baseline):
    cfg = grpo(adv_estimator={"name": "reinforce_plus_plus", "minus_baseline": minus_baseline})
    found = of_a_batch([group([1, 0], [1, 3]), group([5, 1], [2, 4])], cfg)
    values = np.array([0.5, -0.5, 2, -2] if minus_baseline else [1, 0, 5, 1])
    tokens = np.repeat(values, [1, 3, 2, 4])
    assert found.ravel() == pytest.approx((values - tokens.mean()) / tokens.std())
    assert not of_a_batch([group([0.3, 0.1 + 0.2])] * 2, cfg).any()


@pytest.mark.parametrize(("stated", "of_a", "of_b"), [(None, 1, 2), ([3, 1], 3, 1)])
def test_gdpo_normalises_each_reward_in_its_group_and_their_sum_in_the_batch(stated, of_a, of_b):
    def scored(a, b):
        return replace(group([0] * 3), parts=[{"a": x, "b": y} for x, y in zip(a, b, strict=True)])

    cfg = grpo(
        adv_estimator={"name": "gdpo", "reward_weights": stated}, use_leave_one_out_baseline=False
    )
    found = of_a_batch([scored([0, 1, 2], [200, 0, 100]), scored([5, 5, 5], [0, 1, 2])], cfg)
    summed = of_a * np.array([-1, 0, 1, 0, 0, 0]) + of_b * np.array([1, -1, 0, -1, 0, 1])
    assert found.ravel() == pytest.approx(summed / summed.std(ddof=1), abs=1e-5)


def test_gdpo_needs_two_rewards():
    (finding,) = findings("quickstart", "grpo.adv_estimator.name=gdpo")
    assert "needs at least two rewards" in finding.message


def test_an_own_estimator_gets_one_groups_rewards_and_is_clipped():
    groups, cfg = [group([1, 4]), group([2, 0])], grpo(advantage_clip_low=-2.5)
    assert of_a_batch(groups, cfg, lambda r: r - r.max()).tolist() == [[-2.5, 0], [0, -2]]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (np.mean, "returned 2.5. It must return a finite number for each"),
        (lambda rewards: rewards * np.nan, "must return a finite number"),
        (lambda rewards: rewards[9], r"raised IndexError.*test_advantages\.py:\d+"),
    ],
)
def test_one_that_misbehaves_stops_the_run(own, message):
    with pytest.raises(RunError, match=message):
        of_a_batch([group([1, 4])], grpo(), own)
