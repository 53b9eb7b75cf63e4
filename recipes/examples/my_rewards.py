"""The rewards of quickstart-own-reward.

Each gets a prompt, a completion and the prompt's row, and gives a number.
"""

from typing import Any


def in_order(prompt: str, completion: str, row: dict[str, Any]) -> float:
    """The share of the row's digits that stand in their sorted place."""
    wanted = sorted(row["digits"])
    matches = sum(given == digit for given, digit in zip(completion, wanted, strict=False))
    return matches / len(wanted)


def right_length(prompt: str, completion: str, row: dict[str, Any]) -> bool:
    return len(completion) == len(row["digits"])
