"""Token dispatchers that Megatron's MoE layer calls in place of its own."""

from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
    MoETokenDispatcher,
)
from torch import Tensor

from nemo_rl_moe.moe.exchange import combine, dispatch
from nemo_rl_moe.moe.gather import Channel, Gather
from nemo_rl_moe.moe.permutation import Permutation


class LocalDispatcher(MoETokenDispatcher):
    """`alltoall` where a rank holds every expert whole: it only sorts the router's top-k."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.config, get_default_pg_collection())
        self.router, self.local_experts = layer.router, layer.num_local_experts

    def dispatch_preprocess(
        self, hidden: Tensor, _routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        slots, probs = self.router.chosen, probs.gather(1, self.router.chosen)  # [token, top-k]
        if self.tp_size > 1:  # each ETP rank holds a slice of the expert, so each gets the token
            first = slots + slots // self.local_experts * self.local_experts * (self.tp_size - 1)
            slots = torch.cat(
                [first + rank * self.local_experts for rank in range(self.tp_size)], dim=1
            )
            probs = probs.repeat(1, self.tp_size)
        flat = slots.flatten()
        order = flat.argsort(stable=True)
        self.shape = hidden.shape
        self.permutation = Permutation(order // slots.shape[1], order.argsort().view_as(slots))
        # Not bincount, which waits for the device.
        counts = flat.new_zeros(self.config.num_moe_experts * self.tp_size)
        self.counts = counts.scatter_(0, flat, 1, reduce="add")
        rows = self.permutation.permute(hidden.flatten(0, -2))
        return rows, probs.flatten().index_select(0, order)

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return rows, probs

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rows, self.counts, probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows

    def token_combine(self, rows: Tensor) -> Tensor:
        return rows

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.permutation.unpermute(rows).view(self.shape)


class AllToAll2DDispatcher(LocalDispatcher):
    """`alltoall_2d`. Rows arrive by expert, each expert's padded to a multiple of `major_align`."""

    def __init__(self, layer: Any, major_align: int) -> None:
        super().__init__(layer)
        self.major_align = major_align

    def token_dispatch(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        rows, self.table = dispatch(rows, self.counts, self.tp_ep_group, self.major_align)
        self.counts = self.table.lengths
        return rows, self.table.send(probs)

    def token_combine(self, rows: Tensor) -> Tensor:
        return combine(rows, self.table)[0]


class AllToAllDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's `alltoall`, with a `Permutation` in place of its two sums by index."""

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
    """Megatron's `allgather`, with a `Permutation` in place of its two sums by index."""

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
    """`allgather`, with the tokens travelling while the router runs."""

    def __init__(self, layer: Any, channel: Channel) -> None:
        super().__init__(layer)
        self.channel, self.started = channel, list[Gather]()
        if not layer.config.moe_latent_size:  # whose tokens are projected after the router
            layer.router.register_forward_pre_hook(
                lambda _, inputs: self.started.append(Gather(inputs[0].flatten(0, -2), channel))
            )

    def token_dispatch(self, hidden: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.started.pop() if self.started else Gather(hidden, self.channel)
        self.routing_map: Tensor = gather_from_sequence_parallel_region(
            self.routing_map, group=self.tp_ep_group
        )
        probs = gather_from_sequence_parallel_region(probs, group=self.tp_ep_group)
        return tokens.result(), probs


def _one_column(hidden: Tensor) -> Tensor:
    """Enough for Megatron to work out the rows' order and counts, without moving the tokens."""
    return hidden.detach()[..., :1]
