"""Log-probabilities of the tokens that have loss: split over the vocabulary, a chunk at a time."""

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl_moe.inference.sampler import lowest_kept
from nemo_rl_moe.mcore.network import Network
from nemo_rl_moe.mcore.rows import select_rows
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.types import Sampling


def token_logprobs(
    network: Network, hidden: Tensor, batch: PackedBatch, sampling: Sampling
) -> Tensor:
    """[2, token with loss]: under the sampler's distribution, and without its top-k and top-p.

    Every CP rank gets all of them, so it can take whole sequences' losses; its gradient covers its
    own tokens.
    """
    count = len(batch.targets)
    # A rank with nothing to predict runs one row, or its peers would wait for it in the backward
    # pass.
    rows, targets = (F.pad(x, (0, int(count == 0))) for x in (batch.predictors, batch.targets))
    hidden = select_rows(network.all_tokens(hidden), rows)
    size = network.spec.settings["policy"]["logprob_chunk_size"]
    recompute = size is not None and torch.is_grad_enabled()
    chunks = [
        checkpoint(_chunk, network, *part, sampling, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else _chunk(network, *part, sampling)
        for part in zip(
            hidden.split(size or len(rows)), targets.split(size or len(rows)), strict=True
        )
    ]
    own = torch.cat(chunks, dim=1)[:, :count]
    if batch.cp_group.size() == 1:
        return own
    spread = own.new_zeros(2, len(batch.loss_tokens.rollout)).index_copy(1, batch.predicted, own)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, batch.cp_group)


def _chunk(network: Network, hidden: Tensor, targets: Tensor, sampling: Sampling) -> Tensor:
    logits = network.logits(hidden, sampling.temperature)  # [row, this rank's vocabulary]
    if not sampling.truncates:
        return _log_softmax_at(logits, targets).expand(2, -1)
    floor = lowest_kept(
        tensor_parallel.gather_from_tensor_model_parallel_region(logits.detach()), sampling
    )
    ids = torch.arange(logits.shape[1], device=logits.device) + network.tp_rank * logits.shape[1]
    # After an update a sampled token may lie outside the cut. It stays in, or its ratio would be 0
    # for good.
    cut = logits.masked_fill(
        (logits < floor) & (ids != targets[:, None]), torch.finfo(logits.dtype).min
    )
    return torch.stack([_log_softmax_at(cut, targets), _log_softmax_at(logits, targets)])


def _log_softmax_at(logits: Tensor, targets: Tensor) -> Tensor:
    """Overwrites `logits`."""
    return -tensor_parallel.vocab_parallel_cross_entropy(logits, targets)
