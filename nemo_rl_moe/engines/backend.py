"""The interface of a generation engine on one rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from nemo_rl_moe.transfer.buckets import Box, TensorInfo, Transport
from nemo_rl_moe.types import EngineFault, Episode, Finished, Rendezvous, Request, TimeSlice

if TYPE_CHECKING:
    from nemo_rl_moe.policy.worker import Worker

OnFinished = Callable[[Finished], None] | None


class Backend(ABC):
    """One rank of an engine. The default methods suit an engine without a server process."""

    def __init__(self, worker: "Worker") -> None:
        self.worker, self.spec, self.device = worker, worker.spec, worker.device

    @abstractmethod
    def step(
        self, new: dict[int, Request], time_slice: TimeSlice, on_finished: OnFinished = None
    ) -> dict[int, list[Episode]]:
        """Add numbered requests, and generate for one time slice.

        A slice without a time limit first drops any requests left from earlier calls. One rank of
        each replica, its leader, returns the episodes of the requests that have ended, by request
        number. The other ranks return none.
        """

    @abstractmethod
    def wanted(self, tensors: Sequence[TensorInfo]) -> tuple[Box | None, ...]:
        """The slice of each tensor that this rank loads, or None for one that it need not see."""

    @abstractmethod
    def updating(self) -> AbstractContextManager[Transport]:
        """Return a context manager for a weight update, which yields the buckets' transport."""

    def recording_layers(self, rows: slice) -> AbstractContextManager[dict[int, Any]]:
        """Return a context manager around the prefill of one request.

        It yields a dictionary, which afterwards holds the output of each of this rank's layers at
        those tokens, as a float32 array. It stays empty if the engine cannot show them.
        """
        return nullcontext({})

    def sleep(self, until_update: bool = False) -> None:  # noqa: B027
        """Give up the GPU's memory. `step` and `updating` wake what they need.

        `until_update` promises an update before the next `step`, so the weights need not be kept.
        """

    def start(self, rendezvous: Rendezvous) -> None:  # noqa: B027
        """Start this rank's server process, which meets its peers at `rendezvous`."""

    def stop(self) -> None:  # noqa: B027
        """End the server process. Another thread may call this at any time."""

    def fault(self) -> EngineFault | None:
        """Why the server process is gone, if it is. Another thread may ask at any time."""
        return None
