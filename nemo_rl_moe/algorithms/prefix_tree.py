"""A prefix tree of tokens, and with it the rows in which training computes shared prefixes once."""

import bisect
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.types import Episode, Tokens, TrainGroup

Runs = tuple[range, ...]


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
        self.runs: list[NDArray[Any]] = []
        self.parents: list[Node] = []
        self._children: dict[int, list[int]] = defaultdict(list)

    def add(self, tokens: NDArray[Any], parent: Node) -> int:
        """Add a run after `parent`, and return its number."""
        self._children[parent.run].append(len(self.runs))
        self.runs.append(tokens)
        self.parents.append(parent)
        return len(self.runs) - 1

    def match(self, tokens: NDArray[Any], after: Node = ROOT) -> tuple[Node, int]:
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


def _common(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The length of the common prefix."""
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size


class Path(NamedTuple):
    """A branch with all that precedes it, which is what a separate row would hold."""

    episode: Episode
    own: range  # the branch's tokens, among the episode's
    rows: Runs  # of all tokens but the last, which is only a target
    routes: Runs  # where those tokens are in the episode's routes

    @property
    def with_loss(self) -> NDArray[np.int64]:
        """The branch's tokens that have loss, counted from its start."""
        return self.episode.loss_mask[self.own.start : self.own.stop].nonzero()[0]


class GroupRows:
    """The rows that a group's tokens take in a forward pass, counted from `first`.

    Episodes without branches share the group's prompt. Those with branches share whatever they
    begin with, up to a sampled token: that keeps its own row, and so its own routes.
    """

    def __init__(self, prompt: Tokens, shares: bool = True, first: int = 0) -> None:
        self.prompt, self.shares, self.first = prompt, shares, first
        self.paths: list[Path] = []
        # Each run of rows: its tokens, and the rows that it attends to, of which it is the last.
        self.spans: list[tuple[Tokens, Runs]] = []
        self.episodes = 0
        self.length = 0
        self.branch_keys = 0  # that attention gathers: a shared prefix's once for each branch
        self._prompt_rows: Runs = ()
        self._tree = PrefixTree()
        self._seen_by_run: dict[int, Runs] = {ROOT.run: ()}

    @classmethod
    def of(
        cls, group: TrainGroup, shares: bool = True, first: int = 0, part: range | None = None
    ) -> "GroupRows":
        rows = cls(group.prompt, shares, first)
        for episode in group.episodes:
            rows.add(episode, part)
        return rows

    @property
    def separate_length(self) -> int:
        """The rows that the paths would take if they shared nothing."""
        return sum(len(run) for path in self.paths for run in path.rows)

    @property
    def scores(self) -> float:
        """The pairs of a query and a key in causal attention."""
        return sum(
            len(own) * (sum(map(len, seen)) - (len(own) - 1) / 2) for own, seen in self.spans
        )

    def add(self, episode: Episode, part: range | None = None) -> None:
        """Add an episode, or the branches in `part` of the group's only one."""
        if not (part and self.paths):
            self.episodes += 1
        if episode.branches:
            for branch in part or range(len(episode.branches)):
                self._add_branch(episode, branch)
            return
        self._prompt_rows = self._prompt_rows or self._span(self.prompt, ())
        rows, count = self._span(episode.tokens[:-1], self._prompt_rows), len(episode.tokens)
        self.paths.append(Path(episode, range(count), rows, (range(len(self.prompt) + count - 1),)))

    def _add_branch(self, episode: Episode, branch: int) -> None:
        lineage = _lineage(episode, branch)
        own = lineage[branch]
        lineage[branch] = own[:-1]
        inputs = indices(tuple(lineage.values()))
        tokens = episode.tokens[inputs]
        # A sampled token gets a label that no other has, so it matches only itself.
        labels = np.where(episode.loss_mask[inputs], -(self.episodes << 32) - inputs, tokens)
        parent, known = self._tree.match(labels) if self.shares else (ROOT, 0)
        seen = self._seen_by_run[parent.run]
        rows = self._span(tokens[known:], (*seen[:-1], seen[-1][: parent.length]) if seen else ())
        if known < len(tokens):
            self._seen_by_run[self._tree.add(labels[known:], parent)] = rows
            self.branch_keys += len(tokens)
        # Every branch before a token has one token without routes.
        routes = tuple(range(run.start - n, run.stop - n) for n, run in lineage.items())
        self.paths.append(Path(episode, own, rows, routes))

    def _span(self, tokens: Tokens, earlier: Runs) -> Runs:
        """Give rows to `tokens`, and return them after the `earlier` rows that they continue."""
        if not len(tokens):
            return earlier
        start = self.first + self.length
        self.length += len(tokens)
        self.spans.append((tokens, (*earlier, range(start, start + len(tokens)))))
        return self.spans[-1][1]


def _lineage(episode: Episode, branch: int) -> dict[int, range]:
    """The tokens from the root to the end of `branch`, by the branches that hold them."""
    branches, runs = episode.branches, {}
    stop = branches[branch + 1].start if branch + 1 < len(branches) else len(episode.tokens)
    while True:
        start, parent = branches[branch]
        runs[branch] = range(start, stop)
        if parent is None:
            return dict(reversed(runs.items()))
        branch, stop = bisect.bisect(branches, parent, key=lambda each: each.start) - 1, parent + 1


def indices(runs: Runs) -> NDArray[np.int64]:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs or [range(0)]])
