"""Asynchronous recipes, the buffer's schedule, and stored rollouts, without any rank."""

import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rollout.buffer import RolloutBuffer
from nemo_rl_moe.rollout.collector import BusyClock
from nemo_rl_moe.rollout.stored import read_rollouts, write_rollout
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import Branch, DataPosition, Episode, Group, Rollout
from tests.support.commands import document
from tests.support.rig import apart, findings

CORRECTION = "loss_fn.use_importance_sampling_correction"
ON = ["grpo.async_grpo.enabled=true", f"{CORRECTION}=true"]
IN_FLIGHT = "grpo.async_grpo.in_flight_weight_updates=true"
RECOMPUTE = "recompute_kv_cache_after_weight_updates=true"
APART = [*apart(1), "policy.megatron_cfg.expert_model_parallel_size=1"]
SHIPPED = ["grpo-qwen3-30ba3b-4n8g", "grpo-qwen3-235b-32n8g", "grpo-deepseek-v3-64n8g"]
SETTINGS = read_recipe("quickstart", ON).settings


def sampler(name, **limits):
    return [f"async_rl.sampler.{key}={value}" for key, value in {"name": name, **limits}.items()]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], MaxStaleness(0)),
        (ON, MaxStaleness(1)),
        ([*ON, IN_FLIGHT], MaxStaleness(1)),
        ([*ON, *APART, f"grpo.async_grpo.{RECOMPUTE}"], MaxStaleness(1)),
        ([*ON, *APART, IN_FLIGHT, f"grpo.async_grpo.{RECOMPUTE}"], MaxStaleness(1, True, True)),
        ([ON[1], *APART, *sampler("in_order", max_lookahead_versions=3)], MaxStaleness(3, True)),
        ([ON[1], *APART, *sampler("in_order", max_lookahead_versions=0)], MaxStaleness(0)),
        (
            [
                ON[1],
                *APART,
                *sampler("weight_fifo", max_staleness_versions=2),
                f"async_rl.{RECOMPUTE}",
            ],
            MaxStaleness(2, True, True),
        ),
    ],
)
def test_what_is_in_force(overrides, expected):
    assert findings("quickstart", *overrides) == []
    assert MaxStaleness.of(read_recipe("quickstart", overrides).settings) == expected


def test_old_samples_are_never_trained_on_without_the_correction():
    (refusal,) = findings("quickstart-async", f"{CORRECTION}=false")
    assert f"Set {CORRECTION}=true" in refusal.message

    single_controller = [*APART, *sampler("in_order")]
    assert MaxStaleness.of(read_recipe("quickstart", single_controller).settings).steps == 0
    (warning,) = findings("quickstart", *single_controller, level="warning")
    assert "keeps rollouts synchronous" in warning.message


def test_a_custom_sampler_is_refused_by_name():
    (finding,) = findings("quickstart", ON[1], *sampler("custom"))
    assert finding.level == "unsupported"
    assert "custom" in str(finding) and "Use in_order" in finding.message


def test_a_sampler_that_cannot_act_says_so():
    (warning,) = findings("quickstart", ON[1], *sampler("windowed"), level="warning")
    assert "steps train in order" in warning.message
    ready_first = [ON[1], *APART, *sampler("ready_first")]
    assert findings("quickstart", *ready_first, level="warning") == []
    (refusal,) = findings("quickstart", *ready_first, "grpo.use_dynamic_sampling=true")
    assert "cannot be combined with grpo.use_dynamic_sampling" in refusal.message


def test_two_sections_must_agree():
    (finding,) = findings("quickstart", *ON, *sampler("in_order", max_lookahead_versions=2))
    assert "conflicts with async_rl.sampler.max_lookahead_versions = 2" in finding.message


def test_in_flight_updates_on_shared_ranks_are_reported():
    found = [
        *findings("quickstart", *ON, IN_FLIGHT, level="note"),
        *findings("quickstart", *ON, IN_FLIGHT, level="warning"),
    ]
    assert any("take turns" in finding.message for finding in found)


@pytest.mark.parametrize(
    ("ours", "megatrons", "expected"),
    [
        ("null", "false", False),
        ("null", "true", True),
        ("true", "false", True),
        ("false", "true", False),
    ],
)
def test_which_key_decides_on_background_saves(ours, megatrons, expected):
    stated = [
        f"checkpointing.async_save={ours}",
        f"policy.megatron_cfg.checkpoint.async_save={megatrons}",
    ]
    assert read_recipe("quickstart", stated).settings["checkpointing"]["async_save"] == expected


