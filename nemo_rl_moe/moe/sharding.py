"""FSDP-style sharding of expert weights over the expert data-parallel ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_moe.moe.collectives import AllGather, Channel


class ShardedExperts:
    """Shards one layer's expert weights and adapters, and all-gathers them when they are used.

    A tensor [expert, row, ...] is flattened over its first two dimensions and split evenly.
    """

    def __init__(self, experts: nn.Module, channel: Channel) -> None:
        self.channel = channel
        self.shapes: dict[Tensor, torch.Size] = {
            parameter: parameter.shape for parameter in experts.parameters()
        }
        self.weights = [
            parameter for name, parameter in experts.named_parameters() if name.endswith(".weight")
        ]
        self.started: dict[Tensor, AllGather] = {}
        self.held: dict[Tensor, Tensor] = {}
        for parameter, shape in self.shapes.items():
            parameter.data = parameter.new_empty(
                math.ceil(shape[0] * shape[1] / channel.group.size()), *shape[2:]
            )
        for module in experts.modules():
            if hasattr(module, "whole"):
                vars(module)["whole"] = self.whole

    def start(self) -> None:
        """Start to gather the weights. Adapters are small and may be off, so they wait for use."""
        if not self.held:
            self.started = {weight: AllGather(weight, self.channel) for weight in self.weights}

    @torch.no_grad()
    def hold(self) -> None:
        """Gather all parameters and keep them until `held` is cleared. No weight may change."""
        self.held = {parameter: self.whole(parameter) for parameter in self.shapes}

    def whole(self, parameter: Tensor) -> Tensor:
        """Return the unsharded parameter, waiting for its gather or starting one."""
        if self.held:
            return self.held[parameter]
        rows = (self.started.pop(parameter, None) or AllGather(parameter, self.channel)).result()
        shape = self.shapes[parameter]
        if len(rows) > shape[0] * shape[1]:  # the last ranks' shards are padded
            rows = rows[: shape[0] * shape[1]]
        return rows.view(shape)


def prefetch(layers: Sequence[tuple[nn.Module, ShardedExperts]]) -> None:
    """Make each layer prefetch the next layer's experts. The first also fetches its own."""

    def starter(ahead: Sequence[ShardedExperts]) -> Any:
        def start(*_: Any) -> None:
            # Do not prefetch during recomputation: the later layer would not use the result, which
            # would then go stale.
            if torch._C._current_graph_task_id() == -1:
                for experts in ahead:
                    experts.start()

        return start

    for index, (layer, _) in enumerate(layers):
        first = index + 1 if index else 0
        ahead = [experts for _, experts in layers[first : index + 2]]
        layer.register_forward_pre_hook(starter(ahead))
