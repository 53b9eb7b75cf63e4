"""An output layer whose logits are not rounded to the 16 bits of its weights."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor


class Float32Head(tensor_parallel.ColumnParallelLinear):
    """Computes logits in float32 from 16-bit inputs and weights, as vLLM's `head_dtype` does."""

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if options["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, options["tp_group"])
        if not input.is_cuda:
            return F.linear(input.float(), weight.float())
        return _Float32Product.apply(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])


class _Float32Product(torch.autograd.Function):
    """A 16-bit GEMM that returns its float32 accumulator, and so needs no copy of the weights."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.mm(rows, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(rows.dtype)
        return gradient @ weight, gradient.T @ rows if ctx.needs_input_grad[1] else None
