"""The messages between the driver and a process that runs user code.

The driver sends a `Setup`, and gets an `Interface` or a `LoadFailure`. It then sends lists of
numbered `Call`s, and gets each call's number and `Outcome` as soon as that call ends.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any, Literal, NamedTuple

from nemo_rl_moe.usercode.loading import UserCode


@dataclass(frozen=True)
class Setup:
    code: UserCode
    timeout: float = 0.0  # of a call
    options: Mapping[str, Any] = field(default_factory=dict)  # for a class's constructor
    inspection: Callable[[Any], object] | None = None  # raises where the code will not do
    # If given, `code` is a factory or a class. Each process calls it once with these keywords,
    # and then uses what it returns in place of `code`.
    factory_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Interface:
    signature: Signature  # without annotations, and with None for each default
    is_async: bool
    is_class: bool = False


@dataclass(frozen=True)
class LoadFailure:
    reason: str
    is_certain: bool = False  # it would fail on any machine


class Call(NamedTuple):
    """`convert` runs beside the user's code, so that none of its objects reach the driver."""

    convert: Callable[[Any], Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    method: str | None = None  # of the instance `instance`, which its first call constructs
    instance: int = 0


class Outcome(NamedTuple):
    value: Any = None
    failure: Literal["timeout", "error"] | None = None
    summary: str = ""
    place: str = ""  # in the user's code

    @classmethod
    def timed_out(cls, seconds: float) -> "Outcome":
        return cls(None, "timeout", f"no answer in {seconds:g} s")

    @property
    def detail(self) -> str:
        return self.summary + self.place


DIED = Outcome(None, "error", "its process died")
CLOSE = "close"  # the last call of an instance, which need not have that method
