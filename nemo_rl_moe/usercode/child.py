"""The subprocess that runs user code: `python -m nemo_rl_moe.usercode.child SOCKET SHARED PID`.

It loads the code and answers calls: one at a time, on an event loop, or in a fork per instance.
SOCKET and SHARED are file descriptors, and PID is the driver's.
"""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from nemo_rl_moe.usercode.containment import ForkGuard, limit_memory, private_connection
from nemo_rl_moe.usercode.fork_server import fork_on_request, unshareable_resources
from nemo_rl_moe.usercode.loading import InvalidUserCode, describe
from nemo_rl_moe.usercode.protocol import Interface, LoadFailure, RunningCall, Setup
from nemo_rl_moe.usercode.serving import OverlappingServer, serve_serially
from nemo_rl_moe.usercode.supervisor import fork_under_supervision


def _interface(target: Any) -> Interface:
    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty:
            is_plain = default is None or type(default) in (bool, int, str, tuple, list)
            default = None if is_plain and not default else ...
        return inspect.Parameter(parameter.name, parameter.kind, default=default)

    signature = inspect.Signature(list(map(bare, inspect.signature(target).parameters.values())))
    return Interface(signature, _is_async(target), inspect.isclass(target))


def _is_async(target: Any) -> bool:
    if isinstance(target, functools.partial):
        return _is_async(target.func)
    callables = (target, inspect.unwrap(target), type(target).__call__)
    return any(map(inspect.iscoroutinefunction, callables))


def _built(factory: Any, kwargs: Mapping[str, Any]) -> Any:
    """Call a factory or a class with the recipe's `kwargs`, and return the function it makes."""
    signature = inspect.signature(factory)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        takes, given = ", ".join(signature.parameters), ", ".join(kwargs)
        raise InvalidUserCode(
            f"it takes ({takes}), and `kwargs` gives ({given}): {error}"
        ) from None
    target = factory(**kwargs)
    if not callable(target):
        raise InvalidUserCode(
            "with `kwargs` it must return a function or an object that has __call__, and it "
            f"returned a value of type {type(target).__name__}"
        )
    return target


def _load(setup: Setup) -> tuple[Any, Interface | LoadFailure]:
    is_certain, context = False, ""
    try:
        with ForkGuard():
            target = setup.code.load()
            if setup.factory_kwargs is not None:
                context = "called with `kwargs`, it raised "
                target = _built(target, setup.factory_kwargs)
        is_certain, context = True, ""
        interface = _interface(target)
        is_certain = False  # an inspection may run the user's code, which may need a server
        if setup.inspection:
            interface = replace(interface, inspected=setup.inspection(target))
        if setup.adapter:
            target = setup.adapter(target)
            interface = _interface(target)
    except Exception as error:
        is_certain |= isinstance(error, SyntaxError | InvalidUserCode)
        reason = str(error) if isinstance(error, InvalidUserCode) else context + describe(error)
        return None, LoadFailure(reason, is_certain)
    return target, interface


def serve(connection: Connection, running: RunningCall) -> None:
    setup: Setup = connection.recv()
    resources_before = unshareable_resources()
    target, loaded = _load(setup)
    if isinstance(loaded, LoadFailure):
        return connection.send(loaded)
    if loaded.is_class:
        loaded = replace(loaded, can_fork=unshareable_resources() <= resources_before)
    limit_memory()
    connection.send(loaded)
    if loaded.can_fork:
        serve_serially(fork_on_request(connection), target, setup)
    elif loaded.is_async and not loaded.is_class:
        OverlappingServer(connection, target, running).serve()
    else:
        serve_serially(connection, target, setup)


if __name__ == "__main__":
    socket, shared, parent = map(int, sys.argv[1:])
    fork_under_supervision(parent, socket, shared)
    running = RunningCall(shared)
    os.close(shared)
    try:
        serve(private_connection(socket), running)
    except (EOFError, ConnectionError):
        pass  # the driver has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # A normal exit would wait for the threads of the user's code.
