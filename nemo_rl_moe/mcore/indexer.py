"""The indexer of sparse attention, which chooses the entries that each query attends to."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from nemo_rl_moe.mcore.contexts import Contexts, Tile
from nemo_rl_moe.mcore.router import RoutingSlot, unchanged
from nemo_rl_moe.mcore.rows import product_in_float32


class Indexer(nn.Module):
    """Chooses each query's `top` best entries. A family's subclass projects the queries and keys.

    A choice has no gradient, so an indexer's weights are frozen.
    """

    # A hook on the scores [query, entry]. `rehearse` substitutes its reference run's scores.
    scores_for_choice: Callable[[Tensor], Tensor] = staticmethod(unchanged)

    def __init__(self, config: Any, layer_number: int, top: int, every: int = 1) -> None:
        super().__init__()
        self.config, self.layer, self.top, self.every = config, layer_number - 1, top, every
        self.slot = RoutingSlot()  # `PolicyModel` gives it the routers'

    @torch.no_grad()
    def choose(
        self, contexts: Contexts, query: Tensor, keys: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Return each token's entries as [token, top]: in ascending order, and then -1.

        An entry's score is the sum over the heads of weight * relu(query . key). `query` is [token,
        head, width], `weights` [token, head], and `keys` a store of `contexts` with one head. The
        TP ranks must pass the same values, as they share the work.
        """
        seen = (contexts.positions + 1) // self.every
        first = torch.arange(self.top, dtype=torch.int32, device=query.device)
        # A query that sees no more than `top` entries takes them all. The last row is spare.
        chosen = first.repeat(len(seen) + 1, 1)
        tiles = contexts.tiles(query.shape[1], query.shape[2], self.every, above=self.top)
        ranks = self.config.tensor_model_parallel_size
        rank = parallel_state.get_tensor_model_parallel_rank() if ranks > 1 else 0
        for tile in tiles[rank::ranks]:
            scores = _scores(tile, query, keys[contexts.rows_of_tile(tile, self.every)], weights)
            entries = torch.arange(tile.entries, device=query.device)
            scores.masked_fill_(entries >= seen[tile.queries.view(-1, 1)], -torch.inf)
            chosen.index_copy_(0, tile.targets, _best(self.scores_for_choice(scores), self.top))
        if tiles and ranks > 1:  # no choice is below `first`
            group = parallel_state.get_tensor_model_parallel_group()
            dist.all_reduce(chosen, dist.ReduceOp.MAX, group)
        chosen = chosen[:-1].masked_fill_(chosen[:-1] >= seen[:, None], -1)
        self._record(chosen, seen)
        return chosen

    def _record(self, chosen: Tensor, seen: Tensor) -> None:
        """Give the engine's record a MinHash of each choice, or compare one with the rollout's.

        A choice is too large to record, at up to 2,048 entries a layer. Its MinHash is one byte,
        which travels in the routes, in a row after those of the routers.
        """
        routing, row = self.slot.current, self.config.num_layers + self.layer
        rollout = routing.rollout if routing.tally is not None else None
        if routing.chosen is None and (rollout is None or rollout.shape[1] <= row):
            return
        if self.config.sequence_parallel:
            rank = parallel_state.get_tensor_model_parallel_rank()
            ranks = self.config.tensor_model_parallel_size
            chosen, seen = (each.chunk(ranks)[rank] for each in (chosen, seen))
        own = min_hash(chosen, seen * self.config.num_layers + self.layer)
        if routing.chosen is not None:
            routing.chosen[row] = own[:, None].expand(-1, self.config.moe_router_topk)
        if rollout is not None and routing.tally is not None:
            compared = routing.recorded * (seen > self.top)
            differing = compared * (own != rollout[:, row, 0])
            routing.tally.choices += torch.stack([compared.sum(), differing.sum()])


def min_hash(chosen: Tensor, seeds: Tensor) -> Tensor:
    """Hash each row's set of entries to a byte.

    Two sets' bytes differ with the probability 1 - intersection / union, less 1 part in 256.
    """
    mixed = chosen + seeds.int()[:, None] * 0x2545F491  # the products wrap around
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        mixed = mixed.bitwise_xor_(mixed >> 15).mul_(multiplier)
    return (mixed.amin(dim=1) & 0xFF).long()


def _scores(tile: Tile, query: Tensor, keys: Tensor, weights: Tensor | None) -> Tensor:
    """Score each of a tile's queries against its run's `keys`, in float32: [query, entry]."""
    rows, (_, heads, width) = tile.queries.flatten(), query.shape
    by_head = product_in_float32(
        query[rows].view(len(tile.queries), -1, width), keys.view(-1, tile.entries, width).mT
    )
    by_head = by_head.view(len(rows), heads, -1).relu_()
    if weights is None:
        return by_head.sum(dim=1)
    return torch.bmm(weights[rows, None].float(), by_head).squeeze(1)


def _best(scores: Tensor, top: int) -> Tensor:
    """The columns of each row's `top` highest scores, ascending. The earlier wins a tie.

    ReLU makes exact ties, which `topk` breaks by the device and the width of the tile.
    """
    least = scores.topk(top, dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    is_above, is_tied = scores > least, scores == least
    room = top - is_above.sum(dim=1, keepdim=True)
    is_taken = is_above | (is_tied & (is_tied.cumsum(dim=1, dtype=torch.int32) <= room))
    counts = torch.arange(1, top + 1, dtype=torch.int32, device=scores.device)
    taken = is_taken.cumsum(dim=1, dtype=torch.int32)
    return torch.searchsorted(taken, counts.repeat(len(scores), 1), out_int32=True)
