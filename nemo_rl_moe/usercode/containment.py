"""Keep a call's faults from reaching other calls: its forks, its memory use and its exceptions.

This runs in the process of the user's code.
"""

import contextlib
import errno
import os
import resource
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from nemo_rl_moe.usercode.loading import causes_of, place_of, summary
from nemo_rl_moe.usercode.protocol import Answer, Outcome

_MEMORY_BYTES = 4 << 30


class ForkGuard:
    """A context manager that ends any fork of the process which tries to leave the block.

    If user code forks, and the copy returns or raises, the copy exits as a Python program would.
    Otherwise it would answer the call a second time, and go on to take other calls.
    """

    def __enter__(self) -> None:
        self.pid = os.getpid()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if os.getpid() == self.pid:
            return
        status = 0
        try:
            if isinstance(error, SystemExit):
                status = error.code if isinstance(error.code, int) else int(error.code is not None)
            elif error is not None:
                status = 1
                traceback.print_exception(error)
        finally:
            os._exit(status & 0xFF)


def private_connection(descriptor: int) -> Connection:
    """Open the connection to the driver so that no child process or fork inherits it."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)
    return connection


def limit_memory() -> None:
    """Let the process allocate 4 GiB beyond what it has loaded so far."""
    _set_data_limit(getattr(psutil.Process().memory_info(), "data", 0) + _MEMORY_BYTES)
    # If the whole machine runs out, the kernel should kill this process and not a trainer.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def allow_for_thread_stack() -> None:
    """Raise the memory limit by a thread's stack, which counts in full although little is used."""
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if limit != resource.RLIM_INFINITY:
        _set_data_limit(limit + max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20))


def _set_data_limit(size: int) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with contextlib.suppress(ValueError):  # the hard limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (size, hard_limit))


def failed(number: int, error: BaseException) -> Answer:
    """Build the answer to a call that raised `error`."""
    is_out_of_memory = isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    )
    if is_out_of_memory:
        traceback.clear_frames(error.__traceback__)  # frees enough memory to answer
    outcome = Outcome(None, "error", summary(error), place_of(error), causes_of(error))
    return number, outcome, is_out_of_memory
