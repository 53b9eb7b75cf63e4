"""Parse the RoPE settings of a `config.json`.

Transformers 4 wrote `rope_theta` and `rope_scaling`, and Transformers 5 writes `rope_parameters`.
A file is read as Transformers 5 reads it. An override wins in either spelling, whichever one the
file has.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_rl_moe.errors import InputError, UnsupportedModel

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_MAPPINGS = ("rope_parameters", "rope_scaling")  # the later one wins
ROPE_KEYS = (*_MAPPINGS, "rope_theta", _ORIGINAL, _PARTIAL)
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "proportional": (),
}
_OPTIONAL = {
    "default": (),
    "linear": ("mscale_all_dim",),
    "yarn": ("mscale_all_dim", "mscale", "attention_factor", "beta_fast", "beta_slow"),
    "llama3": ("mscale_all_dim",),
    "proportional": ("factor", _PARTIAL),
}
NO_ROTATION = {"rope_type": "default", "rope_theta": 10000.0, _PARTIAL: 0}


class Rotary(NamedTuple):
    """One of a model's RoPEs: its `rope_parameters`, and how many values of a head it rotates."""

    parameters: Mapping[str, Any]
    width: int


def rope_config(
    file: Mapping[str, Any],
    overrides: Mapping[str, Any],
    defaults: Mapping[str, Any],
    max_positions: int,
) -> dict[str, Any]:
    """Return the RoPE keys in both spellings, so that every library builds the same model."""
    stated = _overridden(_from_file(file, defaults), file, overrides)
    rope = checked_rope(stated, max_positions)
    if rope["rope_type"] == "proportional":
        raise UnsupportedModel("its rotary scaling is proportional, which its family does not have")
    rope |= _partial_rotary_factor(stated, _PARTIAL in defaults)
    outside = _stated(rope, "rope_theta", _PARTIAL)
    scaling = {name: value for name, value in rope.items() if name not in outside} | {
        "type": rope["rope_type"]
    }
    return {
        "rope_parameters": rope,
        **outside,
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def rope_config_by_kind(
    file: Mapping[str, Any],
    overrides: Mapping[str, Any],
    defaults: Mapping[str, Any],
    max_positions: int,
) -> dict[str, Any]:
    """Like `rope_config`, for a family whose `rope_parameters` have a mapping for each kind.

    The kinds are those of `defaults`. An override that names a type replaces that kind's scaling.
    """
    kinds = defaults["rope_parameters"]
    where = f"rope_parameters.{' and rope_parameters.'.join(kinds)}"
    for config in (file, overrides):
        nested = config.get("rope_parameters") or {}
        flat = [*_stated(config, *ROPE_KEYS[1:])]
        if not isinstance(nested, dict) or flat or nested.keys() - kinds.keys():
            stray = flat[0] if flat else "rope_parameters"
            raise UnsupportedModel(f"its {stray} names no kind of layer. State {where}")
    ropes = {}
    for kind in kinds:
        rope = _mapping(file.get("rope_parameters") or kinds, kind)
        changes = _mapping(overrides.get("rope_parameters") or {}, kind)
        rope = (_stated(rope, "rope_theta", _PARTIAL) if "rope_type" in changes else rope) | changes
        ropes[kind] = checked_rope(rope, max_positions)
        if _PARTIAL in rope:
            ropes[kind] |= _partial_rotary_factor(rope, may_be_partial=True)
    return {"rope_parameters": ropes}


def _is_by_kind(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())


def unread_rope_overrides(
    overrides: Mapping[str, Any], rope: Mapping[str, Any], by_kind: Mapping[str, Rotary]
) -> list[str]:
    """Return the RoPE overrides that have no effect with this RoPE type, or with their kind's."""
    if _is_by_kind(nested := overrides.get("rope_parameters", {})):
        return [
            f"rope_parameters.{kind}.{name}"
            for kind, rotary in by_kind.items()
            for name in _mapping(nested, kind)
            if name not in (*rotary.parameters, "type")
        ]
    read = {*rope, "type", _PARTIAL}
    stated = [(f"{key}.{name}", name) for key in _MAPPINGS for name in _mapping(overrides, key)]
    if _ORIGINAL in overrides:
        stated.append((_ORIGINAL, _ORIGINAL))
    return [path for path, name in stated if name not in read]


def _mapping(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"its {key} must be a mapping")
    if _is_by_kind(value):
        raise UnsupportedModel(f"its {key} differ by layer type, which is not built")
    if value.get("truncate", True) is None:
        value = value | {"truncate": False}
    return {name: item for name, item in value.items() if item is not None}


def _stated(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if config.get(key) is not None}


def _from_file(file: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    inner = _mapping(file, "rope_scaling") or _mapping(file, "rope_parameters")
    inner = inner or _mapping(defaults, "rope_parameters")
    return (
        {"rope_theta": 10000.0}
        | _stated(defaults, "rope_theta", _PARTIAL)
        | _stated(file, "rope_theta", _PARTIAL)
        | inner
        | _stated(file, _ORIGINAL)
    )


def _overridden(
    rope: dict[str, Any], file: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Apply the overrides to the file's RoPE keys.

    A mapping that names a type replaces the file's scaling, any other mapping changes only its own
    keys, and null switches scaling off.
    """
    stated = _mapping(overrides, "rope_parameters") | _mapping(overrides, "rope_scaling")
    withdrawn = not stated and any(key in overrides for key in _MAPPINGS)
    if withdrawn or stated.keys() & {"rope_type", "type"}:
        rope = _stated(rope, "rope_theta", _PARTIAL) | _stated(file, _ORIGINAL)
    if "type" in (scaling := _mapping(overrides, "rope_scaling")):
        stated["rope_type"] = scaling.get("rope_type", scaling["type"])
    return rope | _stated(overrides, "rope_theta", _PARTIAL, _ORIGINAL) | stated


def _partial_rotary_factor(rope: Mapping[str, Any], may_be_partial: bool) -> dict[str, float]:
    share = rope.get(_PARTIAL, 1)
    if not may_be_partial:
        if share != 1:
            raise UnsupportedModel(f"it has a {_PARTIAL}, which its family does not have")
        return {}
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise InputError(f"its {_PARTIAL} is {share!r}, and must be above 0 and at most 1")
    return {_PARTIAL: share}


def checked_rope(rope: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """Validate the rotary keys, and keep only those that the type reads."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if not isinstance(kind, str) or kind not in _REQUIRED:
        raise UnsupportedModel(
            f"its rotary scaling is {kind}, and only {', '.join(_REQUIRED)} are built"
        )
    values = {_ORIGINAL: max_positions} | rope
    required = ("rope_theta", *_REQUIRED[kind])
    optional = [name for name in _OPTIONAL[kind] if name in values]
    wrong = [name for name in (*required, *optional) if type(values.get(name)) not in (int, float)]
    if wrong := wrong or [name for name in required if values[name] <= 0]:
        raise InputError(f"its {kind} rotary scaling needs a number above 0 for {', '.join(wrong)}")
    truncate = (
        {"truncate": bool(values["truncate"])} if kind == "yarn" and "truncate" in values else {}
    )
    return {"rope_type": kind} | {name: values[name] for name in (*required, *optional)} | truncate
