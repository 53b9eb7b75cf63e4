"""The user's own files that a run reads, which a container must be given."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

import yaml

from nemo_rl_moe.config.catalog import SHIPPED, find_named_file, find_recipe
from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.roles import roles_of
from nemo_rl_moe.spec.resolved import MODEL_KEY

_MAY_NAME_A_FILE = re.compile(r"policy\.model_name|.*(\.tokenizer\.name|_file|_template)")
_IN_A_MODULE = re.compile(r"(\w+)(\.\w+)*:\w+")


@dataclass(frozen=True)
class Input:
    path: Path  # of a file or a folder, and absolute
    name: str  # as the user wrote it
    place: str  # where they wrote it, for messages


def named_files(recipe: LoadedRecipe) -> list[Input]:
    found = (Input(Path(os.path.abspath(path)), name, at) for path, name, at in _files(recipe))
    return [each for each in dict.fromkeys(found) if not each.path.is_relative_to(SHIPPED)]


def named_modules(recipe: LoadedRecipe) -> list[Path]:
    """The files and packages directly on PYTHONPATH that hold the recipe's `module:name`s."""
    entries = [
        os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(":") if each
    ]
    names = {
        found[1] for _, text in _texts(recipe.values) if (found := _IN_A_MODULE.fullmatch(text))
    }
    specs = (PathFinder.find_spec(name, entries) for name in sorted(names - {"nemo_rl_moe"}))
    return [
        Path(path)
        for spec in filter(None, specs)
        for path in spec.submodule_search_locations or [str(spec.origin)]
    ]


def _files(recipe: LoadedRecipe) -> Iterator[tuple[Path, str, str]]:
    yield from _with_parents(recipe.name, Path.cwd(), "The recipe")
    for source in sources(recipe, "train") + sources(recipe, "validation"):
        for path in source.local_paths():
            yield path, str(source.config["data_path"]), source.key("data_path")
    of_roles = [role.own_key(MODEL_KEY) for role in roles_of(recipe)]
    for key, value in _texts(recipe.values):
        code = value.rpartition(":")[0]
        may_name_a_file = key in of_roles or _MAY_NAME_A_FILE.fullmatch(key)
        name = code if code.endswith(".py") else may_name_a_file and value
        statement = recipe.statement(key)
        if name and (found := find_named_file(name, statement.file if statement else None)):
            yield found, name, key


def _with_parents(name: str, folder: Path, place: str) -> Iterator[tuple[Path, str, str]]:
    """Yield a recipe's file and those of its parents. Loading has already refused a cycle."""
    if not (path := find_recipe(name, folder)) or not path.is_file():
        return
    yield path, name, place
    with contextlib.suppress(yaml.YAMLError):
        for key, parent in _texts(yaml.load(path.read_bytes(), yaml.BaseLoader)):
            if key.partition(".")[0] == "defaults":
                yield from _with_parents(parent, path.parent, f"`defaults` of {name}")


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text in nested mappings and lists, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}" if key else str(name))
