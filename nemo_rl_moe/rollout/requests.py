"""Requests that an engine works on in time slices, from their callers to the ranks and back."""

import itertools
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Request

# What arrives meanwhile waits for a slice to end, and each slice costs a call to every rank.
_SHORT_SLICE_SECONDS = {"cuda": 1.0, "cpu": 0.05}


def short_slice(spec: PolicySpec) -> float:
    return _SHORT_SLICE_SECONDS[spec.settings["cluster"]["device"]]


@dataclass
class _Ticket:
    lane: int
    request: Request
    future: Future[list[Episode]]
    is_sent: bool = False


class RequestQueue:
    """It has no lock of its own."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.numbers = itertools.count()
        self.tickets: dict[int, _Ticket] = {}  # of unfinished requests

    def __bool__(self) -> bool:
        return bool(self.tickets)

    def add(self, lane: int, request: Request) -> Future[list[Episode]]:
        self.tickets[next(self.numbers)] = ticket = _Ticket(lane, request, Future())
        return ticket.future

    def take_unsent(self) -> list[dict[int, Request]]:
        """By lane and number."""
        new: list[dict[int, Request]] = [{} for _ in range(self.lanes)]
        for number, ticket in self.tickets.items():
            if not ticket.is_sent:
                new[ticket.lane][number], ticket.is_sent = ticket.request, True
        return new

    def deliver(self, ended: Mapping[int, list[Episode]]) -> None:
        for number, episodes in ended.items():
            if ticket := self.tickets.pop(number, None):
                ticket.future.set_result(episodes)

    def send_again(self) -> None:
        """The engine has forgotten them."""
        for ticket in self.tickets.values():
            ticket.is_sent = False

    def cancel(self) -> None:
        tickets, self.tickets = self.tickets, {}
        for ticket in tickets.values():
            ticket.future.cancel()
