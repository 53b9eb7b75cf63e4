"""Expert weights that rest sharded over the ranks that would each hold a copy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_moe.moe.gather import Channel, Gather


class ShardedExperts:
    """One layer's experts and their adapters.

    A tensor [expert, row, ...] is cut into equal runs of its rows.
    """

    def __init__(self, experts: nn.Module, channel: Channel) -> None:
        self.channel = channel
        self.shapes: dict[Tensor, torch.Size] = {
            parameter: parameter.shape for parameter in experts.parameters()
        }
        self.weights = [
            parameter for name, parameter in experts.named_parameters() if name.endswith(".weight")
        ]
        self.started: dict[Tensor, Gather] = {}
        self.held: dict[Tensor, Tensor] = {}
        for parameter, shape in self.shapes.items():
            parameter.data = parameter.new_empty(
                math.ceil(shape[0] * shape[1] / channel.group.size()), *shape[2:]
            )
        for module in experts.modules():
            if hasattr(module, "whole"):
                vars(module)["whole"] = self.whole

    def start(self) -> None:
        """Start to gather the weights. Adapters, small and maybe switched off, go on demand."""
        if not self.held:
            self.started = {weight: Gather(weight, self.channel) for weight in self.weights}

    @torch.no_grad()
    def hold(self) -> None:
        """Gather everything once, for passes that change no weight. Clearing `held` ends that."""
        self.held = {parameter: self.whole(parameter) for parameter in self.shapes}

    def whole(self, parameter: Tensor) -> Tensor:
        if self.held:
            return self.held[parameter]
        rows = (self.started.pop(parameter, None) or Gather(parameter, self.channel)).result()
        shape = self.shapes[parameter]
        if len(rows) > shape[0] * shape[1]:  # the last ranks' shards are padded
            rows = rows[: shape[0] * shape[1]]
        return rows.view(shape)


def prefetch(layers: Sequence[tuple[nn.Module, ShardedExperts]]) -> None:
    """Have each layer start to gather the next one's experts, and the first also its own."""

    def starter(ahead: Sequence[ShardedExperts]) -> Any:
        def start(*_: Any) -> None:
            # A recomputation gathers on demand: what it started for a later layer would go unused,
            # and then stale.
            if torch._C._current_graph_task_id() == -1:
                for experts in ahead:
                    experts.start()

        return start

    for index, (layer, _) in enumerate(layers):
        first = index + 1 if index else 0
        ahead = [experts for _, experts in layers[first : index + 2]]
        layer.register_forward_pre_hook(starter(ahead))
