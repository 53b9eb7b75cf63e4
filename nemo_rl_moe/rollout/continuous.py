"""A non-colocated engine that goes on generating while the policy trains.

A pump thread drives it, one time slice after another. Weight updates and replica restarts also need
the policy's ranks, so the training loop's thread does them between two slices.
"""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from nemo_rl_moe.errors import EngineError
from nemo_rl_moe.rollout.engine import (
    OnFinished,
    RequestQueue,
    SyncEngine,
    WeightSource,
    shard_requests,
    short_slice,
    whole_requests,
)
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.types import Episode, Finished, Request, Sampling, TimeSlice, Tokens

_SLICE_SECONDS = 2.0  # where nothing waits for a slice to end
_CLOSING_SECONDS = 10.0


class ContinuousEngine:
    """An `Engine` with its own thread. Any thread may call `generate`, `send` and `abort`."""

    def __init__(self, engine: SyncEngine, staleness: MaxStaleness, probe: Tokens) -> None:
        """`probe` is a prompt with which to check the engine."""
        self.engine, self.group = engine, engine.group
        self.staleness, self.probe = staleness, probe
        self.replicas, spec = engine.replicas, self.group.spec
        is_awaited = staleness.in_flight or spec.has_turns
        self.seconds = short_slice(spec) if is_awaited else _SLICE_SECONDS

        self.changed = threading.Condition()  # guards what follows
        self.queue = RequestQueue(self.replicas)
        self.sampling = Sampling()
        self.fault = Future[None]()  # holds the error that has stopped the pump
        self.is_paused = self.is_advancing = self.is_closed = False
        self.pump = threading.Thread(target=self._pump, daemon=True)
        self.pump.start()

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: OnFinished | None = None
    ) -> list[list[Episode]]:
        """Generate the requests' episodes. Concurrent calls must have the same `sampling`."""
        shards = shard_requests(requests, self.replicas)
        inbox: queue.SimpleQueue[Future[list[Episode]]] = queue.SimpleQueue()
        with self.changed:  # so that they are all in one slice
            sent = {self.send(replica, sampling, each): (p, each) for p, replica, each in shards}
        for future in sent:
            future.add_done_callback(inbox.put)

        for left in reversed(range(len(sent))):
            p, request = sent[future := inbox.get()]
            samples = zip(request.samples, future.result(), strict=True)
            if on_finished and left > inbox.qsize():  # the last ones are scored after the call
                on_finished([Finished.of(p, s, episode) for s, episode in samples])
        return whole_requests([(index, future) for future, (index, _) in sent.items()])

    def send(self, replica: int, sampling: Sampling, request: Request) -> Future[list[Episode]]:
        with self.changed:
            if self.is_closed:
                raise CancelledError
            self.sampling = sampling
            self.changed.notify_all()
            return self.queue.add(replica, request)

    def abort(self, futures: Sequence[Future[list[Episode]]]) -> list[Future[list[Episode]]]:
        """As `RequestQueue.abort`. The engine drops the requests in its next time slice."""
        with self.changed:
            return self.queue.abort(futures)

    def work(self) -> bool:
        """Do nothing, since the pump thread drives generation."""
        return False

    def update_weights(self, policy: WeightSource) -> None:
        self.policy = policy
        with self._paused():
            if self.fault.done():
                self._replace_failed()
            else:
                self.engine.update_weights(policy)
            self._verify()

    def wait(self, future: Future[Any]) -> None:
        """Wait for something that calls `generate`, and replace what fails meanwhile."""
        while not future.done():
            concurrent.futures.wait([future, self.fault], return_when="FIRST_COMPLETED")
            if self.fault.done():
                self.update_weights(self.policy)

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
            self.queue.cancel()
        self.pump.join(_CLOSING_SECONDS)
        if self.pump.is_alive() and (ranks := self.group.ranks):
            ranks.vacate()
            self.pump.join()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Pause generation during the block. If the block raises, stay paused."""
        with self.changed:
            self.is_paused = True
            self.changed.wait_for(lambda: not self.is_advancing)
        yield
        with self.changed:
            self.is_paused = False
            self.changed.notify_all()

    def _replace_failed(self) -> None:
        """Restart what failed. All replicas get the current weights, as no older ones are kept."""
        try:
            self.fault.result()
        except EngineError as error:
            self.fault = Future()
            self.engine.weight_version = self.policy.version
            self.engine.replace_failed(error)

    def _verify(self) -> None:
        if not self.engine.is_verified:
            self.engine.ensure_verified(self.probe)
            with self.changed:
                self.queue.send_again()

    def _pump(self) -> None:
        while (new := self._next_requests()) is not None:
            with self.changed:
                version, aborted = self.engine.weight_version, self.queue.aborted
            time_slice = TimeSlice(self.seconds, self.sampling, version, self.staleness, aborted)
            try:
                ended = self.group.generate(new, time_slice)
                with self.changed:
                    self.queue.deliver(ended)
                self.group.raise_any_fault()
            except Exception as error:
                self.fault.set_exception(error)

    def _next_requests(self) -> list[dict[int, Request]] | None:
        """Wait until there is work. Gives each replica's unsent requests, or None once closed."""

        def has_work() -> bool:
            return bool(self.queue) and not self.is_paused and not self.fault.done()

        with self.changed:
            self.is_advancing = False
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.is_closed or has_work())
            if self.is_closed:
                return None
            self.is_advancing = True
            return self.queue.take_unsent()
