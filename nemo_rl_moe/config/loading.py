"""Load a recipe with its overrides, and keep the file and line of each value."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.catalog import find_named_file
from nemo_rl_moe.config.dtensor import fold_dtensor
from nemo_rl_moe.config.folding import Folding, respell, respell_sizes
from nemo_rl_moe.config.inactive import algorithm_of, inactive_keys, without_inactive
from nemo_rl_moe.config.interpolation import resolve
from nemo_rl_moe.config.keys import lookup, with_defaults
from nemo_rl_moe.config.limits import exceeded_limits
from nemo_rl_moe.config.merging import Statement, merge_recipe
from nemo_rl_moe.config.other_engines import fold_other_engine
from nemo_rl_moe.config.puzzle import fold_sliding_puzzle
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.config.secrets import register_environment
from nemo_rl_moe.config.twins import fold_twins
from nemo_rl_moe.config.validation import validate
from nemo_rl_moe.errors import Finding, Level, RecipeError
from nemo_rl_moe.redaction import scrub

_FOLDS = (fold_dtensor, fold_other_engine, fold_sliding_puzzle, fold_twins)


@dataclass
class LoadedRecipe:
    """A merged, interpolated and validated recipe, with each value's origin and the findings."""

    name: str
    overrides: tuple[str, ...]
    stated: Recipe  # what is stated and valid
    values: Recipe  # the same, with NeMo RL's other names for a setting folded onto ours
    shown: dict[str, Any]  # what is stated, with secrets masked
    secrets: dict[str, Any]
    statements: dict[str, list[Statement]]
    aliases: dict[str, str]  # the keys that this recipe can only change under another name
    findings: list[Finding]
    unsupplied: frozenset[str]  # keys that wait for a value: `???`, or an unset variable

    @cached_property
    def settings(self) -> Recipe:
        """The values that a run uses: the stated ones less the inactive keys, plus defaults."""
        return with_defaults(cast(Recipe, without_inactive(self.values)))

    @cached_property
    def algorithm(self) -> AlgorithmConfig:
        return algorithm_of(self.shown).of(self.settings)

    def for_command(self, command: str) -> "LoadedRecipe":
        """Return this recipe, if it suits `sft` or a command that needs to sample."""
        section = self.algorithm.section
        if command == "sft" and section != "sft":
            message = f"{self.name} has no `sft` section. Add one, or run it with `train`."
            raise RecipeError([self.finding("unsupported", "sft", message)])
        if command != "sft" and not self.algorithm.generates:
            model = "env.reward_model" if self.algorithm.scalar_head else "policy"
            message = (
                f"`{command}` scores sampled completions, and the `{section}` section of "
                f"{self.name} samples none. Train it, and name its checkpoint as a GRPO recipe's "
                f"{model}.model_name."
            )
            raise RecipeError([self.finding("unsupported", section, message)])
        return self

    def with_overrides(self, overrides: Sequence[str]) -> "LoadedRecipe":
        """Load the recipe again with more overrides, whose keys may have our names."""
        return read_recipe(self.name, (*self.overrides, *map(self._spell_override, overrides)))

    def spell(self, text: str) -> str:
        """Give each dotted key in `text` the name under which this recipe can change it."""
        return respell(text, self.aliases)

    def _spell_override(self, override: str) -> str:
        key, equals, value = override.partition("=")
        return self.spell(key) + equals + value

    def statement(self, key: str) -> Statement | None:
        """Find the statement that sets `key`. A list item without its own line gets the list's."""
        if history := self.statements.get(key):
            return history[-1]
        inside = [each[-1] for name, each in self.statements.items() if name.startswith(f"{key}.")]
        if inside:
            return inside[-1]  # a section that only the command line made
        parent = key.rpartition(".")[0]
        return self.statement(parent) if any(part.isdigit() for part in key.split(".")) else None

    def stated_key(self, key: str) -> str:
        """The key that the recipe states for `key`, which differs where that was folded."""
        statement = self.statements.get(key, [None])[-1]
        return (statement and statement.key) or self.spell(key)

    def source(self, key: str) -> str:
        statement = self.statement(key)
        return statement.source if statement else ""

    def finding(self, level: Level, key: str, message: str) -> Finding:
        own = self.spell(key)
        message = respell_sizes(self.spell(self.redact(message)), own, self.aliases)
        return Finding(level, own, message, self.source(key))

    def holds_a_secret(self, key: str) -> bool:
        """Whether the key's value, a part of it, or a section around it is a secret.

        A secret is a credential, or a value from the environment.
        """
        return any(
            f"{key}.".startswith(f"{secret}.") or secret.startswith(f"{key}.")
            for secret in self.secrets
        )

    def redact(self, text: str) -> str:
        """Replace each secret that `text` quotes by its `${...}` reference."""
        for key, value in self.secrets.items():
            if isinstance(value, str) and len(value) > 3:
                # A message may quote only the first 80 characters of a value.
                text = text.replace(value[:80], str(lookup(self.shown, key)))
                text = text.replace(value[80:] or "\0", "")
        return scrub(text)

    def find_file(self, key: str) -> Path | None:
        statement = self.statement(key)
        return find_named_file(lookup(self.values, key), statement.file if statement else None)


def read_recipe(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> LoadedRecipe:
    """Load a recipe leniently. Only an unreadable file raises; other faults become `findings`."""
    merged = merge_recipe(name, overrides)
    resolved = resolve(merged.tree)
    register_environment()
    problems = resolved.missing | resolved.broken
    values, invalid = validate(resolved.values, problems)
    folding, inactive = Folding(values, merged.statements), inactive_keys(values)
    for fold in _FOLDS:
        fold(folding, inactive)
    recipe = LoadedRecipe(
        os.fspath(name),
        tuple(overrides),
        cast(Recipe, values),
        cast(Recipe, folding.values),
        resolved.shown,
        resolved.secrets,
        folding.statements,
        folding.aliases,
        merged.warnings,
        frozenset(resolved.missing.keys() - invalid.keys()),
    )
    recipe.findings += [replace(f, message=recipe.redact(f.message)) for f in folding.findings]
    as_stated = replace(recipe, statements=merged.statements, aliases={})
    recipe.findings += [
        as_stated.finding("error", key, message) for key, message in (problems | invalid).items()
    ]
    recipe.findings += [
        recipe.finding("error", key, message)
        for key, message in exceeded_limits(recipe.settings, algorithm_of(recipe.shown))
    ]
    return recipe


def load_recipe(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Load a shipped recipe or a file, as nested dicts of the stated keys.

    Its parents and the `KEY=VALUE` overrides are merged in. Raises RecipeError for an unknown key,
    a wrong type or a missing value. It does not check that the recipe can run; `check` does.
    """
    recipe = read_recipe(name, overrides)
    if errors := [finding for finding in recipe.findings if finding.blocks]:
        raise RecipeError(errors)
    return recipe.stated
