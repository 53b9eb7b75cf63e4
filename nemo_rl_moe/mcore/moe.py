"""Set up Megatron's MoE layers with the recipe's dispatcher, sharding and gradient scaling."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from nemo_rl_moe.mcore import groups
from nemo_rl_moe.mcore.shards import ShardedParam, ShardSlice
from nemo_rl_moe.moe.collectives import Channel
from nemo_rl_moe.moe.dispatchers import (
    AllGatherDispatcher,
    AllToAll2DDispatcher,
    AllToAllDispatcher,
    LocalDispatcher,
    RaggedAllToAllDispatcher,
    SideChannelAllGatherDispatcher,
    TopKDispatcher,
)
from nemo_rl_moe.moe.experts import RaggedExperts, load_scales
from nemo_rl_moe.moe.sharding import ShardedExperts, prefetch
from nemo_rl_moe.spec.layout import Layout


class OverlappingMoELayer(MoELayer):
    """An MoE layer that runs its shared experts while the routed tokens are on their way."""

    _held: Tensor | None = None  # the shared experts' input, and then their output

    def shared_experts_compute(self, hidden_states: Tensor) -> Tensor | None:
        if not (self.use_shared_expert and type(self.token_dispatcher) is RaggedAllToAllDispatcher):
            return super().shared_experts_compute(hidden_states)
        self._held = hidden_states
        return None

    def dispatch(self, hidden_states: Tensor, probs: Tensor) -> Any:
        travelling = super().dispatch(hidden_states, probs)
        if self._held is not None:
            self._held = super().shared_experts_compute(self._held)
        return travelling

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        if self._held is not None:
            shared_expert_output, self._held = self._held, None
        return super().postprocess(output, shared_expert_output)


def install_dispatchers(layers: Sequence[Any], config: Any, kind: str, layout: Layout) -> None:
    """Give each layer its dispatcher. Every rank must call it, also one with no MoE layer."""
    config.moe_token_dispatcher_type = kind
    side = None
    if config.moe_offload_ep_all_gather:
        side = Channel(groups.own(layout.expert_groups), side=True)
    for layer in layers:
        ragged = isinstance(layer.experts, RaggedExperts)
        if side:
            dispatcher: Any = SideChannelAllGatherDispatcher(layer, side)
        elif kind == "alltoall_2d":
            dispatcher = AllToAll2DDispatcher(layer, layer.experts.align if ragged else 1)
            layer.experts.align = 1
        elif kind == "allgather":
            dispatcher = AllGatherDispatcher(layer)
        elif not ragged:
            dispatcher = AllToAllDispatcher(layer)
        elif layout.ep * layout.etp == 1:
            dispatcher = LocalDispatcher(layer)
        else:
            dispatcher = RaggedAllToAllDispatcher(layer)
        set_dispatcher(layer, dispatcher)


def set_dispatcher(layer: Any, dispatcher: Any) -> None:
    layer.token_dispatcher = dispatcher
    layer.router.is_compact = isinstance(dispatcher, TopKDispatcher)


def shard_experts(
    gpt: Any,
    mtp_blocks: Sequence[Any],
    sharded_params: Sequence[ShardedParam],
    layout: Layout,
    sum_in_float32: bool,
) -> tuple[list[ShardedExperts], list[ShardedParam]]:
    """Cut every expert tensor down to this rank's rows.

    Returns each layer's shards, and the parameters as the rank now holds them.
    """
    side = gpt.config.moe_offload_fsdp_all_gather
    group = (
        groups.own(layout.expert_copies)
        if side
        else parallel_state.get_expert_data_parallel_group()
    )
    rows = {param.tensor: param.tensor.shape[1] for param in sharded_params if param.expert}
    layers = [
        (layer, ShardedExperts(layer.mlp.experts, Channel(group, side, sum_in_float32)))
        for layer in (*gpt.decoder.layers, *mtp_blocks)
        if layer.is_moe_layer
    ]
    if side:
        prefetch([each for each in layers if each[0] not in mtp_blocks])  # few passes run those
    params = []
    for param in sharded_params:
        if param.expert and not param.sharded:  # a table is built with only its own rows
            slices = list(_own_slices(param, rows[param.tensor], group.rank()))
            params.append(replace(param, slices=slices, sharded=True))
        else:
            params.append(param)
    return [shards for _, shards in layers], params


def _own_slices(param: ShardedParam, expert_rows: int, rank: int) -> Iterator[ShardSlice]:
    first, size = rank * len(param.tensor), len(param.tensor)
    for shard_slice in param.slices:
        local: Any = shard_slice.local
        rows = range(local[0] * expert_rows, (local[0] + 1) * expert_rows)
        if len(local) > 1:
            rows = rows[local[1]]
        start, stop = max(rows.start, first), min(rows.stop, first + size)
        if start < stop:
            shift = (shard_slice.source[0].start or 0) - rows.start
            source = (slice(start + shift, stop + shift), *shard_slice.source[1:])
            yield ShardSlice(shard_slice.name, source, (slice(start - first, stop - first),))


def _layer_in_the_name(name: str) -> int:
    return int(re.findall(r"\.(\d+)\.", name)[0])


class LoadScaling:
    """Implements `moe_gradient_scale`, which scales each expert's gradient inversely to its load.

    The load is counted over the whole optimizer step, so it does not depend on the layout.
    """

    def __init__(
        self,
        sharded_params: Iterable[ShardedParam],
        experts: int,
        layer_of: Callable[[str], int] = _layer_in_the_name,
        group: Any = None,
    ) -> None:
        """`layer_of` takes a tensor's name. `group` has the ranks that count the load, or all."""
        self.group = group
        # Each expert parameter, with the index layer * experts + expert for each of its rows.
        self.owners: list[tuple[Tensor, Tensor]] = []
        for param in sharded_params:
            is_routed = any(".experts." in each.name for each in param.slices)  # and not a table
            if is_routed and param.tensor.requires_grad:
                owners = torch.zeros(len(param.tensor), dtype=torch.long)
                for part in param.slices:
                    (expert,) = re.findall(r"\.experts\.(\d+)\.", part.name)
                    owners[part.local[:1]] = layer_of(part.name) * experts + int(expert)
                self.owners.append((param.tensor, owners.to(param.tensor.device)))

    def apply(self, own_load: Tensor) -> None:
        """Scale the gradients, once they have been reduced. own_load [layer, expert]."""
        load = own_load.clone()
        dist.all_reduce(load, group=self.group)
        scales = load_scales(load).flatten().float()
        for parameter, owners in self.owners:
            vars(parameter)["main_grad"].view(len(owners), -1).mul_(scales[owners, None])
