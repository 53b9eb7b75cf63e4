"""`seq_logprob_error_threshold`: find the episodes on which the engine and the policy disagree."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.loss import filtered_logprobs
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Episode, Group, Metrics, TrainGroup, sampling_of

logger = logging.getLogger(__name__)


def mismatched(
    workers: WorkerGroup, groups: Sequence[Group], threshold: float | None
) -> tuple[NDArray[np.bool_], Metrics]:
    """Return [group, episode]: whether an episode's error is over `threshold`; and the metrics.

    The error is the mean of exp |logp_old - logp_rollout| over its loss tokens. It takes a forward
    pass of its own, as the loss's divisor must be known before the first backward pass.
    """
    if threshold is None:
        return np.zeros((len(groups), len(groups[0].episodes)), np.bool_), {}
    spec = workers.spec
    scored = [TrainGroup(g.prompt.tokens, g.episodes, [0.0] * len(g.episodes)) for g in groups]
    sampling = sampling_of(spec.settings["policy"]["generation"])
    old = score(workers, scored, filtered_logprobs, sampling, spec.replays_routes)
    errors = np.array(
        [list(map(_error, group.episodes, own)) for group, own in zip(groups, old, strict=True)]
    )
    # An episode that gets no loss in any case does not count.
    errors[~np.array([group.is_scored for group in groups])] = 0
    if spec.algorithm.drops_truncated:
        errors[np.array([[each.truncated for each in group.episodes] for group in groups])] = 0
    is_over = ~(errors <= threshold)
    if is_over.any() and not errors[~is_over].any():
        logger.warning(
            f"every episode's error is above {spec.algorithm.key('seq_logprob_error_threshold')} = "
            f"{threshold}, so this step learns nothing. The least is {errors[is_over].min():.4g}."
        )
    return is_over, {
        "max_seq_mult_prob_error": float(errors.max()),
        "num_masked_seqs_by_logprob_error": int(is_over.sum()),
        "logprob_error_masked": float(is_over.mean()),
    }


def _error(episode: Episode, old: NDArray[np.float32]) -> float:
    """An episode's error, which is at least 1, or 0 if it has no loss."""
    gaps = np.abs(old - episode.logprobs)[episode.loss_mask].astype(np.float64)
    return float(np.exp(gaps).sum() / max(len(gaps), 1))
