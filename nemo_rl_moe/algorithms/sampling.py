"""Top-k and top-p sampling. The trainer filters alike, so equal weights give a ratio of 1."""

import torch
from torch import Tensor

from nemo_rl_moe.types import Sampling


def lowest_kept(logits: Tensor, sampling: Sampling) -> Tensor:
    """The smallest logit that top-k, then top-p, keeps. Ties are kept.

    [row, vocabulary] -> [row, 1].
    """
    best = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]), dim=1).values
    if sampling.top_p >= 1:
        return best[:, -1:]
    probs = best.softmax(dim=1)
    needed = (probs.cumsum(dim=1) - probs < sampling.top_p).sum(dim=1, keepdim=True)
    return best.gather(1, needed.clamp(min=1) - 1)


def sample(
    logits: Tensor, uniforms: Tensor, sampling: Sampling, top: int = 0
) -> tuple[Tensor, Tensor]:
    """Sample a token, with its log-probability, for each uniform random number in [0, 1).

    logits [row, vocabulary], uniforms [row, draw]. The `top` likeliest tokens follow the draws.
    """
    if sampling.truncates:
        logits = logits.masked_fill(logits < lowest_kept(logits, sampling), -torch.inf)
    logprobs = logits.log_softmax(dim=1)
    if sampling.temperature == 0:
        tokens = logits.argmax(dim=1, keepdim=True).expand_as(uniforms)
    else:
        bounds = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
        tokens = torch.searchsorted(bounds, uniforms * bounds[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[1] - 1)
    if top:
        tokens = torch.cat([tokens, logprobs.topk(top, dim=1).indices], dim=1)
    return tokens, logprobs.gather(1, tokens)
