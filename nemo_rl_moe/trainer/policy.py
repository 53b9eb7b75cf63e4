"""The driver's side of training: hand a rollout to the ranks once, and add up their reports."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl_moe.algorithms.prefix_tree import GroupRows
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.spec.batching import shares_prompts
from nemo_rl_moe.trainer.packing import chosen_of, part_of, share_step
from nemo_rl_moe.types import Metrics, Microbatch, Shard, StepReport, StepShare, TrainGroup, Work


@dataclass(frozen=True)
class TrainResult:
    metrics: Metrics  # means over the optimizer steps
    gradients: list[list[Shard]]  # of each optimizer step, where they were asked for
    expert_load: dict[int, list[int]]  # tokens, by layer
    work: Work
    peak_bytes: dict[str, int]  # by phase, on the fullest rank
    seconds: float
    is_lost: bool = False  # every optimizer step was skipped, as no gradient was finite

    def after(self, earlier: "TrainResult", role: str) -> "TrainResult":
        """Add the result of a role that trained just before. Its metrics go under its name."""
        return replace(
            self,
            metrics=self.metrics | {f"{role}/{name}": v for name, v in earlier.metrics.items()},
            gradients=earlier.gradients + self.gradients,
            seconds=earlier.seconds + self.seconds,
            is_lost=earlier.is_lost or self.is_lost,
        )


class Policy:
    """The driver's handle on the model in training, which counts its weight versions."""

    def __init__(
        self, workers: WorkerGroup, version: int = 0, keep_gradients: bool = False
    ) -> None:
        self.workers = workers
        self.spec = workers.spec
        self.version = version  # the training steps that its weights have taken
        self.keep_gradients = keep_gradients

    def train(self, groups: Sequence[TrainGroup]) -> TrainResult:
        """Take one rollout's optimizer steps, unless the model is still idle in this step."""
        if self.version < self.spec.algorithm.idle_steps:
            self.version += 1
            return TrainResult({}, [], {}, Work(), {}, 0.0)
        started = time.perf_counter()
        steps = [share_step(batch, self.spec) for batch in self._optimizer_batches(groups)]
        by_step = self.workers.train(steps, self.keep_gradients)
        self.version += 1

        every_report = [report for reports in by_step for report in reports]
        load = _expert_load(every_report)
        metrics = _means([_step_metrics(reports) for reports in by_step])
        metrics["skipped_steps"] = sum(reports[0].skipped for reports in by_step)
        return TrainResult(
            metrics=metrics | self._load_metrics(load),
            gradients=[[g for report in reports for g in report.gradients] for reports in by_step],
            expert_load=load,
            work=self._work(steps),
            peak_bytes=_peaks(every_report),
            seconds=time.perf_counter() - started,
            is_lost=metrics["skipped_steps"] == len(by_step),
        )

    def evaluate(self, groups: Sequence[TrainGroup]) -> Metrics:
        """Compute the loss and its metrics on `groups`, without updating the weights."""
        return _summed(self.workers.evaluate(share_step(groups, self.spec)))

    def _optimizer_batches(self, groups: Sequence[TrainGroup]) -> Iterator[list[TrainGroup]]:
        """Split into batches of `train_global_batch_size`, and drop the episodes without loss."""
        starts = np.cumsum([0, *(len(group.episodes) for group in groups)])
        count = int(starts[-1])
        stated = self.spec.settings["policy"]["train_global_batch_size"]
        size = stated * self.spec.algorithm.batch_unit if stated else count
        for first in range(0, count, size):
            parts = [
                part_of(group, max(first - start, 0), max(first + size - start, 0))
                for group, start in zip(groups, starts, strict=False)
            ]
            parts = [_with_loss(part, self.spec.algorithm.drops_truncated) for part in parts]
            yield [part for part in parts if part.episodes]

    def _work(self, steps: Sequence[Sequence[StepShare]]) -> Work:
        """What these steps computed. Padding and recomputation do not count."""
        settings = self.spec.settings
        backward = 1 if settings["policy"]["megatron_cfg"]["peft"]["enabled"] else 2
        reference = 1 if self.spec.needs_reference else 0
        total, is_shared = np.zeros(3), shares_prompts(settings, self.spec.fields)
        passes = self.spec.algorithm.passes
        for index, shares in enumerate(steps):
            # What runs after an update takes the old log-probabilities first.
            old = int(self.spec.algorithm.needs_old_logprobs and (index > 0 or passes > 1))
            for share in shares:
                trained = old + reference + passes * (1 + backward)
                total += trained * forward_work(share.trained, is_shared)
                total += (old + passes) * forward_work(share.observed, is_shared)
        return Work(*total.tolist())

    def _load_metrics(self, load: dict[int, list[int]]) -> Metrics:
        if not load:
            return {}
        counts = np.array(list(load.values()))
        relative = counts / counts.mean(axis=1, keepdims=True)
        metrics: Metrics = {
            "expert_load_max": float(relative.max()),
            "experts_unused": float((relative == 0).mean()),
        }
        if self.spec.fields.moe_per_layer_logging:
            metrics |= {f"expert_load/layer_{layer}": each for layer, each in load.items()}
        return metrics


