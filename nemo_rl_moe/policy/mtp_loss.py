"""The loss of multi-token prediction (MTP), which is added to the algorithm's.

Megatron shifts a sequence's tokens to meet its hidden states. That cannot work where a prompt has
several continuations, so we shift the hidden states instead: each row keeps its token and its
target, and takes the hidden state of the row before it. At depth `d`, counted from 1, the
first `d` rows of a sequence have no such state. Nothing attends to them, and they have no loss.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.router import RouterStats, Routing
from nemo_rl_moe.mcore.rows import select_rows
from nemo_rl_moe.mcore.spans import Span
from nemo_rl_moe.policy.chosen_logits import top_logits
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.policy.softmax import logprobs_and_entropy
from nemo_rl_moe.spec.batching import mtp_chunk_size
from nemo_rl_moe.types import Totals


class MtpLoss:
    """The MTP loss of one optimizer step, on the last pipeline stage."""

    def __init__(self, model: PolicyModel, totals: Totals) -> None:
        assert model.mtp is not None
        self.model, self.layers, self.totals = model, model.mtp, totals
        self.fields = model.spec.fields.mtp
        # By depth: this rank's shares of the mean loss, and of the tokens that it would draft.
        self.sums = torch.zeros(self.fields.num_layers, 2, device=model.device)
        # The routers count their load here, as they must for their bias to move.
        blocks = model.config.num_layers + len(self.layers.blocks)
        load = self.sums.new_zeros(blocks, model.config.num_moe_experts or 0)
        self.tally = replace(RouterStats.empty(model.config, model.device), load=load)

    def __call__(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """Return a microbatch's share of the loss, given the model's last hidden states."""
        model, fields = self.model, self.fields
        embedded = self.layers.embed(model.gpt, batch.tokens)
        parents = batch.gathered_parents()
        weights, positions = batch.routing().weights, model.own_tokens(batch.positions)
        hidden = self.layers.first_input(hidden)
        hidden = hidden.detach() if fields.detach_heads else hidden
        losses = []
        for index, count in enumerate(self.totals.mtp_tokens):
            depth = index + 1
            backend = batch.attention_over(list(without_first_rows(batch.spans, depth)))
            # An indexer counts positions from the first key, and RoPE sees only their differences.
            metadata = model.metadata(batch.tokens, (batch.positions - depth).clamp(min=0), backend)
            routing = Routing(
                tokens=metadata.tokens, weights=weights * (positions >= depth), tally=self.tally
            )
            earlier = select_rows(self._whole_microbatch(batch, hidden), parents)
            hidden, final = self.layers(index, embedded, earlier, metadata, routing)
            means = self._sums(batch, final, depth) / count
            self.sums[index] += means.detach()
            losses.append(means[0])
        return torch.stack(losses).mean() * fields.loss_scaling_factor

    def metrics(self) -> dict[str, float]:
        """This rank's shares of NeMo RL's metrics. All TP ranks have the same, so one reports."""
        shares = {}
        for depth, (loss, accepted) in enumerate(self.sums.tolist(), start=1):
            shares[f"mtp/mtp_{depth}_loss"] = loss
            shares[f"mtp/mtp_{depth}_acceptance_rate"] = 100 * accepted
        return {} if self.model.tp_rank else shares

    def _whole_microbatch(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """Gather the rows that sequence and context parallelism have split."""
        if self.model.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        if batch.cp_group.size() > 1:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, group=batch.cp_group
            )
        return hidden

    def _sums(self, batch: PackedBatch, hidden: Tensor, depth: int) -> Tensor:
        """The summed cross-entropy of this rank's loss tokens, and how many are the likeliest."""
        model = self.model

        def of_chunk(rows: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
            logits = model.unscaled_logits(rows, detach_head=self.fields.detach_heads)
            logits.data[:, model.real_logits(logits) :] = torch.finfo(logits.dtype).min
            is_likeliest = top_logits(logits.detach(), 1)[1] == targets
            losses = -logprobs_and_entropy(model, logits, targets, 1.0)[0]
            return (torch.stack([losses, is_likeliest.float()]) * counted).sum(dim=1)

        columns = batch.predictors, batch.targets, batch.positions[batch.predictors] >= depth
        # A rank with nothing to predict runs one row, or its peers would wait for it.
        rows, targets, counted = (x if len(x) else x.new_zeros(1) for x in columns)
        size = mtp_chunk_size(model.spec.settings)
        inputs = select_rows(model.all_tokens(hidden), rows), targets, counted
        sums = [
            checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(*(x.split(size) for x in inputs), strict=True)
        ]
        return torch.stack(sums).sum(dim=0)


def without_first_rows(spans: Iterable[Span], count: int) -> Iterator[Span]:
    """The spans without the first `count` rows of each sequence, which attend among themselves."""
    for span in spans:
        left, keys = count, []
        for run in span.keys:
            keys.append(run[left:])
            left = max(left - len(run), 0)
        if dropped := span.queries[: len(span.queries) - len(keys[-1])]:
            yield Span(dropped, (dropped,))
        if keys[-1]:
            yield Span(keys[-1], tuple(run for run in keys if run))
