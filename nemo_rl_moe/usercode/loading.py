"""Load `FILE.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class InvalidUserCode(TypeError):
    """User code loaded, but does not fit its role. The message is half a sentence about it."""


@dataclass(frozen=True)
class UserCode:
    """A user's function or class, in a form that can be sent to another process.

    It holds the file's bytes, so every process runs the code that the run began with.
    """

    module: str  # or a file's path
    name: str
    source: bytes | None = None

    @classmethod
    def read(cls, module: str | Path, name: str) -> "UserCode":
        """Refer to `name` in a module, or in a file that is read now. Raises OSError."""
        if isinstance(module, Path):
            return cls(str(module.absolute()), name, module.read_bytes())
        return cls(module, name)

    def load(self) -> Any:
        if self.source is None:
            module = importlib.import_module(self.module)
        else:
            module = _executed(self.module, self.source)
        if not callable(found := getattr(module, self.name, None)):
            known = [
                name
                for name, value in vars(module).items()
                if (inspect.isfunction(value) or inspect.isclass(value)) and name[0] != "_"
            ]
            raise InvalidUserCode(
                f"it has no {self.name}, only {', '.join(known) or 'other things'}"
            )
        return found


@functools.cache
def _executed(path: str, source: bytes) -> ModuleType:
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.insert(0, folder)  # it may import its neighbours
    spec: Any = importlib.util.spec_from_file_location(f"user_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


def quoted(value: Any) -> str:
    """Return a short repr for a message. It is cut between words, so that no secret is split."""
    text = repr(value)
    return text if len(text) <= 80 else re.sub(r"[^\s'\"]*$", "...", text[:80], count=1)


def _ungrouped(error: BaseException) -> list[BaseException]:
    """The error and, if it is a group such as a TaskGroup raises, the way to its first member."""
    if isinstance(error, BaseExceptionGroup):
        return [error, *_ungrouped(error.exceptions[0])]
    return [error]


def summary(error: BaseException) -> str:
    error = _ungrouped(error)[-1]
    return str(error) if isinstance(error, InvalidUserCode) else f"{type(error).__name__}: {error}"


def causes_of(error: BaseException) -> str:
    """Summarise the errors that `error` was raised `from`, one on each line."""
    causes: dict[int, str] = {}
    while (cause := _ungrouped(error)[-1].__cause__) is not None and id(cause) not in causes:
        causes[id(cause)], error = summary(cause), cause
    return "\n".join(causes.values())


def place_of(error: BaseException) -> str:
    """Return ` (file:line)` for the error's innermost frame outside importlib and this package.

    That is a library's frame only if all of them are.
    """
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = [
        frame
        for each in _ungrouped(error)
        for frame in traceback.extract_tb(each.__traceback__)
        if not frame.filename.startswith((ours, "<"))
    ]
    theirs = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return f" ({theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""


def describe(error: BaseException) -> str:
    return summary(error) + place_of(error)
