"""Tools and environments for the tests of several turns."""

import asyncio
import os
import time


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def misbehave(how: str) -> str:
    """Go wrong, or repeat the argument.

    Args:
        how: In which way.
    """
    if how == "hang":
        time.sleep(1e6)
    if how == "raise":
        raise ValueError("the planted fault")
    if how == "die":
        os._exit(1)
    return "x" * 20_000 if how == "flood" else how


async def misbehave_async(how: str) -> str:
    """Wait for ever, or as `misbehave`.

    Args:
        how: In which way.
    """
    await asyncio.sleep(1e6 * (how == "hang"))
    return misbehave(how)


def look_up(key: str) -> str:
    """Repeat a key three times.

    Args:
        key: A digit.
    """
    return key * 3


class Digits:
    """For the random models. Its observations and its episodes differ in length."""

    def reset(self, row):
        self.turns = 0
        return row["input"][0]

    def step(self, action):
        self.turns += 1
        total = sum(map(ord, action))
        return str(total)[: total % 4], total % 5 / 4, self.turns > 1 and total % 3 == 0


class Guess:
    """The model must say the row's `output`. `raise`, `hang` and `odd` make it fail."""

    def __init__(self, first="Guess.", closed=None):
        self.first, self.closed = first, closed

    def reset(self, row):
        self.secret = row["output"]
        return self.first

    def step(self, action):
        if action == "odd":
            return "a text alone"
        if misbehave(action) == self.secret:
            return "Right.", 1.0, True
        return f"Not {action}.", -0.25, False

    def close(self):
        if self.closed:
            with open(self.closed, "a") as file:
                file.write(".")
