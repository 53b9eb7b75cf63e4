"""Each row's log-probability and entropy, from vocab-parallel logits in the output layer's type.

Float32 logits never exist whole. The forward pass reads the logits once, and the backward pass
overwrites them with their gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_moe.gpu.fused import Draw, fused
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.policy.chosen_logits import over_vocabulary

_BLOCKS = 16  # of rows, so that the plain code's temporaries are a small part of the logits
_LEAST_BLOCK = 2**18  # logits
_LOWEST = -1e30  # stands for minus infinity, whose product with 0 would be NaN


def logprobs_and_entropy(
    model: PolicyModel, unscaled: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """Return [2, row], from the result of `PolicyModel.unscaled_logits`."""
    columns = targets - model.tp_rank * unscaled.shape[1]
    scale, cap = model.logit_scale(temperature), model.spec.model.logit_cap
    real = model.real_logits(unscaled)
    return _Softmax.apply(unscaled, columns, real, float(scale), float(cap) if cap else None)


def _blocks(logits: Tensor, *per_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(len(logits) // _BLOCKS, _LEAST_BLOCK // logits.shape[1], 1)
    return zip(*(each.split(size) for each in (logits, *per_row)), strict=True)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    wide = logits.to(torch.float32, copy=True)
    return wide.div_(cap).tanh_().mul_(cap) if cap else wide


def _sample(draw: Draw, logits: Tensor, _targets: Tensor, *more: Any) -> list[Any]:
    """A few rows with large logits, and some targets that belong to other ranks."""
    rows, width = 5, logits.shape[1]
    targets = draw.integers(2 * width, rows) - width // 2
    return [draw.normal((rows, width), logits.dtype) * 4, targets, *more]


@fused(_sample, limit=2e-5)  # both sides compute in float32, whatever the logits' type
def softmax_sums(
    logits: Tensor, targets: Tensor, real: int, scale: float, cap: float | None
) -> Tensor:
    """Return [row, 4]: the highest scaled logit, two sums, and the target's logit.

    The sums are of `exp(x)` and `x exp(x)`, where x is a logit less the highest. Columns from
    `real` on are padding. A target outside the real columns gives 0.
    """
    parts = []
    for block, own in _blocks(logits, targets[:, None]):
        scaled = _capped(block, cap).mul_(scale)
        chosen = scaled.gather(1, own.clamp(0, block.shape[1] - 1)) * ((own >= 0) & (own < real))
        scaled[:, real:] = _LOWEST
        highest = scaled.amax(1, keepdim=True)
        shifted = scaled.sub_(highest)[:, :real]
        terms = shifted.exp()
        sums = terms.sum(1, keepdim=True), terms.mul_(shifted).sum(1, keepdim=True)
        parts.append(torch.cat([highest, *sums, chosen], dim=1))
    return torch.cat(parts)


def _backward_sample(draw: Draw, logits: Tensor, targets: Tensor, _: Tensor, *more: Any) -> Any:
    logits, targets = _sample(draw, logits, targets)
    per_row = draw.normal((len(logits), 5), torch.float32)
    per_row[:, 0] = softmax_sums.plain(logits, targets, logits.shape[1], *more[1:])[:, 0]
    return [logits, targets, per_row, *more]


@fused(_backward_sample)
def softmax_backward(
    logits: Tensor, targets: Tensor, per_row: Tensor, real: int, scale: float, cap: float | None
) -> None:
    """Overwrite the logits with their gradient.

    `per_row` has the highest logit, the log of the sum of `exp(x)`, the entropy, and the gradients
    of the log-probability and of the entropy.
    """
    for block, own, numbers in _blocks(logits, targets[:, None], per_row):
        highest, log_total, entropy, of_logprob, of_entropy = numbers.split(1, dim=1)
        logprobs = _capped(block, cap)
        slope = 1 - (logprobs / cap).square_() if cap else None
        probs = logprobs.mul_(scale).sub_(highest).sub_(log_total).exp()
        result = logprobs.add_(entropy).mul_(-of_entropy).sub_(of_logprob).mul_(probs)
        is_own = (own >= 0) & (own < real)
        result.scatter_add_(1, own.clamp(0, block.shape[1] - 1), of_logprob * is_own)
        result[:, real:] = 0
        torch.mul(result, scale if slope is None else slope.mul_(scale), out=block)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, *options: Any) -> Tensor:
        own, total, weighted, chosen = softmax_sums(logits, targets, *options).unbind(1)
        highest = over_vocabulary(
            own.clone(memory_format=torch.contiguous_format), dist.ReduceOp.MAX
        )
        drop = own - highest
        factor = drop.exp()
        sums = torch.stack([total * factor, (weighted + drop * total) * factor, chosen])
        total, weighted, chosen = over_vocabulary(sums)
        log_total = total.log()
        entropy = log_total - weighted / total
        ctx.save_for_backward(logits, targets, highest, log_total, entropy)
        ctx.options = options
        return torch.stack([chosen - highest - log_total, entropy])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, *numbers = ctx.saved_tensors
        logits = logits.detach()
        softmax_backward(logits, targets, torch.stack([*numbers, *gradient], dim=1), *ctx.options)
        return logits, None, None, None, None
