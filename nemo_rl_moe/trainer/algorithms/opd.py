"""GRPO's loss with the `opd` estimator: a teacher for each source gives every token's advantage.

The advantage is the teacher's log-probability of the token less the student's.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.advantages import clipped, with_loss_only_where
from nemo_rl_moe.algorithms.loss import unfiltered_logprobs
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.teachers import teacher_of
from nemo_rl_moe.trainer.algorithms.on_policy import Taught, TrainBatch, advantage_range
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.trainer.loop import AlgorithmSetup
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Group, Metrics, Rollout, Sampling, TrainGroup

Logprobs = list[list[NDArray[np.float32]]]  # by group and episode


class OPD(Taught):
    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.roles = setup.roles

    def prepare(self, rollout: Rollout) -> TrainBatch:
        grpo = self.run.resolved.settings["grpo"]
        threshold = grpo["seq_logprob_error_threshold"]
        masked, errors = mismatched(self.policy.workers, rollout.groups, threshold)
        groups = [
            TrainGroup(
                g.prompt.tokens, with_loss_only_where(g.is_scored & ~own, g), [0.0] * len(own)
            )
            for g, own in zip(rollout.groups, masked, strict=True)
        ]
        started = time.perf_counter()
        gaps = self._gaps(groups, [group.prompt.data_source for group in rollout.groups])
        seconds = {"teacher": time.perf_counter() - started}
        groups = [
            replace(group, advantages=[clipped(gap, grpo) for gap in own])
            for group, own in zip(groups, gaps, strict=True)
        ]
        metrics = _gap_metrics(groups, gaps) | advantage_range(groups) | errors
        return TrainBatch(groups, metrics, seconds)

    def teacher_kl(self, groups: Sequence[Group]) -> float:
        whole = [TrainGroup(g.prompt.tokens, g.episodes, [0.0] * len(g.episodes)) for g in groups]
        gaps = self._gaps(whole, [group.prompt.data_source for group in groups])
        return float(_gap_metrics(whole, gaps)["teacher_kl"])

    def _gaps(self, groups: Sequence[TrainGroup], sources: Sequence[str]) -> Logprobs:
        """Each token's log-probability under its source's teacher, less that under the student.

        Teachers with their own GPUs work at the same time as each other, and as the student.
        """
        taught = defaultdict(list)  # the groups' numbers, by teacher
        for number, source in enumerate(sources):
            taught[str(teacher_of(self.run.resolved.recipe, source))].append(number)

        def of_teacher(name: str) -> Logprobs:
            return _logprobs(self.roles[name], [groups[number] for number in taught[name]])

        with ThreadPoolExecutor(len(taught), "teacher") as threads:
            elsewhere = {
                name: threads.submit(of_teacher, name)
                for name in taught
                if self.run.roles[name].resolved.as_role.role.resources
            }
            gaps = _logprobs(self.policy.workers, groups)
            for name, numbers in taught.items():
                found = elsewhere[name].result() if name in elsewhere else of_teacher(name)
                for number, own in zip(numbers, found, strict=True):
                    gaps[number] = list(map(np.subtract, own, gaps[number]))
        return gaps


def _gap_metrics(groups: Sequence[TrainGroup], gaps: Logprobs) -> Metrics:
    """The gap's mean and deviation over the tokens with loss, also by NeMo RL's names."""
    values = np.concatenate(
        [
            gap[episode.loss_mask]
            for group, own in zip(groups, gaps, strict=True)
            for episode, gap in zip(group.episodes, own, strict=True)
        ],
        dtype=np.float64,
    )
    mean = float(values.sum() / max(len(values), 1))
    return {
        "teacher_kl": -mean,  # a sampled estimate of KL(student, teacher)
        "on_policy_distillation/teacher_student_logprob_gap_mean": mean,
        "on_policy_distillation/adv_std": float(values.std(ddof=1)) if len(values) > 1 else 0.0,
    }


def _logprobs(workers: WorkerGroup, groups: Sequence[TrainGroup]) -> Logprobs:
    """A model's log-probabilities without top-k and top-p, which could exclude a sampled token."""
    spec = workers.spec
    sampling = Sampling(spec.settings["policy"]["generation"]["temperature"])
    return score(workers, groups, unfiltered_logprobs, sampling, spec.replays_routes)


ALGORITHM = OPD
