"""Block-wise FP8, the format of DeepSeek-V3's weights: E4M3 values and a float32 scale per block.

A weight is its value times its block's scale. Weight updates and exports both use this format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.models.fp8 import BLOCK, fused_name
from nemo_rl_moe.models.tensors import Shape

DTYPE = "float8_e4m3fn"
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_LARGEST_EXPONENT = 127  # of a power-of-two scale, which must fit E8M0


def is_quantised(name: str, matrices: frozenset[str]) -> bool:
    """Whether a tensor is the weight of a module in `matrices`, which `Fp8.matrices` gives."""
    module, _, kind = name.rpartition(".")
    return kind == "weight" and fused_name(module) in matrices


def scales_shape(shape: Shape) -> Shape:
    return tuple(-(-size // BLOCK) for size in shape)


def quantise(weight: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """Return a matrix's values and scales. Each block's largest value is scaled to E4M3's largest.

    The bytes equal NeMo RL's, which fills the blocks at the edges with the matrix's last value.
    """
    (rows, columns), (high, wide) = weight.shape, scales_shape(weight.shape)
    padded = weight.float()
    if rows % BLOCK or columns % BLOCK:
        padded = weight[-1, -1].float().repeat(high * BLOCK, wide * BLOCK)
        padded[:rows, :columns] = weight
    blocks = padded.reshape(high, BLOCK, wide, BLOCK)
    largest = blocks.abs().amax(dim=(1, 3), keepdim=True)
    if power_of_two:
        exponent = (largest / _LARGEST).log2().ceil().clamp(max=_LARGEST_EXPONENT)
        factor = torch.where(exponent <= -_LARGEST_EXPONENT, 1.0, (-exponent).exp2())
    else:
        factor = torch.where((largest == 0) | largest.isinf(), 1.0, _LARGEST / largest)
    values = (blocks * factor).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return values.reshape(padded.shape)[:rows, :columns], factor.reciprocal().view(high, wide)


def dequantise(values: Tensor, scales: Tensor) -> Tensor:
    """Return the float32 matrix that `values` and `scales` stand for."""
    (rows, columns), (high, wide) = values.shape, scales.shape
    padded = F.pad(values.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.view(high, BLOCK, wide, BLOCK) * scales[:, None, :, None]
    return blocks.view(padded.shape)[:rows, :columns]
