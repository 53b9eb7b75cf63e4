"""Create the parameters that are not part of Megatron's parallel linear layers."""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_moe.moe.grouped import linear


def local_parameter(config: Any, *shape: int) -> nn.Parameter:
    """Create a parameter whose gradient Megatron does not sum over the TP ranks."""
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))


def replicated_parameter(config: Any, *shape: int) -> nn.Parameter:
    """Create a parameter that is replicated on every TP rank.

    Under sequence parallelism Megatron sums its gradient over them.
    """
    parameter = local_parameter(config, *shape)
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter


class ReplicatedLinear(nn.Module):
    def __init__(self, width_in: int, width_out: int, config: Any) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, width_out, width_in)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return linear(hidden, self.weight), None


class ScalarHead(nn.Module):
    """An output layer that gives one float32 number for each row.

    Every TP rank applies it to all rows, so each already has its whole gradient.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = local_parameter(config, 1, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() @ self.weight.float().t())[:, 0]
