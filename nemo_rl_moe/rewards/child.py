"""A scoring process: `python -m nemo_rl_moe.rewards.child SOCKET PARENT_PID SOURCE TARGET`.

TARGET is `package.module:function` or `FILE.py:function`, and SOURCE is an open copy of FILE.py.
The first message of the process is None, or why it cannot start. It then answers each list of
argument tuples with a list that holds a number, or an error's text, for each.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import resource
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from nemo_rl_moe.rewards.supervisor import fork_under_supervision

_MEMORY_BYTES = 4 << 30


def _load(target: str, source: int) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    if place.endswith(".py"):
        sys.path.insert(0, os.path.dirname(place))  # it may import its neighbours
        spec: Any = importlib.util.spec_from_file_location("user_rewards", place)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(os.pread(source, os.fstat(source).st_size, 0), place, "exec"), vars(module))
    else:
        module = importlib.import_module(place)
    if not callable(function := getattr(module, name, None)):
        known = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and key[0] != "_"
        ]
        raise LookupError(f"it has no function {name}, only {', '.join(known) or 'other things'}")
    if not place.startswith("nemo_rl_moe."):
        try:
            inspect.signature(function).bind("prompt", "completion", {})
        except TypeError:
            raise TypeError(f"{name} must take (prompt, completion, row)") from None
    return function


def _describe(error: BaseException) -> str:
    """The error, with its innermost line that is neither the import machinery's nor ours."""
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if f.filename != __file__ and f.filename[0] != "<"
    ]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float | str:
    try:
        value = function(*arguments)
        if not hasattr(value, "__float__"):
            return f"it returned {value!r:.80}, which is not a number"
        return float(value)
    except Exception as error:
        return _describe(error)


def serve(connection: Connection, target: str, source: int) -> None:
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        function = _load(target, source)
    except Exception as error:
        connection.send(_describe(error))
        return
    connection.send(None)
    with contextlib.suppress(EOFError):
        while True:
            connection.send([_answer(function, arguments) for arguments in connection.recv()])


if __name__ == "__main__":
    socket, parent, source = map(int, sys.argv[1:4])
    fork_under_supervision(parent, socket)
    os.set_inheritable(socket, False)
    serve(Connection(socket), sys.argv[4], source)
