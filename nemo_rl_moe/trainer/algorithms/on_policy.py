"""What every algorithm that trains on its own samples has: an engine, rollouts and validation."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from nemo_rl_moe.algorithms.rewards import scored_mean
from nemo_rl_moe.config.rewards import has_rewards
from nemo_rl_moe.metrics.samples import log_samples
from nemo_rl_moe.metrics.summary import (
    by_source,
    mean_by_reward,
    mean_length,
    truncation_rate,
    turn_metrics,
    unscored_share,
)
from nemo_rl_moe.metrics.terminal import percent
from nemo_rl_moe.rollout.buffer import RolloutBuffer
from nemo_rl_moe.rollout.ready import ReadyBuffer
from nemo_rl_moe.rollout.sampler import StepSampler
from nemo_rl_moe.spec.asynchrony import MaxStaleness, OutOfOrder
from nemo_rl_moe.trainer import resume
from nemo_rl_moe.trainer.engines import open_engine, running_ahead
from nemo_rl_moe.trainer.failures import FailureWatch
from nemo_rl_moe.trainer.loop import Algorithm, AlgorithmSetup, StepBatch
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import Group, Metrics, Rollout, TrainGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainBatch:
    """What an algorithm makes of a rollout, and what it measured on the way."""

    groups: list[TrainGroup]  # in the rollout's order
    metrics: Metrics = field(default_factory=dict)  # logged under `train/`
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase


class Sampled(NamedTuple):
    rollout: Rollout
    prepared: TrainBatch


class OnPolicy(Algorithm[Sampled]):
    """Trains on scored rollouts, and sends the new weights to the engine after each step."""

    has_advantages: ClassVar[bool] = True  # for the saved samples to show

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        run, stack, workers = setup.run, setup.stack, setup.policy.workers
        engine = stack.enter_context(open_engine(run, setup.cluster, workers, setup.allow_restart))
        self.engine = stack.enter_context(running_ahead(engine, run))
        pending = resume.pending_rollouts(setup.checkpoint, run)
        position = pending[-1].position if pending else setup.progress.position
        position = replace(position, resting=resume.resting_rows(setup.checkpoint, run))
        sampler = StepSampler(setup.collector(self.engine), run.prompts, position)
        after, rules = setup.progress.step, OutOfOrder.of(run.resolved.settings)
        self.rollouts = (
            ReadyBuffer(sampler, after, rules) if rules else RolloutBuffer(sampler, after, pending)
        )
        stack.callback(self.rollouts.close)
        self.validation_collector = setup.collector(engine)
        self.failures = FailureWatch()
        self.rows = sampler.prompts
        self.has_rewards = has_rewards(run.resolved.recipe)

    @abstractmethod
    def prepare(self, rollout: Rollout) -> TrainBatch:
        """Give a rollout's episodes what the loss needs, such as their advantages."""

    def begin(self) -> None:
        self.engine.update_weights(self.policy)

    def batches(self) -> Iterator[StepBatch[Sampled]]:
        for rollout in self.rollouts:
            prepared = self.prepare(rollout)
            source = Sampled(rollout, prepared)
            yield StepBatch(
                rollout.step, rollout.position, prepared.groups, rollout.started, source
            )

    def measure(self, batch: StepBatch[Sampled], result: TrainResult) -> Metrics:
        (rollout, prepared), recorder = batch.source, self.recorder
        seconds = {**rollout.seconds, **prepared.seconds, **batch.seconds(result)}
        speed = recorder.throughput.metrics(rollout.groups, rollout.generated, result.work, seconds)
        train = _reward_metrics(rollout) if self.has_rewards else {}
        train |= _rollout_metrics(rollout) | prepared.metrics | result.metrics
        if MaxStaleness.of(self.run.resolved.settings).steps:
            train["trajectory_age_max"] = int(rollout.ages.max())
            train["trajectory_age_mean"] = float(rollout.ages.mean())
        if self.run.resolved.get("data.rest.epochs"):
            train["prompts_resting"] = len(rollout.position.resting)
        trained = zip(rollout.groups, batch.groups, strict=True)
        advantages = {id(group): each.advantages for group, each in trained if self.has_advantages}
        recorder.keep_samples(rollout.generated, batch.step, "train", advantages)
        return recorder.measure(batch.step, train, seconds | speed, result, rollout)

    def after_training(self, batch: StepBatch[Sampled], metrics: Metrics, validates: bool) -> None:
        """Give the engine the step's weights, and add the time that took to the step's metrics."""
        self.failures.check(batch.source.rollout.generated)
        with self.recorder.timing(metrics, "exposed_generation"):
            self.rollouts.settle(for_validation=validates)
        generating = self.rollouts.generating_seconds()
        with self.recorder.timing(metrics, "weight_update"):
            self.engine.update_weights(self.policy)
        busy = {"generation": generating, "training": metrics["timing/train/policy_training"]}
        for side, seconds in busy.items():
            share = seconds / metrics["timing/train/total_step_time"]
            metrics[f"timing/train/{side}_idle_share"] = max(1 - share, 0.0)

    def finished_rollouts(self, after: int) -> list[Rollout]:
        return self.rollouts.finished(after)

    def validate(self, step: int) -> Metrics:
        groups = self.validation_collector.validation_groups(self.run.validation, step)
        metrics = self.judge(groups, step)
        log_samples(groups[: self.run.resolved.settings["logger"]["num_val_samples_to_print"]])
        self.recorder.keep_samples(groups, step, "validation")
        return {**metrics, "avg_length": mean_length(groups), **turn_metrics(groups)}

    def judge(self, groups: Sequence[Group], step: int) -> Metrics:
        """Measure how good a validation's episodes are, and say so."""
        rewards = np.array([group.rewards for group in groups])
        sources = {source: scored_mean(own) for source, own in by_source(groups).items()}
        accuracy, unscored = scored_mean(rewards), unscored_share(groups)

        name = "reward" if ((rewards < 0) | (rewards > 1)).any() else "accuracy"  # as `eval` has it
        result = f"{name} {accuracy:.3f} on {len(groups)} prompts"
        left_out = f"; {percent(unscored)} of the episodes are unscored" if unscored else ""
        logger.info(f"validation after step {step}: {result}{left_out}")
        if sources:
            logger.info("  " + ", ".join(f"{name} {value:.3f}" for name, value in sources.items()))
        return {
            "accuracy": accuracy,
            "unscored": unscored,
            "pass_k": scored_mean(np.fmax.reduce(rewards, axis=1)),
            **mean_by_reward(groups),
            **{f"accuracy/{name}": value for name, value in sources.items()},
        }


