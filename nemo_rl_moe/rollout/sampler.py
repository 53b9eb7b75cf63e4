"""Sample one step's rollout: draw its prompts, and with dynamic sampling draw again."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from nemo_rl_moe.algorithms.rewards import is_informative
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.metrics.summary import first_unscored, unscored_share
from nemo_rl_moe.rollout.collector import Collector, Tally
from nemo_rl_moe.rollout.resting import Resting
from nemo_rl_moe.types import DataPosition, Group, Prompt, Rollout

logger = logging.getLogger(__name__)

Job = Callable[[], Rollout | None]  # None where the data has run out


@dataclass
class _Rounds:
    """A step's sampling so far."""

    kept: list[Group] = field(default_factory=list)
    generated: list[Group] = field(default_factory=list)
    dropped: int = 0
    count: int = 0
    tally: Tally = field(default_factory=Tally)

    def rollout(self, step: int, position: DataPosition) -> Rollout:
        return Rollout(
            step=step,
            groups=tuple(self.kept),
            generated=tuple(self.generated),
            dropped=self.dropped,
            position=position,
            reward_failures=self.tally.reward_failures,
            seconds={
                "generation": self.tally.generation_seconds,
                "reward_calculation": self.tally.reward_seconds,
            },
        )


class StepSampler:
    """Samples the steps whose prompts follow `position`."""

    def __init__(self, collector: Collector, prompts: PromptStream, position: DataPosition) -> None:
        self.collector = collector
        self.algorithm = collector.algorithm
        self.wanted = self.algorithm.rows_per_step
        self.prompts = copy.copy(prompts)  # a job may outlive a failed attempt and keep drawing
        self.prompts.position = position
        self.resting = Resting(collector.settings["data"]["rest"], self.prompts)
        self.has_ended = False

    @property
    def jobs_may_overlap(self) -> bool:
        """Whether steps can be sampled concurrently. Dynamic sampling must fill them in order."""
        return not self.algorithm.max_rounds

    def begin(self, step: int) -> Job:
        """Return the job that samples `step`. Call it in order; see also `jobs_may_overlap`."""
        if not self.jobs_may_overlap:
            return functools.partial(self._sample_dynamically, step, self.resting.rows)
        prompts = self.draw(self.wanted, self.resting.rows) if self._has_a_step() else []
        return functools.partial(self._sample, step, prompts, self.prompts.position)

    def draw(self, count: int, resting: Mapping[str, int]) -> list[Prompt]:
        self.prompts.position = replace(self.prompts.position, resting=resting)
        return self.prompts.draw(count)

    def _has_a_step(self) -> bool:
        return not self.has_ended and self.prompts.has(self.wanted, self.prompts.position)

    def _sample(self, step: int, prompts: list[Prompt], position: DataPosition) -> Rollout | None:
        if len(prompts) < self.wanted:
            return None
        rounds = _Rounds()
        rounds.kept = rounds.generated = self.collector.groups(prompts, step, 0, rounds.tally)
        return rounds.rollout(step, position)

    def _sample_dynamically(self, step: int, resting: Mapping[str, int]) -> Rollout | None:
        """DAPO's dynamic sampling: drop groups whose rewards are all equal, and draw more."""
        if not self._has_a_step():
            return None
        self.has_ended = True  # unless this step is filled
        rounds = _Rounds()
        cfg = lookup(self.collector.settings, self.algorithm.section)
        for _ in range(self.algorithm.max_rounds):
            prompts = self.draw(self.algorithm.rows_per_round, resting)
            if not prompts:
                break
            groups = self.collector.groups(prompts, step, len(rounds.generated), rounds.tally)
            informative = [group for group in groups if is_informative(group, cfg)]
            rounds.count += 1
            rounds.generated += groups
            rounds.dropped += len(groups) - len(informative)
            rounds.kept += informative[: self.wanted - len(rounds.kept)]
            if len(rounds.kept) == self.wanted:
                self.has_ended = False
                return rounds.rollout(step, self.prompts.position)
        self._report_unfilled(rounds, step)
        return None

    def _report_unfilled(self, rounds: _Rounds, step: int) -> None:
        """Raise for an unfilled step, unless it is not the first and the data has run out."""
        counts = (
            f"{len(rounds.kept)} of {self.wanted} groups after {rounds.count} rounds; "
            f"{rounds.dropped} of {len(rounds.generated)} had equal rewards"
        )
        if share := unscored_share(rounds.generated):
            counts += f", and {share:.0%} of the episodes were unscored, first for "
            counts += first_unscored(rounds.generated)
        if step == 1 or self.prompts.has(1, self.prompts.position):
            raise RunError(
                f"Dynamic sampling could not fill step {step}: {counts}. The prompts are too hard "
                f"or too easy for this model, or {self.algorithm.key('batch_multiplier')} and "
                "dynamic_sampling_max_gen_batches are too low."
            )
        if rounds.count:
            logger.info(f"Step {step} had {counts}.")
