"""SwiGLU, fused with the multiplication by each row's routing weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.gpu.fused import Draw, fused


def swiglu(gate_up: Tensor, weights: Tensor | None) -> Tensor:
    """Return silu(gate) * up * weights, from gate_up [row, 2 * width] and any weights [row, 1]."""
    return (_SwiGLU.apply if torch.is_grad_enabled() else _forward)(gate_up, weights)


def narrowed(weights: Tensor) -> Tensor:
    """Round a float64 router's weights to float32, or they would promote the whole activation."""
    return weights.float() if weights.dtype == torch.float64 else weights


def _sample(draw: Draw, *tensors: Tensor | None) -> list[Tensor | None]:
    return list(map(draw.rows, tensors))


@fused(_sample)
def weighted_swiglu(gate_up: Tensor, weights: Tensor | None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if weights is None:
        return F.silu(gate).mul_(up)
    return F.silu(gate).mul_(up).mul_(narrowed(weights))


@fused(_sample)
def weighted_swiglu_backward(
    gradient: Tensor, gate_up: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    of_gate_up = torch.empty_like(gate_up)
    (gate, up), (of_gate, of_up) = gate_up.chunk(2, dim=1), of_gate_up.chunk(2, dim=1)
    opened, weights = F.silu(gate), None if weights is None else narrowed(weights)
    weighted = (gradient * (1 if weights is None else weights)).to(gate_up.dtype)
    torch.mul(weighted, opened, out=of_up)
    torch.ops.aten.silu_backward.grad_input(weighted.mul_(up), gate, grad_input=of_gate)
    if weights is None:
        return of_gate_up, None
    return of_gate_up, opened.mul_(up).to(weights.dtype).mul_(gradient).sum(dim=1, keepdim=True)


def _forward(gate_up: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None or not kernels.serves(gate_up):
        return weighted_swiglu(gate_up, weights)
    result = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    tensors = gate_up.contiguous(), weights.float().contiguous(), result
    kernels.call("swiglu", tensors, *result.shape, torch.get_num_threads())
    return result


def _gradients_in_c(gate_up: Tensor, weights: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    results = gate_up.new_empty(gate_up.shape), torch.empty(weights.shape, dtype=torch.float32)
    inputs = [each.contiguous() for each in (gate_up, weights.float(), gradient)]
    kernels.call("swiglu_gradients", [*inputs, *results], *gradient.shape, torch.get_num_threads())
    return results


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that saves only its inputs for backward, which is half of what autograd would."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        return _forward(gate_up, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        gate_up, weights = ctx.saved_tensors
        if weights is not None and kernels.serves(gate_up):
            return _gradients_in_c(gate_up, weights, gradient)
        return weighted_swiglu_backward(gradient, gate_up, weights)
