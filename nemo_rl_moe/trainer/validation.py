"""When a run validates, and what it logs of that."""

import logging
from collections.abc import Callable

import numpy as np

from nemo_rl_moe.algorithms.rewards import scored_mean
from nemo_rl_moe.metrics.samples import log_samples
from nemo_rl_moe.metrics.summary import (
    by_source,
    mean_length,
    mean_parts,
    turn_metrics,
    unscored_share,
)
from nemo_rl_moe.metrics.terminal import percent
from nemo_rl_moe.rollout.collector import Collector
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.recorder import Recorder
from nemo_rl_moe.trainer.stopping import Progress
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)


class Validator:
    def __init__(
        self, run: Prepared, measure: Callable[[int], Metrics], recorder: Recorder
    ) -> None:
        """`measure` gets the step, and gives the metrics without their prefix."""
        self.run = run
        self.grpo = run.plan.settings["grpo"]
        self.measure = measure
        self.recorder = recorder

    def before_training(self, progress: Progress) -> None:
        """Validate a new run's first weights. The result is logged with step 1."""
        if self.grpo["val_at_start"] and progress.step == 0:
            self.recorder.with_next_step = self._validate(0, "validation_at_start")

    def is_due(self, progress: Progress) -> bool:
        """By the period, or as the step is the last."""
        grpo, step = self.grpo, progress.step
        period = grpo["val_period"]
        is_periodic = period > 0 and step % period == 0 and step >= grpo["val_start_at"]
        has_more_data = self.run.prompts.has(grpo["num_prompts_per_step"], progress.position)
        is_last = step == grpo["max_num_steps"] or not has_more_data
        return bool(self.run.validation) and (is_periodic or (grpo["val_at_end"] and is_last))

    def if_due(self, progress: Progress) -> None:
        """Add a validation to the step's metrics."""
        if self.is_due(progress):
            progress.metrics.update(self._validate(progress.step, "validation"))

    def where_the_data_ended(self, last: Progress) -> None:
        """Validate a step that only turned out to be the last when the next could not be filled."""
        is_validated = any(name.startswith("validation/") for name in last.metrics)
        if self.grpo["val_at_end"] and last.step and not is_validated:
            found = self._validate(last.step, "validation")
            last.metrics.update(found)
            self.recorder.amend(last.metrics, found)

    def _validate(self, step: int, prefix: str) -> Metrics:
        if not self.run.validation:
            return {}
        return {f"{prefix}/{name}": value for name, value in self.measure(step).items()}


def validation_rewards(
    run: Prepared, collector: Collector, recorder: Recorder, step: int
) -> Metrics:
    groups = collector.validation_groups(run.validation, step)
    rewards = np.array([group.rewards for group in groups])
    sources = {source: scored_mean(own) for source, own in by_source(groups).items()}
    accuracy, unscored = scored_mean(rewards), unscored_share(groups)

    left_out = f"; {percent(unscored)} of the episodes are unscored" if unscored else ""
    logger.info(
        f"validation after step {step}: accuracy {accuracy:.3f} on {len(groups)} prompts{left_out}"
    )
    if sources:
        logger.info("  " + ", ".join(f"{name} {value:.3f}" for name, value in sources.items()))
    log_samples(groups[: run.plan.settings["logger"]["num_val_samples_to_print"]])
    recorder.keep_samples(groups, step, "validation")

    return {
        "accuracy": accuracy,
        "unscored": unscored,
        "pass_k": scored_mean(np.fmax.reduce(rewards, axis=1)),
        "avg_length": mean_length(groups),
        **mean_parts(groups),
        **turn_metrics(groups),
        **{f"accuracy/{name}": value for name, value in sources.items()},
    }
