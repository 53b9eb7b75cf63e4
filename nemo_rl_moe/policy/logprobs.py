"""Vocab-parallel log-probabilities of the tokens that have loss, computed in chunks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl_moe.algorithms.loss import ChosenLogits
from nemo_rl_moe.algorithms.sampling import lowest_kept
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.rows import select_rows
from nemo_rl_moe.policy.chosen_logits import logits_at, top_logits
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.policy.softmax import logprobs_and_entropy
from nemo_rl_moe.types import SAMPLING_SET, Sampling


@dataclass(frozen=True)
class ModelOutputs:
    """The `Outputs` of one microbatch, computed from the last stage's hidden states."""

    model: PolicyModel
    hidden: Tensor
    batch: PackedBatch
    sampling: Sampling
    _calls: Iterator[int] = field(default_factory=itertools.count)

    def logprobs(self, with_entropy: bool = False, of_ids: Tensor | None = None) -> Tensor:
        model, batch, sampling = self.model, self.batch, self.sampling

        def of_chunk(hidden: Tensor, targets: Tensor, recorded: Tensor, ids: Tensor) -> Tensor:
            if not (sampling.truncates or ids.shape[1]):
                logits = model.unscaled_logits(hidden)
                logprobs, entropies = logprobs_and_entropy(
                    model, logits, targets, sampling.temperature
                )
                return torch.stack([logprobs, logprobs, entropies][: 2 + with_entropy])
            logits = model.logits(hidden, sampling.temperature)
            cut = _filtered(model, logits, targets, recorded, sampling)
            found = logits_at(cut, torch.cat([targets[:, None], ids], dim=1))
            whole = found if cut is logits else logits_at(logits, targets[:, None])
            filtered, unfiltered = found[:-2] - found[-2], whole[:1] - whole[-2]
            entropy = [whole[-1:]] if with_entropy else []
            return torch.cat([filtered[:1], unfiltered, *entropy, filtered[1:]])

        no_ids = batch.targets.new_empty(len(batch.targets), 0)
        columns = (
            no_ids if each is None else each[batch.predicted]
            for each in (batch.loss_tokens.columns.get(SAMPLING_SET), of_ids)
        )
        return self._per_token(of_chunk, batch.targets, *columns)

    def logits_at(self, ids: Tensor) -> ChosenLogits:
        def of_chunk(hidden: Tensor, own_ids: Tensor) -> Tensor:
            return logits_at(self.model.logits(hidden, self.sampling.temperature), own_ids)

        own_ids = [ids[self.batch.predicted].long(), self.batch.targets[:, None]]
        found = self._per_token(of_chunk, torch.cat(own_ids, dim=1))
        return ChosenLogits(found[:-3].T, *found[-3:])

    def top_logits(self, k: int) -> Tensor:
        def of_chunk(hidden: Tensor) -> Tensor:
            return top_logits(self.model.logits(hidden, self.sampling.temperature), k)

        with torch.no_grad():
            return self._per_token(of_chunk).T

    def values(self) -> Tensor:
        return self._per_token(lambda hidden: self.model.gpt.output_layer(hidden)[None])[0]

    def _per_token(self, function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Apply `function(hidden, *columns)`, which gives [value, row], to chunks of the rows.

        The columns hold the loss tokens that this CP rank predicts. The result holds all of the
        microbatch's, so that a loss can sum over sequences; its gradient covers this rank's.
        """
        model, batch = self.model, self.batch
        count = len(batch.targets)
        # A rank with nothing to predict runs one row, or its peers would wait for it in the
        # backward pass.
        rows, *padded = (
            x if count else x.new_zeros(1, *x.shape[1:]) for x in (batch.predictors, *columns)
        )
        hidden = select_rows(model.all_tokens(self.hidden), rows)
        size = model.spec.settings["policy"]["logprob_chunk_size"]
        if size is not None and torch.is_grad_enabled():
            function = functools.partial(
                checkpoint, function, use_reentrant=False, preserve_rng_state=False
            )
        chunks = zip(*(x.split(size or len(rows)) for x in (hidden, *padded)), strict=True)
        own = torch.cat([function(*chunk) for chunk in chunks], dim=1)[:, :count]
        return batch.for_every_token(own, next(self._calls))


def _filtered(
    model: PolicyModel, logits: Tensor, targets: Tensor, recorded: Tensor, sampling: Sampling
) -> Tensor:
    """The logits, [row, local vocabulary], after top-k and top-p.

    A `recorded` sampling set that is whole takes the place of this model's own. The target is
    always kept, or after an update its ratio could stay 0.
    """
    if not sampling.truncates:
        return logits
    is_whole = (recorded < 0).any(dim=1, keepdim=True)
    is_outside = _outside_the_cut(model, logits.detach(), sampling) | is_whole
    width = logits.shape[1]
    kept = torch.cat([targets[:, None], recorded], dim=1) - model.tp_rank * width
    # The ids of other ranks, and the padding, fall into a spare column at either end.
    is_outside = F.pad(is_outside, (1, 1)).scatter_(1, kept.clamp(-1, width) + 1, False)
    return logits.masked_fill(is_outside[:, 1:-1], torch.finfo(logits.dtype).min)


def _outside_the_cut(model: PolicyModel, logits: Tensor, sampling: Sampling) -> Tensor:
    """A mask of the logits that top-k and top-p remove, in this rank's part of the vocabulary."""
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
    whole = model.logits_for_choice(whole)
    floor = lowest_kept(whole, sampling)
    return whole.split(logits.shape[1], dim=1)[model.tp_rank] < floor
