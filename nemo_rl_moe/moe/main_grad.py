"""Add a weight's gradient straight into DDP's buffer, `main_grad`, at once or later in the pass.

Otherwise the gradient would be written whole, rounded to the weight's type, and read again by DDP.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_moe.gpu import fused

Add = Callable[[Tensor], None]  # adds a gradient to the buffer that it is given
Take = Callable[[Add], None]  # calls an `Add` with a weight's buffer, now or later


def main_grad_taker(weight: Tensor) -> Take | None:
    """Return what takes the gradient of `weight`, or None if DDP has no buffer for it.

    A `backward` that uses it gives autograd no gradient for the weight.
    """
    marks = vars(weight)
    if weight.is_cuda and not fused.is_on():
        return None
    if "deferred_gradients" in marks:
        return marks["deferred_gradients"].append
    return functools.partial(_add_now, weight) if "main_grad" in marks else None


def _add_now(parameter: Tensor, add: Add) -> None:
    marks = vars(parameter)
    add(marks["main_grad"])
    # With these marks DDP's hook ignores `grad`, although it asserts that there is one. Megatron
    # sets the second on a tied embedding.
    marks["grad_added_to_main_grad"], marks["zero_out_wgrad"] = True, False
    parameter.grad = parameter.new_empty(()).expand(parameter.shape)
    if "other_gradients" not in marks:
        hook = functools.partial(_add_other, weakref.ref(parameter))
        marks["other_gradients"] = parameter.register_hook(hook)


def _add_other(reference: Callable[[], Any], gradient: Tensor | None) -> None:
    """Add the gradient from any other use of the weight, such as a tied embedding's."""
    parameter = reference()
    if gradient is not None and parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(gradient)
        parameter.grad = None


def deferred(parameter: Tensor) -> Tensor:
    """Return an alias of a weight, whose gradient is computed when backward returns to this call.

    Called just after a collective starts, it lets that gradient overlap the collective's backward.
    """
    take = main_grad_taker(parameter)
    if not (take and torch.is_grad_enabled()):
        return parameter
    waiting: list[Add] = []
    alias = _Deferring.apply(parameter, take, waiting)
    vars(alias)["deferred_gradients"] = waiting
    return alias


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, take: Take, waiting: list[Add]) -> Tensor:
        ctx.take, ctx.waiting = take, waiting
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        while ctx.waiting:
            ctx.take(ctx.waiting.pop())
        return gradient, None, None
