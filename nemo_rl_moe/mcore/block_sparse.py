"""Qwen4's sparse attention: gated attention over the blocks of tokens that an indexer chooses."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl_moe.mcore.attention import AttentionMetadata, GatedSelfAttention
from nemo_rl_moe.mcore.contexts import Contexts
from nemo_rl_moe.mcore.indexer import Indexer
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.parameters import replicated_parameter
from nemo_rl_moe.mcore.rope import Rope, Rotation, rotate
from nemo_rl_moe.mcore.spans import AttentionOptions
from nemo_rl_moe.models.mixers import KeyChoice
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.moe.grouped import linear


class BlockIndexer(Indexer):
    """Chooses among complete blocks. A block's key is its tokens' mean, at its first position."""

    def __init__(self, config: Any, layer_number: int, choice: KeyChoice, model: Model) -> None:
        super().__init__(config, layer_number, choice.top, choice.every)
        self.heads, rows = choice.heads, (choice.heads + 1) * choice.width
        self.weight = replicated_parameter(config, rows, config.hidden_size)
        self.q_norm = RMSNorm(config, choice.width, config.layernorm_epsilon)
        self.k_norm = RMSNorm(config, choice.width, config.layernorm_epsilon)
        self.rope = Rope(model.rope, model.rotary_width, self.weight.device)

    @torch.no_grad()
    def forward(self, hidden: Tensor, rotation: Rotation, contexts: Contexts) -> Tensor:
        """Return each token's blocks as [token, top], padded with -1."""
        projected = linear(hidden[:, 0], self.weight)
        if self.config.sequence_parallel:
            projected = tensor_parallel.gather_from_sequence_parallel_region(projected)
        query, key = projected.unflatten(1, (self.heads + 1, -1)).split(self.heads, dim=1)
        # Every token pools the keys up to its own, and only those that end a block are kept.
        positions = contexts.positions[:, None] + torch.arange(1 - self.every, 1, device=key.device)
        of_tokens = contexts.keep((self.layer, "token keys"), key.contiguous())
        pooled = of_tokens[contexts.rows(positions).clamp_(min=0)].float().mean(dim=1)
        key = _rotated(self.k_norm(pooled.to(key.dtype)), self.rope.at(positions[:, 0], key.dtype))
        of_blocks = contexts.keep((self.layer, "block keys"), key, self.every)
        return self.choose(contexts, _rotated(self.q_norm(query), rotation), of_blocks)

    def seen_positions(self, blocks: Tensor, contexts: Contexts) -> Tensor:
        """The positions in each token's blocks, and in its own if that is incomplete, or -1."""
        own = contexts.positions[:, None].int()
        offsets = torch.arange(self.every, dtype=torch.int32, device=blocks.device)
        chosen = (blocks[..., None] * self.every + offsets).flatten(1).clamp_(min=-1)
        rest = (own + 1) // self.every * self.every + offsets[:-1]
        return torch.cat([chosen, rest.masked_fill_(rest > own, -1)], dim=1)


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    width = 2 * rotation[0].shape[-1]
    turned = rotate(heads[..., :width].unflatten(2, (2, -1)), rotation)
    return torch.cat([turned, heads[..., width:]], dim=2)


class BlockSparseAttention(GatedSelfAttention):
    """Runs its indexer, and then Megatron's attention with a backend that reads those blocks."""

    indexer: BlockIndexer  # `mcore.build` sets it

    def forward(self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **more: Any) -> Any:
        metadata, indexer = packed_seq_params, self.indexer
        backend = metadata.attention_backend
        contexts = backend.contexts(len(metadata.rotation[0]))
        blocks = indexer(hidden, metadata.rotation, contexts)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionOptions
        ) -> Tensor:
            chosen = indexer.seen_positions(blocks, contexts)
            return backend.attend(layer, query, key, value, scoring._replace(chosen=chosen))

        if contexts.longest // indexer.every > indexer.top:  # otherwise every token sees all
            metadata = replace(metadata, attention_backend=backend._replace(attend=attend))
        return super().forward(hidden, packed_seq_params=metadata, **more)
