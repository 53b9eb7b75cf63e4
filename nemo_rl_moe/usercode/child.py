"""A process that runs user code: `python -m nemo_rl_moe.usercode.child SOCKET PARENT_PID`.

A plain function is called on the main thread, one call after another. Calls of an `async def`
function, and of a class's instances, overlap.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import resource
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from nemo_rl_moe.usercode.loading import Unfit, describe, place_of, summary
from nemo_rl_moe.usercode.protocol import CLOSE, Call, Interface, LoadFailure, Outcome, Setup
from nemo_rl_moe.usercode.supervisor import fork_under_supervision

_MEMORY_BYTES = 4 << 30


def _interface(target: Any) -> Interface:
    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.empty if parameter.default is parameter.empty else None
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
        raise Unfit(f"it takes ({takes}), and `kwargs` gives ({given}): {error}") from None
    target = factory(**kwargs)
    if not callable(target):
        raise Unfit(
            "with `kwargs` it must return a function or an object that has __call__, and it "
            f"returned a value of type {type(target).__name__}"
        )
    return target


def _failed(error: BaseException) -> Outcome:
    return Outcome(None, "error", summary(error), place_of(error))


def _serve_in_turn(connection: Connection, function: Any) -> None:
    with asyncio.Runner() as runner:
        while True:
            for number, call in connection.recv():
                try:
                    value = function(*call.args, **call.kwargs)
                    if inspect.iscoroutine(value):  # from a plain wrapper around an async function
                        value = runner.run(value)
                    outcome = Outcome(call.convert(value))
                except Exception as error:
                    outcome = _failed(error)
                connection.send((number, outcome))


class _Instance:
    """It has a thread of its own, as its methods may block, or hold what is bound to a thread."""

    def __init__(self, cls: Any, setup: Setup) -> None:
        self.cls, self.options = cls, setup.options
        self.thread = ThreadPoolExecutor(1)
        self.built: Any = None

    def call(self, call: Call) -> Any:
        if call.method == CLOSE and not hasattr(self.built, CLOSE):
            return None
        if self.built is None:
            self.built = self.cls(**self.options)
        return getattr(self.built, call.method or "")(*call.args, **call.kwargs)


class _OverlappingServer:
    def __init__(self, connection: Connection, target: Any, setup: Setup) -> None:
        self.connection, self.target, self.setup = connection, target, setup
        self.instances: dict[int, _Instance] = {}

    async def serve(self) -> None:
        loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        async with asyncio.TaskGroup() as tasks:
            while True:
                for number, call in await loop.run_in_executor(reader, self.connection.recv):
                    tasks.create_task(self._answer(number, call))

    async def _answer(self, number: int, call: Call) -> None:
        deadline = asyncio.timeout(self.setup.timeout)
        try:
            async with deadline:
                outcome = Outcome(call.convert(await self._value(call)))
        except BaseException as error:  # a SystemExit must not end the other calls
            timed_out = deadline.expired()
            outcome = Outcome.timed_out(self.setup.timeout) if timed_out else _failed(error)
        if call.method == CLOSE:
            self.instances.pop(call.instance).thread.shutdown(wait=False)
        self.connection.send((number, outcome))

    async def _value(self, call: Call) -> Any:
        if call.method is None:
            value = self.target(*call.args, **call.kwargs)
        else:
            if call.instance not in self.instances:
                self.instances[call.instance] = _Instance(self.target, self.setup)
            instance = self.instances[call.instance]
            value = await asyncio.wrap_future(instance.thread.submit(instance.call, call))
        return await value if inspect.isawaitable(value) else value


def serve(connection: Connection) -> None:
    setup: Setup = connection.recv()
    is_certain, context = False, ""
    try:
        target = setup.code.load()
        if setup.factory_kwargs is not None:
            context = "called with `kwargs`, it raised "
            target = _built(target, setup.factory_kwargs)
            context = ""
        is_certain = True
        interface = _interface(target)
        if setup.inspection:
            setup.inspection(target)
    except Exception as error:
        is_certain |= isinstance(error, SyntaxError | Unfit)
        reason = str(error) if isinstance(error, Unfit) else context + describe(error)
        return connection.send(LoadFailure(reason, is_certain))
    connection.send(interface)
    if inspect.isclass(target) or interface.is_async:
        # Without a memory limit, which the threads' stacks would use up.
        return asyncio.run(_OverlappingServer(connection, target, setup).serve())
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    _serve_in_turn(connection, target)


if __name__ == "__main__":
    socket, parent = map(int, sys.argv[1:])
    fork_under_supervision(parent, socket)
    os.set_inheritable(socket, False)
    try:
        serve(Connection(socket))
    except* (EOFError, ConnectionError):
        pass  # the driver has gone
