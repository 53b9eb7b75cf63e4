"""One product for all local experts, over rows sorted by expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT_BYTES = 16


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times its matrix. rows [M, in], weight [E, out, in], ends [E] int32 -> [M, out]."""
    if len(rows) == 0:
        # The kernel's backward fails on no rows, and peers wait for this rank's (zero) gradients.
        return rows @ weight[0].T
    step, (_, width_out, width_in) = _ALIGNMENT_BYTES // rows.element_size(), weight.shape
    if width_in % step or width_out % step:
        rows = F.pad(rows, (0, -width_in % step))
        weight = F.pad(weight, (0, -width_in % step, 0, -width_out % step))
    result = torch._grouped_mm(rows.contiguous(), weight.transpose(1, 2), offs=ends)
    if result.requires_grad:
        result.register_hook(Tensor.contiguous)  # the kernel refuses a broadcast gradient
    return result if result.shape[1] == width_out else result[:, :width_out]
