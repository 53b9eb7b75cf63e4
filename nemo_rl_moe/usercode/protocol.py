"""The messages between the driver and a process that runs user code.

The driver sends a `Setup`, and gets an `Interface` or a `LoadFailure`. It then sends lists of
numbered `Call`s, and gets an `Answer` as soon as each call ends. A number with None in place of a
call cancels that call of an `async def` function.

A fork server takes no calls. The driver sends it `FORK` and then a socket, on which the new process
sends its id and takes calls. Sending that id to the fork server kills the process.
"""

import math
import mmap
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any, Literal, NamedTuple

from nemo_rl_moe.usercode.loading import UserCode


@dataclass(frozen=True)
class Setup:
    """The first message to a process: which code to load, and how to call it."""

    code: UserCode
    timeout: float = 0.0  # seconds for one call
    options: Mapping[str, Any] = field(default_factory=dict)  # for a class's constructor
    inspection: Callable[[Any], object] | None = None  # raises if the code does not fit its role
    # If given, `code` is a factory or a class. Each process calls it once with these keywords,
    # and then uses what it returns in place of `code`.
    factory_kwargs: Mapping[str, Any] | None = None
    adapter: Callable[[Any], Any] | None = None  # wraps the code, once that has been inspected
    environment: Mapping[str, str] = field(default_factory=dict)  # added to the driver's variables


@dataclass(frozen=True)
class Interface:
    """What a process reports about the code that it has loaded."""

    # Annotations are dropped. A placeholder default such as 0 becomes None, and any other `...`.
    signature: Signature
    is_async: bool
    is_class: bool = False
    can_fork: bool = False  # it is a class, and its process is now a fork server
    inspected: Any = None  # what `Setup.inspection` returned


@dataclass(frozen=True)
class LoadFailure:
    """Why a process could not load its code."""

    reason: str
    is_certain: bool = False  # it would fail on any machine


class Call(NamedTuple):
    """A request to call the user's code.

    `convert` turns the result into plain values in the subprocess, so that none of the user's
    objects reach the driver.
    """

    convert: Callable[[Any], Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    method: str | None = None  # a method of instance number `instance`, built on its first call
    instance: int = 0
    may_raise: bool = False  # an exception is an ordinary answer, and leaves the instance sound


class Outcome(NamedTuple):
    """A call's converted result, or its timeout or error."""

    value: Any = None
    failure: Literal["timeout", "error"] | None = None
    summary: str = ""
    place: str = ""  # the file and line in the user's code
    causes: str = ""  # the errors that it was raised from, which may hold secrets and are not shown

    @classmethod
    def timed_out(cls, seconds: float) -> "Outcome":
        return cls(None, "timeout", f"no answer in {seconds:g} s")

    @property
    def detail(self) -> str:
        return self.summary + self.place


# A call's number, its outcome, and whether the process ran out of memory.
Answer = tuple[int, Outcome, bool]


# For a call that waits on the driver, as an agent does for the model: how long it has not waited.
# Only that time counts against its timeout.
IdleSeconds = Callable[[], float]


def never_waits() -> float:
    return math.inf


class RunningCall:
    """A shared-memory cell with the number of the call that an event loop is now running.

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
INTERRUPTED = Outcome(None, "error", "its process failed, perhaps through another call")
CLOSE = "close"  # the last method called on an instance, if it has one
