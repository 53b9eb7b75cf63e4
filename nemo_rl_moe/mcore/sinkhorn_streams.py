"""DeepSeek-V4's manifold-constrained hyper-connections (mHC).

Their coefficients are computed in float32, and again in the backward pass, so that no float32 copy
of the streams is saved.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl_moe.mcore.parameters import replicated_parameter
from nemo_rl_moe.models.streams import SinkhornStreams
from nemo_rl_moe.moe.recomputation import recomputed


class _Coefficients(nn.Module):
    """Projects a token's streams to groups of coefficients. Each group has a learned scale."""

    def __init__(self, config: Any, spec: SinkhornStreams, sizes: list[int]) -> None:
        super().__init__()
        self.spec, self.sizes, self.norm_eps = spec, sizes, config.layernorm_epsilon
        self.fn = replicated_parameter(config, sum(sizes), spec.count * config.hidden_size)
        self.base = replicated_parameter(config, sum(sizes))
        self.scale = replicated_parameter(config, len(sizes))

    def input_and_logits(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the streams' sum, gated by the first group, and the other groups' logits."""
        wide = streams[:, 0].float()
        projected = F.linear(F.rms_norm(wide, wide.shape[1:], eps=self.norm_eps), self.fn.float())
        groups = projected.split(self.sizes, 1), self.base.split(self.sizes), self.scale.unbind()
        first, *others = (x * scale + base for x, base, scale in zip(*groups, strict=True))
        gates = first.sigmoid() + self.spec.eps
        summed = torch.bmm(gates[:, None], wide.unflatten(1, (self.spec.count, -1)))
        return summed.to(streams.dtype), others


class SinkhornMerge(_Coefficients):
    """Merges the streams into one, with a gate for each."""

    def __init__(self, config: Any, spec: SinkhornStreams) -> None:
        super().__init__(config, spec, [spec.count])

    def forward(self, streams: Tensor) -> Tensor:
        return recomputed(lambda x: self.input_and_logits(x)[0], streams)


class SinkhornConnection(_Coefficients):
    """Adds a block's gated output to each stream, and mixes them by a doubly stochastic matrix."""

    def __init__(self, config: Any, spec: SinkhornStreams) -> None:
        super().__init__(config, spec, [spec.count, spec.count, spec.count**2])

    def read(self, streams: Tensor) -> tuple[Tensor, Any]:
        result: Any = recomputed(self._read, streams)
        return result

    def _read(self, streams: Tensor) -> Any:
        hidden, (of_output, of_mixing) = self.input_and_logits(streams)
        count, eps = self.spec.count, self.spec.eps
        mixing = of_mixing.unflatten(1, (count, count)).softmax(dim=2) + eps  # [token, from, to]
        # Sinkhorn's iteration normalises columns and rows in turn. The softmax was its first step.
        for step in range(2 * self.spec.iterations - 1):
            mixing = mixing / (mixing.sum(dim=1 + step % 2, keepdim=True) + eps)
        return hidden, (2 * of_output.sigmoid(), mixing)

    def write(self, streams: Tensor, output: Tensor, carried: Any) -> Tensor:
        gates, mixing = (each.to(streams.dtype) for each in carried)
        apart = streams.view(len(streams), self.spec.count, -1)
        return torch.baddbmm(gates[..., None] * output, mixing.mT, apart).view_as(streams)
