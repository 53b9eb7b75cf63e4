"""Score in processes that can be killed, since a reward may hang on what a model writes."""

import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Literal

from nemo_rl_moe.errors import InputError, RunError

_START_SECONDS, _END_SECONDS = 120, 10
_LONGEST_WAIT = 3600.0  # the system takes no arbitrarily long one
_MESSAGE_SECONDS = 0.01  # quick calls travel together, in about this much work
# A function that fails so often in a row is broken, and waiting for the rest would only waste the cluster.
_FAILURES_IN_A_ROW, _FAILURES_FROM_THE_START = 64, 8


@dataclass(frozen=True)
class Verdict:
    reward: float
    failure: Literal["timeout", "error"] | None = None
    detail: str = ""


class _Scorer:
    def __init__(self, target: str, source: int) -> None:
        self.connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid()), str(source), target]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "nemo_rl_moe.rewards.child", *arguments],
            pass_fds=[theirs.fileno(), source],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a reward prints must not mix with a command's JSON
            start_new_session=True,  # a signal to the driver's group must leave the supervisor time to clean up
        )
        theirs.close()
        self.ready = False
        self.tasks: list[int] = []
        self.since = time.monotonic()

    def end(self) -> None:
        """With every process that the reward has started."""
        self.process.terminate()
        try:
            self.process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.connection.close()


class ScoringPool:
    """Runs `target`, as `child` takes it. A process that passes the deadline or dies is replaced."""

    def __init__(self, target: str, size: int, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        # A replacement must run the code that the run began with, whatever has become of the file.
        self.source = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the pool does)
        if (file := target.rpartition(":")[0]).endswith(".py"):
            try:
                self.source.write(Path(file).read_bytes())
                self.source.flush()
            except OSError as error:
                raise InputError(
                    f"The reward's file {file} cannot be read: {error.strerror}."
                ) from None
        self.scorers = [_Scorer(target, self.source.fileno()) for _ in range(size)]
        self.together, self.in_a_row, self.has_worked, self.aborted = 1, 0, False, False

    def await_start(self) -> None:
        """Raises RunError where the function cannot be loaded."""
        while starting := [scorer for scorer in self.scorers if not scorer.ready]:
            self._hear(starting[0], starting[0].connection.poll(_START_SECONDS))

    def map(self, tasks: Sequence[tuple[Any, ...]]) -> list[Verdict]:
        waiting, suspects, verdicts = deque(range(len(tasks))), deque[int](), dict[int, Verdict]()
        while len(verdicts) < len(tasks):
            size = min(self.together, -(-len(waiting) // len(self.scorers)))
            for scorer in self.scorers:
                queue, count = (suspects, 1) if suspects else (waiting, min(size, len(waiting)))
                if scorer.ready and not scorer.tasks and count:
                    self._assign(scorer, [queue.popleft() for _ in range(count)], tasks)
            busy = [scorer for scorer in self.scorers if scorer.tasks or not scorer.ready]
            patience = max(min(map(self._deadline, busy)) - time.monotonic(), 0)
            answered = wait([scorer.connection for scorer in busy], min(patience, _LONGEST_WAIT))
            for scorer in busy:
                if scorer.connection in answered or time.monotonic() >= self._deadline(scorer):
                    held, heard = scorer.tasks, self._hear(scorer, scorer.connection in answered)
                    if len(heard) == len(held):
                        verdicts |= zip(held, map(self._counted, heard), strict=True)
                    else:
                        suspects += held  # one of them stopped the process; alone, each gets its own verdict
        return [verdicts[task] for task in range(len(tasks))]

    def _deadline(self, scorer: _Scorer) -> float:
        return scorer.since + (self.timeout if scorer.ready else _START_SECONDS)

    def _assign(self, scorer: _Scorer, chosen: list[int], tasks: Sequence[tuple[Any, ...]]) -> None:
        scorer.tasks, scorer.since = chosen, time.monotonic()
        try:
            scorer.connection.send([tasks[task] for task in chosen])
        except OSError:
            scorer.process.terminate()  # it died while idle, which `_hear` will find

    def _hear(self, scorer: _Scorer, answered: bool) -> list[Verdict]:
        """A verdict for each of its tasks, or a single one on the process."""
        verdict = Verdict(
            0.0, "timeout", f"no answer in {self.timeout if scorer.ready else _START_SECONDS:g} s"
        )
        try:
            answers = scorer.connection.recv() if answered else verdict.detail
            if not isinstance(answers, str):
                if answers:
                    self.together = max(
                        int(_MESSAGE_SECONDS * len(answers) / (time.monotonic() - scorer.since)), 1
                    )
                scorer.ready, scorer.tasks = True, []
                return [
                    Verdict(0.0, "error", a) if isinstance(a, str) else Verdict(a)
                    for a in answers or []
                ]
            verdict = Verdict(0.0, "timeout", answers)
        except (EOFError, OSError):
            verdict = Verdict(0.0, "error", "the scoring process died")
        scorer.end()
        if self.aborted or not scorer.ready:
            raise RunError(f"The reward {self.target} could not be started: {verdict.detail}")
        self.scorers[self.scorers.index(scorer)] = _Scorer(self.target, self.source.fileno())
        return [verdict]

    def _counted(self, verdict: Verdict) -> Verdict:
        self.in_a_row = self.in_a_row + 1 if verdict.failure else 0
        self.has_worked |= not verdict.failure
        if self.in_a_row >= (_FAILURES_IN_A_ROW if self.has_worked else _FAILURES_FROM_THE_START):
            raise RunError(
                f"The reward {self.target} failed {self.in_a_row} times in a row, last with: {verdict.detail}"
            )
        return verdict

    def abort(self) -> None:
        """Makes a `map` on another thread raise."""
        self.aborted = True
        for scorer in self.scorers:
            scorer.process.terminate()

    def close(self) -> None:
        for scorer in self.scorers:
            scorer.end()
        self.source.close()
