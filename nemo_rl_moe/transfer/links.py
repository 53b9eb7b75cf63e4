"""The links over which a weight update's messages go from rank to rank."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Messages = Mapping[int, Tensor]  # bytes, by the peer's rank. Several peers may share one tensor.
Wait = Callable[[], None]
_CHANGE_BYTES = 6  # the int32 index of a 16-bit word, and its new value


class Link(Protocol):
    def exchange(self, number: int, outgoing: Messages, incoming: Messages) -> Wait:
        """Start round `number` on every rank of the link. The result waits for its end."""


class GroupLink:
    """An all-to-all in a process group, by NCCL or gloo."""

    def __init__(self, group: Any, device: torch.device, *timeout: datetime.timedelta) -> None:
        self.group, self.device, self.timeout = group, device, timeout

    def exchange(self, number: int, outgoing: Messages, incoming: Messages) -> Wait:
        if self.device.type == "cuda":
            nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
            outputs, inputs = (
                [messages.get(peer, nothing) for peer in range(self.group.size())]
                for messages in (incoming, outgoing)
            )
            works = [self.group.alltoall(outputs, inputs)]
        else:  # gloo's all-to-all needs messages of one size
            works = [self.group.recv([each], peer, 0) for peer, each in incoming.items()]
            works += [self.group.send([each], peer, 0) for peer, each in outgoing.items()]

        def wait(_keep_alive: Messages = outgoing) -> None:
            for work in works:
                work.wait(*self.timeout)

        return wait


class EngineLink(GroupLink):
    """The link between the policy and a non-colocated engine. Each side keeps its default group.

    If the engine fails, the policy's ranks stop sending and raise nothing, as they must stay in
    step with one another. The driver learns the cause from the engine's ranks.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: int,
        device: torch.device,
        seconds: float,
        is_sender: bool,
    ) -> None:
        kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        timeout = datetime.timedelta(seconds=seconds)
        super().__init__(kind(store, rank, ranks, timeout), device, timeout)
        self.rank, self.is_sender, self.broken = rank, is_sender, False

    def exchange(self, number: int, outgoing: Messages, incoming: Messages) -> Wait:
        started = []
        with self._surviving_the_engine():
            if not self.broken:
                started.append(super().exchange(number, outgoing, incoming))

        def wait() -> None:
            with self._surviving_the_engine():
                if not self.broken:
                    started[0]()

        return wait

    @contextlib.contextmanager
    def _surviving_the_engine(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.broken = True
            if not self.is_sender:
                raise

    def close(self) -> None:
        self.group.abort()


class SparseLink:
    """A link that carries only what has changed in each message since the last update.

    Both ends keep the last update's messages in host memory, and the receiver rebuilds each new one
    bit for bit. A message travels whole the first time, and whenever its changes would be larger.
    """

    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        self.last: dict[tuple[int, int], Tensor] = {}  # as 16-bit words, by round and peer

    def exchange(self, number: int, outgoing: Messages, incoming: Messages) -> Wait:
        encoded: dict[int, Tensor] = {}
        for peer, message in outgoing.items():
            if id(message) not in encoded:
                encoded[id(message)] = self._encode((number, peer), message)
        payloads = {peer: encoded[id(message)] for peer, message in outgoing.items()}
        sizes = self._exchange_sizes(number, payloads, incoming)
        received = {
            peer: message if sizes[peer] == len(message) else message.new_empty(sizes[peer])
            for peer, message in incoming.items()
        }
        arrived = self.link.exchange(number, _filled(payloads), _filled(received))

        def wait() -> None:
            arrived()
            for peer, message in incoming.items():
                self._decode((number, peer), received[peer], message)

        return wait

    def _exchange_sizes(self, number: int, payloads: Messages, peers: Messages) -> dict[int, int]:
        own = torch.tensor(list(map(len, payloads.values())), dtype=torch.int64, device=self.device)
        theirs = own.new_empty(len(peers))
        outgoing = dict(zip(payloads, own[:, None].view(torch.uint8), strict=True))
        incoming = dict(zip(peers, theirs[:, None].view(torch.uint8), strict=True))
        self.link.exchange(number, outgoing, incoming)()
        return dict(zip(peers, theirs.tolist(), strict=True))

    def _encode(self, key: tuple[int, int], message: Tensor) -> Tensor:
        """Return the indices of the changed words and then their values, or the whole message."""
        words, last = message.view(torch.int16), self.last.get(key)
        self.last[key] = words.to("cpu", copy=True)
        if last is None or len(words) > torch.iinfo(torch.int32).max:
            return message
        has_changed = words != last.to(self.device)
        if int(has_changed.count_nonzero()) * _CHANGE_BYTES >= len(message):
            return message
        changed = has_changed.nonzero().flatten()
        return torch.cat([changed.int().view(torch.uint8), words[changed].view(torch.uint8)])

    def _decode(self, key: tuple[int, int], payload: Tensor, message: Tensor) -> None:
        words = message.view(torch.int16)
        if payload is message:
            self.last[key] = words.to("cpu", copy=True)
            return
        if count := len(payload) // _CHANGE_BYTES:
            changed, values = payload.cpu().split([4 * count, 2 * count])
            self.last[key][changed.view(torch.int32)] = values.view(torch.int16)
        words.copy_(self.last[key])


def _filled(messages: Messages) -> Messages:
    return {peer: message for peer, message in messages.items() if len(message)}
