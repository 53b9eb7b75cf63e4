"""Joining an agent's turns into an episode with branches."""

import pickle

import numpy as np
import pytest

from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.types import Branch, Episode
from tests.support.trees import path_to


def built(*turns):
    builder = EpisodeBuilder()
    for context, sampled in turns:
        whole = np.array([*context, *sampled], np.int32)
        # Each token's route is the sum of its path, which tells where it came from.
        routes = whole.cumsum()[:-1, None, None]
        logprobs = -whole.cumsum()[len(context) :].astype(np.float32)
        builder.add(
            whole[: len(context)], Episode.sampled(whole[len(context) :], logprobs, False, routes)
        )
    return builder.episode(truncated=False)


def tokens_to(episode, index):
    return episode.tokens[path_to(episode, index)].tolist()


def test_a_continued_turn_extends_its_branch_across_a_sub_agents_turn():
    episode = built(([1, 2], [3]), ([7], [8]), ([1, 2, 3, 4], [5]))
    assert episode.tokens.tolist() == [1, 2, 3, 4, 5, 7, 8]
    assert episode.loss_mask.tolist() == [0, 0, 1, 0, 1, 0, 1]
    assert episode.branches == (Branch(0, None), Branch(5, None))
    assert pickle.loads(pickle.dumps(episode)).branches == episode.branches


def test_retries_that_begin_alike_each_have_their_loss_and_either_can_be_continued():
    episode = built(([1], [2, 3]), ([1], [2, 4]), ([1, 2, 4, 5], [6]))
    assert episode.tokens.tolist() == [1, 2, 3, 2, 4, 5, 6]
    assert episode.loss_mask.tolist() == [0, 1, 1, 1, 1, 0, 1]
    assert episode.branches == (Branch(0, None), Branch(3, 0))


@pytest.mark.parametrize("seed", range(30))
def test_every_sampled_token_has_loss_once_after_its_own_context(seed):
    random, turns, seen = np.random.default_rng(seed), [], [[]]
    for _ in range(12):
        earlier = seen[random.integers(len(seen))]
        kept = earlier if random.random() < 0.5 else earlier[: random.integers(len(earlier) + 1)]
        context = kept + random.integers(1, 3, random.integers(not kept, 3)).tolist()
        sampled = random.integers(1, 3, random.integers(1, 4)).tolist()
        turns.append((context, sampled))
        seen.append(context + sampled)
    episode = built(*turns)

    with_loss = [tokens_to(episode, index) for index in np.flatnonzero(episode.loss_mask)]
    wanted = [context + own[: n + 1] for context, own in turns for n in range(len(own))]
    assert sorted(with_loss) == sorted(wanted)
    assert (-episode.logprobs[episode.loss_mask]).tolist() == list(map(sum, with_loss))
    given = [tuple(tokens_to(episode, index)) for index in np.flatnonzero(~episode.loss_mask)]
    assert len(set(given)) == len(given)
    leaves = {branch.start - 1 for branch in episode.branches[1:]} | {len(episode.tokens) - 1}
    assert not leaves & {branch.parent for branch in episode.branches}
    inputs = [index for index in range(len(episode.tokens)) if index not in leaves]
    assert episode.routes.ravel().tolist() == [sum(tokens_to(episode, index)) for index in inputs]
