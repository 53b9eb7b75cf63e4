"""A scoring process: `python -m nemo_rl_moe.envs.child SOCKET PARENT_PID MODULE:FUNCTION`."""

import contextlib
import ctypes
import importlib
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

_MEMORY_BYTES = 4 << 30
_PR_SET_PDEATHSIG = 1


def serve(connection: Connection, parent: int, target: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a stuck reward must not outlive a killed driver
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    module, _, name = target.rpartition(":")
    function = getattr(importlib.import_module(module), name)
    connection.send(None)  # ready
    while True:
        try:
            arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(float(function(*arguments)))
        except Exception as error:
            connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
