"""Rollouts in step with training: each is sampled when the loop asks for it."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from nemo_rl_moe.algorithms.rewards import is_informative
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.rollout.collector import Collector
from nemo_rl_moe.types import DataPosition, Group, Rollout

logger = logging.getLogger(__name__)


@dataclass
class _Rounds:
    """A step's sampling so far."""

    kept: list[Group] = field(default_factory=list)
    generated: list[Group] = field(default_factory=list)
    dropped: int = 0
    count: int = 0


class SynchronousRollouts:
    """The rollouts that follow step `after`, until the last step or the end of the data."""

    def __init__(
        self, collector: Collector, prompts: PromptStream, after: int, position: DataPosition
    ) -> None:
        self.collector = collector
        self.grpo = collector.settings["grpo"]
        self.wanted = self.grpo["num_prompts_per_step"]
        self.after = after
        self.prompts = prompts
        self.prompts.position = position

    def __iter__(self) -> Iterator[Rollout]:
        for step in range(self.after + 1, self.grpo["max_num_steps"] + 1):
            if not self.prompts.has(self.wanted, self.prompts.position):
                return
            self.collector.reset_counts()
            started = time.perf_counter()
            if self.grpo["use_dynamic_sampling"]:
                rounds = self._sample_dynamically(step)
            else:
                rounds = self._sample(step)
            if len(rounds.kept) < self.wanted:
                self._report_unfilled(rounds, step)
                return
            yield Rollout(
                step=step,
                groups=tuple(rounds.kept),
                generated=tuple(rounds.generated),
                dropped=rounds.dropped,
                position=self.prompts.position,
                reward_failures=self.collector.reward_failures,
                seconds=dict(self.collector.seconds),
                started=started,
            )

    def _sample(self, step: int) -> _Rounds:
        prompts = self.prompts.draw(self.wanted)
        if len(prompts) < self.wanted:  # skipped prompts used up the data
            return _Rounds()
        groups = self.collector.groups(prompts, step, first=0)
        return _Rounds(kept=groups, generated=groups, count=1)

    def _sample_dynamically(self, step: int) -> _Rounds:
        """DAPO's dynamic sampling: drop groups whose rewards are all equal, and draw more."""
        rounds = _Rounds()
        round_size = max(int(self.wanted * self.grpo["batch_multiplier"]), 1)
        for _ in range(self.grpo["dynamic_sampling_max_gen_batches"]):
            prompts = self.prompts.draw(round_size)
            if not prompts:
                break
            groups = self.collector.groups(prompts, step, first=len(rounds.generated))
            informative = [group for group in groups if is_informative(group, self.grpo)]
            rounds.count += 1
            rounds.generated += groups
            rounds.dropped += len(groups) - len(informative)
            rounds.kept += informative[: self.wanted - len(rounds.kept)]
            if len(rounds.kept) == self.wanted:
                break
        return rounds

    def _report_unfilled(self, rounds: _Rounds, step: int) -> None:
        """Raise, unless the data has simply run out after a run that trained."""
        counts = (
            f"{len(rounds.kept)} of {self.wanted} groups after {rounds.count} rounds; "
            f"{rounds.dropped} of {len(rounds.generated)} had equal rewards"
        )
        if step == 1 or self.prompts.has(1, self.prompts.position):
            raise RunError(
                f"Dynamic sampling could not fill step {step}: {counts}. The prompts are too hard "
                "or too easy for this model, or grpo.batch_multiplier and "
                "dynamic_sampling_max_gen_batches are too low."
            )
        if rounds.count:
            logger.info(f"Step {step} had {counts}.")
