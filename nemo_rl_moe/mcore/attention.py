"""Our attention core and norm, as Megatron's layers call them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from nemo_rl_moe.mcore.rope import Rotation, rotate

# (layer, query, key, value, scale) -> output, each tensor [token, head, width].
# Training and decoding bring their own.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


@dataclass(kw_only=True)
class AttentionPlan(PackedSeqParams):
    """The positions and the attention function of one forward pass.

    It travels as `packed_seq_params`, which Megatron hands to every layer, also in recomputation.
    """

    rotation: Rotation
    attend: Attend


class CoreAttention(nn.Module):
    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1
        self.scale = config.softmax_scale or config.kv_channels**-0.5

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        *,
        packed_seq_params: AttentionPlan,
        **_: Any,
    ) -> Tensor:  # [token, 1, head, width] -> [token, 1, head * width]
        plan = packed_seq_params
        query, key = self.rotated(query, plan), self.rotated(key, plan)
        context = plan.attend(self.layer, query, key, value.squeeze(1), self.scale)
        return context.reshape(context.shape[0], 1, -1)

    def rotated(self, heads: Tensor, plan: AttentionPlan) -> Tensor:
        """Apply RoPE. [token, 1, head, width] -> [token, head, width]."""
        half = heads.shape[-1] // 2
        return rotate(heads[:, 0, :, :half], heads[:, 0, :, half:], plan.rotation)


def new_parameter(config: Any, *shape: int) -> nn.Parameter:
    """A weight that every TP rank holds whole.

    Under sequence parallelism Megatron sums its gradient over them.
    """
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    parameter = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter


class RMSNorm(nn.Module):
    """Replaces Megatron's norm, which refuses sequence parallelism without Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = new_parameter(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
