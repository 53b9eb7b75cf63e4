"""The one training loop. GRPO and DAPO are two recipes over it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nemo_rl_moe.algorithms.rewards import advantages, shaped
from nemo_rl_moe.config.schema.algorithm import GRPOConfig
from nemo_rl_moe.data.prompts import PromptStream
from nemo_rl_moe.errors import InputError, RunError, WorkerError
from nemo_rl_moe.metrics.log import SAMPLES, RunLog
from nemo_rl_moe.metrics.summary import by_source, log_samples, mean_length, mean_parts, samples_of
from nemo_rl_moe.metrics.terminal import ProgressBar
from nemo_rl_moe.metrics.throughput import Throughput, memory_metrics
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.rollout.collector import Draw, Sampler
from nemo_rl_moe.trainer.checkpoint_manager import CheckpointManager, Progress
from nemo_rl_moe.trainer.policy import PolicyClient, Trained
from nemo_rl_moe.types import Group, Prompt, TrainGroup

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]
Observer = Callable[[Metrics, Draw, Trained], None]

_FLAT_STEPS = 5


def why_finished(cfg: GRPOConfig, prompts: PromptStream, progress: Progress) -> str | None:
    metric, threshold = cfg["stop_at_validation_metric"], cfg["stop_at_validation_threshold"]
    if (
        threshold is not None
        and (value := progress.metrics.get(f"validation/{metric}", -math.inf)) >= threshold
    ):
        return (
            f"validation {metric} is {value:.3f}, which reaches grpo.stop_at_validation_threshold."
        )
    if progress.step >= cfg["max_num_steps"]:
        return f"step {progress.step} is the last. Raise grpo.max_num_steps to train longer."
    if not prompts.has(cfg["num_prompts_per_step"], progress.position):
        return _out_of_data(prompts, progress.step)
    return None


def _out_of_data(prompts: PromptStream, step: int) -> str:
    return (
        f"the data ran out after step {step}: {len(prompts)} prompts x {prompts.epochs} epochs. "
        "Raise grpo.max_num_epochs to train longer."
    )


@dataclass
class Loop:
    prompts: PromptStream
    validation: Sequence[Prompt]
    sampler: Sampler
    policy: PolicyClient
    checkpoints: CheckpointManager
    log: RunLog
    trackers: Trackers
    display: ProgressBar
    stop: threading.Event
    throughput: Throughput
    observer: Observer | None = None  # gets every step's samples and gradients
    samples: list[dict[str, Any]] = field(
        default_factory=list
    )  # of the step under way, until it is logged
    load: dict[int, list[int]] = field(default_factory=dict)
    flat_steps: int = 0

    def run(self, progress: Progress, after_first_step: Callable[[], None]) -> list[Metrics]:
        """However it ends, the last whole step is saved as long as the ranks are alive."""
        cfg, history, longest = self.sampler.settings["grpo"], list[Metrics](), 0.0
        while not (reason := why_finished(cfg, self.prompts, progress)) and not self.stop.is_set():
            started = time.monotonic()
            try:
                if (metrics := self._step(progress.step + 1)) is None:
                    reason = _out_of_data(self.prompts, progress.step)
                    self._validate_late(progress)
                    break
                progress = Progress(metrics["step"], replace(self.prompts.position), metrics)
                if self._validates_after(progress.step):
                    metrics |= self._validate(progress.step, "validation")
                self.log.write(metrics, self.samples, self.load)
            except (RunError, InputError) as error:
                if not isinstance(error, WorkerError):
                    self.checkpoints.save(self.policy.ranks, progress)
                raise
            history.append(metrics)
            self.samples.clear()
            self.trackers.write(metrics)
            self.display.step(metrics)
            if len(history) == 1:
                after_first_step()
            if self.checkpoints.is_due(progress.step):
                self.checkpoints.save(self.policy.ranks, progress)
            if self.checkpoints.is_out_of_time(longest := max(longest, time.monotonic() - started)):
                logger.info("Another step would pass checkpointing.checkpoint_must_save_by.")
                self.stop.set()
        self.checkpoints.save(self.policy.ranks, progress)
        if reason and progress.step < cfg["max_num_steps"]:
            logger.info(f"Ending: {reason}")
        return history

    def _step(self, step: int) -> Metrics | None:
        """None where the prompts ran out."""
        cfg = self.sampler.settings["grpo"]
        at_start = (
            self._validate(0, "validation_at_start") if step == 1 and cfg["val_at_start"] else {}
        )
        started = self._start_step()
        draw = self.sampler.draw(self.prompts, step)
        if len(draw.kept) < cfg["num_prompts_per_step"]:
            self._report_unfilled(draw, step)
            return None
        rewards = [shaped(group, cfg, self.policy.spec.longest_completion) for group in draw.kept]
        batch = [
            TrainGroup(group.prompt.tokens, group.completions, advantages(reward, cfg).tolist())
            for group, reward in zip(draw.kept, rewards, strict=True)
        ]
        training = time.perf_counter()
        trained = self.policy.train(batch, keep_gradients=self.observer is not None)
        metrics = {
            "step": step,
            **at_start,
            **self._step_metrics(draw, rewards, trained, started, training),
        }
        self.load = trained.expert_load
        self._keep_samples(draw.generated, step, "train")
        self._watch_rewards(batch, metrics["train/reward"])
        if self.observer:
            self.observer(metrics, draw, trained)
        return metrics

    def _keep_samples(self, groups: Sequence[Group], step: int, split: str) -> None:
        count = self.sampler.settings["logger"]["num_samples_to_save"]
        self.samples += [
            {"step": step, "split": split, **sample} for sample in samples_of(groups, count)
        ]

    def _watch_rewards(self, batch: Sequence[TrainGroup], mean: float) -> None:
        self.flat_steps = (
            0 if any(any(group.advantages) for group in batch) else self.flat_steps + 1
        )
        if self.flat_steps == _FLAT_STEPS:
            logger.warning(
                f"rewards have not varied within any group for {_FLAT_STEPS} steps (the mean is {mean:.3g}), "
                "so nothing is learned. The task is solved or too hard, completions are cut off, or the reward is "
                f"wrong: see {self.log.folder / SAMPLES}."
            )

    def _start_step(self) -> float:
        self.sampler.seconds.clear()
        self.sampler.scorer.failures.clear()
        return time.perf_counter()

    def _step_metrics(
        self, draw: Draw, rewards: Sequence[Any], trained: Trained, started: float, training: float
    ) -> Metrics:
        completions, now = (
            [c for group in draw.generated for c in group.completions],
            time.perf_counter(),
        )
        train = {
            "reward": float(np.mean([group.rewards for group in draw.generated])),
            **mean_parts(draw.generated),
            "shaped_reward": float(np.mean(rewards)),
            **trained.metrics,
            "mean_gen_tokens_per_sample": mean_length(draw.generated),
            "truncation_rate": float(np.mean([completion.truncated for completion in completions])),
            "groups_generated": len(draw.generated),
            "groups_dropped": draw.dropped,
            "reward_timeouts": self.sampler.scorer.failures["timeout"],
            "reward_errors": self.sampler.scorer.failures["error"],
            "prompts_too_long": self.prompts.position.too_long,
        }
        seconds = {
            **self.sampler.seconds,
            "policy_training": now - training,
            "total_step_time": now - started,
        }
        # Whatever measures the machine goes under timing/, so that every other metric of a run is repeatable.
        timing = seconds | self.throughput.metrics(draw.kept, draw.generated, trained.work, seconds)
        timing |= memory_metrics(trained.peak_bytes)
        return {f"train/{k}": v for k, v in train.items()} | {
            f"timing/train/{k}": v for k, v in timing.items()
        }

    def _validates_after(self, step: int) -> bool:
        cfg = self.sampler.settings["grpo"]
        periodic = (
            cfg["val_period"] > 0 and step % cfg["val_period"] == 0 and step >= cfg["val_start_at"]
        )
        last = step == cfg["max_num_steps"] or not self.prompts.has(
            cfg["num_prompts_per_step"], self.prompts.position
        )
        return periodic or (cfg["val_at_end"] and last)

    def _validate_late(self, last: Progress) -> None:
        """Dropped and skipped prompts can use up the data inside a step, which makes the one before it the last."""
        if (
            self.sampler.settings["grpo"]["val_at_end"]
            and last.step
            and "validation/accuracy" not in last.metrics
        ):
            last.metrics.update(found := self._validate(last.step, "validation"))
            self.log.write(last.metrics, self.samples, self.load, again=True)
            self.trackers.write({"step": last.step, **found})

    def _validate(self, step: int, prefix: str) -> Metrics:
        if not self.validation:
            return {}
        groups = self.sampler.validate(self.validation, step)
        rewards = np.array([group.rewards for group in groups])
        logger.info(
            f"validation after step {step}: accuracy {rewards.mean():.3f} on {len(groups)} prompts"
        )
        log_samples(groups[: self.sampler.settings["logger"]["num_val_samples_to_print"]])
        self._keep_samples(groups, step, "validation")
        values = {"accuracy": float(rewards.mean()), "pass_k": float(rewards.max(axis=1).mean())}
        values |= {"avg_length": mean_length(groups), **mean_parts(groups)}
        each = {source: float(own.mean()) for source, own in by_source(groups).items()}
        if each:
            logger.info("  " + ", ".join(f"{source} {value:.3f}" for source, value in each.items()))
        values |= {f"accuracy/{source}": value for source, value in each.items()}
        return {f"{prefix}/{name}": value for name, value in values.items()}

    def _report_unfilled(self, draw: Draw, step: int) -> None:
        cfg = self.sampler.settings["grpo"]
        counts = (
            f"{len(draw.kept)} of {cfg['num_prompts_per_step']} groups after {draw.rounds} rounds; "
            f"{draw.dropped} of {len(draw.generated)} had equal rewards"
        )
        if not draw.out_of_prompts or step == 1:
            raise RunError(
                f"Dynamic sampling could not fill step {step}: {counts}. The prompts are too hard or too easy for "
                "this model, or grpo.batch_multiplier and dynamic_sampling_max_gen_batches are too low."
            )
        if draw.rounds:
            logger.info(f"Step {step} had {counts}.")
