"""Replay the scores from which the reference chose its experts, keys and tokens.

A router's or an indexer's top-k, the sampler's draw and its top-k and top-p cut are discrete
choices. Where two candidates are nearly tied, rounding decides, and two correct runs then part by
far more than rounding. So the reference records each row of scores, and the run under test chooses
from the recorded row wherever its own is within the tolerance of one.

That hides no fault. Wrong scores match no recorded row, and are used as they are. The code that
chooses is the run's own, as are the scores that weight the experts and take the gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rehearse.compare import TOLERANCE

if TYPE_CHECKING:
    from torch import Tensor

# Devices order equal values differently. In float64, this step from one column to the next
# separates equal float32 scores.
_TIE_BREAK = 1e-12
_UNMATCHED = -1


class ScoreLog:
    """The rows of scores that a router, an indexer or the output layer gave in the reference run.

    A row is found by its values, so it does not matter how a layout splits and packs the tokens.
    """

    def __init__(self, width: int) -> None:
        self.width = width  # further columns are the vocabulary's padding
        self.rows = np.empty((0, width), np.float32)  # with spare room at the end
        # The reference computes some tokens several times, with different rounding. For each row,
        # this is the index of the first such copy, which decides for all of them.
        self.originals: list[int] = []

    def record(self, scores: "Tensor") -> "Tensor":
        """Add the rows of `scores`, and return the scores to choose from."""
        own, start = self._on_host(scores), len(self.originals)
        if (stop := start + len(own)) > len(self.rows):
            self.rows = np.resize(self.rows, (2 * stop, self.width))
        self.rows[start:stop] = own
        indices = np.arange(start, stop)
        for index, earlier in zip(indices, self._nearest(own, before=indices), strict=True):
            self.originals.append(int(index) if earlier == _UNMATCHED else self.originals[earlier])
        return self._replaced(scores, indices)

    def replay(self, scores: "Tensor") -> "Tensor":
        """Return the scores to choose from: the recorded rows, where `scores` match them."""
        before = np.full(len(scores), len(self.originals))
        return self._replaced(scores, self._nearest(self._on_host(scores), before))

    def _on_host(self, scores: "Tensor") -> NDArray[np.float32]:
        return scores.detach()[:, : self.width].float().cpu().numpy()

    def _nearest(self, own: NDArray[np.float32], before: NDArray[Any]) -> NDArray[np.int64]:
        """For each row, the index of its closest match among those below its entry in `before`."""
        known = self.rows[: before.max(initial=0)]
        limits = TOLERANCE * np.abs(own).max(axis=1, initial=1)
        # The first column alone rules out nearly all pairs.
        row, index = np.nonzero(np.abs(own[:, :1] - known[:, 0]) <= limits[:, None])
        distance = np.abs(own[row] - known[index]).max(axis=1)
        matches = np.flatnonzero((distance <= limits[row]) & (index < before[row]))
        matches = matches[np.argsort(distance[matches], kind="stable")]
        matched, closest = np.unique(row[matches], return_index=True)
        nearest = np.full(len(own), _UNMATCHED)
        nearest[matched] = index[matches[closest]]
        return nearest

    def _replaced(self, scores: "Tensor", indices: NDArray[np.int64]) -> "Tensor":
        """`scores` in float64, with the original of each row that has an index."""
        import torch

        values = scores.detach().cpu().numpy().astype(np.float64)
        found = np.flatnonzero(indices != _UNMATCHED)
        values[found, : self.width] = self.rows[[self.originals[i] for i in indices[found]]]
        values -= _TIE_BREAK * np.arange(values.shape[1])
        return torch.from_numpy(values).to(scores.device)


def _of_any_width(log: "Callable[[Tensor], Tensor]", width: int, scores: "Tensor") -> "Tensor":
    """Pass an indexer's scores through a log, whatever the width of the tile that they fill."""
    import torch

    columns, is_unseen = scores.shape[1], scores == -torch.inf
    padded = torch.nn.functional.pad(scores.masked_fill(is_unseen, 0), (0, max(width - columns, 0)))
    return log(padded)[:, :columns].masked_fill(is_unseen, -torch.inf)


@dataclass(frozen=True)
class Scores:
    """All the scores and logits that the reference run recorded."""

    routers: dict[int, ScoreLog]  # by layer number
    indexers: dict[int, ScoreLog]  # by layer index
    logits: ScoreLog


def record_scores(worker: Worker) -> None:
    """Make the reference's one rank log its scores, until `recorded_scores` fetches them."""
    model = worker.model
    routers = {
        each.layer_number: ScoreLog(each.config.num_moe_experts) for each in model.all_routers
    }
    longest = model.spec.settings["policy"]["max_total_sequence_length"]
    indexers = {each.layer: ScoreLog(longest // each.every) for each in model.all_indexers}
    scores = Scores(routers, indexers, ScoreLog(model.spec.model.vocab_size))
    vars(worker)["scores"] = scores
    model.logits_for_choice = scores.logits.record
    for router in model.all_routers:
        router.scores_for_choice = routers[router.layer_number].record
    for indexer in model.all_indexers:
        log = indexers[indexer.layer]
        indexer.scores_for_choice = partial(_of_any_width, log.record, log.width)


def recorded_scores(worker: Worker) -> Scores:
    return vars(worker).pop("scores")


def replay_scores(worker: Worker, scores: Scores) -> None:
    """Make a rank of the run under test choose from the reference's scores."""
    worker.model.logits_for_choice = scores.logits.replay
    for router in worker.model.all_routers:
        router.scores_for_choice = scores.routers[router.layer_number].replay
    for indexer in worker.model.all_indexers:
        log = scores.indexers[indexer.layer]
        indexer.scores_for_choice = partial(_of_any_width, log.replay, log.width)
