"""A step's metrics, and where they go: the log folder, the trackers and the terminal."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_rl_moe.algorithms.advantages import TrainBatch
from nemo_rl_moe.algorithms.rewards import scored_mean, vary
from nemo_rl_moe.errors import RunError, afterwards_if_ranks_live
from nemo_rl_moe.metrics.log import SAMPLES, RunLog
from nemo_rl_moe.metrics.samples import samples_of
from nemo_rl_moe.metrics.summary import (
    mean_length,
    mean_parts,
    truncation_rate,
    turn_metrics,
    unscored_share,
)
from nemo_rl_moe.metrics.terminal import ProgressBar
from nemo_rl_moe.metrics.throughput import Throughput, memory_metrics
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import DataPosition, Group, Metrics, Prompt, Rollout

logger = logging.getLogger(__name__)

Observer = Callable[[Metrics, Rollout | None, TrainResult], None]
_FLAT_STEPS, _STEPS_WITHOUT_UPDATE = 5, 3
_STEP_TIME = "timing/train/total_step_time"
_OF_THE_WHOLE_STEP = {"timing/train/tokens_per_sec_per_gpu"}


@dataclass
class Recorder:
    log: RunLog
    trackers: Trackers
    bar: ProgressBar
    throughput: Throughput
    samples_to_save: int
    after_first_step: Callable[[], None]
    is_asynchronous: bool = False
    observer: Observer | None = None  # gets every step's samples and gradients

    history: list[Metrics] = field(default_factory=list)
    with_next_step: Metrics = field(default_factory=dict)
    # Of the step under way, until it is written.
    samples: list[dict[str, Any]] = field(default_factory=list)
    expert_load: dict[int, list[int]] = field(default_factory=dict)
    flat_steps: int = 0
    steps_without_update: int = 0

    def measure(self, rollout: Rollout, batch: TrainBatch, result: TrainResult) -> Metrics:
        """The metrics of a step that has just been trained."""
        seconds = {
            **rollout.seconds,
            "policy_training": result.seconds,
            "total_step_time": time.perf_counter() - rollout.started,
        }
        # What measures the machine goes under timing/, so that every other metric is repeatable.
        timing = {
            **seconds,
            **self.throughput.metrics(rollout.groups, rollout.generated, result.work, seconds),
        }
        train = _train_metrics(rollout, batch, result)
        if self.is_asynchronous:
            ages = rollout.ages
            train |= {
                "trajectory_age_max": int(ages.max()),
                "trajectory_age_mean": float(ages.mean()),
            }
        metrics = self._metrics(rollout.step, train, timing, result)
        trained = zip(rollout.groups, batch.groups, strict=True)
        advantages = {id(group): each.advantages for group, each in trained}
        self.keep_samples(rollout.generated, rollout.step, "train", advantages)
        self._warn_of_flat_rewards(batch, train["reward"])
        if self.observer:
            self.observer(metrics, rollout, result)
        return metrics

    def measure_supervised(
        self,
        step: int,
        chats: Sequence[Prompt],
        position: DataPosition,
        result: TrainResult,
        started: float,
    ) -> Metrics:
        tokens = sum(len(chat.tokens) for chat in chats)
        seconds = {
            "policy_training": result.seconds,
            "total_step_time": time.perf_counter() - started,
        }
        train = {
            **result.metrics,
            "tokens": tokens,
            "loss_tokens": sum(int(c.loss_mask.sum()) for c in chats if c.loss_mask is not None),
            "prompts_too_long": position.too_long,
        }
        timing = {**seconds, **self.throughput.of_training(tokens, result.work, seconds)}
        metrics = self._metrics(step, train, timing, result)
        if self.observer:
            self.observer(metrics, None, result)
        return metrics

    def _metrics(self, step: int, train: Metrics, timing: Metrics, result: TrainResult) -> Metrics:
        timing = {**timing, **memory_metrics(result.peak_bytes)}
        metrics = {
            "step": step,
            **self.with_next_step,
            **{f"train/{name}": value for name, value in train.items()},
            **{f"timing/train/{name}": value for name, value in timing.items()},
        }
        self.with_next_step = {}
        self.expert_load = result.expert_load
        is_lost = train["skipped_steps"] == len(result.gradients)
        self.steps_without_update = self.steps_without_update + 1 if is_lost else 0
        return metrics

    @contextlib.contextmanager
    def timing(self, metrics: Metrics, phase: str) -> Iterator[None]:
        """Count the block into a phase of the step that has been measured."""
        started = time.perf_counter()
        yield
        seconds, before = time.perf_counter() - started, metrics[_STEP_TIME]
        metrics[f"timing/train/{phase}"] = metrics.get(f"timing/train/{phase}", 0.0) + seconds
        metrics[_STEP_TIME] = before + seconds
        for name in metrics.keys() & _OF_THE_WHOLE_STEP:
            metrics[name] *= before / (before + seconds)

    def keep_samples(
        self,
        groups: Sequence[Group],
        step: int,
        split: str,
        advantages: Mapping[int, Sequence[float]] | None = None,
    ) -> None:
        for sample in samples_of(groups, self.samples_to_save, advantages or {}):
            self.samples.append({"step": step, "split": split, **sample})

    @contextlib.contextmanager
    def writing(self, metrics: Metrics) -> Iterator[None]:
        """Write the step's metrics after the block, also where an error lets the step be saved."""
        with afterwards_if_ranks_live(lambda: self._write(metrics)):
            yield
        if len(self.history) == 1:
            self.after_first_step()
        if self.steps_without_update >= _STEPS_WITHOUT_UPDATE:
            raise RunError(
                f"No gradient was finite in the last {self.steps_without_update} steps, so the "
                "weights have not changed. Look for a division by 0 in loss_fn.custom, or go back "
                "to an earlier checkpoint with a lower learning rate."
            )

    def _write(self, metrics: Metrics) -> None:
        self.log.write(metrics, self.samples, self.expert_load)
        self.samples.clear()
        self.history.append(metrics)
        self.trackers.write(metrics)
        self.bar.step(metrics)

    def amend(self, metrics: Metrics, added: Metrics) -> None:
        """Write the last step's metrics again, now that they hold `added`."""
        self.log.write(metrics, self.samples, self.expert_load, again=True)
        self.trackers.write({"step": metrics["step"], **added})

    def _warn_of_flat_rewards(self, batch: TrainBatch, mean: float) -> None:
        varied = any(any(group.advantages) for group in batch.groups)
        self.flat_steps = 0 if varied else self.flat_steps + 1
        if self.flat_steps == _FLAT_STEPS:
            logger.warning(
                f"rewards have not varied within any group for {_FLAT_STEPS} steps (the mean is "
                f"{mean:.3g}), so nothing is learned. The task is solved or too hard, completions "
                f"are cut off, or the reward is wrong: see {self.log.folder / SAMPLES}."
            )


def idle_shares(metrics: Metrics, generating: float) -> Metrics:
    """The share of a whole step in which each side had no work."""
    busy = {"generation": generating, "training": metrics["timing/train/policy_training"]}
    return {
        f"timing/train/{side}_idle_share": max(1 - seconds / metrics[_STEP_TIME], 0.0)
        for side, seconds in busy.items()
    }


def _train_metrics(rollout: Rollout, batch: TrainBatch, result: TrainResult) -> Metrics:
    generated = rollout.generated
    rewards = np.array([group.rewards for group in generated])
    mean = scored_mean(rewards)
    advantages = np.array([group.advantages for group in batch.groups])
    return {
        "reward": mean,
        "unscored": unscored_share(generated),
        **mean_parts(generated),
        "shaped_reward": batch.mean_shaped_reward,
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
