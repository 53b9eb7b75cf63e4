"""The driver's handle on one process that runs `child`."""

import contextlib
import os
import subprocess
import sys
import threading
from dataclasses import replace
from multiprocessing.connection import Pipe

from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.usercode.output import relay
from nemo_rl_moe.usercode.protocol import Interface, LoadFailure, Outcome, Setup

START_SECONDS = 120.0
_END_SECONDS = 10.0


class UserProcess:
    """It ends with the thread that constructs it, at the latest."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid())]
        self.process = subprocess.Popen(
            # Unbuffered, so that a process that is killed has already sent what it printed.
            [sys.executable, "-u", "-m", "nemo_rl_moe.usercode.child", *arguments],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A signal to the driver's group must leave the supervisor time to clean up.
            start_new_session=True,
        )
        theirs.close()
        self.relay = threading.Thread(target=relay, args=[self.process.stdout], daemon=True)
        self.relay.start()
        self.loaded: Interface | LoadFailure | None = None
        self.send(setup)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has died, which the next read finds
            self.connection.send(message)

    def receive(self) -> tuple[int, Outcome]:
        """The next call's number and outcome, with secrets removed from an error's text."""
        number, outcome = self.connection.recv()
        if outcome.failure:
            outcome = outcome._replace(summary=scrub(outcome.summary), place=scrub(outcome.place))
        return number, outcome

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
        """End the process, and every process that the user's code has started."""
        self.process.terminate()
        try:
            self.process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.relay.join(_END_SECONDS)
