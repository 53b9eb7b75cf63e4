"""A run's metrics so far, as one curve for each, with the statistics that a diagnosis needs."""

import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

_FIRST_POINTS = 3
_NOISE_POINTS = 50
# The log has null for what is not finite. In these metrics that is an overflow, not a gap.
_OVERFLOWING = ("train/grad_norm", "train/token_mult_prob_error")


class Peak(NamedTuple):
    value: float
    step: int


class Curve:
    """One metric's values. A statistic that lacks values is NaN, so that no comparison holds."""

    def __init__(self, name: str) -> None:
        self.name, self.name_at_start = name, name.replace("validation/", "validation_at_start/")
        self.steps: list[int] = []
        self.values: list[float] = []
        self.first = math.nan  # the mean of the first few values
        # By the arguments of `peak`: its last result, and how many values that covered.
        self.peaks: dict[tuple[int, int], tuple[Peak, int]] = {}

    def __len__(self) -> int:
        return len(self.values)

    def read(self, metrics: Mapping[str, Any]) -> None:
        """Take a step's value. A validation before training is logged with step 1, and is at 0."""
        if self.name_at_start != self.name and self.name_at_start in metrics:
            self._add(0, metrics[self.name_at_start])
        if self.name in metrics:
            self._add(metrics["step"], metrics[self.name])

    def _add(self, step: int, value: Any) -> None:
        if not (isinstance(value, int | float) and abs(value) <= sys.float_info.max):
            if self.name not in _OVERFLOWING or not isinstance(value, float | None):
                return
            value = math.inf
        self.steps.append(step)
        self.values.append(float(value))
        if len(self.values) <= _FIRST_POINTS:
            self.first = sum(self.values) / len(self.values)

    def mean(self, window: int) -> float:
        """The mean of the last `window` values."""
        return sum(self.values[-window:]) / window if len(self.values) >= window else math.nan

    def median(self, window: int) -> float:
        return statistics.median(self.values[-window:]) if len(self.values) >= window else math.nan

    def peak(self, window: int, sign: int) -> Peak:
        """The highest mean of `window` consecutive values, or the lowest for a `sign` of -1."""
        peak, covered = self.peaks.get((window, sign), (Peak(math.nan, 0), window - 1))
        for end in range(covered + 1, len(self.values) + 1):
            mean = sum(self.values[end - window : end]) / window
            if not sign * mean <= sign * peak.value:
                peak = Peak(mean, self.steps[end - 1])
            self.peaks[window, sign] = peak, end
        return peak

    def noise(self) -> float:
        """The standard deviation of recent values about their trend, from their differences."""
        jumps = [b - a for a, b in itertools.pairwise(self.values[-_NOISE_POINTS:])]
        return math.hypot(*jumps) / math.sqrt(2 * len(jumps))

    def since(self, window: int, is_bad: Callable[[float], bool]) -> int:
        """The step of the first bad value among the last `window`."""
        points = zip(self.steps[-window:], self.values[-window:], strict=True)
        return next((step for step, value in points if is_bad(value)), self.steps[-1])


class Curves(dict[str, Curve]):
    """The curves by metric. Each is built when first asked for, and is empty if never logged."""

    def __init__(self, steps: Iterable[Mapping[str, Any]] = ()) -> None:
        super().__init__()
        self.steps = list(steps)

    def __missing__(self, name: str) -> Curve:
        curve = self[name] = Curve(name)
        for metrics in self.steps:
            curve.read(metrics)
        return curve

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Add a step, or more metrics of the latest one."""
        if self.steps and self.steps[-1]["step"] == metrics["step"]:
            self.steps[-1] = {**self.steps[-1], **metrics}
        else:
            self.steps.append(metrics)
        for curve in self.values():
            curve.read(metrics)


def headline(metrics: Mapping[str, Any]) -> str:
    """Name the `train/` metric that a run sets out to improve, given one step's metrics."""
    return next((name for name in ("teacher_kl", "reward") if f"train/{name}" in metrics), "loss")
