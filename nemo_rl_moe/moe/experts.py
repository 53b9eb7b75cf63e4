"""Ragged experts: no padding, so time and memory follow the number of routed rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl_moe.moe.grouped import grouped_product


class GroupedLinear(nn.Module):
    def __init__(self, experts: int, width_in: int, width_out: int, config: Any) -> None:
        super().__init__()
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.empty(experts, width_out, width_in, dtype=config.params_dtype, device=device))

    def forward(self, rows: Tensor, ends: Tensor) -> tuple[Tensor, None]:
        return grouped_product(rows, self.weight, ends), None


class RaggedExperts(nn.Module):
    """Stands where Megatron's SequentialMLP does. Under ETP each rank holds a slice of every local expert."""

    def __init__(self, num_local_experts: int, config: Any, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.expert_tensor_parallel_size
        self.linear_fc1 = GroupedLinear(num_local_experts, config.hidden_size, 2 * width, config)  # gate, then up
        self.linear_fc2 = GroupedLinear(num_local_experts, width, config.hidden_size, config)
        self.recompute = config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        ends = tokens_per_expert.to(rows.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        gate_up, _ = self.linear_fc1(rows, ends)  # [M, 2 * width]
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._down, gate_up, probs, ends, use_reentrant=False, preserve_rng_state=False), None
        return self._down(gate_up, probs, ends), None

    def _down(self, gate_up: Tensor, probs: Tensor, ends: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        # A float64 router would otherwise promote, and save, the whole activation.
        weights = probs.to(torch.float32 if probs.dtype == torch.float64 else probs.dtype)[:, None]
        return self.linear_fc2((F.silu(gate) * up * weights).to(gate_up.dtype), ends)[0]