class Taught(OnPolicy):
    """Learns from a teacher. Without rewards, it validates by its distance from the teacher."""

    @abstractmethod
    def teacher_kl(self, groups: Sequence[Group]) -> float:
        """What training logs by that name, for other episodes."""

    def judge(self, groups: Sequence[Group], step: int) -> Metrics:
        if self.has_rewards:
            return super().judge(groups, step)
        loss = self.teacher_kl(groups)
        logger.info(f"validation after step {step}: loss {loss:.4g} on {len(groups)} prompts")
        return {"loss": loss}


def _reward_metrics(rollout: Rollout) -> Metrics:
    generated = rollout.generated
    rewards = np.array([group.rewards for group in generated])
    mean = scored_mean(rewards)
    return {
        "reward": mean,
        "unscored": unscored_share(generated),
        **mean_by_reward(generated),
        "reward_std": math.sqrt(scored_mean(np.square(rewards - mean))),
        "reward_timeouts": rollout.reward_failures.get("timeout", 0),
        "reward_errors": rollout.reward_failures.get("error", 0),
    }


def _rollout_metrics(rollout: Rollout) -> Metrics:
    generated = rollout.generated
    return {
        **turn_metrics(generated),
        "mean_gen_tokens_per_sample": mean_length(generated),
        "truncation_rate": truncation_rate(generated),
        "groups_generated": len(generated),
        "groups_dropped": rollout.dropped,
        "prompts_too_long": rollout.position.too_long,
        **rollout.metrics,
    }


def advantage_range(groups: Sequence[TrainGroup]) -> Metrics:
    """The lowest and highest advantage. A token's own counts only if the token has loss."""
    values = np.hstack(
        [
            own[episode.loss_mask] if isinstance(own, np.ndarray) else own
            for group in groups
            for episode, own in zip(group.episodes, group.advantages, strict=True)
        ]
    )
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    return {"advantage_min": float(low), "advantage_max": float(high)}
