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
) -> list[list[NDArray[Any]]]:
    """Return `readout` by group and episode, as [token, ...] with zeros where there is no loss.

    With `replay`, the routers choose the experts that the episodes recorded.
    """
    # Packing reorders the episodes, so each is found again by the identity of a copy.
    groups = [replace(group, episodes=list(map(_copy, group.episodes))) for group in groups]
    packed = pack(groups, workers.spec, empty_columns(groups), at_least=0)
    results = workers.score(packed, readout, sampling, replay)
    found = {}
    for microbatches, own in zip(packed, results, strict=True):
        for microbatch, values in zip(microbatches, own, strict=True):
            for episode in (each for group in microbatch.groups for each in group.episodes):
                column = np.zeros((len(episode.tokens), *values.shape[1:]), values.dtype)
                column[episode.loss_mask], values = np.split(values, [episode.num_loss_tokens])
                found[id(episode)] = column
    return [[found[id(episode)] for episode in group.episodes] for group in groups]


def _copy(episode: Episode) -> Episode:
    """A copy with only the column that a forward pass reads."""
    return replace(episode, columns={n: c for n, c in episode.columns.items() if n == SAMPLING_SET})
