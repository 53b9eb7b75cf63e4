"""Make a model on the CPU fast: our kernels for its dense layers, and a heap that is reused without piling up."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.moe.grouped import dense_product

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_IDLE = 256 << 20
_FREE_BYTES = 8  # the place of `fordblks` in glibc's account of its heap


class _HeapAccount(ctypes.Structure):
    _fields_ = (("values", ctypes.c_size_t * 10),)


def tune(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "_forward_impl"):
            vars(module)["_forward_impl"] = functools.partial(_product, module._forward_impl)
    if hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        # glibc maps large blocks apart and hands freed memory back at once, so each tensor pays for page faults.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_IDLE)
        libc.mallinfo2.restype = _HeapAccount
        model.register_forward_pre_hook(lambda *_: _release_holes(libc))


def _product(
    theirs: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None, **more: Any
) -> Tensor:
    """Megatron keeps the products that involve communication."""
    if more["allreduce_dgrad"] or more["sequence_parallel"] or not kernels.serves(input):
        return theirs(input, weight, bias=bias, **more)
    return dense_product(input, weight) if bias is None else dense_product(input, weight) + bias


def _release_holes(libc: ctypes.CDLL) -> None:
    """Microbatches differ in size, so the holes that one leaves do not suit the next, and would add to its peak."""
    if torch.is_grad_enabled() and libc.mallinfo2().values[_FREE_BYTES] > _MOST_IDLE:
        libc.malloc_trim(0)
