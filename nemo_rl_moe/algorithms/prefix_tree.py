"""A prefix tree of tokens, which finds what paths have in common."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nemo_rl_moe.types import Tokens


class Node(NamedTuple):
    """A prefix in the tree: the path up to `run`, and that run's first `length` tokens."""

    run: int
    length: int


ROOT = Node(-1, 0)


class PrefixTree:
    """Runs of tokens, each of which continues a prefix of an earlier run, or the root.

    Two runs may continue one prefix with equal tokens, as two samples of one request can.
    """

    def __init__(self) -> None:
        self.runs: list[Tokens] = []
        self.parents: list[Node] = []
        self._children: dict[int, list[int]] = defaultdict(list)

    def add(self, tokens: Tokens, parent: Node) -> int:
        """Add a run after `parent`, and return its number."""
        self._children[parent.run].append(len(self.runs))
        self.runs.append(tokens)
        self.parents.append(parent)
        return len(self.runs) - 1

    def match(self, tokens: Tokens, after: Node = ROOT) -> tuple[Node, int]:
        """Follow `tokens` as far as the tree has them. Returns where, and how many matched."""
        best, pending = (after, 0), [(after, 0)]
        while pending:
            (run, start), done = pending.pop()
            common = 0 if run == ROOT.run else _common(self.runs[run][start:], tokens[done:])
            if done + common > best[1]:
                best = Node(run, start + common), done + common
            for child in self._children[run]:
                passed = self.parents[child].length - start
                is_reached = 0 <= passed <= common and done + passed < len(tokens)
                if is_reached and self.runs[child][0] == tokens[done + passed]:
                    pending.append((Node(child, 0), done + passed))
        return best


def _common(first: Tokens, second: Tokens) -> int:
    """The length of the common prefix."""
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size
