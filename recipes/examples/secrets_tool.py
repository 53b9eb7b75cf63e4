"""The tool and the rewards of quickstart-tools."""

import zlib
from typing import Any


def look_up(key: str) -> int:
    """Give the secret digit of a key.

    Args:
        key: Three digits.
    """
    return zlib.crc32(key.encode()) % 10


def right_call(prompt: str, completion: str, row: dict[str, Any], messages: list[Any]) -> float:
    """The share of the first turn that spells the call for the prompt's key."""
    first_turn = messages[1]["content"]
    return sum(a == b for a, b in zip(first_turn, prompt, strict=False)) / len(prompt)


def uses_result(prompt: str, completion: str, row: dict[str, Any], messages: list[Any]) -> bool:
    """Whether the last turn starts with what the tool gave, even for a wrong key."""
    return messages[-2]["role"] == "tool" and completion.startswith(messages[-2]["content"])


def right_secret(prompt: str, completion: str, row: dict[str, Any]) -> bool:
    """Whether the last turn starts with the secret of the prompt's key."""
    return completion.startswith(str(look_up(prompt.rstrip("="))))
