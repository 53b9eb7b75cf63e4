"""One rank's work in a weight update: it gathers, transforms, sends and loads, round by round.

The rounds overlap. While one round's messages are in flight, the next is gathered; and while the
engine loads one round's bucket, the next is in flight.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_rl_moe.transfer.buckets import (
    Box,
    Entry,
    TensorInfo,
    Transform,
    Transport,
    append,
    bytes_of,
    index_of,
    view,
)
from nemo_rl_moe.transfer.links import Link, Wait
from nemo_rl_moe.transfer.schedule import Route, Schedule

Layouts = dict[int, list[Entry]]  # the contents of a message for each peer


class Parts(Protocol):
    """The parts of tensors that a rank holds."""

    def boxes(self, name: str) -> list[Box]: ...

    def read(self, name: str, box: Box) -> Tensor: ...


class Sender(NamedTuple):
    """What a rank of the policy has, and a rank of a non-colocated engine lacks."""

    parts: Parts
    peers: Link  # to the policy's other ranks, for gathering


def _layouts() -> Layouts:
    return defaultdict(list)


@dataclass
class _Round:
    """This rank's messages in one round."""

    anyone_gathers: bool = False
    anyone_sends: bool = False  # to another rank
    lent: Layouts = field(default_factory=_layouts)  # parts that other ranks gather
    gathered: Layouts = field(default_factory=_layouts)
    tensors: list[TensorInfo] = field(default_factory=list)  # that this rank sends slices of
    outgoing: Layouts = field(default_factory=_layouts)
    incoming: Layouts = field(default_factory=_layouts)
    loaded: list[tuple[int, Entry]] = field(default_factory=list)  # in order, with their senders
    places: dict[int, slice] = field(default_factory=dict)  # of the incoming ones, in the buffer

    @property
    def size(self) -> int:
        return sum(map(bytes_of, self.incoming.values()))

    def place_at(self, start: int) -> list[Entry]:
        """Lay the incoming messages out in the buffer from `start`, and return their bucket."""
        for peer, entries in self.incoming.items():
            self.places[peer] = slice(start, start := start + bytes_of(entries))
        shifted = ((self.places[peer].start, entry) for peer, entry in self.loaded)
        return [each._replace(start=at + each.start, stop=at + each.stop) for at, each in shifted]


