"""Fit Megatron's MoE layers with the dispatcher, sharding and gradient scaling that the recipe asks for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.mcore import groups
from nemo_rl_moe.mcore.shards import ShardedParam, ShardSlice
from nemo_rl_moe.moe.dispatchers import (
    AllGatherDispatcher,
    AllToAll2DDispatcher,
    AllToAllDispatcher,
    LocalDispatcher,
    SideChannelAllGatherDispatcher,
)
from nemo_rl_moe.moe.experts import RaggedExperts, load_scales
from nemo_rl_moe.moe.gather import Channel
from nemo_rl_moe.moe.sharding import ShardedExperts, prefetch
from nemo_rl_moe.spec.layout import Layout


def fit_dispatchers(layers: Sequence[Any], config: Any, kind: str, layout: Layout) -> None:
    """Every rank must call it, also one whose stage has no MoE layer."""
    config.moe_token_dispatcher_type = kind
    side = (
        Channel(groups.own(layout.expert_groups), True)
        if config.moe_offload_ep_all_gather
        else None
    )
    for layer in layers:
        ragged = isinstance(layer.experts, RaggedExperts)
        if side:
            layer.token_dispatcher = SideChannelAllGatherDispatcher(layer, side)
        elif kind == "alltoall_2d":
            layer.token_dispatcher = AllToAll2DDispatcher(
                layer, layer.experts.align if ragged else 1
            )
            layer.experts.align = 1
        elif kind == "allgather":
            layer.token_dispatcher = AllGatherDispatcher(layer)
        elif ragged and layout.ep * layout.etp == 1:
            layer.token_dispatcher = LocalDispatcher(layer)
        else:
            layer.token_dispatcher = AllToAllDispatcher(layer)


def shard_experts(
    gpt: Any, sharded_params: Sequence[ShardedParam], layout: Layout, sum_in_float32: bool
) -> tuple[list[ShardedExperts], list[ShardedParam]]:
    """Cut every expert tensor down to this rank's rows. Returns each layer's shards, and what the rank now holds."""
    side = gpt.config.moe_offload_fsdp_all_gather
    group = (
        groups.own(layout.expert_copies)
        if side
        else parallel_state.get_expert_data_parallel_group()
    )
    rows = {param.tensor: param.tensor.shape[1] for param in sharded_params if param.expert}
    layers = [
        (layer, ShardedExperts(layer.mlp.experts, Channel(group, side, sum_in_float32)))
        for layer in gpt.decoder.layers
        if layer.is_moe_layer
    ]
    if side:
        prefetch(layers)
    return [shards for _, shards in layers], [
        replace(held, slices=list(_own_pieces(held, rows[held.tensor], group.rank())), sharded=True)
        if held.expert
        else held
        for held in sharded_params
    ]


def _own_pieces(param: ShardedParam, expert_rows: int, rank: int) -> Iterator[ShardSlice]:
    first, size = rank * len(param.tensor), len(param.tensor)
    for shard_slice in param.slices:
        local: Any = shard_slice.local
        rows = range(local[0] * expert_rows, (local[0] + 1) * expert_rows)[
            local[1] if local[1:] else slice(None)
        ]
        start, stop = max(rows.start, first), min(rows.stop, first + size)
        if start < stop:
            shift = (shard_slice.source[0].start or 0) - rows.start
            source = (slice(start + shift, stop + shift), *shard_slice.source[1:])
            yield ShardSlice(shard_slice.name, source, (slice(start - first, stop - first),))


class LoadScaling:
    """`moe_gradient_scale`. The counts are the whole optimizer step's, so the result does not depend on the layout."""

    def __init__(self, sharded_params: Sequence[ShardedParam], experts: int) -> None:
        self.owners: list[
            tuple[Tensor, Tensor]
        ] = []  # a parameter, and layer * experts + expert along its rows
        for param in sharded_params:
            if param.expert and param.tensor.requires_grad:
                owners = torch.zeros(len(param.tensor), dtype=torch.long)
                for shard_slice in param.slices:
                    layer, expert = map(int, re.findall(r"\.(\d+)\.", shard_slice.name))
                    owners[shard_slice.local[:1]] = layer * experts + expert
                self.owners.append((param.tensor, owners.to(param.tensor.device)))

    def apply(self, own_load: Tensor) -> None:
        """Once the gradients have been reduced. own_load [layer, expert]."""
        dist.all_reduce(load := own_load.clone())
        scales = load_scales(load).flatten().float()
        for parameter, owners in self.owners:
            vars(parameter)["main_grad"].view(len(owners), -1).mul_(scales[owners, None])
