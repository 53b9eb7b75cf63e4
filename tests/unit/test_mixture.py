"""Sources' weights and resting prompts: which rows a run draws, and that a position resumes it."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.order import Mixture
from nemo_rl_moe.rollout.resting import Resting
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import DataPosition, Group, Rollout
from tests.support.rig import findings


@settings(max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 100)), min_size=1, max_size=5))
def test_a_mixture_keeps_its_shares_and_repeats_no_row_early(sources):
    sizes, weights = map(np.array, zip(*sources, strict=True))
    mixture, starts = Mixture(sizes.tolist(), weights.tolist(), 7), np.cumsum([0, *sizes])
    drawn = np.array([mixture.at(*divmod(n, starts[-1])) for n in range(9000)])

    of_source = np.searchsorted(starts, drawn, side="right") - 1
    for source, (size, share) in enumerate(zip(sizes, weights / weights.sum(), strict=True)):
        strayed = np.cumsum(of_source == source) - share * np.arange(1, len(drawn) + 1)
        assert np.abs(strayed).max() <= 0.5 + share * len(sizes) / 2 + 1e-9
        own = drawn[of_source == source]
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(starts[source], starts[source + 1])).all()
    fresh = Mixture(sizes.tolist(), weights.tolist(), 7)
    assert fresh.at(*divmod(8999, starts[-1])) == drawn[-1]


def stream(write, *sources):
    """The training prompts of sources that are given as their rows' prompts and further keys."""
    train = []
    for number, (prompts, keys) in enumerate(sources):
        rows = "".join(json.dumps({"input": str(n), "output": "0"}) + "\n" for n in prompts)
        train.append({"data_path": str(write(f"{number}.jsonl", rows)), **keys})
    overrides = ["data=null", f"data={json.dumps({'train': train})}", "grpo.num_prompts_per_step=1"]
    return prepare(read_recipe("quickstart", overrides)).prompts


def numbers(prompts):
    return [int(prompt.question) for prompt in prompts]


def reread(position):
    return DataPosition(**json.loads(json.dumps(position.stored())))


def test_weights_decide_the_shares_of_every_step(write):
    prompts = stream(write, (range(3), {"weight": 3}), (range(100, 120), {}))
    steps = [(prompts.position, numbers(prompts.draw(8))) for _ in range(10)]
    assert all(sum(n < 100 for n in step) == 6 for _, step in steps)
    assert sorted(n for _, step in steps for n in step if n >= 100) == list(range(100, 120))
    for position, step in reversed(steps):
        prompts.position = reread(position)
        assert numbers(prompts.draw(8)) == step


def test_a_position_without_the_new_fields_is_stored_as_before():
    assert DataPosition(1, 2).stored() == {"epoch": 1, "index": 2, "too_long": 0, "empty": 0}


@pytest.mark.parametrize(("solved_at", "rested"), [(None, {0, 1}), (0.9, {0, 1, 2, 3})])
def test_a_prompt_that_is_always_or_never_solved_sits_out(write, solved_at, rested):
    nan = np.nan
    rewards = [[1, 1, nan], [0, 0, 0], [0.9, 1, 1], [0, 0.5, 0], [0, 1, 1], [1, nan, nan]]
    prompts = stream(write, (range(6), {"repeat": 2}))
    resting, drawn = Resting({"epochs": 2, "solved_at": solved_at}, prompts), Counter()
    while prompts.position.epoch < 7:
        (prompt,) = prompts.draw(1)
        drawn[int(prompt.question), prompt.epoch] += 1
        group = Group(prompt, [], [], np.array(rewards[int(prompt.question)]))
        rollout = resting.after(Rollout(1, (), (group,), 0, prompts.position, {}, {}))
        prompts.position = reread(rollout.position)
    for row in range(6):
        expected = [1, 0, 0, 1, 0, 0, 1] if row in rested else [2] * 7
        assert [drawn[row, epoch] for epoch in range(7)] == expected


def test_overtaken_rows_are_drawn_first_even_after_the_last_epoch(write):
    prompts = stream(write, (range(5), {}))
    first = numbers(prompts.draw(2))
    prompts.position = DataPosition(untrained=[4, 99, 1])
    assert numbers(prompts.draw(1) + prompts.draw(3)) == [4, 1, *first]
    prompts.position = replace(prompts.position, epoch=prompts.epochs, index=0, untrained=[3])
    assert prompts.has(1, prompts.position) and numbers(prompts.draw(2)) == [3]


@pytest.mark.parametrize(
    ("overrides", "level", "text"),
    [
        (["data.train.weight=2"], "warning", "only one training source"),
        (["data.validation={dataset_name: Arithmetic, weight: 2}"], "warning", "count evenly"),
        (["data.rest.solved_at=1"], "warning", "data.rest.epochs is 0"),
        (["data.rest.epochs=1", "grpo.num_generations_per_prompt=1"], "error", "single episode"),
        (["data.train.weight=0"], "error", "weight"),
    ],
)
def test_settings_that_could_not_act_are_reported(overrides, level, text):
    assert any(text in str(each) for each in findings("quickstart", *overrides, level=level))
