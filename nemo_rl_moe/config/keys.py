"""Look up the schema's keys, fill in their defaults, and walk nested values by dotted key."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Literal, cast, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from nemo_rl_moe.config.schema.marks import (
    UNSET,
    Honoured,
    Mark,
    MegatronSection,
    ModelSection,
    Restated,
)
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.config.schema.policy import EngineConfig, PolicyConfig
from nemo_rl_moe.config.schema.run import Recipe

_RESTATED = Restated("generation runs on the policy's own model, as policy.megatron_cfg builds it")


@dataclass(frozen=True)
class Key:
    """A key of the schema: its type, its mark, and the keys inside it if it is a section."""

    annotation: Any
    mark: Mark | None  # None for a plain section
    children: Mapping[str, "Key"]

    @property
    def nullable(self) -> bool:
        return type(None) in get_args(self.annotation)

    @property
    def is_open(self) -> bool:
        """Whether it is a section that also takes keys that it does not list."""
        return getattr(self.annotation, "__pydantic_config__", {}).get("extra") == "allow"

    @property
    def own_children(self) -> Mapping[str, "Key"]:
        """The keys inside it, without those that it has from `policy` or from `megatron_cfg`."""
        if isinstance(self.mark, MegatronSection):
            return {}
        if not isinstance(self.mark, ModelSection):
            return self.children
        return {n: key for n, key in self.children.items() if n not in keys_of(PolicyConfig)}

    @property
    def default(self) -> Any:
        return self.mark.default if isinstance(self.mark, Honoured) else UNSET

    @property
    def choices(self) -> list[Any]:
        """The supported values of a key whose type is a `Literal`."""
        excluded = []
        if isinstance(self.mark, Honoured):
            excluded = [*self.mark.refuses, *self.mark.replaces]
        return [choice for choice in _literals(self.annotation) if choice not in excluded]


def _literals(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for argument in get_args(annotation):
            yield from _literals(argument)


@cache
def keys_of(section: type = Recipe) -> Mapping[str, Key]:
    keys = {}
    for name, hint in get_type_hints(section, include_extras=True).items():
        mark, annotation = None, hint
        if get_origin(hint) is Annotated:
            base, *constraints, mark = get_args(hint)
            annotation = Annotated[base, *constraints] if constraints else base
        options = (annotation, *get_args(annotation))
        inner = [
            kind for option in options for kind in (option, *get_args(option)) if is_typeddict(kind)
        ]
        keys[name] = Key(annotation, mark, keys_of(inner[0]) if inner else {})
        if section is EngineConfig and name in keys_of(MegatronConfig):
            keys[name] = replace(keys[name], mark=_RESTATED)
    return keys


def key_at(path: str) -> Key | None:
    """Find the schema's key for a dotted name. List indices in the name are skipped."""
    key, keys = None, keys_of()
    for name in path.split("."):
        if not name.isdigit():
            if (key := keys.get(name)) is None:
                return None
            keys = key.children
    return key


def all_keys(keys: Mapping[str, Key] | None = None, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield every key with its dotted name, sections first, but none that repeats the policy's."""
    for name, key in (keys_of() if keys is None else keys).items():
        if not isinstance(key.mark, Restated):
            yield prefix + name, key
            yield from all_keys(key.own_children, f"{prefix}{name}.")


@cache
def model_sections() -> list[str]:
    """The dotted keys of the roles' sections, which have the form of `policy`."""
    return [path for path, key in all_keys() if isinstance(key.mark, ModelSection)]


def with_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe with the schema's defaults filled in.

    Keys that map to Megatron fields have no default here, so they stay absent. A null counts as
    absent unless the key's type allows None.
    """
    return cast(Recipe, _filled(recipe, keys_of()))


def _filled(stated: Mapping[str, Any], keys: Mapping[str, Key]) -> dict[str, Any]:
    filled: dict[str, Any] = {}
    for name, key in keys.items():
        value = stated.get(name)
        if key.mark is None:
            filled[name] = _filled(value or {}, key.children)
        elif value is not None or (name in stated and key.nullable):
            filled[name] = copy.deepcopy(value)
        elif key.default is not UNSET:
            filled[name] = copy.copy(key.default)
    return filled


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and value of each leaf in nested mappings. A list is one leaf."""
    if isinstance(value, Mapping) and (value or not path):
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else str(name))
    else:
        yield path, value


def lookup(tree: Any, path: str, default: Any = None) -> Any:
    for name in path.split("."):
        if isinstance(tree, list) and name.isdigit() and int(name) < len(tree):
            tree = tree[int(name)]
        elif isinstance(tree, Mapping) and name in tree:
            tree = tree[name]
        else:
            return default
    return tree
