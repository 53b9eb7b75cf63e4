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

# Computes a weight's gradient, and adds it to the tensor that it is given.
AddGradient = Callable[[Tensor], None]


class MainGrad:
    """DDP's buffer for one weight. A `backward` that uses it gives autograd no gradient."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    def accumulate(self, add_gradient: AddGradient) -> None:
        parameter, marks = self.parameter, vars(self.parameter)
        add_gradient(marks["main_grad"])
        # With these marks DDP's hook ignores `grad`, although it asserts that there is one.
        # Megatron sets the second on a tied embedding.
        marks["grad_added_to_main_grad"], marks["zero_out_wgrad"] = True, False
        parameter.grad = parameter.new_empty(()).expand(parameter.shape)
        if "other_gradients" not in marks:
            hook = functools.partial(_add_other, weakref.ref(parameter))
            marks["other_gradients"] = parameter.register_hook(hook)


class _DeferredMainGrad(MainGrad):
    """The same buffer, for which gradients are not computed until `flush`."""

    def __init__(self, parameter: Tensor) -> None:
        super().__init__(parameter)
        self.waiting: list[AddGradient] = []

    def accumulate(self, add_gradient: AddGradient) -> None:
        self.waiting.append(add_gradient)

    def flush(self) -> None:
        while self.waiting:
            super().accumulate(self.waiting.pop())


def main_grad_of(weight: Tensor) -> MainGrad | None:
    """Return the buffer of a parameter or of its `deferred` alias, if DDP has one for it."""
    marks = vars(weight)
    if weight.is_cuda and not fused.is_on():
        return None
    return MainGrad(weight) if "main_grad" in marks else marks.get("deferred_main_grad")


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
    if not (main_grad_of(parameter) and torch.is_grad_enabled()):
        return parameter
    main_grad = _DeferredMainGrad(parameter)
    alias = _FlushInBackward.apply(parameter, main_grad)
    vars(alias)["deferred_main_grad"] = main_grad
    return alias


class _FlushInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, main_grad: _DeferredMainGrad) -> Tensor:
        ctx.main_grad = main_grad
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.main_grad.flush()
        return gradient, None
