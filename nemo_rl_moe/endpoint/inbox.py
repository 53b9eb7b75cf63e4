"""The way from the server's thread to the generator that answers one key's requests."""

import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from nemo_rl_moe.endpoint.protocol import ApiError, Reply, TurnRequest


class Asked(NamedTuple):
    """A request, and the future of its reply, which is cancelled if the client leaves."""

    request: TurnRequest
    waiter: Future[Reply]


class Inbox:
    """A thread-safe queue of one key's requests, and of whatever else its reader waits for."""

    def __init__(self) -> None:
        self.refusals: list[ApiError] = []  # that the client has been given
        self.lock = threading.Lock()  # guards what follows
        self.events: list[Any] = []
        self.has_events = Future[None]()
        self.waiters: set[Future[Reply]] = set()
        self.is_closed = False
        self.idle_before, self.idle_since = 0.0, time.monotonic()

    def ask(self, request: TurnRequest) -> Future[Reply]:
        waiter = Future[Reply]()
        with self.lock:
            if self.is_closed:
                raise ApiError.bad_key()
            self.idle_before = self._idle_seconds()
            self.waiters.add(waiter)
        waiter.add_done_callback(self._note_answer)
        self.post(Asked(request, waiter))
        return waiter

    def note_refusal(self, error: ApiError) -> None:
        if not self.is_closed:  # a copy, as the error's traceback holds the whole request
            self.refusals.append(ApiError(str(error), code=error.code))

    def post(self, event: Any) -> None:
        with self.lock:
            self.events.append(event)
            is_first, has_events = len(self.events) == 1, self.has_events
        if is_first:
            has_events.set_result(None)

    def take(self) -> list[Any]:
        """Empty the queue. Call it once `has_events` is done."""
        with self.lock:
            events, self.events, self.has_events = self.events, [], Future()
        return events

    def close(self) -> None:
        """Refuse the requests that are waiting, and any later one."""
        with self.lock:
            self.is_closed, waiters = True, list(self.waiters)
        for waiter in waiters:
            refuse(waiter, ApiError.bad_key())

    def idle_seconds(self) -> float:
        """The time since the last reply in which no request has been waiting for one."""
        with self.lock:
            return self._idle_seconds()

    def _idle_seconds(self) -> float:
        return self.idle_before + (0.0 if self.waiters else time.monotonic() - self.idle_since)

    def _note_answer(self, waiter: Future[Reply]) -> None:
        with self.lock:
            self.waiters.remove(waiter)
            self.idle_since = time.monotonic()
            if not (waiter.cancelled() or waiter.exception()):
                self.idle_before = 0.0


def refuse(waiter: Future[Reply], error: ApiError) -> None:
    with contextlib.suppress(InvalidStateError):  # the client has left
        waiter.set_exception(error)
