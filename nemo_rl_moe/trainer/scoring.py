"""Compute a per-token column of episodes with a forward pass, such as their log-probabilities."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.loss import Readout
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.trainer.packing import empty_columns, pack
from nemo_rl_moe.types import SAMPLING_SET, Episode, Sampling, TrainGroup


def score(
    workers: WorkerGroup,
    groups: Sequence[TrainGroup],
    readout: Readout,
    sampling: Sampling,
    replay: bool = False,
    of_reference: bool = False,
) -> list[list[NDArray[Any]]]:
    """Return `readout` by group and episode, as [token, ...] with zeros where there is no loss.

    With `replay`, the routers choose the experts that the episodes recorded. `of_reference`
    scores with the weights from before training.
    """
    # Packing reorders the episodes, so each is found again by the identity of a copy.
    groups = [replace(g, episodes=[_copy(e, replay) for e in g.episodes]) for g in groups]
    packed = pack(groups, workers.spec, empty_columns(groups), at_least=0)
    results = workers.score(packed, readout, sampling, replay, of_reference)
    found = {}
    for microbatches, own in zip(packed, results, strict=True):
        for microbatch, values in zip(microbatches, own, strict=True):
            for episode in (each for group in microbatch.groups for each in group.episodes):
                column = np.zeros((len(episode.tokens), *values.shape[1:]), values.dtype)
                column[episode.loss_mask], values = np.split(values, [episode.num_loss_tokens])
                found[id(episode)] = column
    return [[found[id(episode)] for episode in group.episodes] for group in groups]


def _copy(episode: Episode, replay: bool) -> Episode:
    """A copy with only what a forward pass reads. Another model could not read its routes."""
    columns = {name: column for name, column in episode.columns.items() if name == SAMPLING_SET}
    return replace(episode, columns=columns, routes=episode.routes if replay else None)
