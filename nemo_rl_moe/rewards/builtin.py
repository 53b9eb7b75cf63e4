"""The rewards that are safe to run on the driver. Each takes a completion and the row's answer."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")


def exact_match(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


def position_match(completion: str, answer: str) -> float:
    """The share of the answer's characters that the completion has in the same place."""
    return sum(a == b for a, b in zip(completion.strip(), answer, strict=False)) / max(
        len(answer), 1
    )


def last_number(completion: str, answer: str) -> float:
    """Whether the completion's last number is the answer's, however many zeros or thousands commas either has."""
    given, wanted = (_NUMBER.findall(text)[-1:] for text in (completion, answer))
    return float(
        bool(given and wanted)
        and Decimal(given[0].replace(",", "")) == Decimal(wanted[0].replace(",", ""))
    )
