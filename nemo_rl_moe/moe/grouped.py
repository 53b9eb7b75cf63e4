"""The grouped GEMM: one matrix product for all local experts, over rows sorted by expert."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.cpu import kernels, products
from nemo_rl_moe.gpu.fused import Draw, fused
from nemo_rl_moe.moe.main_grad import main_grad_of

_ALIGNMENT_BYTES = 16


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix.

    rows [M, in], weight [E, out, in], ends [E] int32 -> [M, out]. Rows past the last end are left
    unwritten.
    """
    if _adds_on_the_gpu(rows, weight):
        return _Product.apply(rows.contiguous(), weight, ends, _ON_A_GPU)
    if not kernels.serves(rows):
        return plain_product(rows, weight, ends)
    counts_fit = (
        ends.dtype == torch.int32 and ends.shape == weight.shape[:1] and ends[-1] <= rows.shape[0]
    )
    if not (counts_fit and rows.shape[1] == weight.shape[2] and weight.dtype == rows.dtype):
        raise ValueError(
            f"{list(rows.shape)} rows that end at {ends} do not match weights {list(weight.shape)}"
        )
    return _native_product(rows, weight, ends)


def dense_product(hidden: Tensor, weight: Tensor) -> Tensor:
    """Compute a dense linear layer with our CPU kernels, as one expert. Needs `kernels.serves`.

    hidden [..., in], weight [out, in] -> [..., out].
    """
    rows = hidden.flatten(0, -2)
    ends = torch.full((1,), rows.shape[0], dtype=torch.int32)
    return _native_product(rows, weight[None], ends).unflatten(0, hidden.shape[:-1])


def linear(hidden: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear`, with our kernels for bfloat16 on a CPU, where torch can be very slow."""
    if hidden.dtype == torch.bfloat16 and kernels.serves(hidden):
        return dense_product(hidden, weight)
    return F.linear(hidden, weight)


def plain_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Compute `grouped_product` with torch's kernel, on any device."""
    if len(rows) == 0:
        # The kernel's backward fails on no rows, and peers wait for this rank's (zero) gradients.
        return rows @ weight[0].T
    width_out = weight.shape[1]
    rows, weight = with_widths_aligned(rows, weight, _ALIGNMENT_BYTES // rows.element_size())
    by_input = weight.transpose(1, 2)
    if by_input.requires_grad:
        by_input.register_hook(functools.partial(_without_garbage, ends))
    return first_columns(torch._grouped_mm(rows, by_input, offs=ends), width_out)


def _without_garbage(ends: Tensor, of_weight: Tensor) -> Tensor:
    """On Blackwell, torch may leave garbage in the gradient of an expert that has no rows."""
    if ends.is_cuda and torch.cuda.get_device_capability(ends.device)[0] >= 10:
        of_weight.masked_fill_(ends.diff(prepend=ends.new_zeros(1))[:, None, None] == 0, 0)
    return of_weight


def with_widths_aligned(rows: Tensor, weight: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Zero-pad the input and output widths to multiples of `step`."""
    _, width_out, width_in = weight.shape
    if width_in % step or width_out % step:
        pad_in, pad_out = -width_in % step, -width_out % step
        return F.pad(rows, (0, pad_in)), F.pad(weight, (0, pad_in, 0, pad_out))
    return rows.contiguous(), weight


def first_columns(result: Tensor, width: int) -> Tensor:
    """Drop a grouped kernel's padding, and hand it a contiguous gradient, as it requires."""
    if result.requires_grad:
        result.register_hook(Tensor.contiguous)
    return result if result.shape[1] == width else result[:, :width]


def _native_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Product.apply(rows, weight, ends, _ON_A_CPU)
    return products.forward(rows, weight, ends)


class _Kernels(NamedTuple):
    """A device's three grouped GEMMs, with the arguments that they have in `cpu/products.py`."""

    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    input_gradient: Callable[[Tensor, Tensor, Tensor], Tensor]
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor, Tensor], None]


class _Product(torch.autograd.Function):
    """The grouped GEMM, whose weight's gradient goes straight to DDP's buffer if there is one."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, gemms: _Kernels) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)
        ctx.gemms, ctx.main_grad = gemms, main_grad_of(weight)
        return gemms.forward(rows, weight, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        rows, weight, ends = ctx.saved_tensors
        gemms, gradient, of_rows, of_weight = ctx.gemms, gradient.contiguous(), None, None

        def add_gradient(total: Tensor) -> None:
            gemms.add_weight_gradient(gradient, rows, total, ends)

        if ctx.needs_input_grad[0]:
            of_rows = gemms.input_gradient(gradient, weight, ends)
        if ctx.main_grad:
            ctx.main_grad.accumulate(add_gradient)
        elif ctx.needs_input_grad[1]:
            add_gradient(of_weight := weight.new_zeros(weight.shape))
        return of_rows, of_weight, None, None


def _adds_on_the_gpu(rows: Tensor, weight: Tensor) -> bool:
    """Whether our GPU kernel fits: a bfloat16 weight of aligned widths, with a `main_grad`."""
    return (
        rows.is_cuda
        and torch.is_grad_enabled()
        and rows.dtype == torch.bfloat16
        and len(rows) > 0
        and main_grad_of(weight) is not None
        and not any(width * rows.element_size() % _ALIGNMENT_BYTES for width in weight.shape[1:])
    )


def _sample(draw: Draw, gradient: Tensor, rows: Tensor, total: Tensor, _: Tensor) -> Any:
    """Three experts, of which one is idle. The widths shrink, and keep their alignment."""
    width_out, width_in = (min(width, 256 + width % 256) for width in total.shape[1:])
    return (
        draw.normal((300, width_out), gradient.dtype),
        draw.normal((300, width_in), rows.dtype),
        draw.normal((3, width_out, width_in), total.dtype) * 10,
        torch.tensor([37, 37, 300], dtype=torch.int32, device=draw.device),
    )


@fused(_sample)
def add_grouped_product(gradient: Tensor, rows: Tensor, total: Tensor, ends: Tensor) -> None:
    """Add the gradient of each expert's weight to `total`, [E, out, in]."""
    total.add_(_without_garbage(ends, torch._grouped_mm(gradient.T, rows, offs=ends)))


_ON_A_CPU = _Kernels(products.forward, products.input_gradient, products.add_weight_gradient)
_ON_A_GPU = _Kernels(
    lambda rows, weight, ends: torch._grouped_mm(rows, weight.mT, offs=ends),
    lambda gradient, weight, ends: torch._grouped_mm(gradient, weight, offs=ends),
    add_grouped_product,
)
