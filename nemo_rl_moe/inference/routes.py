"""Record the experts that generation chose."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.mcore.network import Network
from nemo_rl_moe.types import Routes


class RouteRecord:
    """The routes of one time slice.

    A rank sees only its layers and its tokens. It leaves the rest 0, and one sum at the end
    completes them.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.count = network, 0
        self.dtype = torch.uint8 if (network.config.num_moe_experts or 0) <= 256 else torch.int32
        self.parts: list[Tensor] = []
        layers = [router.layer_number - 1 for router in network.routers]
        self.layers = torch.tensor(layers, dtype=torch.long, device=network.device)

    def keep(self, chosen: dict[int, Tensor], length: int, rows: Sequence[int]) -> int:
        """Keep `rows` of a pass over `length` tokens. Returns the first one's index here."""
        config, first = self.network.config, self.count
        if rows:
            routes = torch.zeros(
                length,
                config.num_layers,
                config.moe_router_topk,
                dtype=self.dtype,
                device=self.network.device,
            )
            if chosen:
                by_layer = torch.stack(list(chosen.values()), 1).to(self.dtype)
                self.network.own_tokens(routes)[:, self.layers] = by_layer
            self.parts.append(routes[list(rows)])
            self.count += len(rows)
        return first

    def take(self) -> Routes | None:
        """All rows so far. The next one kept is number 0 again."""
        if not self.parts:
            return None
        routes = torch.cat(self.parts)
        self.parts, self.count = [], 0
        if (group := parallel_state.get_model_parallel_group()).size() > 1:
            dist.all_reduce(routes, group=group)
        return routes.cpu().numpy()
