"""An environment in which one row is slow."""

import time
from pathlib import Path


class Waits:
    """Row 0's first step lasts until the file `gate` exists. Row 1 fails. Others take one turn."""

    def __init__(self, gate):
        self.gate = Path(gate)

    def reset(self, row):
        self.number = int(row["input"])
        if self.number == 1:
            raise ValueError("a bad row")

    def step(self, action):
        while self.number == 0 and not self.gate.exists():
            time.sleep(0.01)
        return "=", sum(action.encode()) % 7, True
