"""The rewards that are safe to run on the driver. Each takes a completion and the row's answer."""

import re
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"((?:(?<![\w)])-)?{_DECIMAL})(?:/([1-9]\d{{0,17}})(?![\d/]|\.\d))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


def position_match(completion: str, answer: str) -> float:
    """The share of the answer's characters that the completion has in the same place."""
    matches = sum(a == b for a, b in zip(completion.strip(), answer, strict=False))
    return matches / max(len(answer), 1)


def last_number(completion: str, answer: str) -> float:
    """Whether the completion's last number has the value of the answer's last number."""
    given, wanted = _last_value(completion), _last_value(answer)
    return float(given is not None and given == wanted)


def _last_value(text: str) -> Fraction | None:
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace("\u2212", "-"))
    if not (found := _NUMBER.findall(text)):
        return None
    numerator, denominator = found[-1]
    return Fraction(Decimal(numerator.replace(",", ""))) / int(denominator or 1)
