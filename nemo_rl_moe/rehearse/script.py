"""What a rehearsal runs in the place of the user's reward, environment and tools."""

import zlib
from collections.abc import Mapping
from typing import Any

LONGEST_OBSERVATION = 3  # in tokens, each of which is a digit


def checksum(prompt: str, completion: str, _row: Any) -> float:
    """A number in [0, 1) that differs between completions, so that every group has a gradient."""
    return zlib.crc32((prompt + completion).encode()) / 2**32


def _observation(action: str) -> str:
    """Digits whose number and values follow from the action."""
    number = zlib.crc32(action.encode())
    return str(number)[-1 - number % LONGEST_OBSERVATION :]


class Environment:
    """Its observations and its episodes differ in length, and depend only on the model's turns."""

    def reset(self, row: Mapping[str, Any]) -> None:
        self.question = row["input"]

    def step(self, action: str) -> tuple[str, float, bool]:
        reward = checksum(self.question, action, None)
        return _observation(action), reward, reward < 0.25
