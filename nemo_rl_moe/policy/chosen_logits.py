"""Pick a few entries from each row of vocab-parallel logits, as distillation does.

Ranks exchange a few numbers a row, never the vocabulary. The float32 logits are never copied
whole: they are changed in place, a block of rows at a time, and end as their own gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

_BLOCKS = 16  # so that a block's temporaries are a small part of the logits


def top_logits(logits: Tensor, k: int) -> Tensor:
    """Return [2k, row]: each row's k highest logits over all ranks, and then their ids.

    float32 holds every id of a vocabulary of up to 2**24 tokens.
    """
    values, columns = logits.topk(min(k, logits.shape[1]), dim=1)
    own = torch.stack([values.float(), (columns + _first_id(logits)).float()])
    candidates = tensor_parallel.gather_from_tensor_model_parallel_region(own)
    best = candidates[0].topk(k, dim=1).indices
    return candidates.gather(2, best.expand(2, -1, -1)).transpose(1, 2).flatten(0, 1)


def logits_at(logits: Tensor, ids: Tensor) -> Tensor:
    """Return [k + 2, row]: the logits at `ids` [row, k], the log-normaliser and the entropy.

    It overwrites `logits`, [row, local vocabulary].
    """
    return _LogitsAt.apply(logits, ids)


def _first_id(logits: Tensor) -> int:
    return parallel_state.get_tensor_model_parallel_rank() * logits.shape[1]


def over_vocabulary(values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Reduce in place over the ranks that split the vocabulary."""
    if (group := parallel_state.get_tensor_model_parallel_group()).size() > 1:
        dist.all_reduce(values, op, group)
    return values


class _LogitsAt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor) -> Tensor:
        columns = ids - _first_id(logits)
        is_own = (columns >= 0) & (columns < logits.shape[1])
        columns = columns.clamp(0, logits.shape[1] - 1)
        chosen = logits.gather(1, columns).masked_fill(~is_own, 0.0)

        highest = over_vocabulary(logits.amax(1), dist.ReduceOp.MAX)
        # The clamp is for the vocabulary's padding, whose product with 0 must stay 0.
        shifted = logits.detach().sub_(highest[:, None]).clamp_(min=-1e4)
        sums = torch.cat(list(map(_exponential_sums, shifted.chunk(_BLOCKS))), dim=1)
        summed = over_vocabulary(torch.cat([chosen.T, sums]))
        total, weighted = summed[-2:]
        entropy = total.log() - weighted / total

        logp = shifted.sub_(total.log()[:, None])
        ctx.save_for_backward(logp, entropy, columns, is_own)
        return torch.cat([summed[:-2], torch.stack([highest + total.log(), entropy])])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logp, entropy, columns, is_own = ctx.saved_tensors
        per_row = (each[:, None].chunk(_BLOCKS) for each in (entropy, *gradient[-2:]))
        for block, own, of_normaliser, of_entropy in zip(
            logp.chunk(_BLOCKS), *per_row, strict=True
        ):
            factor = (block + own).mul_(-of_entropy).add_(of_normaliser)
            block.exp_().mul_(factor)
        return logp.scatter_add_(1, columns, gradient[:-2].T * is_own), None


def _exponential_sums(block: Tensor) -> Tensor:
    """Return [2, row]: the sums of `exp(x)` and of `x exp(x)`."""
    exponentials = block.exp()
    return torch.stack([exponentials.sum(1), exponentials.mul_(block).sum(1)])
