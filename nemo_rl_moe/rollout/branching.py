"""Join an agent's turns into one episode, which branches where their contexts part."""

from dataclasses import replace

import numpy as np

from nemo_rl_moe.algorithms.prefix_tree import ROOT, Node, PrefixTree
from nemo_rl_moe.types import Branch, Episode, Routes, Tokens


class EpisodeBuilder:
    """Keeps each sampled token once, and of each context only what no earlier turn had."""

    def __init__(self) -> None:
        self._tree = PrefixTree()  # its runs are the branches
        self._parts: list[list[Episode]] = []  # by branch

    def add(self, context: Tokens, turn: Episode) -> None:
        """Add the `turn` that the engine sampled after `context`, its whole input.

        The turn's routes may leave out the positions that an earlier turn's covered.
        """
        tree = self._tree
        parent, known = tree.match(context)
        extends = parent != ROOT and parent.length == len(tree.runs[parent.run])
        # A branch's last token has no routes until a turn continues it.
        new = len(context) + len(turn.tokens) - 1 - (known - extends)
        routes = None if turn.routes is None else turn.routes[len(turn.routes) - new :].copy()
        parts = [Episode.given(context[known:].copy(), False), replace(turn, routes=routes)]
        tokens = np.concatenate([part.tokens for part in parts])
        if extends:
            tree.runs[parent.run] = np.concatenate([tree.runs[parent.run], tokens])
            self._parts[parent.run] += parts
        else:
            tree.add(tokens, parent)
            self._parts.append(parts)

    def episode(self, truncated: bool) -> Episode:
        """The turns so far. With none, it is one token without loss."""
        if not self._parts:
            return replace(Episode.given(np.zeros(1, np.int32), False), truncated=truncated)
        starts = np.cumsum([0, *map(len, self._tree.runs)]).tolist()

        def last_token(prefix: Node) -> int | None:
            return None if prefix == ROOT else starts[prefix.run] + prefix.length - 1

        parts = [part for branch in self._parts for part in branch]
        return replace(
            Episode.joined(parts, truncated),
            routes=_joined_routes(parts[1::2]),
            branches=tuple(map(Branch, starts, map(last_token, self._tree.parents))),
        )


def _joined_routes(turns: list[Episode]) -> Routes | None:
    routes = [turn.routes for turn in turns if turn.routes is not None]
    return np.concatenate(routes) if len(routes) == len(turns) else None
