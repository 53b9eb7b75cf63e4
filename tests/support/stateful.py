"""Environments with tools, written as TRL's `environment_factory` wants them."""

import functools
import sqlite3

from tests.support.agents import misbehave


class Ledger:
    """A database for each episode, which begins with the row's `opening` amount."""

    def __init__(self, greeting=" Keep the ledger."):
        self.greeting, self.resets = greeting, 0

    def reset(self, opening, output, **_):
        self.db, self.wanted, self.resets = (
            sqlite3.connect(":memory:"),
            int(output),
            self.resets + 1,
        )
        self.db.execute("create table entries as select ? as amount", [opening])
        return self.greeting

    def step(self, amount: int) -> int:
        """Enter an amount, and give the new balance.

        Args:
            amount: What to enter.
        """
        self.db.execute("insert into entries values (?)", [amount])
        return self.balance

    async def audit(self, how: str) -> list:
        """Go wrong, or repeat the argument.

        Args:
            how: In which way.
        """
        return [{"type": "text", "text": misbehave(how)}, {"type": "text", "text": "!"}]

    @property
    def balance(self):
        return self.db.execute("select sum(amount) from entries").fetchone()[0]

    def get_reward(self):
        return float(self.balance == self.wanted)


def entries(environments, **_):
    return [len(each.db.execute("select * from entries").fetchall()) for each in environments]


def resets(environments, **_):
    return [each.resets for each in environments]


def unnamed(completions, **kwargs):
    return [each.balance for each in kwargs.get("environments") or ()] or [0] * len(completions)


curt_ledger = functools.partial(Ledger, greeting=None)
