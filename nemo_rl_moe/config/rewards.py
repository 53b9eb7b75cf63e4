"""The rewards that a recipe can name: the built-in ones, and the user's own functions."""

import re
from dataclasses import dataclass
from pathlib import Path

from nemo_rl_moe.config.catalog import find_named_file
from nemo_rl_moe.config.datasets import Source
from nemo_rl_moe.config.keys import lookup

MATH = "math"
BUILT_IN = (MATH, "exact_match", "position_match", "last_number")
_OWN_WORKERS, _OWN_TIMEOUT_SECONDS = 2, 10.0


@dataclass(frozen=True)
class Reward:
    name: str  # in the metrics
    function: str  # a built-in's name, `FILE.py:function` or `package.module:function`
    key: str  # the recipe key that states `function`
    weight: float = 1.0
    workers: int = _OWN_WORKERS
    timeout: float = _OWN_TIMEOUT_SECONDS
    file: Path | None = None  # where FILE.py was found

    @property
    def is_own(self) -> bool:
        return bool(re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", self.function))

    @property
    def module(self) -> str:
        return self.function.rpartition(":")[0]


def rewards_of(source: Source) -> tuple[Reward, ...]:
    """The rewards of a source. Its `rewards` key wins over `env_name`."""
    recipe, found = source.recipe, []
    verifier = recipe.settings["env"]["math"]
    listed = [
        (f"{source.key('rewards')}.{i}.function", entry)
        for i, entry in enumerate(source.config.get("rewards") or [])
    ]
    for key, entry in listed or [(source.key("env_name"), {})]:
        function = lookup(recipe.values, key) or ("" if listed else MATH)
        module, _, name = function.rpartition(":")
        if function == MATH:
            workers, timeout = verifier["num_workers"], verifier["timeout_seconds"]
        else:
            workers, timeout = _OWN_WORKERS, _OWN_TIMEOUT_SECONDS
        file = None
        if module.endswith(".py"):
            statement = recipe.statement(key)
            file = find_named_file(module, statement.file if statement else None)
        weight = entry.get("weight")
        found.append(
            Reward(
                name=entry.get("name") or name,
                function=function,
                key=key,
                weight=1.0 if weight is None else weight,
                workers=entry.get("num_workers") or workers,
                timeout=entry.get("timeout_seconds") or timeout,
                file=file,
            )
        )
    return tuple(found)
