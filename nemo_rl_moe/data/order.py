"""The order in which a run draws its rows: shuffled together, or mixed by their sources' weights.

Both depend only on the epoch and the place in it, so a resumed run needs no other state.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BLOCK = 4096  # draws whose sources are worked out together


class Shuffled:
    """Every row once an epoch, in a seeded order. Without a seed, they keep their own order."""

    def __init__(self, size: int, seed: tuple[int, ...] | None) -> None:
        self.size, self.seed = size, seed
        self._cached: tuple[int, NDArray[np.int64]] | None = None

    def at(self, epoch: int, index: int) -> int:
        if self.seed is None:
            return index
        if (cached := self._cached) is None or cached[0] != epoch:
            order = np.random.default_rng([*self.seed, epoch]).permutation(self.size)
            self._cached = cached = epoch, order
        return int(cached[1][index])


class Mixture:
    """Draws from each source in proportion to its weight. The sources' rows lie end to end.

    The sources are interleaved evenly, so that every step has the stated shares. Each goes through
    all of its rows before it repeats one, whatever the epoch. An epoch has as many draws as the
    sources have rows.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int | None) -> None:
        self.starts = np.cumsum([0, *sizes]).tolist()
        shares = np.where(sizes, np.divide(weights, max(weights)), 0)
        self.shares = shares / (shares.sum() or 1)
        self.sources = [
            Shuffled(size, None if seed is None else (seed, source))
            for source, size in enumerate(sizes)
        ]
        self._cached: tuple[int, list[tuple[int, int]]] | None = None

    def at(self, epoch: int, index: int) -> int:
        block, within = divmod(epoch * self.starts[-1] + index, _BLOCK)
        if (cached := self._cached) is None or cached[0] != block:
            self._cached = cached = block, self._draws_from(block * _BLOCK)
        source, earlier = cached[1][within]
        own = self.sources[source]
        return self.starts[source] + own.at(*divmod(earlier, own.size))

    def _draws_from(self, first: int) -> list[tuple[int, int]]:
        """A block of draws, each as its source and the number of that source's earlier draws.

        A source's draw number k is due at (k + 1/2) / share, and the draws go in that order. So a
        source's count never strays from its share by more than the number of sources.
        """
        due, passed, margin = [], 0, len(self.sources) + 1
        for source in np.flatnonzero(self.shares).tolist():
            share = float(self.shares[source])
            low, high = max(int(first * share) - margin, 0), int((first + _BLOCK) * share) + margin
            due += [((k + 0.5) / share, source, k) for k in range(low, high)]
            passed += low
        return [(source, k) for _, source, k in sorted(due)[first - passed :][:_BLOCK]]
