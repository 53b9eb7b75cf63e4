"""The driver's handles on the processes that run user code."""

import contextlib
import os
import resource
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Literal

from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.usercode.clock import Clock
from nemo_rl_moe.usercode.output import relay
from nemo_rl_moe.usercode.protocol import (
    DIED,
    FORK,
    Answer,
    IdleSeconds,
    Interface,
    LoadFailure,
    Outcome,
    RunningCall,
    Setup,
    never_waits,
)

START_SECONDS = 120.0
_END_SECONDS = 10.0
_DESCRIPTORS_WANTED = 1 << 16
_TICK_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 3600.0  # `poll` overflows at 25 days
_SEND_TIMEOUT = struct.pack("ll", 60, 0)  # seconds and microseconds

# The state of a process after a call. A lost one has died or is stuck, and must be ended.
Condition = Literal["usable", "out of memory", "lost"]


class Worker:
    """A process that answers calls."""

    def __init__(self, setup: Setup, connection: Connection, pid: int) -> None:
        self.setup, self.connection, self.pid = setup, connection, pid
        # `Connection.poll` builds a selector each time, which takes longer than a quick call.
        self._answers = select.poll()
        self._answers.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the process has died, which the next read reports
            self.connection.send(message)

    def receive(self) -> Answer:
        """Read the next answer, and remove secrets from an error's text."""
        number, outcome, is_out_of_memory = self.connection.recv()
        if outcome.failure:
            outcome = outcome._replace(summary=scrub(outcome.summary), place=scrub(outcome.place))
        return number, outcome, is_out_of_memory

    def await_outcome(
        self, on_tick: Callable[[], None] | None = None, idle: IdleSeconds = never_waits
    ) -> tuple[Outcome, Condition]:
        """Wait for the outcome of the process's only running call, or until that times out.

        `on_tick` is called about ten times a second meanwhile.
        """
        clock, used = Clock(self.pid, self.setup.timeout), 0.0
        patience = _TICK_SECONDS if on_tick else _LONGEST_POLL_SECONDS
        try:
            while not self._answers.poll(1000 * min(clock.seconds_to_next_sample(used), patience)):
                if used > self.setup.timeout:
                    return Outcome.timed_out(self.setup.timeout), "lost"
                if not clock.seconds_to_next_sample(used):
                    used = min(used + clock.sample(), idle())
                if on_tick:
                    on_tick()
            _, outcome, is_out_of_memory = self.receive()
        except (EOFError, OSError):
            return DIED, "lost"
        return outcome, "out of memory" if is_out_of_memory else "usable"

    def end(self) -> None:
        """End the process, and every process that the user's code has started."""
        raise NotImplementedError


class UserProcess(Worker):
    """A new interpreter that runs `child`. It cannot outlive the thread that constructs it."""

    def __init__(self, setup: Setup) -> None:
        connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            self.running = RunningCall(shared.fileno())
            descriptors = [theirs.fileno(), shared.fileno()]
            ours = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
            arguments = map(str, [*descriptors, os.getpid()])
            self.process = subprocess.Popen(
                # Unbuffered, so that a process that is killed has already sent what it printed.
                [sys.executable, "-u", "-m", "nemo_rl_moe.usercode.child", *arguments],
                pass_fds=descriptors,
                env={**os.environ, **setup.environment, **ours},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A signal to the driver's group must leave the supervisor time to clean up.
                start_new_session=True,
            )
        super().__init__(setup, connection, self.process.pid)
        self.relay = threading.Thread(target=relay, args=[self.process.stdout], daemon=True)
        self.relay.start()
        self.request_lock = threading.Lock()  # several threads may send to a fork server
        self.loaded: Interface | LoadFailure | None = None
        self.send(setup)

    def await_start(self, seconds: float = START_SECONDS) -> Interface | LoadFailure:
        if self.loaded is None:
            self.loaded = LoadFailure(f"it did not load in {seconds:g} s")
            try:
                if self.connection.poll(seconds):
                    self.loaded = self.connection.recv()
            except (EOFError, OSError):
                self.loaded = LoadFailure("its process died")
            if isinstance(self.loaded, LoadFailure):
                self.loaded = replace(self.loaded, reason=scrub(self.loaded.reason))
        assert self.loaded is not None
        return self.loaded

    def end(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.relay.join(_END_SECONDS)


class ForkedProcess(Worker):
    """A fork of a fork server. It shares the server's output, and cannot outlive the server."""

    def __init__(self, fork_server: UserProcess) -> None:
        """Ask the fork server for a new process. Raises EOFError or OSError if that fails."""
        self.fork_server = fork_server
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # whatever socket.setdefaulttimeout says
        # If a background task has blocked the process, sending a large call must not hang.
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        connection = Connection(ours.detach())
        with theirs, fork_server.request_lock:
            fork_server.connection.send(FORK)
            send_handle(fork_server.connection, theirs.fileno(), fork_server.pid)
        if not connection.poll(START_SECONDS):
            raise TimeoutError
        super().__init__(fork_server.setup, connection, connection.recv())

    def end(self) -> None:
        with self.fork_server.request_lock:
            self.fork_server.send(self.pid)


def load_in_a_process(setup: Setup, seconds: float) -> Interface | LoadFailure:
    """Load the code, and end its process again."""
    process = UserProcess(setup)
    try:
        return process.await_start(seconds)
    finally:
        process.end()


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files, which is often only 1,024, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_WANTED if hard < 0 else min(hard, _DESCRIPTORS_WANTED)  # -1: unlimited
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)
