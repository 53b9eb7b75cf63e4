"""The process that a rank lives in. It can hold one Worker after another."""

import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.batch import Finished
from nemo_rl_moe.plan.spec import PolicySpec
from nemo_rl_moe.worker import Seat, Worker


@dataclass(frozen=True)
class Failure:
    """An exception as text, since its class may not exist on the driver."""

    summary: str
    trace: str


class Host:
    worker: Worker | None = None

    def call(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        try:
            if callable(method):
                return method(self.worker, *arguments)
            return getattr(self if method in ("build", "close") else self.worker, method)(*arguments)
        except Exception as error:
            return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())

    def ping(self) -> list[Finished]:
        """On the second thread. Returning at all shows that the process lives."""
        return worker.news() if (worker := self.worker) else []

    def build(self, spec: PolicySpec, seat: Seat) -> None:
        self.worker = Worker(spec, seat)

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()
            self.worker = None
            gc.collect()
