"""Score in processes that can be killed, since a verifier may hang on what a model writes."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from typing import Any, Literal

from nemo_rl_moe.errors import RunError

_START_SECONDS = 120


@dataclass(frozen=True)
class Verdict:
    reward: float
    failure: Literal["timeout", "error"] | None = None
    detail: str = ""


class _Scorer:
    def __init__(self, target: str) -> None:
        self.connection, theirs = Pipe()
        command = [sys.executable, "-m", "nemo_rl_moe.envs.child", str(theirs.fileno()), str(os.getpid()), target]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=environment)
        theirs.close()
        self.ready = False
        self.task: int | None = None
        self.deadline = time.monotonic() + _START_SECONDS

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class ScoringPool:
    """Runs `module:function`. A process that passes the deadline or dies is replaced."""

    def __init__(self, target: str, size: int, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        self.scorers = [_Scorer(target) for _ in range(size)]

    def map(self, tasks: Sequence[tuple[Any, ...]]) -> list[Verdict]:
        waiting, verdicts = deque(range(len(tasks))), dict[int, Verdict]()
        while len(verdicts) < len(tasks):
            for scorer in self.scorers:
                if scorer.ready and scorer.task is None and waiting:
                    self._assign(scorer, waiting.popleft(), tasks)
            busy = [scorer for scorer in self.scorers if scorer.task is not None or not scorer.ready]
            patience = max(min(scorer.deadline for scorer in busy) - time.monotonic(), 0)
            answered = wait([scorer.connection for scorer in busy], patience)
            for scorer in busy:
                if scorer.connection in answered or time.monotonic() >= scorer.deadline:
                    task, verdict = scorer.task, self._hear(scorer, scorer.connection in answered)
                    if task is not None:
                        verdicts[task] = verdict
        return [verdicts[task] for task in range(len(tasks))]

    def _assign(self, scorer: _Scorer, task: int, tasks: Sequence[tuple[Any, ...]]) -> None:
        scorer.task, scorer.deadline = task, time.monotonic() + self.timeout
        try:
            scorer.connection.send(tasks[task])
        except OSError:
            scorer.process.kill()  # it died while idle, which `_hear` will find

    def _hear(self, scorer: _Scorer, answered: bool) -> Verdict:
        verdict = Verdict(0.0, "timeout", f"no verdict in {self.timeout:g} s")
        if answered:
            try:
                answer = scorer.connection.recv()
                scorer.ready, scorer.task = True, None
                return Verdict(0.0, "error", answer) if isinstance(answer, str) else Verdict(answer or 0.0)
            except (EOFError, OSError):
                verdict = Verdict(0.0, "error", "the scoring process died")
        scorer.end()
        if not scorer.ready:
            raise RunError(f"The reward {self.target} could not be started.")
        self.scorers[self.scorers.index(scorer)] = _Scorer(self.target)
        return verdict

    def close(self) -> None:
        for scorer in self.scorers:
            scorer.end()
