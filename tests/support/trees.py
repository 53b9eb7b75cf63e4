"""Random episodes that branch, and the separate rows that they stand for."""

from dataclasses import replace

import numpy as np

from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.types import Episode, TrainGroup

SYSTEM, SUB_AGENT = [1, 2, 3, 4, 5], [1, 2, 9, 8, 7, 6]


def random_episode(random, turns, longest, ids=10, routes=None):
    """An agent that continues, retries, rewrites its history, and starts sub-agents.

    `routes` gives the routes of a path's tokens.
    """
    builder, seen = EpisodeBuilder(), [SYSTEM, SYSTEM, SUB_AGENT, [6]]
    for _ in range(turns):
        earlier = seen[-1] if random.random() < 0.4 else seen[random.integers(len(seen))]
        if random.random() < 0.3:
            earlier = earlier[: random.integers(1, len(earlier) + 1)]
        context = (earlier + random.integers(ids, size=random.integers(3)).tolist())[: longest - 4]
        sampled = random.integers(ids, size=random.integers(1, 5)).astype(np.int32)
        logprobs = random.normal(-2.5, 0.1, len(sampled)).astype(np.float32)
        seen += [context, context + sampled.tolist()]
        own = routes(seen[-1][:-1]) if routes else None
        builder.add(np.array(context, np.int32), Episode.sampled(sampled, logprobs, False, own))
    return builder.episode(truncated=False)


def random_groups(seed, count=2, size=3, turns=6, longest=24, **more):
    random = np.random.default_rng(seed)
    return [
        TrainGroup(
            np.empty(0, np.int32),
            [
                random_episode(random, random.integers(1, turns + 1), longest, **more)
                for _ in range(size)
            ],
            random.normal(size=size).tolist(),
        )
        for _ in range(count)
    ]


def path_to(episode, index):
    """The indices of the episode's tokens from the root to this one."""
    parents, path = dict(episode.branches), []
    while index is not None:
        path.append(index)
        index = parents.get(index, index - 1)
    return path[::-1]


def paths(episode):
    """For each branch: the indices from the root to its end, and a mask of its own loss tokens."""
    starts = [branch.start for branch in episode.branches]
    for start, stop in zip(starts, [*starts[1:], len(episode.tokens)], strict=True):
        path = np.array(path_to(episode, stop - 1))
        yield path, episode.loss_mask[path] & (path >= start)


def separate_rows(groups, routes=None):
    """Each branch as a group of its own, with one episode that does not branch."""
    rows = []
    for group in groups:
        for episode, advantage in zip(group.episodes, group.advantages, strict=True):
            for path, mask in paths(episode):
                tokens = episode.tokens[path]
                row = replace(
                    Episode.given(tokens[1:], mask[1:]),
                    logprobs=episode.logprobs[path[1:]],
                    routes=routes(tokens[:-1].tolist()) if routes else None,
                )
                rows.append(TrainGroup(tokens[:1], [row], [advantage]))
    return rows
