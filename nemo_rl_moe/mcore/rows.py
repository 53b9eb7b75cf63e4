"""Select rows that may repeat, as a prompt's do once for each of its completions."""

from typing import Any

import torch
from torch import Tensor


def select_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`index_select`, with the gradient summed in float32.

    Torch's own would round after each bfloat16 term.
    """
    if values.dtype == torch.float32 or not values.requires_grad:
        return values.index_select(0, rows)
    return _SelectRows.apply(values, rows)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = values.shape
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, rows, gradient.float()).to(gradient.dtype), None
