"""Copy tokens into rows sorted by expert, and sum each token's rows again.

Both directions, and both gradients, read by index and sum in float32 in a fixed order. Adding by
index is slow on CPUs. On GPUs it uses atomics, which round after each bfloat16 term, in an order
that changes from run to run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.gpu.fused import Draw, fused

Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Permutation:
    """The mapping between tokens and their rows in expert order, one row per chosen expert."""

    token_of_row: Tensor
    # [token, top-k]; or flat, with `offsets`, where tokens differ in their number of rows.
    rows_of_token: Tensor
    offsets: Tensor | None = None

    @classmethod
    def of(cls, token_of_row: Tensor, tokens: int) -> "Permutation":
        in_order, rows = token_of_row.sort(stable=True)
        offsets = torch.searchsorted(in_order, torch.arange(tokens, device=rows.device))
        return cls(token_of_row, rows, offsets)

    def permute(self, hidden: Tensor) -> Tensor:
        return _with_transpose(hidden, self._copy, self._sum)

    def unpermute(self, rows: Tensor) -> Tensor:
        return _with_transpose(rows, self._sum, self._copy)

    def _copy(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self.token_of_row)

    def _sum(self, rows: Tensor) -> Tensor:
        if self.offsets is not None and len(rows) == 0:  # no token chose this rank's experts
            return rows.new_zeros(len(self.offsets), rows.shape[1])
        return sum_rows(rows, self.rows_of_token, self.offsets)


def _sample_bags(draw: Draw, rows: Tensor, indices: Tensor, offsets: Tensor | None) -> list[Any]:
    if offsets is not None:
        offsets = torch.tensor([0, 0, 1, 9, 11], device=draw.device)
    return [draw.rows(rows), draw.integers(draw.ROWS, 13, *indices.shape[1:]), offsets]


@fused(_sample_bags)
def sum_rows(rows: Tensor, indices: Tensor, offsets: Tensor | None) -> Tensor:
    """Sum the rows that each row of `indices` names, or each run of it from one of `offsets`."""
    return F.embedding_bag(indices, rows, offsets, mode="sum")


def _with_transpose(values: Tensor, move: Move, move_back: Move) -> Tensor:
    return (
        _WithTranspose.apply(values, move, move_back) if torch.is_grad_enabled() else move(values)
    )


class _WithTranspose(torch.autograd.Function):
    """Applies a linear row operation, with its transpose `move_back` as the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, move: Move, move_back: Move) -> Tensor:
        ctx.move_back = move_back
        return move(values.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move_back(gradient.contiguous()), None, None


@fused(lambda draw, keys, size: (draw.integers(size, 4099, keys.shape[1]), size))
def sort_keys(keys: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the keys [row, n], each less than `size`, stably and as one flat list.

    Returns the fields of a `Reordering`, and the row that each sorted key came from.
    """
    flat = keys.flatten()
    order = flat.argsort(stable=True)
    counts = flat.new_zeros(size).scatter_(0, flat, 1, reduce="add")  # `bincount` would sync
    return order, order.argsort(), counts, order // keys.shape[1]


def _sample_runs(draw: Draw, lengths: Tensor, _total: int) -> tuple[Tensor, int]:
    drawn = (draw.integers(400, *lengths.shape) - 100).clamp(min=0)
    return drawn, int(drawn.sum())


@fused(_sample_runs)
def transpose_runs(lengths: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of the `Reordering` that sorts runs by their column in `lengths`.

    The runs lie row by row, and have `total` elements in all.
    """
    columns = torch.arange(lengths.shape[1], device=lengths.device).repeat(len(lengths))
    order = columns.repeat_interleave(lengths.flatten(), output_size=total).argsort(stable=True)
    return order, order.argsort(), lengths.sum(dim=0)


@dataclass(frozen=True)
class Reordering:
    """A one-to-one reordering that sorts rows by a key, and its inverse."""

    order: Tensor
    inverse: Tensor
    counts: Tensor  # of the rows with each key

    def apply(self, rows: Tensor) -> Tensor:
        return _with_transpose(rows, self._select_in_order, self._select_inverse)

    def undo(self, rows: Tensor) -> Tensor:
        return _with_transpose(rows, self._select_inverse, self._select_in_order)

    def _select_in_order(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.order)

    def _select_inverse(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.inverse)