def _with_loss(group: TrainGroup, filters_truncated: bool) -> TrainGroup:
    kept = [
        e.num_loss_tokens > 0 and not (filters_truncated and e.truncated) for e in group.episodes
    ]
    return chosen_of(group, kept)


def forward_work(microbatches: Sequence[Microbatch], is_shared: bool) -> np.ndarray:
    """The work of one forward pass over the microbatches, in the order of `Work`'s fields."""
    total = np.zeros(3)
    for microbatch in microbatches:
        for group in microbatch.groups:
            rows = GroupRows.of(group, is_shared, part=microbatch.part)
            total += Work(rows.length, rows.scores, sum(len(path.with_loss) for path in rows.paths))
    return total


def _peaks(reports: Sequence[StepReport]) -> dict[str, int]:
    peaks: dict[str, int] = {}
    for report in reports:
        for phase, size in report.peak_bytes.items():
            peaks[phase] = max(peaks.get(phase, 0), size)
    return peaks


def _expert_load(reports: Sequence[StepReport]) -> dict[int, list[int]]:
    loads = [report.expert_load for report in reports if report.expert_load is not None]
    if not loads:
        return {}
    by_layer = np.sum(loads, axis=0)
    return {layer: row.astype(int).tolist() for layer, row in enumerate(by_layer) if row.any()}


def _summed(by_rank: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for own in by_rank:
        for name, value in own.items():
            sums[name] += value
    return dict(sums)


def share_of_other_keys(compared: float, differing: float) -> float:
    """Estimate the share of a choice's keys that another lacks, from their MinHashes.

    If that share is d, the hashes differ with the probability 2d / (1 + d).
    """
    return differing / (2 * compared - differing)


def _step_metrics(reports: Sequence[StepReport]) -> dict[str, float]:
    """Combine every rank's report into the metrics of one optimizer step."""
    sums = _summed(report.sums for report in reports)
    metrics: dict[str, float] = {**sums, "grad_norm": reports[0].grad_norm, "lr": reports[0].lr}
    compared, differing = metrics.pop("routes_compared", 0), metrics.pop("routes_differing", 0)
    if compared:
        metrics["routing_disagreement"] = differing / compared
    compared, differing = metrics.pop("choices_compared", 0), metrics.pop("choices_differing", 0)
    if compared:
        metrics["indexer_disagreement"] = share_of_other_keys(compared, differing)
    if metrics.get("token_mult_prob_error") == 0:  # no token had loss, so none disagreed
        metrics["token_mult_prob_error"] = metrics["probs_ratio"] = 1.0
    return metrics


def _means(steps: Sequence[dict[str, float]]) -> Metrics:
    """Each metric's mean over the optimizer steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: float(np.mean([step[name] for step in steps if name in step])) for name in names}
