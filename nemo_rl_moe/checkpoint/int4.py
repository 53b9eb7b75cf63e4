"""Dequantise the packed INT4 weights that `models/int4.py` describes."""

import torch
from torch import Tensor


def dequantise(packed: Tensor, scales: Tensor, group: int, columns: int) -> Tensor:
    """Return the float32 rows, of `columns` values each, that `packed` and `scales` stand for.

    A word's first value is in its lowest four bits, and is stored with 8 added to it.
    """
    octets = packed.contiguous().view(torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)[:, :columns]
    return codes.float().sub_(8).mul_(scales.repeat_interleave(group, dim=1)[:, :columns])
