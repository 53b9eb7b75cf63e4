"""Convert a reward function's result to numbers, inside the function's own process."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from nemo_rl_moe.usercode.loading import InvalidUserCode, quoted


class Score(NamedTuple):
    """One reward's value for one episode."""

    value: float | None  # None where the reward does not apply
    extras: Mapping[str, float] = {}  # further numbers, which are only logged


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise InvalidUserCode(f"it returned {quoted(value)}, which is not a number")
    return float(value)


def _numbers_among(values: Mapping[Any, Any]) -> dict[str, float]:
    def is_number(value: Any) -> bool:
        is_scalar = getattr(value, "shape", None) == () and not isinstance(value, str)
        return isinstance(value, Real) or is_scalar

    return {str(name): float(value) for name, value in values.items() if is_number(value)}


def one_score(value: Any) -> list[Score]:
    """Convert a result that is a number, or a mapping with a `score` and extra metrics."""
    if not isinstance(value, Mapping):
        return [Score(_number(value))]
    if "score" not in value:
        raise InvalidUserCode(f"it returned {quoted(value)}, which has no key `score`")
    extras = {name: each for name, each in value.items() if name != "score"}
    return [Score(_number(value["score"]), _numbers_among(extras))]


def optional_score(value: Any) -> Score | None:
    """Convert an agent's result, which is a reward's, or None."""
    score = None if value is None else one_score(value)[0]
    if score and not math.isfinite(score.value or 0.0):
        raise InvalidUserCode(f"it returned {score.value}, which is not a finite number")
    return score


class GroupScores:
    """Converts a TRL function's list of rewards, and collects the metrics that it logs."""

    def __init__(self, count: int) -> None:
        self.extras: list[dict[str, Any]] = [{} for _ in range(count)]

    def log_metric(self, name: str, value: Any) -> None:
        self.log_extra(name, [value] * len(self.extras))

    def log_extra(self, column: str, values: list[Any]) -> None:
        for extras, value in zip(self.extras, values, strict=False):
            extras[column] = value

    def __call__(self, values: Any) -> list[Score]:
        count = len(self.extras)
        if not hasattr(values, "__len__") or len(values) != count:
            raise InvalidUserCode(
                f"it returned {quoted(values)}, which is not a list of {count} rewards"
            )
        return [
            Score(None if value is None else _number(value), _numbers_among(extras))
            for value, extras in zip(values, self.extras, strict=True)
        ]
