"""A rehearsal's reward."""

import zlib
from typing import Any


def checksum(prompt: str, completion: str, _row: Any) -> float:
    """A number in [0, 1) that differs between completions, so that every group has a gradient."""
    return zlib.crc32((prompt + completion).encode()) / 2**32
