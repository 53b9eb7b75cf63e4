"""The messages between the driver and a process that runs user code.

The driver sends a `Setup`, and gets an `Interface` or a `LoadFailure`. It then sends lists of
numbered `Call`s, and gets an `Answer` as soon as each call ends. A number with None in place of a
call cancels that call of an `async def` function.

A template takes no calls. The driver sends it `FORK` and then a socket, on which the new process
sends its id and takes calls. Sending that id to the template kills the process.
"""

import mmap
import os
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
    # It has no annotations. A default is None where it was a placeholder such as 0, or else `...`.
    signature: Signature
    is_async: bool
    is_class: bool = False
    can_fork: bool = False  # it is a class, and its process now serves as a template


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


# A call's number, its outcome, and whether the process ran out of memory.
Answer = tuple[int, Outcome, bool]


class RunningCall:
    """The number of the call whose code an event loop is running, in memory that the driver shares.

    The driver can read it even when the process is stuck or dead.
    """

    NONE = -1

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 8)
        self.cell = memoryview(mmap.mmap(descriptor, 8)).cast("q")
        self.set(self.NONE)

    def get(self) -> int:
        return self.cell[0]

    def set(self, number: int) -> None:
        self.cell[0] = number


FORK = "fork"
DIED = Outcome(None, "error", "its process died")
CLOSE = "close"  # the last call of an instance, which need not have that method
