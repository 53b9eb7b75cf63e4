"""Keep an adapter's change from being rounded away when it is merged into bfloat16 weights.

A change below half of a weight's last bit vanishes when the sum is rounded to the nearest value.
A model with such a change is therefore stored in float32, with a `merged_adapter.json` beside it.
A bfloat16 run rounds those weights stochastically, which keeps the change on average, and its
export adds back what the rounding took off.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint.manifest import MERGED_ADAPTER
from nemo_rl_moe.checkpoint.model_folder import write_json

NOTICEABLE_SHARE = 0.02  # of the adapter's change
_DROPPED_BITS = 16  # bfloat16 is the upper half of a float32


@dataclass
class RoundingLoss:
    """How much of a merge's change bfloat16 would lose, as a ratio of norms over all tensors."""

    squared_change: float = 0.0
    squared_error: float = 0.0

    def add(self, base: Tensor, change: Tensor) -> None:
        error = (base + change).bfloat16().float().sub_(base).sub_(change)
        self.squared_change += float(change.norm()) ** 2
        self.squared_error += float(error.norm()) ** 2

    @property
    def share(self) -> float:
        return math.sqrt(self.squared_error / self.squared_change) if self.squared_change else 0.0

    @property
    def is_noticeable(self) -> bool:
        return self.share > NOTICEABLE_SHARE


def mark_merged_adapter(folder: Path) -> None:
    """Record that the weights in `folder` hold a change that bfloat16 would round away."""
    write_json(folder / MERGED_ADAPTER, {"format_version": 1})


def rounding_noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(1 << _DROPPED_BITS, shape, generator=generator, dtype=torch.int32)


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """Round each value to one of its two bfloat16 neighbours, so that its mean is the value."""
    bits = values.float().view(torch.int32) + noise
    return bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32).bfloat16()
