"""Score in processes that can be killed, since a reward may hang on what a model writes."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Literal

from nemo_rl_moe.errors import InputError, RunError

_START_SECONDS, _END_SECONDS = 120, 10
_LONGEST_WAIT = 3600.0  # the system takes no arbitrarily long one
_MESSAGE_SECONDS = 0.01  # quick calls travel together, in about this much work
# A function that fails this often in a row is broken, and waiting would only waste the cluster.
_FAILURES_IN_A_ROW, _FAILURES_FROM_THE_START = 64, 8


@dataclass(frozen=True)
class Verdict:
    reward: float
    failure: Literal["timeout", "error"] | None = None
    detail: str = ""


class _ScoringProcess:
    """One process that runs `child`, and the tasks that it has been sent."""

    def __init__(self, target: str, source: int) -> None:
        self.connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), str(os.getpid()), str(source), target]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "nemo_rl_moe.rewards.child", *arguments],
            pass_fds=[theirs.fileno(), source],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a reward prints must not mix with a command's JSON
            # A signal to the driver's group must leave the supervisor time to clean up.
            start_new_session=True,
        )
        theirs.close()
        self.ready = False
        self.tasks: list[int] = []
        self.since = time.monotonic()

    def end(self) -> None:
        """End the process, and every process that the reward has started."""
        self.process.terminate()
        try:
            self.process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.connection.close()


class ScoringPool:
    """Runs `target`, a function named as `child` takes it, in `size` processes.

    A process that passes the deadline or dies is replaced.
    """

    def __init__(self, target: str, size: int, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        # A replacement must run the code that the run began with, even if the file has changed.
        self.source = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the pool does)
        if (file := target.rpartition(":")[0]).endswith(".py"):
            try:
                self.source.write(Path(file).read_bytes())
                self.source.flush()
            except OSError as error:
                raise InputError(
                    f"The reward's file {file} cannot be read: {error.strerror}."
                ) from None
        self.scorers = [_ScoringProcess(target, self.source.fileno()) for _ in range(size)]
        self.together = 1  # how many calls go in one message
        self.failures_in_a_row = 0
        self.has_worked = False
        self.aborted = False

    def await_start(self) -> None:
        """Wait until every process has loaded the function. Raises RunError if one cannot."""
        while starting := [scorer for scorer in self.scorers if not scorer.ready]:
            self._receive(starting[0], starting[0].connection.poll(_START_SECONDS))

    def map(self, tasks: Sequence[tuple[Any, ...]]) -> list[Verdict]:
        """Call the function on each tuple of arguments."""
        waiting = deque(range(len(tasks)))
        suspects: deque[int] = deque()  # tasks of a message whose process hung or died
        verdicts: dict[int, Verdict] = {}
        while len(verdicts) < len(tasks):
            size = min(self.together, math.ceil(len(waiting) / len(self.scorers)))
            for scorer in self.scorers:
                if not scorer.ready or scorer.tasks:
                    continue
                if suspects:  # sent alone, each gets its own verdict
                    self._assign(scorer, [suspects.popleft()], tasks)
                elif waiting:
                    chosen = [waiting.popleft() for _ in range(min(size, len(waiting)))]
                    self._assign(scorer, chosen, tasks)
            for sent, received in self._collect():
                if len(received) == len(sent):
                    verdicts |= zip(sent, map(self._counted, received), strict=True)
                else:
                    suspects += sent
        return [verdicts[task] for task in range(len(tasks))]

    def _collect(self) -> Iterator[tuple[list[int], list[Verdict]]]:
        """Wait for an answer or a deadline. Yield the tasks and verdicts of each that came."""
        busy = [scorer for scorer in self.scorers if scorer.tasks or not scorer.ready]
        seconds = max(min(map(self._deadline, busy)) - time.monotonic(), 0)
        answered = wait([scorer.connection for scorer in busy], min(seconds, _LONGEST_WAIT))
        for scorer in busy:
            if scorer.connection in answered or time.monotonic() >= self._deadline(scorer):
                sent = scorer.tasks
                yield sent, self._receive(scorer, scorer.connection in answered)

    def _allowed_seconds(self, scorer: _ScoringProcess) -> float:
        return self.timeout if scorer.ready else _START_SECONDS

    def _deadline(self, scorer: _ScoringProcess) -> float:
        return scorer.since + self._allowed_seconds(scorer)

    def _assign(
        self, scorer: _ScoringProcess, chosen: list[int], tasks: Sequence[tuple[Any, ...]]
    ) -> None:
        scorer.tasks, scorer.since = chosen, time.monotonic()
        try:
            scorer.connection.send([tasks[task] for task in chosen])
        except OSError:
            scorer.process.terminate()  # it died while idle, which `_receive` will find

    def _receive(self, scorer: _ScoringProcess, answered: bool) -> list[Verdict]:
        """Return a verdict for each task of `scorer`, or a single one if it had to be replaced."""
        if not answered:
            detail = f"no answer in {self._allowed_seconds(scorer):g} s"
            return self._replace(scorer, Verdict(0.0, "timeout", detail))
        try:
            answers = scorer.connection.recv()
        except (EOFError, OSError):
            return self._replace(scorer, Verdict(0.0, "error", "the scoring process died"))
        if isinstance(answers, str):  # why it cannot start
            return self._replace(scorer, Verdict(0.0, "error", answers))
        scorer.ready, scorer.tasks = True, []
        if answers is None:  # it has started
            return []
        calls_a_second = len(answers) / (time.monotonic() - scorer.since)
        self.together = max(int(_MESSAGE_SECONDS * calls_a_second), 1)
        return [Verdict(0.0, "error", a) if isinstance(a, str) else Verdict(a) for a in answers]

    def _replace(self, scorer: _ScoringProcess, verdict: Verdict) -> list[Verdict]:
        """End a process that failed with `verdict`, and start another unless it never loaded."""
        scorer.end()
        if self.aborted or not scorer.ready:
            raise RunError(f"The reward {self.target} could not be started: {verdict.detail}")
        replacement = _ScoringProcess(self.target, self.source.fileno())
        self.scorers[self.scorers.index(scorer)] = replacement
        return [verdict]

    def _counted(self, verdict: Verdict) -> Verdict:
        """Pass a verdict on. Raises RunError after too many failures in a row."""
        if verdict.failure:
            self.failures_in_a_row += 1
        else:
            self.failures_in_a_row, self.has_worked = 0, True
        limit = _FAILURES_IN_A_ROW if self.has_worked else _FAILURES_FROM_THE_START
        if self.failures_in_a_row >= limit:
            raise RunError(
                f"The reward {self.target} failed {self.failures_in_a_row} times in a row, "
                f"last with: {verdict.detail}"
            )
        return verdict

    def abort(self) -> None:
        """Make a `map` on another thread raise."""
        self.aborted = True
        for scorer in self.scorers:
            scorer.process.terminate()

    def close(self) -> None:
        for scorer in self.scorers:
            scorer.end()
        self.source.close()
