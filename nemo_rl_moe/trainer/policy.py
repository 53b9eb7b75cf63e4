"""The driver's side of training: hand a rollout to the ranks once, and add up what they report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.trainer.packing import chosen_of, part_of, share_step
from nemo_rl_moe.types import Ranks, Shard, StepReport, StepShare, TrainGroup, Work


@dataclass(frozen=True)
class Trained:
    metrics: dict[str, Any]  # means over the optimizer steps
    gradients: list[list[Shard]]  # of each optimizer step, where they were asked for
    expert_load: dict[int, list[int]]  # tokens, by layer
    work: Work
    peak_bytes: dict[str, int]  # by phase, on the fullest rank


class PolicyClient:
    def __init__(self, ranks: Ranks, spec: PolicySpec) -> None:
        self.ranks, self.spec = ranks, spec

    def train(self, groups: Sequence[TrainGroup], keep_gradients: bool = False) -> Trained:
        layout = self.spec.layout
        steps = [share_step(batch, self.spec) for batch in self._optimizer_batches(groups)]
        arguments = [
            ([step[layout.dp_of(rank)] for step in steps], keep_gradients)
            for rank in range(layout.ranks)
        ]
        by_step: list[tuple[StepReport, ...]] = list(
            zip(*self.ranks.call("train", arguments), strict=True)
        )
        each = [_step_metrics(reports) for reports in by_step]
        names = dict.fromkeys(name for metrics in each for name in metrics)
        metrics: dict[str, Any] = {
            name: float(np.mean([m[name] for m in each if name in m])) for name in names
        }
        metrics["skipped_steps"] = sum(reports[0].skipped for reports in by_step)
        every_report = [report for reports in by_step for report in reports]
        load = _expert_load(every_report)
        gradients = [
            [shard for report in reports for shard in report.gradients] for reports in by_step
        ]
        return Trained(
            metrics | self._load_metrics(load),
            gradients,
            load,
            self._work(steps),
            _peaks(every_report),
        )

    def _work(self, steps: Sequence[Sequence[StepShare]]) -> Work:
        """Padding and recomputation do not count."""
        settings, total = self.spec.settings, np.zeros(3)
        backward = 1 if settings["policy"]["megatron_cfg"]["peft"]["enabled"] else 2
        reference = bool(settings["loss_fn"]["reference_policy_kl_penalty"])
        for index, shares in enumerate(steps):
            forward = 1 + (index > 0)  # later steps take the old log-probabilities first
            for share in shares:
                for passes, microbatches in (
                    (forward + reference + backward, share.trained),
                    (forward, share.observed),
                ):
                    for group in (
                        group for microbatch in microbatches for group in microbatch.groups
                    ):
                        total += np.multiply(passes, _forward_work(group))
        return Work(*total.tolist())

    def _optimizer_batches(self, groups: Sequence[TrainGroup]) -> Iterator[list[TrainGroup]]:
        """Consecutive runs of `train_global_batch_size` sequences, less those that get no loss."""
        count = sum(len(group.completions) for group in groups)
        size = self.spec.settings["policy"]["train_global_batch_size"] or count
        starts = np.cumsum([0, *(len(group.completions) for group in groups)])
        for first in range(0, count, size):
            parts = [
                part_of(group, max(first - start, 0), max(first + size - start, 0))
                for group, start in zip(groups, starts, strict=False)
            ]
            if self.spec.settings["grpo"]["overlong_filtering"]:
                parts = [
                    chosen_of(part, [not each.truncated for each in part.completions])
                    for part in parts
                ]
            yield [part for part in parts if part.completions]

    def _load_metrics(self, load: dict[int, list[int]]) -> dict[str, Any]:
        if not load:
            return {}
        counts = np.array(list(load.values()))
        relative = counts / counts.mean(axis=1, keepdims=True)
        metrics = {
            "expert_load_max": float(relative.max()),
            "experts_unused": float((relative == 0).mean()),
        }
        if self.spec.fields.moe_per_layer_logging:
            return metrics | {f"expert_load/layer_{layer}": each for layer, each in load.items()}
        return metrics


def _forward_work(group: TrainGroup) -> Work:
    prompt, own = (
        len(group.prompt),
        [len(completion.tokens) - 1 for completion in group.completions],
    )
    scores = prompt * (prompt + 1) / 2 + sum(count * (prompt + (count + 1) / 2) for count in own)
    return Work(group.length, scores, sum(own) + len(own))


def _peaks(reports: Sequence[StepReport]) -> dict[str, int]:
    phases = dict.fromkeys(phase for report in reports for phase in report.peak_bytes)
    return {phase: max(report.peak_bytes.get(phase, 0) for report in reports) for phase in phases}


def _expert_load(reports: Sequence[StepReport]) -> dict[int, list[int]]:
    loads = [report.expert_load for report in reports if report.expert_load is not None]
    return {
        layer: row.astype(int).tolist()
        for layer, row in enumerate(np.sum(loads, 0) if loads else [])
        if row.any()
    }


def _step_metrics(reports: Sequence[StepReport]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for report in reports:
        sums.update(report.sums)
    metrics: dict[str, float] = {**sums, "grad_norm": reports[0].grad_norm, "lr": reports[0].lr}
    compared, differing = metrics.pop("routes_compared", 0), metrics.pop("routes_differing", 0)
    if compared:
        metrics["routing_disagreement"] = differing / compared
    if not metrics["token_mult_prob_error"]:  # no token had loss, so none disagreed
        metrics["token_mult_prob_error"] = metrics["probs_ratio"] = 1.0
    return metrics
