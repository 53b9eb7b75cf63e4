"""The rewards that are safe to run on the driver. Each takes a completion and the row's answer."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


def position_match(completion: str, answer: str) -> float:
    """The share of the answer's characters that the completion has in the same place."""
    matches = sum(a == b for a, b in zip(completion.strip(), answer, strict=False))
    return matches / max(len(answer), 1)


def last_number(completion: str, answer: str) -> float:
    """Whether the completion's last number is the answer's, whatever their zeros and commas."""
    given, wanted = _NUMBER.findall(completion), _NUMBER.findall(answer)
    if not (given and wanted):
        return 0.0
    return float(Decimal(given[-1].replace(",", "")) == Decimal(wanted[-1].replace(",", "")))
