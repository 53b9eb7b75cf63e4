"""A step's metrics, and where they go: the log folder, the trackers and the terminal."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_moe.errors import RunError, afterwards_if_ranks_live
from nemo_rl_moe.metrics.diagnosis import Diagnosis
from nemo_rl_moe.metrics.log import RunLog
from nemo_rl_moe.metrics.samples import episode_records, samples_of
from nemo_rl_moe.metrics.terminal import ProgressBar
from nemo_rl_moe.metrics.throughput import Throughput, memory_metrics
from nemo_rl_moe.metrics.trace import span
from nemo_rl_moe.metrics.trackers import Trackers
from nemo_rl_moe.trainer.policy import TrainResult
from nemo_rl_moe.types import Advantage, Group, Metrics, Rollout

logger = logging.getLogger(__name__)

Observer = Callable[[Metrics, Rollout | None, TrainResult], None]
EpisodeLister = Callable[[], list[dict[str, Any]]]
_STEPS_WITHOUT_UPDATE = 3
_STEP_TIME = "timing/train/total_step_time"
_OF_THE_WHOLE_STEP = {"timing/train/tokens_per_sec_per_gpu"}


@dataclass
class Recorder:
    """Collects each step's metrics and samples, and writes them when the step ends."""

    log: RunLog
    trackers: Trackers
    bar: ProgressBar
    diagnosis: Diagnosis
    throughput: Throughput
    samples_to_save: int
    after_first_step: Callable[[], None]
    observer: Observer | None = None  # gets every step's samples and gradients

    history: list[Metrics] = field(default_factory=list)
    with_next_step: Metrics = field(default_factory=dict)
    # These hold the current step's values until it is written.
    samples: list[dict[str, Any]] = field(default_factory=list)
    # By step and split, a function that lists the episodes. Only a callback calls it.
    episodes: dict[tuple[int, str], EpisodeLister] = field(default_factory=dict)
    expert_load: dict[int, list[int]] = field(default_factory=dict)
    steps_without_update: int = 0

    def measure(
        self,
        step: int,
        train: Metrics,
        timing: Metrics,
        result: TrainResult,
        rollout: Rollout | None = None,
    ) -> Metrics:
        """A step's metrics under their full names.

        What measures the machine goes under `timing/`, so that every other metric is repeatable.
        """
        timing = {**timing, **memory_metrics(result.peak_bytes)}
        metrics = {
            "step": step,
            **self.with_next_step,
            **{f"train/{name}": value for name, value in train.items()},
            **{f"timing/train/{name}": value for name, value in timing.items()},
        }
        self.with_next_step = {}
        self.expert_load = result.expert_load
        self.steps_without_update = self.steps_without_update + 1 if result.is_lost else 0
        if self.observer:
            self.observer(metrics, rollout, result)
        return metrics

    @contextlib.contextmanager
    def timing(self, metrics: Metrics, phase: str) -> Iterator[None]:
        """Add the block's duration to `phase` and to the step's total time in `metrics`."""
        started = time.perf_counter()
        with span(phase):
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
        advantages: Mapping[int, Sequence[Advantage]] | None = None,
    ) -> None:
        self.episodes[step, split] = functools.partial(episode_records, groups, advantages or {})
        for sample in samples_of(groups, self.samples_to_save, advantages or {}):
            self.samples.append({"step": step, "split": split, **sample})

    @contextlib.contextmanager
    def writing(self, metrics: Metrics) -> Iterator[None]:
        """Write the step's metrics after the block, even on an error that the ranks survive."""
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
        self.episodes.clear()
        self.history.append(metrics)
        self.trackers.write(metrics)
        self.bar.step(metrics)
        self._diagnose(metrics)

    def amend(self, metrics: Metrics, added: Metrics) -> None:
        """Write the last step's metrics again, now that they hold `added`."""
        self.log.write(metrics, self.samples, self.expert_load, again=True)
        self.trackers.write({"step": metrics["step"], **added})
        self._diagnose({"step": metrics["step"], **added})

    def _diagnose(self, metrics: Metrics) -> None:
        for finding in self.diagnosis.add(metrics):
            logger.warning(finding)
