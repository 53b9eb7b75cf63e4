"""Dense products on a GPU that skip a rounding: of the result, or of the weight's gradient."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl_moe.gpu.fused import Draw, fused
from nemo_rl_moe.moe.main_grad import main_grad_of


def gpu_linear(hidden: Tensor, weight: Tensor, in_float32: bool = False) -> Tensor:
    """Compute `F.linear`. The GEMM of the weight's gradient adds to DDP's buffer, if there is one.

    With `in_float32` the result is not rounded. The backward pass is in the weight's type.
    """
    return _Product.apply(hidden.flatten(0, -2), weight, in_float32).unflatten(0, hidden.shape[:-1])


def widened_product(rows: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `rows @ weight.T` in `dtype`.

    For float32, a 16-bit GEMM returns its accumulator, so no operand is copied.
    """
    if dtype == torch.float32 != rows.dtype:
        return torch.mm(rows, weight.T, out_dtype=dtype)
    return rows.to(dtype) @ weight.to(dtype).T


class Float32Head(tensor_parallel.ColumnParallelLinear):
    """Computes logits in float32 from 16-bit inputs and weights, as vLLM's `head_dtype` does."""

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if options["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, options["tp_group"])
        if not input.is_cuda:
            return F.linear(input.float(), weight.float())
        return gpu_linear(input, weight, in_float32=True)


def _sample(draw: Draw, gradient: Tensor, rows: Tensor, total: Tensor) -> list[Tensor]:
    return [
        draw.normal((draw.ROWS, 40), gradient.dtype),
        draw.normal((draw.ROWS, 72), rows.dtype),
        draw.normal((40, 72), total.dtype),
    ]


def _add_in_cublas(gradient: Tensor, rows: Tensor, total: Tensor) -> None:
    if total.dtype == rows.dtype:
        total.addmm_(gradient.T, rows)
    else:
        torch.addmm(total, gradient.T, rows, out_dtype=total.dtype, out=total)


@fused(_sample, kernel=_add_in_cublas)
def add_product(gradient: Tensor, rows: Tensor, total: Tensor) -> None:
    """Add a linear layer's weight gradient to `total`."""
    total.add_(gradient.T @ rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, in_float32: bool) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.main_grad = main_grad_of(weight)
        return widened_product(rows, weight, torch.float32 if in_float32 else rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        gradient, of_weight = gradient.to(rows.dtype), None
        if ctx.main_grad:
            ctx.main_grad.accumulate(functools.partial(add_product, gradient, rows))
        elif ctx.needs_input_grad[1]:
            of_weight = gradient.T @ rows
        return gradient @ weight if ctx.needs_input_grad[0] else None, of_weight, None
