"""A role that shares the policy's GPUs. It lives in the policy's processes, and they take turns.

So a GPU has one CUDA context, and the role needs no processes of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec


class Guest(Worker):
    """A role's worker on a rank of the policy, its `host`. When idle, it is in host memory."""

    def __init__(self, host: Worker, spec: PolicySpec) -> None:
        self.host = host
        super().__init__(spec, host.rank_info)

    def _join_and_build(self) -> None:
        from nemo_rl_moe.policy.residency import Weights

        with self._on_the_gpu(), self.memory.phase("loading"):
            self._build()
            self.weights = Weights(self.model)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Have the GPU and this role's process groups during the block."""
        with self._on_the_gpu():
            self.weights.onload()
            yield

    @contextlib.contextmanager
    def _on_the_gpu(self) -> Iterator[None]:
        """Leave only the host's weights on the GPU. It fetches the rest when it needs them."""
        from nemo_rl_moe.mcore import groups

        self.host.engine.sleep()
        self.host.residency.offload()
        with groups.switched_to(self.spec.layout, self.spec.algorithm.seed):
            yield
        if self.spec.trains:
            self.residency.offload()
        self.weights.offload()

    def release(self) -> None:
        super().release()
        del self.weights


def add_guest(host: Worker, name: str, spec: PolicySpec) -> None:
    host.guests[name] = Guest(host, spec)


@dataclass(frozen=True)
class OnGuest:
    """A function of a worker, which is called with the policy's and runs on the role `name`."""

    name: str
    function: Callable[..., Any]
    takes_a_turn: bool = True  # false for a call on another thread, which must not use the GPU

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, host: Worker, *arguments: Any) -> Any:
        guest = host.guests[self.name]
        with guest.turn() if self.takes_a_turn else contextlib.nullcontext():
            return self.function(guest, *arguments)
