"""The process that a rank lives in. It can hold one Worker after another."""

import gc
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.errors import WorkerError
from nemo_rl_moe.policy.worker import RankInfo, Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Finished


@dataclass(frozen=True)
class Failure:
    """An exception as text, since its class may not exist on the driver."""

    summary: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def as_error(self, rank: int, phase: str) -> WorkerError:
        return WorkerError(f"Rank {rank} failed during {phase}: {self.summary}", self.trace)


def name_of(method: str | Callable[..., Any]) -> str:
    return method if isinstance(method, str) else method.__name__.lstrip("_")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Host:
    worker: Worker | None = None

    def call(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.run(method, *arguments)
        except Exception as error:
            return Failure.of(error)

    def run(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        if callable(method):
            return method(self.worker, *arguments)
        return getattr(self if method in ("build", "close") else self.worker, method)(*arguments)

    def ping(self) -> list[Finished]:
        """On the second thread. Returning at all shows that the process lives."""
        return worker.poll_finished() if (worker := self.worker) else []

    def build(self, spec: PolicySpec, rank_info: RankInfo) -> None:
        self.worker = Worker(spec, rank_info)

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None
            gc.collect()