@pytest.mark.parametrize("name", [f"{name}-async-1off" for name in SHIPPED])
def test_the_shipped_recipes_are_one_step_off_policy(name):
    assert findings(name) == []
    resolved = ResolvedConfig.of(read_recipe(name))
    assert (
        MaxStaleness.of(resolved.settings) == MaxStaleness(1, in_flight=True)
        and resolved.engine.name == "vLLM"
    )


def test_each_split_that_plan_proposes_starts_and_fits():
    name = f"{SHIPPED[0]}-async-1off"
    splits = document("plan", name, "--gpu", "h100")["splits"]
    assert len(splits) == 3
    for split in splits:
        assert findings(name, *split["overrides"]) == []
    assert document("plan", name, *splits[0]["overrides"], "--gpu", "h100")["fits"]
    assert (
        len({ResolvedConfig.of(read_recipe(name, s["overrides"])).placement for s in splits}) == 3
    )


@given(
    age=st.integers(0, 4), after=st.integers(0, 3), last=st.integers(4, 9), data=st.integers(3, 12)
)
def test_the_buffer_samples_each_step_once_and_as_early_as_its_age_allows(age, after, last, data):
    settings = {**SETTINGS, "grpo": dict(SETTINGS["grpo"])}
    settings["grpo"]["async_grpo"] = {
        **SETTINGS["grpo"]["async_grpo"],
        "max_trajectory_age_steps": age,
    }
    version, sampled_by = after, {}

    def begin(step):
        assert step not in sampled_by
        sampled_by[step] = version
        return lambda: Rollout(step, (), (), 0, DataPosition(), {}, {}) if step <= data else None

    algorithm = SimpleNamespace(max_num_steps=last)
    collector = SimpleNamespace(
        settings=settings, algorithm=algorithm, engine=None, clock=BusyClock()
    )
    buffer = RolloutBuffer(
        SimpleNamespace(
            collector=collector, begin=begin, resting=SimpleNamespace(after=lambda same: same)
        ),
        after,
    )
    end = min(last, data)
    for rollout in buffer:
        assert rollout.step == version + 1
        assert sampled_by[rollout.step] == max(version - age, after)
        version += 1
        ahead = [each.step for each in buffer.finished(version)]
        assert ahead == list(range(version + 1, min(version + age, end) + 1))
    assert version == end


def test_calls_that_overlap_share_their_seconds():
    times, shares = iter([0, 1, 3, 7, 8, 20]), []
    clock = BusyClock(lambda: next(times))
    with clock.call(shares.append), clock.call(shares.append):
        pass
    assert shares == [2, 5]
    assert clock.busy() == 7


def test_a_stored_rollout_is_read_whole_and_only_for_its_own_prompts(tmp_path):
    prompts, rng = prepare(read_recipe("quickstart")).prompts, np.random.default_rng(0)

    def episode(length):
        tokens, routes = (
            rng.integers(9, size=length, dtype=np.int32),
            rng.integers(8, size=(9, 2, 2), dtype=np.uint8),
        )
        return Episode.sampled(tokens, rng.random(length, np.float32), length == 3, routes, 5, [4])

    tree = dataclasses.replace(
        episode(3), branches=(Branch(0, None), Branch(2, 0)), columns={"a.b": rng.random((3, 4))}
    )
    groups = [
        Group(prompt, [episode(2), tree], ["\ud800", "é"], rng.random(2), [{"a": 0.1}, {}])
        for prompt in prompts.draw(3)
    ]
    rollout = Rollout(
        6, (groups[2],), tuple(groups), 2, prompts.position, {"error": 1}, {"generation": 0.5}
    )
    write_rollout(rollout, tmp_path)

    def read(index):
        manifest = SimpleNamespace(step=5, position={"index": index}, files=["pending/step_6.json"])
        return list(read_rollouts(SimpleNamespace(folder=tmp_path, manifest=manifest), prompts))

    (found,) = read(0)
    np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(rollout))
    assert read(1) == []


@pytest.mark.parametrize("length", [0, 1, 5])
def test_an_episode_is_pickled_whole(length):
    tokens = np.arange(2 * length, dtype=np.int64)[::2]
    episode = Episode(
        tokens, tokens > 2, np.float32(-tokens / 3), np.int32(tokens % 3), True, np.uint8([[[7]]])
    )
    for name, found in vars(pickle.loads(pickle.dumps(episode))).items():
        np.testing.assert_array_equal(found, getattr(episode, name), strict=True)
