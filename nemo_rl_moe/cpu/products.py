"""A linear layer's grouped GEMMs on a CPU (forward and both gradients), and the kernel choice.

Our C kernels are the default. They do not use AMX, so if torch does, torch computes every large
bfloat16 product. The choice depends on the CPU, the environment and the shapes, never on a timing,
so ranks agree and runs are reproducible.

Rows are sorted by expert, and `ends` [E] int32 says where each expert's rows stop. Weights are [E,
out, in]. These functions have no autograd; `moe/grouped.py` adds it.
"""

import os
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.cpu import kernels, onednn, torch_products

# Up to this many rows, a product is bound by reading the weights. Our kernels read them in place,
# while oneDNN first copies them into AMX's layout.
FEW_ROWS = 16
# Below this many multiply-adds, our kernels take about as long as torch's call overhead.
LEAST_WORK = 1 << 22


def torch_takes_large_products(dtype: torch.dtype) -> bool:
    pin = os.environ.get(kernel_switches.PRODUCTS) or "auto"
    if pin != "auto":
        return pin == "torch"
    return dtype == torch.bfloat16 and kernels.may_use_bfloat16() and onednn.uses_amx()


def torch_takes(count: int, weight: Tensor) -> bool:
    """Whether torch, rather than our kernel, multiplies `count` rows by one expert's weight."""
    return _is_large(count, weight.shape) and torch_takes_large_products(weight.dtype)


def _is_large(count: int, shape: torch.Size) -> bool:
    return count > FEW_ROWS and count * shape[-2] * shape[-1] >= LEAST_WORK


def choice() -> kernel_switches.Choice:
    """Return the kernels that this process would choose, for comparison with other nodes."""
    best = ["0", *kernels.usable_instructions()][-1]
    return kernel_switches.Choice(best, torch_takes_large_products(torch.bfloat16))


def name(dtype: torch.dtype) -> str:
    """Describe the kernels in use, for messages. It assumes `kernels.exist(dtype)`."""
    if not torch_takes_large_products(dtype):
        return "our CPU kernels"
    is_pinned = os.environ.get(kernel_switches.PRODUCTS) == "torch"
    why = f"as {kernel_switches.PRODUCTS} asks" if is_pinned else "on AMX"
    return f"our CPU kernels, with torch's for large products, {why}"


def forward(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its weight. rows [M, in] -> [M, out]."""
    return _multiply("forward", rows, weight, ends)


def input_gradient(gradient: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Return the gradient of `forward`'s rows. gradient [M, out] -> [M, in]."""
    return _multiply("input_gradient", gradient, weight, ends)


def add_weight_gradient(gradient: Tensor, rows: Tensor, total: Tensor, ends: Tensor) -> None:
    """Add each expert's `gradient.T @ rows` to `total`, which has their type or is float32."""
    kernel, gradient, rows = "add_weight_gradient", gradient.contiguous(), rows.contiguous()
    if not _any_by_torch(rows, total.shape):
        return _call(kernel, gradient, rows, total, ends, total.shape)
    for part in _parts(ends, total):
        operands, own = (gradient[part.rows], rows[part.rows]), total[part.experts]
        if part.by_torch:
            torch_products.add_weight_gradient(*operands, own[0])
        else:
            _call(kernel, *operands, own, ends[part.experts] - part.rows.start, own.shape)


def _multiply(kernel: str, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    rows, weight = rows.contiguous(), weight.contiguous()
    result = rows.new_empty(rows.shape[0], weight.shape[1 if kernel == "forward" else 2])
    if not _any_by_torch(rows, weight.shape):
        _call(kernel, rows, weight, result, ends, weight.shape)
        return result
    rows, matrices = rows.detach(), (weight.mT if kernel == "forward" else weight).detach()
    last = int(ends[-1])
    # Go in order, because torch's product may overwrite rows of later parts.
    for part in _parts(ends, weight):
        start, stop = part.rows.start, part.rows.stop
        if part.by_torch:
            matrix = matrices[part.experts.start]
            torch_products.multiply(rows[start:last], matrix, result[start:last], stop - start)
        else:
            own = weight[part.experts]
            _call(kernel, rows[start:], own, result[start:], ends[part.experts] - start, own.shape)
    return result


def _any_by_torch(rows: Tensor, shape: torch.Size) -> bool:
    """Whether torch might compute any expert, that is, one that received all of these rows."""
    return _is_large(rows.shape[0], shape) and torch_takes_large_products(rows.dtype)


class _Part(NamedTuple):
    """The work of one call: one expert for torch, or consecutive experts for our kernel."""

    experts: slice
    rows: slice
    by_torch: bool


def _parts(ends: Tensor, weight: Tensor) -> Iterator[_Part]:
    bounds, shape = [0, *ends.tolist()], weight.shape

    def is_large(expert: int) -> bool:
        return _is_large(bounds[expert + 1] - bounds[expert], shape)

    for by_torch, series in groupby(range(len(ends)), is_large):
        experts = list(series)
        for called in [[expert] for expert in experts] if by_torch else [experts]:
            first, after = called[0], called[-1] + 1
            yield _Part(slice(first, after), slice(bounds[first], bounds[after]), by_torch)


def _call(
    kernel: str, first: Tensor, second: Tensor, result: Tensor, ends: Tensor, shape: torch.Size
) -> None:
    in_float32 = result.dtype == torch.float32
    kernels.call(kernel, (first, second, result, ends), *shape, in_float32, torch.get_num_threads())
