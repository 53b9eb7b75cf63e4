"""Marks, the annotations that say how a key is handled, and the value types that keys share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, with_config

UNSET: Any = ...
CODE_PATTERN = r"(.+\.py|\w+(\.\w+)*):\w+"  # FILE.py:name, or package.module:name


@dataclass(frozen=True, eq=False)
class Honoured:
    """Marks a key that takes effect.

    NeMo RL accepts some values that we do not. `refuses` maps such a value to advice for the user,
    and `replaces` maps it to a supported value that gives the same numbers.
    """

    doc: str
    default: Any = UNSET
    refuses: Mapping[Any, str] = field(default_factory=dict)
    replaces: Mapping[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Backend(Honoured):
    """Marks a key that the apply step `step` writes to the Megatron field of the same name.

    An absent key writes nothing. `backend_default` is what the field then holds in megatron-core
    0.16, which `check` needs without importing it.
    """

    backend_default: Any = None
    is_ours: bool = False  # our MoE modules add the field to Megatron's
    step: str = ""
    takes_none: bool = False
    target_may_lack: bool = False  # `_apply_moe_config` accepts a config that lacks this field


@dataclass(frozen=True, eq=False)
class ModelSection(Honoured):
    """Marks a role's section, which takes the keys of `policy`. See `config/roles.py`."""


@dataclass(frozen=True, eq=False)
class MegatronSection(Honoured):
    """Marks a section that takes the keys of `megatron_cfg`, and is folded onto it."""


@dataclass(frozen=True, eq=False)
class NoEffect:
    """Marks a key that is accepted, and reported as having no effect.

    `loud` makes the report a warning when the key is switched on, as the user would miss something.
    `off` lists the values that count as off, besides 0, false and the like.
    """

    reason: str
    loud: bool = False
    off: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class SwitchedOff(NoEffect):
    """Marks an MoE field whose Megatron code cannot run here.

    `_apply_moe_config` writes it, and the resolved recipe that the ranks get leaves it out.
    """


@dataclass(frozen=True, eq=False)
class Restated(NoEffect):
    """Marks a key of `megatron_cfg` that is repeated in the generation engine's section."""


@dataclass(frozen=True, eq=False)
class Unsupported:
    """Marks a key that is refused when it is switched on.

    A section is switched by its `enabled` key, or else by any value in it.
    """

    advice: str
    off: tuple[Any, ...] = ()


Mark = Honoured | NoEffect | Unsupported

section = with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))
# An open section also accepts keys that it does not list, which have no effect.
open_section = with_config(ConfigDict(extra="allow", strict=True, allow_inf_nan=False))


def _number(value: Any) -> Any:
    """Read a text as a number, since quoted numbers and environment variables arrive as text."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def _whole(value: Any) -> Any:
    """Read a whole float as an integer, since `1e3` and the result of `div` are floats."""
    value = _number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_bool(value: Any) -> Any:
    """Read the strings `true` and `false` as booleans, and leave anything else as it is."""
    if not isinstance(value, str):
        return value
    return {"true": True, "false": False}.get(value.lower(), value)


def _text(value: Any) -> Any:
    """Read an integer as a text, since a folder or a column may be named `2026`."""
    return str(value) if type(value) is int else value


Flag = Annotated[bool, BeforeValidator(as_bool)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Size = Annotated[int, Field(ge=1, le=2**40), BeforeValidator(_whole)]
Real = Annotated[float, BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
PositiveShare = Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)]
Precision = Literal["float32", "bfloat16", "float16"]
Open = dict[str, Any] | None

NO_VISION = NoEffect("vision, video and audio models are not built")
NEEDS_TE = NoEffect("it is a Transformer Engine or Apex kernel, and neither is used")
