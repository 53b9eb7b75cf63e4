"""Token dispatchers that Megatron's MoE layer calls in place of its own."""

from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
    MoETokenDispatcher,
)
from torch import Tensor

from nemo_rl_moe.moe.collectives import AllGather, AllToAll, Channel
from nemo_rl_moe.moe.exchange import combine, dispatch
from nemo_rl_moe.moe.permutation import Permutation, Reordering, sort_keys, transpose_runs


class TopKDispatcher(MoETokenDispatcher):
    """The base of our dispatchers, which take expert indices and weights as [token, top-k]."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.config, get_default_pg_collection())
        self.router, self.local_experts = layer.router, layer.num_local_experts

    def sort(
        self, hidden: Tensor, slots: Tensor, size: int, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one row and one weight for each (token, slot) pair, sorted by slot.

        A slot is one of `size` destinations: an expert, or under ETP one rank's slice of it.
        """
        order, inverse, counts, token_of_row = sort_keys(slots, size)
        self.by_slot = Reordering(order, inverse, counts)
        self.permutation = Permutation(token_of_row, inverse.view_as(slots))
        return self.permutation.permute(hidden), self.by_slot.apply(probs.flatten())


class LocalDispatcher(TopKDispatcher):
    """The `alltoall` dispatcher for EP = ETP = 1, which only sorts. Subclasses also communicate."""

    def dispatch_preprocess(
        self, hidden: Tensor, slots: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.tp_size > 1:  # each ETP rank holds a slice of the expert, so each gets the token
            first = slots + slots // self.local_experts * self.local_experts * (self.tp_size - 1)
            slots = torch.cat(
                [first + rank * self.local_experts for rank in range(self.tp_size)], dim=1
            )
            probs = probs.repeat(1, self.tp_size)
        self.shape = hidden.shape
        size = self.config.num_moe_experts * self.tp_size
        return self.sort(hidden.flatten(0, -2), slots, size, probs)

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return rows, probs

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rows, self.by_slot.counts, probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows

    def token_combine(self, rows: Tensor) -> Tensor:
        return rows

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.permutation.unpermute(rows).view(self.shape)

    def read_sizes(self, sizes: Tensor) -> list[Any]:
        """Copy a collective's split sizes to the host. This is the layer's only device sync."""
        return self.router.once("sizes", sizes.tolist)


class RaggedAllToAllDispatcher(LocalDispatcher):
    """The `alltoall` dispatcher for grouped experts. It syncs once per layer, Megatron's thrice.

    The rows travel from `token_dispatch` until `dispatch_postprocess`. What the layer computes in
    between overlaps their all-to-all. In the backward pass, so do the experts' weight gradients.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.experts = layer.experts

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Any, Tensor]:
        group, counts = self.tp_ep_group, self.by_slot.counts
        self.runs = all_to_all(group, counts).view(group.size(), -1)  # [source, local expert]
        both = torch.stack([counts.view_as(self.runs), self.runs])
        self.sent, self.received = (list(map(sum, each)) for each in self.read_sizes(both))
        probs = all_to_all(group, probs, self.received, self.sent)
        travelling = AllToAll(rows, group, self.sent, self.received)
        self.experts.defer_weight_gradients()
        return travelling, probs

    def dispatch_postprocess(self, rows: Any, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.by_expert = by_expert = Reordering(*transpose_runs(self.runs, sum(self.received)))
        return by_expert.apply(rows.result()), by_expert.counts, by_expert.apply(probs)

    def token_combine(self, rows: Tensor) -> Tensor:
        return all_to_all(self.tp_ep_group, self.by_expert.undo(rows), self.sent, self.received)


class FixedShapeDispatcher(TopKDispatcher):
    """A dispatcher for decoding that never syncs with the device.

    All ranks must have the same number of tokens, and every rank receives all of them. Rows for
    other ranks' experts sort last, beyond the rows that the grouped GEMM computes.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        own = torch.arange(self.config.num_moe_experts) - layer.local_expert_indices[0]
        own[(own < 0) | (own >= self.local_experts)] = self.local_experts
        self.slot_of_expert = own.to(layer.router.weight.device)

    def dispatch_preprocess(
        self, hidden: Tensor, chosen: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.shape, self.chosen = hidden.shape, self._all_gather(chosen)
        return hidden.flatten(0, -2), probs

    def token_dispatch(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return self._all_gather(hidden), self._all_gather(probs)

    def _all_gather(self, by_token: Tensor) -> Tensor:
        return gather_from_sequence_parallel_region(by_token, group=self.tp_ep_group)

    def dispatch_postprocess(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slots = self.slot_of_expert[self.chosen]
        rows, probs = self.sort(hidden, slots, self.local_experts + 1, probs)
        self.is_unwritten = self.by_slot.apply(slots.flatten())[:, None] == self.local_experts
        return rows, self.by_slot.counts[:-1], probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return self.permutation.unpermute(rows.masked_fill_(self.is_unwritten, 0))

    def token_combine(self, parts: Tensor) -> Tensor:
        """Sum the ranks' outputs locally. A reduce-scatter would round after each bf16 term."""
        return all_to_all(self.tp_ep_group, parts).view(-1, *self.shape).sum(dim=0)

    def combine_postprocess(self, output: Tensor) -> Tensor:
        return output


class AllToAll2DDispatcher(LocalDispatcher):
    """The `alltoall_2d` dispatcher. Each expert's rows arrive together, padded to `major_align`."""

    def __init__(self, layer: Any, major_align: int) -> None:
        super().__init__(layer)
        self.major_align = major_align

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        rows, self.table = dispatch(
            rows, self.by_slot.counts, self.tp_ep_group, self.major_align, self.read_sizes
        )
        return rows, self.table.send(probs)

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rows, self.table.lengths, probs

    def token_combine(self, rows: Tensor) -> Tensor:
        return combine(rows, self.table)[0]


class AllToAllDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's `alltoall`, for ungrouped experts, with a `Permutation`, not scatter-adds."""

    def __init__(self, layer: Any) -> None:
        super().__init__(
            layer.num_local_experts,
            layer.local_expert_indices,
            layer.config,
            get_default_pg_collection(),
        )

    def dispatch_preprocess(
        self, hidden: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, probs = super().dispatch_preprocess(_one_column(hidden), routing_map, probs)
        self.shape = hidden.shape
        self.permutation = Permutation.of(
            self.reversed_local_input_permutation_mapping, len(routing_map)
        )
        return self.permutation.permute(hidden.flatten(0, -2)), probs

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.permutation.unpermute(rows).view(self.shape)


class AllGatherDispatcher(MoEAllGatherTokenDispatcher):
    """Megatron's `allgather` dispatcher, with a `Permutation` instead of its two scatter-adds."""

    def __init__(self, layer: Any) -> None:
        super().__init__(
            layer.num_local_experts,
            layer.local_expert_indices,
            layer.config,
            get_default_pg_collection(),
        )

    def dispatch_postprocess(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, counts, probs = super().dispatch_postprocess(_one_column(hidden), probs)
        self.permutation = Permutation.of(
            self.reversed_local_input_permutation_mapping, len(hidden)
        )
        return self.permutation.permute(hidden), counts, probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return self.permutation.unpermute(rows)


class SideChannelAllGatherDispatcher(AllGatherDispatcher):
    """The `allgather` dispatcher, with the token gather overlapped with the router."""

    def __init__(self, layer: Any, channel: Channel) -> None:
        super().__init__(layer)
        self.channel, self.started = channel, list[AllGather]()
        if not layer.config.moe_latent_size:  # latent MoE projects the tokens only after the router
            layer.router.register_forward_pre_hook(self._start)

    def _start(self, router: Any, inputs: tuple[Tensor, ...]) -> None:
        if not router.is_compact:  # otherwise decoding has swapped in another dispatcher
            self.started.append(AllGather(inputs[0].flatten(0, -2), self.channel))

    def token_dispatch(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.started.pop() if self.started else AllGather(hidden, self.channel)
        self.routing_map: Tensor = gather_from_sequence_parallel_region(
            self.routing_map, group=self.tp_ep_group
        )
        probs = gather_from_sequence_parallel_region(probs, group=self.tp_ep_group)
        return tokens.result(), probs


def _one_column(hidden: Tensor) -> Tensor:
    """Keep one column, so that Megatron computes the order and counts without copying tokens."""
    return hidden.detach()[..., :1]
