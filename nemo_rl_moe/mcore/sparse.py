"""Attention over chosen keys, one tile at a time.

The backward pass computes each tile again, so only the choice is saved beside the inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.mcore.contexts import Contexts, Tile
from nemo_rl_moe.mcore.rows import product_in_float32
from nemo_rl_moe.mcore.spans import AttentionOptions, attend_under_mask
from nemo_rl_moe.spec.sparse_tiles import tile_elements


class Source(NamedTuple):
    """A store of keys and values, and the rows of it that each query attends to."""

    keys: Tensor  # [row, head, width]
    values: Tensor
    rows: Tensor  # [token, n], with -1 for none


def attend_to_rows(query: Tensor, sources: Sequence[Source], scoring: AttentionOptions) -> Tensor:
    """Attend in one softmax to the rows of all `sources`, which are gathered for each query.

    Its time follows the chosen keys, but no two queries share a read, so it suits decoding.
    """
    shared = all(source.keys is source.values for source in sources)
    parts = [(each.keys,) if shared else (each.keys, each.values) for each in sources]
    chosen = sum(source.rows.shape[1] for source in sources)
    per_key = query.shape[1] + sum(store.shape[1] * store.shape[2] for store in parts[0])
    size = max(tile_elements(query.device.type) // (chosen * per_key), 1)
    all_rows, scale, copies = [source.rows for source in sources], scoring.scale, len(parts[0])
    tokens = torch.arange(len(query), device=query.device)

    def pieces() -> Iterator[_Piece]:
        for start in range(0, len(tokens), size):
            own, rows = tokens[start : start + size], [x[start : start + size] for x in all_rows]
            read = [each for x in rows for each in [x.clamp(min=0).flatten()] * copies]
            attend = partial(_over_gathered, torch.cat(rows, dim=1) < 0, copies, scale)
            yield _Piece(own, own, read, attend)

    stores = [store for part in parts for store in part]
    return _InTiles.apply(pieces, stores[-1].shape[2], query, scoring.sinks, *stores)


def attend_to_positions(
    contexts: Contexts, query: Tensor, keys: Tensor, values: Tensor, scoring: AttentionOptions
) -> Tensor:
    """Attend to the positions in `scoring.chosen`, with the fused kernel under a mask.

    A tile's queries read their sequence's keys once, which on a GPU is far cheaper than a gather
    for each. `keys` and `values` are stores of `contexts`.
    """
    stores = [keys] if scoring.expand else [keys, values]
    width = (scoring.expand(keys[:1])[1] if scoring.expand else values).shape[2]
    tiles = contexts.tiles(1, query.shape[1] * (query.shape[2] + width))

    def pieces() -> Iterator[_Piece]:
        for tile in tiles:
            read = [contexts.rows_of_tile(tile)] * len(stores)
            yield _Piece(
                tile.queries.flatten(), tile.targets, read, partial(_masked, tile, scoring)
            )

    return _InTiles.apply(pieces, width, query, scoring.sinks, *stores)


def _masked(
    tile: Tile, scoring: AttentionOptions, query: Tensor, sinks: Tensor | None, *read: Tensor
) -> Tensor:
    assert scoring.chosen is not None
    chosen = scoring.chosen[tile.queries].long()
    mask = query.new_zeros(*tile.queries.shape, tile.entries + 1, dtype=torch.bool)
    mask.scatter_(2, chosen.masked_fill_(chosen < 0, tile.entries), True)
    key, value = scoring.expand(read[0]) if scoring.expand else read
    return attend_under_mask(query, key, value, mask[..., :-1], scoring._replace(sinks=sinks))


def _over_gathered(
    is_absent: Tensor, copies: int, scale: float, query: Tensor, sinks: Tensor | None, *read: Tensor
) -> Tensor:
    """Attend to each query's own keys. `read` has `copies` tensors for each source."""
    tokens, heads = len(query), read[0].shape[1]

    def by_head(parts: Sequence[Tensor]) -> Tensor:  # [token * head, key, width]
        parts = [part.unflatten(0, (tokens, -1)).transpose(1, 2) for part in parts]
        return (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]).flatten(0, 1)

    keys = by_head(read[::copies])
    values = by_head(read[1::2]) if copies == 2 else keys
    scores = product_in_float32(query.reshape(tokens * heads, -1, query.shape[2]), keys.mT)
    scores = scores.view(tokens, query.shape[1], -1) * scale
    # Not minus infinity: the engine's padding has no keys, and must stay finite.
    scores = scores.masked_fill(is_absent[:, None], torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(tokens, -1)[..., None]], dim=2)
    weights = scores.softmax(dim=2)[..., : keys.shape[1]].to(query.dtype)
    mixed = product_in_float32(weights.reshape(tokens * heads, -1, keys.shape[1]), values)
    return mixed.view(tokens, query.shape[1], -1).to(query.dtype)


class _Piece(NamedTuple):
    """One tile's share of the work."""

    queries: Tensor
    targets: Tensor  # each query's row of the output, or the spare row after them
    read: list[Tensor]  # the rows of each store
    attend: Callable[..., Tensor]  # (queries, sinks, *what was read) -> output

    def inputs(self, query: Tensor, stores: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip((query, *stores), (self.queries, *self.read), strict=True)
        return [tensor.index_select(0, rows) for tensor, rows in pairs]


class _InTiles(torch.autograd.Function):
    """Runs pieces one after another, and sums the stores' gradients in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        pieces: Callable[[], Iterator[_Piece]],
        width: int,
        query: Tensor,
        sinks: Tensor | None,
        *stores: Tensor,
    ) -> Tensor:
        ctx.pieces = pieces
        ctx.save_for_backward(query, sinks, *stores)
        output = query.new_zeros(len(query) + 1, query.shape[1], width)
        for piece in pieces():
            own, *read = piece.inputs(query, stores)
            output.index_copy_(0, piece.targets, piece.attend(own, sinks, *read))
        return output[:-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, *stores = ctx.saved_tensors
        gradient = F.pad(gradient, (0, 0, 0, 0, 0, 1))
        of_query = query.new_zeros(len(query) + 1, *query.shape[1:])
        of_stores = [torch.zeros_like(store, dtype=torch.float32) for store in stores]
        sinks = None if sinks is None else sinks.detach().float().requires_grad_()
        for piece in ctx.pieces():
            own, *read = (each.requires_grad_() for each in piece.inputs(query, stores))
            with torch.enable_grad():
                piece.attend(own, sinks, *read).backward(gradient.index_select(0, piece.targets))
            of_query.index_copy_(0, piece.targets, own.grad)
            for total, rows, each in zip(of_stores, piece.read, read, strict=True):
                total.index_add_(0, rows, each.grad.float())
        return None, None, of_query[:-1], None if sinks is None else sinks.grad, *of_stores
