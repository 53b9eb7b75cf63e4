"""The schedule of a weight update: which rank sends each slice to which, and in which round.

Each rank of the engine gets only the slices that it loads. It gets them from a rank of the policy
that holds the tensor, on its own node if there is one. A sender that holds only a part first
gathers the rest. Every round takes tensors from many senders, so that all links work at once.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.spec.layout import layers_at_once
from nemo_rl_moe.transfer.buckets import Box, TensorInfo, Transform, aligned, is_adapter

T = TypeVar("T")
_LAYER = re.compile(r".*?\.layers\.\d+\.")
Holders = tuple[tuple[Box, tuple[int, ...]], ...]  # each part of a tensor, and the ranks with it
Boxes = tuple[Box | None, ...]


class Offer(NamedTuple):
    """What a rank of the policy holds."""

    node: str
    parts: Sequence[tuple[str, Box]]


class Want(NamedTuple):
    """What a rank of the engine loads."""

    node: str
    boxes: Boxes  # for each tensor as it is sent; None for one that the rank need not see


class Move(NamedTuple):
    """Slices of one tensor that go from a rank to a rank, which may be the same."""

    source: int
    target: int
    boxes: Boxes  # one part when gathering; when sending, a slice of each output of the transform
    size: int  # in bytes


class Route(NamedTuple):
    """How a tensor travels. Tensors that are held and wanted alike share a route."""

    gathers: tuple[Move, ...]
    sends: tuple[Move, ...]


@dataclass(frozen=True)
class Schedule:
    """Ranks are numbered as in the link: the policy's, and then a non-colocated engine's."""

    routes: Sequence[Route]
    rounds: Sequence[Sequence[tuple[int, int]]]  # the index of each tensor, and of its route


class Scheduler:
    """Makes the schedules for one placement of the policy and the engine."""

    def __init__(
        self,
        tensors: Sequence[TensorInfo],
        transform: Transform,
        offers: Sequence[Offer],
        wants: Sequence[Want],
        colocated: bool,
    ) -> None:
        self.tensors = tensors
        self.nodes = [offer.node for offer in offers]
        self.nodes += [] if colocated else [want.node for want in wants]
        self.holders = _holders(tensors, offers)
        self.outputs = [transform.outputs(info) for info in tensors]
        # Replicas want the same slices, so each distinct list of slices is read only once.
        kinds: dict[Boxes, int] = {}
        first = len(self.nodes) - len(wants)
        self.kind_of = {
            rank: kinds.setdefault(want.boxes, len(kinds)) for rank, want in enumerate(wants, first)
        }
        columns = zip(*kinds, strict=True)
        self.wanted = [
            tuple(zip(*(next(columns) for _ in outputs), strict=True)) for outputs in self.outputs
        ]

    def schedule(
        self, bucket_bytes: int, with_base: bool = True, last: Container[str] = ()
    ) -> Schedule:
        """Schedule every tensor, or without the base only the adapters. Those in `last` end it.

        Two rounds are under way at once. So in one, no rank sends or receives more than half of
        `bucket_bytes`, unless that is a single tensor.
        """
        chosen = [i for i, info in enumerate(self.tensors) if with_base or is_adapter(info.name)]
        later = [index for index in chosen if self.tensors[index].name in last]
        earlier = [index for index in chosen if self.tensors[index].name not in last]
        routes: list[Route] = []
        loads: list[NDArray[np.int64]] = []
        known: dict[object, int] = {}
        turns = Counter[tuple[int, ...]]()
        rounds: list[list[tuple[int, int]]] = [[]]
        load = np.zeros((2, len(self.nodes)), np.int64)
        for index in (*self._in_order(earlier), *self._in_order(later)):
            holders, turn = self.holders[index], turns[senders := self._senders(index)]
            dtypes = tuple(info.dtype for info in (self.tensors[index], *self.outputs[index]))
            number = known.setdefault((holders, self.wanted[index], dtypes, turn), len(routes))
            if number == len(routes):
                routes.append(self._route(index, turn))
                loads.append(self._load(routes[-1]))
            turns[senders] = (turn + len(routes[number].sends)) % len(senders)
            more = loads[number]
            if ((load > 0) & (more > 0) & (load + more > bucket_bytes // 2)).any():
                rounds.append([])
                load = np.zeros_like(load)
            rounds[-1].append((index, number))
            load += more
        return Schedule(routes, rounds)

    def _senders(self, index: int) -> tuple[int, ...]:
        """The ranks that can send a tensor, which are those that hold a part of it."""
        return tuple(sorted({rank for _, ranks in self.holders[index] for rank in ranks}))

    def _in_order(self, chosen: Sequence[int]) -> Iterator[int]:
        """Order the tensors so that neighbours have different senders.

        Layers of several pipeline stages travel together. Of the tensors outside the layers, the
        embedding goes first and the head last, so that the two largest are never under way at once.
        """
        layers: dict[str, list[int]] = defaultdict(list)
        others: list[int] = []
        for index in chosen:
            layer = _LAYER.match(self.tensors[index].name)
            (layers[layer[0]] if layer else others).append(index)
        stages: dict[int, list[list[int]]] = defaultdict(list)  # by their first rank
        for indices in layers.values():
            stages[min(self._senders(index)[0] for index in indices)].append(indices)
        in_turn = list(_interleaved(stages.values()))
        yield from others[:1]
        for first in range(0, len(in_turn), count := layers_at_once(len(stages))):
            by_senders = defaultdict(list)
            for indices in in_turn[first : first + count]:
                for index in indices:
                    by_senders[self._senders(index)].append(index)
            yield from _interleaved(by_senders.values())
        yield from others[1:]

    def _route(self, index: int, turn: int) -> Route:
        """Route a tensor. `turn` rotates the choice among equally near ranks."""
        info, senders = self.tensors[index], self._senders(index)
        sends: list[Move] = []
        for rank, kind in self.kind_of.items():
            boxes = self.wanted[index][kind]
            if any(box is not None for box in boxes):
                pairs = zip(self.outputs[index], boxes, strict=True)
                size = sum(aligned(each.bytes_in(box)) for each, box in pairs if box is not None)
                sends.append(
                    Move(self._nearest(senders, rank, turn + len(sends)), rank, boxes, size)
                )
        gathers = [
            Move(self._nearest(ranks, sender, sender), sender, (box,), aligned(info.bytes_in(box)))
            for sender in sorted({move.source for move in sends if move.size})
            for box, ranks in self.holders[index]
            if sender not in ranks
        ]
        return Route(tuple(gathers), tuple(sends))

    def _nearest(self, ranks: Sequence[int], target: int, turn: int) -> int:
        """Choose the target itself, or else a rank on its node, or else any of `ranks`."""
        if target in ranks:
            return target
        near = [rank for rank in ranks if self.nodes[rank] == self.nodes[target]] or ranks
        return near[turn % len(near)]

    def _load(self, route: Route) -> NDArray[np.int64]:
        """The bytes that a tensor takes on each rank, in its send buffers and in its bucket."""
        sending, receiving = load = np.zeros((2, len(self.nodes)), np.int64)
        for move in route.gathers:
            sending[[move.source, move.target]] += move.size
        for move in route.sends:
            sending[move.source] += move.size * (move.source != move.target)
            receiving[move.target] += move.size
        return load


def _interleaved(sequences: Iterable[Sequence[T]]) -> Iterator[T]:
    """Merge the sequences so that all advance at the same relative pace."""
    placed = [((at + 0.5) / len(each), item) for each in sequences for at, item in enumerate(each)]
    return (item for _, item in sorted(placed, key=lambda pair: pair[0]))


def _holders(tensors: Sequence[TensorInfo], offers: Sequence[Offer]) -> list[Holders]:
    """The ranks that hold each part of each tensor. Raises if the parts do not add up."""
    found: Mapping[str, dict[Box, list[int]]] = defaultdict(dict)
    for rank, offer in enumerate(offers):
        for name, box in offer.parts:
            found[name].setdefault(box, []).append(rank)
    for name, shape, _ in tensors:
        held = sum(math.prod(map(len, box)) for box in found[name])
        if held != math.prod(shape):
            raise RuntimeError(
                f"the policy's ranks hold {held} of the {math.prod(shape)} elements of {name}"
            )
    return [tuple((box, tuple(at)) for box, at in found[info.name].items()) for info in tensors]
