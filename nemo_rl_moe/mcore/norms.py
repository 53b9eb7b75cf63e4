"""Our RMSNorm modules, with the constructor signature that Megatron's layers expect."""

from typing import Any

import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_rl_moe.mcore.heads import normed_and_rotated
from nemo_rl_moe.mcore.parameters import replicated_parameter


class RMSNorm(nn.Module):
    """Replaces Megatron's norm, which refuses sequence parallelism without Transformer Engine."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = replicated_parameter(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.zero_centred and hidden.is_cuda:
            heads = hidden.flatten(1, -2)[:, :, None] if hidden.dim() > 2 else hidden[:, None, None]
            gains = self.weight, None
            return normed_and_rotated(heads, gains, eps=self.eps, zero_centred=True)[0].view_as(
                hidden
            )
        if self.zero_centred:  # in bfloat16, adding 1 would round most of the weight away
            gain = self.weight.float() + 1
            return F.rms_norm(hidden.float(), gain.shape, gain, self.eps).to(hidden.dtype)
        return F.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


class _AllHeadsNorm(nn.Module):
    """RMSNorm across all of a token's heads, including those on other TP ranks.

    Megatron sums the weight's gradient over the TP ranks.
    """

    heads_field: str

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.ranks = eps, config.tensor_model_parallel_size
        heads = getattr(config, self.heads_field)
        self.weight = replicated_parameter(config, heads * hidden_size)
        self.first = parallel_state.get_tensor_model_parallel_rank() * heads // self.ranks

    def forward(self, heads: Tensor) -> Tensor:  # [token, 1, head, width]
        count, width = heads.shape[2:]
        wide = heads.float()
        # If TP replicates key heads, it replicates all equally, so the mean is unchanged.
        mean = wide.square().mean(dim=(2, 3), keepdim=True) / self.ranks
        mean = tensor_parallel.reduce_from_tensor_model_parallel_region(mean)
        mean = tensor_parallel.copy_to_tensor_model_parallel_region(mean)
        weight = self.weight.view(-1, width)[self.first : self.first + count]
        return (wide * (mean + self.eps).rsqrt() * weight).to(heads.dtype)


class AllQueriesNorm(_AllHeadsNorm):
    heads_field = "num_attention_heads"


class AllKeysNorm(_AllHeadsNorm):
    heads_field = "num_query_groups"
