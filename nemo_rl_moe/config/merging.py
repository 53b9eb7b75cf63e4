"""Merge a recipe's parents, the recipe and the command line, and record each value's source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_moe.config.catalog import display_name, find_recipe, shipped_recipes
from nemo_rl_moe.config.keys import leaves, lookup
from nemo_rl_moe.config.yaml_file import parse_yaml, read_yaml
from nemo_rl_moe.errors import Finding, RecipeError, did_you_mean

COMMAND_LINE = "command line"
MAX_FILES = 64
_REPLACE = "_override_"


@dataclass(frozen=True)
class Statement:
    """One assignment to a key, in a recipe file or on the command line."""

    value: Any
    source: str
    file: Path | None = None
    key: str | None = None  # the key that it assigns to, if that was folded onto another


@dataclass
class Merged:
    """The merged values of one or more recipe files and overrides, with where each was set."""

    tree: DictConfig = field(default_factory=OmegaConf.create)
    # Every assignment to each dotted key, in order. The last one wins.
    statements: dict[str, list[Statement]] = field(default_factory=dict)
    # The sections that are marked `_override_` and not yet merged over anything.
    replacing: set[str] = field(default_factory=set)
    warnings: list[Finding] = field(default_factory=list)

    def absorb(self, later: "Merged", source: str) -> None:
        for section in later.replacing:
            self.tree.pop(section, None)
            self.statements = {
                key: each for key, each in self.statements.items() if key.split(".")[0] != section
            }
        try:
            self.tree.merge_with(later.tree)
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            key = str(getattr(error, "full_key", None) or "")
            source = later.statements[key][-1].source if key in later.statements else source
            raise RecipeError.at(
                source,
                f"{key or 'A section'} is a list in one place and a mapping in another, so they "
                f"cannot be merged. Put `{_REPLACE}: true` in its top-level section to replace "
                "the inherited one.",
                key,
            ) from None
        for key, statements in later.statements.items():
            earlier = self.statements.setdefault(key, [])
            # `???` never replaces a value.
            earlier += [each for each in statements if each.value != "???" or not earlier]
        self.warnings += [warning for warning in later.warnings if warning not in self.warnings]


def merge_recipe(name: str | os.PathLike[str], overrides: Sequence[str]) -> Merged:
    name = os.fspath(name)
    path = find_recipe(name, Path.cwd())
    if path is None:
        hint = (
            did_you_mean(name, shipped_recipes())
            or " `nemo-rl-moe recipes` lists the shipped ones."
        )
        raise RecipeError.at("", f"{name} is neither a recipe file nor a shipped recipe.{hint}")
    merged = _with_parents(path, (), [])
    for override in overrides:
        _apply_override(merged, override)
    return merged


def _with_parents(path: Path, children: tuple[Path, ...], opened: list[Path]) -> Merged:
    name = display_name(path)
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise RecipeError.at(
            name, f"The recipe inherits from more than the limit of {MAX_FILES} files.", "defaults"
        )
    document = read_yaml(path, name)
    if not isinstance(document.value, dict):
        raise RecipeError.at(
            name, "A recipe is a YAML mapping, such as `defaults: quickstart`; this file is not."
        )
    source = f"{name}:{document.lines.get('defaults', 1)}"
    parents = document.value.pop("defaults", None) or []
    own = _layer(
        document.value, {key: f"{name}:{line}" for key, line in document.lines.items()}, path
    )
    if not parents:
        return own
    merged, lineage = Merged(), (*children, path.resolve())
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise RecipeError.at(
                source, "defaults takes a file or recipe name, or a list of them.", "defaults"
            )
        found = find_recipe(parent, path.parent)
        if found is None:
            hint = did_you_mean(
                parent, [*shipped_recipes(), *(p.name for p in path.parent.glob("*.yaml"))]
            )
            message = (
                f"The parent {parent} is not found from this file's folder, "
                f"nor among the shipped recipes.{hint}"
            )
            raise RecipeError.at(source, message, "defaults")
        if found.resolve() in lineage:
            cycle = " -> ".join(p.name for p in (*lineage, found))
            raise RecipeError.at(
                source, f"The parents form a cycle: {cycle}. Remove one link.", "defaults"
            )
        merged.absorb(_with_parents(found, lineage, opened), source)
    merged.absorb(own, name)
    return merged


def _layer(values: dict[str, Any], sources: dict[str, str], file: Path | None) -> Merged:
    layer = Merged()
    for key in [key for key, _ in leaves(values) if key.rpartition(".")[2] == _REPLACE]:
        section = key.rpartition(".")[0]
        switched_on = (lookup(values, section, {}) if section else values).pop(_REPLACE, None)
        if switched_on and section and "." not in section:
            layer.replacing.add(section)
        elif switched_on:
            message = (
                f"{key} does nothing, as in NeMo RL: it only works in a top-level section. "
                "This one is merged."
            )
            layer.warnings.append(Finding("warning", key, message, sources[key]))
    layer.statements = {
        key: [Statement(lookup(values, key), source, file)] for key, source in sources.items()
    }
    try:
        layer.tree = OmegaConf.create(values)
    except (OmegaConfBaseException, RecursionError) as error:
        key = re.sub(r"\[(\d+)\]", r".\1", str(getattr(error, "full_key", None) or ""))
        message = (
            f"{key or 'A value'} holds a malformed or too deeply nested `${{...}}`. "
            "Write `\\${` for plain text."
        )
        raise RecipeError.at(
            sources.get(key, display_name(file) if file else COMMAND_LINE), message, key
        ) from None
    return layer


def parse_override(override: str) -> tuple[str, Any]:
    """Split a `KEY=VALUE` override into its dotted key and its parsed value."""
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+){0,19}", key):
        message = (
            f"The override `{key}` is not KEY=VALUE. "
            "Write it like grpo.max_num_steps=10, without spaces."
        )
        raise RecipeError.at(COMMAND_LINE, message, key)
    if key == "defaults":
        raise RecipeError.at(COMMAND_LINE, "defaults can only be stated in a recipe file.", key)
    return key, _override_value(key, text.strip())


def _apply_override(merged: Merged, override: str) -> None:
    key, value = parse_override(override)
    parts = key.split(".")
    # `data.train.0.split=x` changes one item: restate the whole list, since lists replace.
    at = next((i for i, part in enumerate(parts) if part.isdigit()), None)
    if at is not None:
        items = lookup(OmegaConf.to_container(merged.tree), ".".join(parts[:at]))
        if isinstance(items, list) and int(parts[at]) < len(items):
            changed = OmegaConf.create(items)
            OmegaConf.update(changed, ".".join(parts[at:]), value)
            parts, value = parts[:at], OmegaConf.to_container(changed)
    if isinstance(value, list):  # replaces a mapping too, which a merge would refuse
        merged.absorb(_layer(_nested(parts, None), {}, None), COMMAND_LINE)
    values = _nested(parts, value)
    keys = [".".join(parts), *(path for path, _ in leaves(values))]
    merged.absorb(_layer(values, dict.fromkeys(keys, COMMAND_LINE), None), COMMAND_LINE)


def _nested(parts: list[str], value: Any) -> dict[str, Any]:
    return {parts[0]: _nested(parts[1:], value) if parts[1:] else value}


def _override_value(key: str, text: str) -> Any:
    """Read a number, switch, null, quoted text, list or mapping as YAML, and the rest as text."""
    if not text:
        raise RecipeError.at(
            COMMAND_LINE, f"{key}= has no value. To withdraw the key, write {key}=null.", key
        )
    structured = text[0] in "[{'\""
    if not structured and not re.fullmatch(r"[\w.+~-]*[\w~]", text):
        return text
    try:
        return parse_yaml(text, COMMAND_LINE).value
    except RecipeError as error:
        raise RecipeError.at(COMMAND_LINE, f"{key}: {error.findings[0].message}", key) from None
