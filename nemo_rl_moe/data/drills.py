"""The built-in data sets, which need no download. `rejected` makes a row a preference pair."""

import random

from nemo_rl_moe.config.datasets import ARITHMETIC, DIGIT_REVERSAL
from nemo_rl_moe.config.puzzle import PUZZLES
from nemo_rl_moe.data.rows import Row

_PUZZLE_RULES = (
    "Solve this sliding puzzle. Put the tiles in order, row by row, with the gap `_` last. A move "
    "slides a tile that is next to the gap into it: `up`, `down`, `left` or `right` says which way "
    "the tile goes, and `slide ROW COLUMN` names it, counting from 1. `view` shows the board. "
    "Think step by step, and end each reply with one command, like this: <action>up</action>"
)


def _digit_reversal() -> list[Row]:
    """List every three digits with their reverse, and an answer with some digits wrong."""
    draw, rows = random.Random(0), []
    for digits in (f"{n:03}" for n in range(1000)):
        wrong = list(digits[::-1])
        for place in draw.sample(range(3), draw.randint(1, 3)):
            wrong[place] = str((int(wrong[place]) + draw.randint(1, 9)) % 10)
        rows.append({"input": f"{digits}=", "output": digits[::-1], "rejected": "".join(wrong)})
    return rows


def _arithmetic() -> list[Row]:
    """Generate sums of two-digit numbers.

    Each pair occurs in one order only, so that a held-out sum is never a training sum reversed.
    """
    pairs = [(a, b) for a in range(10, 100) for b in range(10, a + 1)]
    return [
        {
            "input": f"What is {a} + {b}?",
            "output": str(a + b),
            "rejected": f"The sum of {a} and {b} is {a + b}.",
        }
        for a, b in pairs
    ]


def _puzzles() -> list[Row]:
    """List the rules with a number, from which the environment draws a board."""
    return [{"input": _PUZZLE_RULES, "board": number} for number in range(100_000)]


BUILT_IN_DATASETS = {DIGIT_REVERSAL: _digit_reversal, ARITHMETIC: _arithmetic, PUZZLES: _puzzles}