class Update:
    """One rank's part of a schedule. It is built once, and runs at every step."""

    def __init__(
        self,
        schedule: Schedule,
        tensors: Sequence[TensorInfo],
        transform: Transform,
        rank: int,
        link: Link,
        sender: Sender | None,
    ) -> None:
        self.transform, self.rank, self.link, self.sender = transform, rank, link, sender
        own = [_involving(rank, route) for route in schedule.routes]
        leaves = [any(m.size and m.source != m.target for m in r.sends) for r in schedule.routes]
        self.rounds = [_Round() for _ in schedule.rounds]
        for mine, whole in zip(self.rounds, schedule.rounds, strict=True):
            for index, route in whole:
                mine.anyone_gathers |= bool(schedule.routes[route].gathers)
                mine.anyone_sends |= leaves[route]
                self._add(mine, tensors[index], own[route])
        # Consecutive rounds take the two ends of the buffer.
        size = max(map(sum, pairwise([0, *(each.size for each in self.rounds)])))
        self.buckets = [
            each.place_at(size - each.size if number % 2 else 0)
            for number, each in enumerate(self.rounds)
        ]

    def _add(self, mine: _Round, info: TensorInfo, route: Route) -> None:
        for source, target, (part,), _ in route.gathers:
            assert part is not None
            append(mine.lent[target] if source == self.rank else mine.gathered[source], info, part)
        if any(move.source == self.rank and move.size for move in route.sends):
            mine.tensors.append(info)
        for source, target, boxes, size in route.sends:
            for output, box in zip(self.transform.outputs(info), boxes, strict=True):
                if box is not None and source == self.rank and size:
                    append(mine.outgoing[target], output, box)
                if box is not None and target == self.rank:
                    mine.loaded.append((source, append(mine.incoming[source], output, box)))

    @torch.no_grad()
    def run(self, transport: Transport) -> None:
        """Send this rank's slices, and give `transport` those that it receives."""
        transport.begin(self.buckets)
        in_flight = self._start(0, transport.buffer)
        for number, bucket in enumerate(self.buckets, 1):
            following = self._start(number, transport.buffer) if number < len(self.rounds) else None
            if in_flight:
                in_flight()
            in_flight = following
            if bucket:
                transport.deliver(bucket)
        transport.end()

    def _start(self, number: int, buffer: Tensor) -> Wait | None:
        mine = self.rounds[number]
        incoming = {peer: buffer[at] for peer, at in mine.places.items() if at.start < at.stop}
        to_itself = incoming.pop(self.rank, None)
        outgoing = self._fill(number, self.sender, buffer.device, to_itself) if self.sender else {}
        return self.link.exchange(number, outgoing, incoming) if mine.anyone_sends else None

    def _fill(
        self, number: int, sender: Sender, device: torch.device, to_itself: Tensor | None
    ) -> dict[int, Tensor]:
        """Write a round's messages, and return those for other ranks. Equal ones are shared."""
        mine = self.rounds[number]
        gathered = _gather(number, mine, sender, device) if mine.anyone_gathers else {}
        contents = {peer: tuple(each) for peer, each in mine.outgoing.items() if peer != self.rank}
        messages = {each: _message(each, device) for each in set(contents.values())}
        slices = _slices_by_name(messages.items())
        if to_itself is not None:
            for entry in mine.outgoing[self.rank]:
                slices[entry.name].append((entry.box, view(to_itself, entry)))
        for info in mine.tensors:
            own = [
                (box, sender.parts.read(info.name, box)) for box in sender.parts.boxes(info.name)
            ]
            whole = _assembled(info, [*own, *gathered.get(info.name, ())])
            outputs = self.transform.apply(info, whole)
            for output, tensor in zip(self.transform.outputs(info), outputs, strict=True):
                for box, place in slices[output.name]:
                    place.copy_(tensor[index_of(box)])
        return {peer: messages[each] for peer, each in contents.items()}


def _involving(rank: int, route: Route) -> Route:
    return Route(*(tuple(m for m in moves if rank in (m.source, m.target)) for moves in route))


def _gather(
    number: int, mine: _Round, sender: Sender, device: torch.device
) -> Mapping[str, list[tuple[Box, Tensor]]]:
    """Exchange parts with the policy's other ranks, and return those that came, by tensor."""
    lent, gathered = (
        {peer: _message(entries, device) for peer, entries in layouts.items()}
        for layouts in (mine.lent, mine.gathered)
    )
    for peer, entries in mine.lent.items():
        for entry in entries:
            view(lent[peer], entry).copy_(sender.parts.read(entry.name, entry.box))
    sender.peers.exchange(number, lent, gathered)()
    return _slices_by_name((mine.gathered[peer], each) for peer, each in gathered.items())


def _message(entries: Sequence[Entry], device: torch.device) -> Tensor:
    """A buffer for these entries. Its padding is zero, so a sparse link sees no change in it."""
    return torch.zeros(bytes_of(entries), dtype=torch.uint8, device=device)


def _slices_by_name(
    messages: Iterable[tuple[Sequence[Entry], Tensor]],
) -> dict[str, list[tuple[Box, Tensor]]]:
    slices = defaultdict(list)
    for entries, message in messages:
        for entry in entries:
            slices[entry.name].append((entry.box, view(message, entry)))
    return slices


def _assembled(info: TensorInfo, parts: Sequence[tuple[Box, Tensor]]) -> Tensor:
    """The whole tensor, without a copy if it is one part already."""
    dtype, (_, first) = getattr(torch, info.dtype), parts[0]
    if len(parts) == 1:
        return first.to(dtype)
    whole = first.new_empty(info.shape, dtype=dtype)
    for box, values in parts:
        whole[index_of(box)] = values
    return whole
