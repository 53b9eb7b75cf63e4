"""The loss of multi-token prediction (MTP), which is added to the algorithm's.

Megatron shifts a sequence's tokens to meet its hidden states. That cannot work where a prompt has
several continuations, so we shift the hidden states instead: each row keeps its token and its
target, and takes the hidden state of the row before it. At depth `d`, counted from 1, the
first `d` rows of a sequence have no such state. Nothing attends to them, and they have no loss.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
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


def stage_group() -> dist.ProcessGroup:
    """The ranks of this pipeline stage. Together they see all of a step's tokens."""
    return parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)


class MtpLoss:
    """The MTP loss of one optimizer step, on the last pipeline stage."""

    def __init__(self, model: PolicyModel, totals: Totals) -> None:
        assert model.mtp is not None
        self.model, self.layers, self.totals = model, model.mtp, totals
        self.fields = model.spec.fields.mtp
        # By depth: this rank's shares of the mean loss, and of the tokens that it would draft.
        self.sums = torch.zeros(self.fields.num_layers, 2, device=model.device)
        self.tally = self._empty_tally()  # routers must count their load, for their bias to move
        self.step_loads: list[Tensor] = []  # by depth, if the balancing loss is over the step

    def _empty_tally(self) -> RouterStats:
        config = self.model.config
        blocks = config.num_layers + len(self.layers.blocks)
        load = self.sums.new_zeros(blocks, config.num_moe_experts or 0)
        return replace(RouterStats.empty(config, self.model.device), load=load)

    @contextlib.contextmanager
    def counting_load(self) -> Iterator[Callable[[PackedBatch, Tensor], None]]:
        """Yield what to call after each forward pass of the step, to count its `step_loads`."""
        tallies = [self._empty_tally() for _ in self.totals.mtp_tokens]

        def count(batch: PackedBatch, hidden: Tensor) -> None:
            routings = [batch.routing(with_routes=False, tally=each) for each in tallies]
            list(self._depths(batch, hidden, routings))

        self.layers.counts_load = True
        try:
            yield count
        finally:
            self.layers.counts_load = False
        self.step_loads = [tally.load for tally in tallies]
        for load in self.step_loads:
            dist.all_reduce(load, group=stage_group())

    def __call__(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """Return a microbatch's share of the loss, given the model's last hidden states."""
        routings = [self._routing(batch, index) for index in range(self.fields.num_layers)]
        losses = []
        for index, final in enumerate(self._depths(batch, hidden, routings)):
            means = self._sums(batch, final, index + 1) / self.totals.mtp_tokens[index]
            self.sums[index] += means.detach()
            losses.append(means[0])
        return torch.stack(losses).mean() * self.fields.loss_scaling_factor

    def _routing(self, batch: PackedBatch, index: int) -> Routing:
        """Ask a depth's routers for their auxiliary losses, which a repeated layer averages."""
        tokens = max(self.totals.tokens - (index + 1) * self.totals.paths, 1)
        return batch.routing(
            by_sequence=self.model.spec.balancing == "sequence",
            with_routes=False,  # the rollout recorded none for these layers
            tally=self.tally,
            totals=replace(self.totals, tokens=tokens),
            step_load=self.step_loads[index] if self.step_loads else None,
            loss_scale=1 / self.fields.num_layers if self.fields.use_repeated_layer else 1.0,
        )

    def _depths(
        self, batch: PackedBatch, hidden: Tensor, routings: Iterable[Routing]
    ) -> Iterator[Tensor]:
        """Run each depth in turn, and yield the output layer's input."""
        model = self.model
        embedded = self.layers.embed(model.gpt, batch.tokens)
        parents, positions = batch.gathered_parents(), model.own_tokens(batch.positions)
        hidden = self.layers.first_input(hidden)
        hidden = hidden.detach() if self.fields.detach_heads else hidden
        for depth, routing in enumerate(routings, start=1):
            backend = batch.attention_over(list(without_first_rows(batch.spans, depth)))
            # An indexer counts positions from the first key, and RoPE sees only their differences.
            metadata = model.metadata(batch.tokens, (batch.positions - depth).clamp(min=0), backend)
            weights = routing.weights * (positions >= depth)
            routing = replace(routing, tokens=metadata.tokens, weights=weights)
            earlier = select_rows(self._whole_microbatch(batch, hidden), parents)
            hidden, final = self.layers(depth - 1, embedded, earlier, metadata, routing)
            yield final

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
