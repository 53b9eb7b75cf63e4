"""On-policy distillation: the student samples, and learns the teacher's distribution there."""

import operator
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.algorithms.advantages import with_loss_only_where
from nemo_rl_moe.algorithms.losses.topk_kl import TEACHER_IDS, TEACHER_LOGITS
from nemo_rl_moe.trainer.algorithms.on_policy import Taught, TrainBatch
from nemo_rl_moe.trainer.loop import AlgorithmSetup
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Episode, Group, Rollout, TrainGroup, sampling_of


class Distillation(Taught):
    """Gives each sampled token the teacher's top-k logits. Rewards only go into the metrics."""

    has_advantages = False

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.teacher = setup.roles["teacher"]
        wanted = self.run.resolved.settings["distillation"]["topk_logits_k"]
        self.k = min(wanted, self.teacher.spec.model.vocab_size)

    def prepare(self, rollout: Rollout) -> TrainBatch:
        started = time.perf_counter()
        groups = self._with_top_logits(rollout.groups)
        return TrainBatch(groups, seconds={"teacher": time.perf_counter() - started})

    def teacher_kl(self, groups: Sequence[Group]) -> float:
        return float(self.policy.evaluate(self._with_top_logits(groups))["teacher_kl"])

    def _with_top_logits(self, sampled: Sequence[Group]) -> list[TrainGroup]:
        groups = [
            TrainGroup(
                g.prompt.tokens, with_loss_only_where(g.is_scored, g), [1.0] * len(g.episodes)
            )
            for g in sampled
        ]
        sampling = sampling_of(self.teacher.spec.settings["policy"]["generation"])
        found = score(self.teacher, groups, operator.methodcaller("top_logits", self.k), sampling)
        return [
            replace(group, episodes=list(map(_with_columns, group.episodes, own)))
            for group, own in zip(groups, found, strict=True)
        ]


def _with_columns(episode: Episode, top: NDArray[np.float32]) -> Episode:
    logits, ids = np.split(top, 2, axis=1)
    columns = {**episode.columns, TEACHER_LOGITS: logits.copy(), TEACHER_IDS: ids.astype(np.int32)}
    return replace(episode, columns=columns)


ALGORITHM = Distillation
