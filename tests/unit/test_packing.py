"""Sharing and packing keep every sequence once, within the budget, and in step across ranks."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.algorithms.prefix_tree import GroupRows
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.spec.batching import KEYS_PER_TOKEN
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.prepare import prepare
from tests.support.rig import SMALL, cfg, train_group
from tests.support.trees import paths, random_groups


@functools.cache
def spec_with(*overrides):
    return prepare(read_recipe("quickstart", [*SMALL, *Layout(1).overrides(), *overrides])).spec


@given(
    st.lists(st.lists(st.integers(1, 12), min_size=2, max_size=9), min_size=1, max_size=6),
    st.sampled_from([Layout(1), Layout(3), Layout(8, cp=2, ep=4)]),
    st.sampled_from(
        [
            (),
            ("policy.sequence_packing.enabled=false",),
            tuple(cfg(moe_token_dispatcher_type="allgather")),
        ]
    ),
)
def test_every_sequence_is_packed_once(shapes, layout, overrides):
    spec = replace(spec_with(*overrides), layout=layout)
    groups = [
        train_group([1] * prompt, [[2] * length for length in lengths])
        for prompt, *lengths in shapes
    ]
    shares = share_step(groups, spec)
    microbatches = [microbatch for share in shares for microbatch in share.trained]
    packed = [
        id(c) for microbatch in microbatches for unit in microbatch.groups for c in unit.episodes
    ]
    assert sorted(packed) == sorted(
        id(completion) for group in groups for completion in group.episodes
    )
    assert len(shares) == layout.dp
    assert len({len(share.trained) for share in shares}) == 1
    assert shares[0].totals.loss_tokens == sum(sum(lengths) for _, *lengths in shapes)
    for microbatch in microbatches:
        tokens = sum(GroupRows.of(unit).length for unit in microbatch.groups)
        assert tokens <= microbatch.length
        assert layout.cp == 1 or microbatch.length % 4 == 0
        if spec.settings["policy"]["sequence_packing"]["enabled"]:
            assert tokens <= 25
        else:
            assert sum(len(unit.episodes) for unit in microbatch.groups) <= 4
    if spec.needs_equal_lengths:
        assert (
            len({tuple(microbatch.length for microbatch in share.trained) for share in shares}) == 1
        )


@given(
    st.lists(st.tuples(*[st.integers(1, 20)] * 3), min_size=1, max_size=6),
    st.sampled_from([Layout(1), Layout(8)]),
    st.sampled_from(
        [(), ("policy.sequence_packing.enabled=false",), ("policy.share_prompts=false",)]
    ),
)
def test_an_indivisible_group_stays_in_one_microbatch_and_in_order(shapes, layout, overrides):
    spec = replace(spec_with(*overrides), layout=layout)
    pairs = [
        replace(train_group([1] * prompt, [[2] * first, [3] * second]), is_indivisible=True)
        for prompt, first, second in shapes
    ]
    found = []
    for microbatch in (each for share in share_step(pairs, spec) for each in share.trained):
        episodes = [id(episode) for group in microbatch.groups for episode in group.episodes]
        found += zip(episodes[::2], episodes[1::2], strict=True)
    assert sorted(found) == sorted(tuple(map(id, pair.episodes)) for pair in pairs)


def test_a_group_stays_together_and_its_prompt_counts_once():
    groups = [train_group([1] * 6, [[2, 2]] * 4), train_group([3] * 6, [[2, 2]] * 4)]
    shares = share_step(groups, replace(spec_with(), layout=Layout(2)))
    assert [[microbatch.length for microbatch in share.trained] for share in shares] == [
        [6 + 4],
        [6 + 4],
    ]


def test_groups_without_advantage_get_no_backward_unless_the_kl_needs_them():
    groups = [train_group([1], [[2], [3]], [0.0, 0.0]), train_group([4], [[2], [3]], [1.0, -1.0])]
    (share,) = share_step(groups, spec_with("loss_fn.reference_policy_kl_penalty=0"))
    assert [
        [unit.prompt[0] for unit in part[0].groups] for part in (share.trained, share.observed)
    ] == [[4], [1]]
    assert share.totals.loss_tokens == 4
    assert not share_step(groups, spec_with())[0].observed


@pytest.mark.parametrize(("prompt", "spared"), [([1], [[0.0]]), ([1] * 9, [])])
def test_one_sequence_without_advantage_is_spared_where_that_is_worth_a_second_prompt(
    prompt, spared
):
    group = train_group(prompt, [[2] * 4] * 3, [1.0, 0.0, -1.0])
    (share,) = share_step([group], spec_with("loss_fn.reference_policy_kl_penalty=0"))
    assert [unit.advantages for part in share.observed for unit in part.groups] == spared
    assert share.totals.loss_tokens == 12


@given(
    st.integers(0, 1000),
    st.sampled_from([Layout(1), Layout(3), Layout(8)]),
    st.sampled_from(
        [
            (),
            ("policy.sequence_packing.enabled=false", "policy.train_micro_batch_size=1"),
            ("policy.share_prompts=false",),
        ]
    ),
)
def test_every_branch_is_packed_once_within_the_budget_and_in_order(seed, layout, overrides):
    spec, groups = replace(spec_with(*overrides), layout=layout), random_groups(seed, turns=12)
    episodes = [episode for group in groups for episode in group.episodes]
    shares, found = share_step(groups, spec), []
    for microbatch in (each for share in shares for each in share.trained):
        assert microbatch.length <= 25
        assert microbatch.is_later_part or not (microbatch.part and microbatch.part.start)
        for episode in (each for group in microbatch.groups for each in group.episodes):
            found += [(id(episode), n) for n in microbatch.part or range(len(episode.branches))]
    assert len(found) == shares[0].totals.paths
    for episode in episodes:
        first, count = found.index((id(episode), 0)), len(episode.branches)
        assert found[first : first + count] == [(id(episode), n) for n in range(count)]
    assert len({tuple(each.is_later_part for each in share.trained) for share in shares}) == 1
    assert shares[0].totals.tokens == sum(len(p) - 1 for e in episodes for p, _ in paths(e))


def test_many_short_branches_of_a_long_prefix_gather_a_bounded_number_of_keys():
    group, builder = train_group([1] * 100, [[2, 2]] * 100), EpisodeBuilder()
    for retry in group.episodes:
        builder.add(group.prompt, retry)
    group = replace(group, prompt=np.empty(0), episodes=[builder.episode(False)], advantages=[1.0])
    (share,) = share_step([group], spec_with("policy.sequence_packing.train_mb_tokens=256"))
    assert [len(each.part) for each in share.trained] == [256 * KEYS_PER_TOKEN // 101] * 5


def test_the_planner_gives_an_agent_the_most_keys_that_packing_allows():
    stated = ["policy.sequence_packing.train_mb_tokens=256", "policy.max_total_sequence_length=256"]
    planned = Case.of(ResolvedConfig.of(read_recipe("quickstart-agent", stated))).microbatch
    assert planned.keys == pytest.approx(256 * KEYS_PER_TOKEN)
