"""Record the experts that generation chose."""

from collections.abc import Iterable
from collections.abc import Sequence as Many

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.inference.sequence import Chunk, Sequence
from nemo_rl_moe.mcore.network import Network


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

    def keep(self, chosen: dict[int, Tensor], length: int, rows: Many[int]) -> int:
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

    def keep_chunk(self, chunk: Chunk, chosen: dict[int, Tensor], length: int, end: int) -> None:
        """Of a chunk that ends at row `end`, unless it is only being computed again."""
        prefix, sequence = chunk.prefix, chunk.sequence
        if sequence is None:
            if prefix.keeps_routes and prefix.routes is None and not prefix.route_rows:
                first = self.keep(chosen, length, range(end - len(chunk.rows), end))
                prefix.route_rows = range(first, first + len(chunk.rows))
        elif sequence.route_rows is not None and (new := chunk.rows.stop - sequence.routed) > 0:
            first = self.keep(chosen, length, range(end - new, end))
            sequence.route_rows += range(first, first + new)
            sequence.routed += new

    def hand_out(self, sequences: Iterable[Sequence]) -> None:
        """Give them and their prompts their rows. The next one kept is number 0 again."""
        if not self.parts:
            return
        kept = torch.cat(self.parts)
        self.parts, self.count = [], 0
        if (group := parallel_state.get_model_parallel_group()).size() > 1:
            dist.all_reduce(kept, group=group)
        routes = kept.cpu().numpy()
        for sequence in sequences:
            if (prefix := sequence.prefix).route_rows:
                prefix.routes, prefix.route_rows = routes[prefix.route_rows], range(0)
            if sequence.route_rows:
                sequence.routes.append(routes[sequence.route_rows])
                sequence.route_rows.clear()
