"""Differentiable collectives that start early, and are awaited when their result is first used."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Channel:
    """The process group that a gather runs on, and how it runs.

    A side channel has its own communicator, and so its own CUDA stream, and runs asynchronously.
    Other channels run synchronously.
    """

    group: dist.ProcessGroup
    side: bool = False
    sum_in_float32: bool = False


class _Transfer:
    """One collective in flight. Never poll it: gloo's reduce-scatter only happens in `wait`."""

    work: Any = None
    result: Tensor | None = None

    def start(self, collective: Callable[[Tensor, Tensor], Any], source: Tensor, rows: int) -> None:
        self.result = source.new_empty(rows, *source.shape[1:])
        self.work = collective(self.result, source.contiguous())

    def finish(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        result, self.work, self.result = self.result, None, None
        assert result is not None
        return result


class _Collective:
    """A collective of `part` that is under way. `start_backward` starts that of its gradient.

    The graph gets one node now and one at `result`. The backward pass starts its collective at the
    later node and awaits it at the earlier one, so it overlaps the backward of what ran in between.
    """

    def __init__(
        self, part: Tensor, transfer: _Transfer, start_backward: Callable[[Tensor], None]
    ) -> None:
        self.part, self.transfer, self.start_backward = part, transfer, start_backward
        self.link = _Started.apply(part, transfer)

    def result(self) -> Tensor:
        # It may have been started inside a layer that records no graph.
        if not self.link.requires_grad:
            self.link = _Started.apply(self.part, self.transfer)
        return _Awaited.apply(self.link, self.transfer, self.start_backward)


class AllGather(_Collective):
    """An all-gather of `part` along the first dimension, which starts on construction."""

    def __init__(self, part: Tensor, channel: Channel) -> None:
        transfer, rows = _Transfer(), len(part)
        gather, scatter = (
            functools.partial(collective, group=channel.group, async_op=channel.side)
            for collective in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor)
        )

        def start_backward(gradient: Tensor) -> None:
            transfer.start(scatter, gradient.float() if channel.sum_in_float32 else gradient, rows)

        transfer.start(gather, part.detach(), rows * channel.group.size())
        super().__init__(part, transfer, start_backward)


class AllToAll(_Collective):
    """An all-to-all of `rows`, which starts on construction. The two lists count rows by rank."""

    def __init__(
        self, rows: Tensor, group: dist.ProcessGroup, sent: list[int], received: list[int]
    ) -> None:
        transfer = _Transfer()

        def start(leaving: list[int], arriving: list[int], source: Tensor) -> None:
            def exchange(result: Tensor, source: Tensor) -> Any:
                return dist.all_to_all_single(
                    result, source, arriving, leaving, group=group, async_op=True
                )

            transfer.start(exchange, source, sum(arriving))

        start(sent, received, rows.detach())
        super().__init__(rows, transfer, functools.partial(start, received, sent))


class _Started(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return part.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.finish(), None


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _link: Tensor, transfer: _Transfer, start_backward: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.start_backward = start_backward
        return transfer.finish().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.start_backward(gradient)
        return gradient.new_empty(0), None, None
