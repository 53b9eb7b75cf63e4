"""GRPO and DAPO: sample a group of episodes for each prompt, and train on their advantages."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.algorithms.rewards import scored_mean, vary
from nemo_rl_moe.metrics.log import SAMPLES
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
from nemo_rl_moe.rollout.sampler import StepSampler
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.trainer import resume
from nemo_rl_moe.trainer.engines import open_engine, running_ahead
from nemo_rl_moe.trainer.failures import FailureWatch
from nemo_rl_moe.trainer.loop import Algorithm, AlgorithmSetup, StepBatch
from nemo_rl_moe.trainer.packing import has_advantage
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import Metrics, Rollout

logger = logging.getLogger(__name__)

_FLAT_STEPS = 5  # warn after this many steps in a row in which no group's rewards vary


class Scored(NamedTuple):
    rollout: Rollout
    mean_shaped_reward: float


class GRPO(Algorithm[Scored]):
    """Trains on scored rollouts, and sends the new weights to the engine after each step."""

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        run, stack, workers = setup.run, setup.stack, setup.policy.workers
        engine = stack.enter_context(open_engine(run, setup.cluster, workers, setup.allow_restart))
        self.engine = stack.enter_context(running_ahead(engine, run))
        pending = resume.pending_rollouts(setup.checkpoint, run)
        position = pending[-1].position if pending else setup.progress.position
        sampler = StepSampler(setup.collector(self.engine), run.prompts, position)
        self.rollouts = RolloutBuffer(sampler, setup.progress.step, pending)
        stack.callback(self.rollouts.close)
        self.validation_collector = setup.collector(engine)
        self.failures, self.flat_steps = FailureWatch(), 0
        self.rows = sampler.prompts

    def begin(self) -> None:
        self.engine.update_weights(self.policy)

    def batches(self) -> Iterator[StepBatch[Scored]]:
        run = self.run
        grpo, longest = run.resolved.settings["grpo"], run.spec.longest_episode
        for rollout in self.rollouts:
            groups, mean_shaped_reward = with_advantages(rollout, grpo, longest, run.estimator)
            scored = Scored(rollout, mean_shaped_reward)
            yield StepBatch(rollout.step, rollout.position, groups, rollout.started, scored)

    def measure(self, batch: StepBatch[Scored], result: TrainResult) -> Metrics:
        rollout, recorder = batch.source.rollout, self.recorder
        seconds = {**rollout.seconds, **batch.seconds(result)}
        speed = recorder.throughput.metrics(rollout.groups, rollout.generated, result.work, seconds)
        train = _train_metrics(batch, result)
        if MaxStaleness.of(self.run.resolved.settings).steps:
            train["trajectory_age_max"] = int(rollout.ages.max())
            train["trajectory_age_mean"] = float(rollout.ages.mean())
        trained = zip(rollout.groups, batch.groups, strict=True)
        advantages = {id(group): each.advantages for group, each in trained}
        recorder.keep_samples(rollout.generated, batch.step, "train", advantages)
        self._warn_of_flat_rewards(batch, train["reward"])
        return recorder.measure(batch.step, train, seconds | speed, result, rollout)

    def after_training(self, batch: StepBatch[Scored], metrics: Metrics, validates: bool) -> None:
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
        rewards = np.array([group.rewards for group in groups])
        sources = {source: scored_mean(own) for source, own in by_source(groups).items()}
        accuracy, unscored = scored_mean(rewards), unscored_share(groups)

        result = f"accuracy {accuracy:.3f} on {len(groups)} prompts"
        left_out = f"; {percent(unscored)} of the episodes are unscored" if unscored else ""
        logger.info(f"validation after step {step}: {result}{left_out}")
        if sources:
            logger.info("  " + ", ".join(f"{name} {value:.3f}" for name, value in sources.items()))
        log_samples(groups[: self.run.resolved.settings["logger"]["num_val_samples_to_print"]])
        self.recorder.keep_samples(groups, step, "validation")
        return {
            "accuracy": accuracy,
            "unscored": unscored,
            "pass_k": scored_mean(np.fmax.reduce(rewards, axis=1)),
            "avg_length": mean_length(groups),
            **mean_by_reward(groups),
            **turn_metrics(groups),
            **{f"accuracy/{name}": value for name, value in sources.items()},
        }

    def _warn_of_flat_rewards(self, batch: StepBatch[Scored], mean: float) -> None:
        varied = any(map(has_advantage, batch.groups))
        self.flat_steps = 0 if varied else self.flat_steps + 1
        if self.flat_steps == _FLAT_STEPS:
            logger.warning(
                f"rewards have not varied within any group for {_FLAT_STEPS} steps (the mean is "
                f"{mean:.3g}), so nothing is learned. The task is solved or too hard, completions "
                f"are cut off, or the reward is wrong: see {self.recorder.log.folder / SAMPLES}."
            )


def _train_metrics(batch: StepBatch[Scored], result: TrainResult) -> Metrics:
    rollout = batch.source.rollout
    generated = rollout.generated
    rewards = np.array([group.rewards for group in generated])
    mean = scored_mean(rewards)
    advantages = np.array([group.advantages for group in batch.groups])
    return {
        "reward": mean,
        "unscored": unscored_share(generated),
        **mean_by_reward(generated),
        "shaped_reward": batch.source.mean_shaped_reward,
        "reward_std": math.sqrt(scored_mean(np.square(rewards - mean))),
        "groups_without_signal": float(1 - vary(rewards).mean()),
        "advantage_min": float(advantages.min()),
        "advantage_max": float(advantages.max()),
        **turn_metrics(generated),
        **result.metrics,
        "mean_gen_tokens_per_sample": mean_length(generated),
        "truncation_rate": truncation_rate(generated),
        "groups_generated": len(generated),
        "groups_dropped": rollout.dropped,
        "reward_timeouts": rollout.reward_failures.get("timeout", 0),
        "reward_errors": rollout.reward_failures.get("error", 0),
        "prompts_too_long": rollout.position.too_long,
    }


ALGORITHM = GRPO
