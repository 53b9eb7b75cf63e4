"""Fold the keys that have two names onto the one name that the rest of the package reads.

NeMo RL often has two keys for one setting, and a section for each of its backends. They are folded
once, as a recipe is loaded. A folded value keeps the statement that it came from, so `explain` and
the messages name the key that the user wrote. A run saves the stated recipe, not the folded one.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.merging import Statement
from nemo_rl_moe.errors import Finding, Level

_DOTTED_KEY = re.compile(r"(?<![\w.])\w+(\.\w+)+")


class Folding:
    """A copy of a recipe's valid values, which the folding steps change."""

    def __init__(self, stated: Mapping[str, Any], statements: dict[str, list[Statement]]) -> None:
        self.values: dict[str, Any] = copy.deepcopy(dict(stated))
        self.statements = dict(statements)
        # Our keys and sections that this recipe can only change under another name, with that name.
        self.aliases: dict[str, str] = {}
        self.findings: list[Finding] = []

    def get(self, key: str, default: Any = None) -> Any:
        return lookup(self.values, key, default)

    def put(self, key: str, value: Any, origin: str) -> None:
        """Set `key` to a value that comes from the key `origin`, or from its default."""
        history = self._history(origin) if self.get(origin, ...) is not ... else []
        if value != self.get(origin):
            history = history[-1:]  # the values that `origin` overrode are of another kind
        *sections, name = key.split(".")
        tree = self.values
        for section in sections:
            tree[section] = tree.get(section) or {}
            tree = tree[section]
        tree[name] = copy.deepcopy(value)
        for inner in self._stated_inside(key):
            del self.statements[inner]
        if history:
            self.statements[key] = [replace(each, key=each.key or origin) for each in history]

    def fill(self, key: str, value: Any, origin: str) -> None:
        """Like `put`, but a value that `key` already has wins. A `value` of None sets nothing."""
        if value is not None and self.get(key) is None:
            self.put(key, value, origin)

    def move(self, section: str, origin: str) -> None:
        """Replace a whole section by the section `origin`, which becomes its alias."""
        self.statements.pop(section, None)
        self.put(section, self.get(origin) or {}, origin)
        for key in self._stated_inside(origin):
            moved = section + key.removeprefix(origin)
            self.statements[moved] = [replace(each, key=key) for each in self.statements[key]]
        self.aliases[section] = origin
        self.drop(origin)

    def drop(self, key: str) -> None:
        section, _, name = key.rpartition(".")
        self.get(section).pop(name, None)

    def report(self, level: Level, key: str, message: str) -> None:
        self.findings.append(Finding(level, key, message, self._history(key)[-1].source))

    def _history(self, key: str) -> list[Statement]:
        """The statements of `key`, or of the nearest list or section that supplied it."""
        if key in self.statements:
            return self.statements[key]
        if inside := self._stated_inside(key):  # a section that only the command line made
            return self.statements[inside[-1]][-1:]
        return self._history(key.rpartition(".")[0])

    def _stated_inside(self, section: str) -> list[str]:
        return [key for key in self.statements if key.startswith(f"{section}.")]


def respell_sizes(text: str, key: str, aliases: Mapping[str, str]) -> str:
    """In a message on `key`, also rename the parallel sizes beside it, which advice abbreviates."""
    for ours, theirs in aliases.items():
        section, _, name = theirs.rpartition(".")
        if ours.endswith("_parallel_size") and key.startswith(f"{section}."):
            text = re.sub(rf"(?<![\w.]){ours.rpartition('.')[2]}\b", name, text)
    return text


def respell(text: str, aliases: Mapping[str, str]) -> str:
    """Replace each dotted key in `text` that has an alias, or that lies in a section with one."""

    def alias_of(match: re.Match[str]) -> str:
        key = match[0]
        while key and key not in aliases:
            key = key.rpartition(".")[0]
        return aliases[key] + match[0].removeprefix(key) if key else match[0]

    return _DOTTED_KEY.sub(alias_of, text) if aliases else text
