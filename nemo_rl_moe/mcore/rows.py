"""Row indices, and what is done to rows in float32: products, and the gradient of a selection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(device: torch.device, *arrays: Sequence[int] | NDArray[np.int64]) -> list[Tensor]:
    """Copy index arrays to the device in one transfer, since each transfer blocks the host."""
    joined = np.concatenate([np.asarray(array, np.int64) for array in arrays])
    return list(torch.as_tensor(joined, device=device).split([len(array) for array in arrays]))


def product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """A batched product that is not rounded to a 16-bit type."""
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if left.is_cuda and left.dtype != torch.float32 and not needs_gradient:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def select_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Select rows like `index_select`, but sum the gradient in float32.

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
