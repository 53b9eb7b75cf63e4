"""DeepSeek-V4's attention over a sliding window and over compressed blocks of tokens.

All heads share one key, which is also the value. A block's entry is made by the token that ends the
block, from the tokens before that one in its own sequence. So a shared prompt, a branch or a chunk
may end anywhere in a block.

TP splits the query heads. Every TP rank has all the keys, and their gradients are summed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as all_tokens
from torch import Tensor, nn

from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.contexts import Contexts
from nemo_rl_moe.mcore.indexer import Indexer
from nemo_rl_moe.mcore.modules import modules_for
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.parameters import ReplicatedLinear, local_parameter, replicated_parameter
from nemo_rl_moe.mcore.rope import Rotation, rotate
from nemo_rl_moe.mcore.rows import select_rows
from nemo_rl_moe.mcore.spans import AttentionOptions
from nemo_rl_moe.mcore.sparse import Source, attend_to_rows
from nemo_rl_moe.models.mixers import CompressedAttention, Compression, KeyChoice
from nemo_rl_moe.moe.recomputation import recomputed


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE to the end of each head, where a pair's values are adjacent."""
    width = 2 * rotation[0].shape[-1]
    plain, pairs = heads.split([heads.shape[2] - width, width], dim=2)
    turned = rotate(pairs.unflatten(2, (width // 2, 2)).mT, rotation)
    return torch.cat([plain, turned.unflatten(2, (2, width // 2)).mT.flatten(2)], dim=2)


class Compressor(nn.Module):
    """Pools each complete block of tokens into one key, by a softmax for each channel."""

    def __init__(self, config: Any, spec: Compression) -> None:
        super().__init__()
        self.spec = spec
        self.linear_kv = ReplicatedLinear(config.hidden_size, spec.projected, config)
        self.linear_gate = ReplicatedLinear(config.hidden_size, spec.projected, config)
        self.position_bias = replicated_parameter(config, spec.every, spec.projected)
        self.norm = RMSNorm(config, spec.width, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, contexts: Contexts, metadata: AttentionMetadata) -> Tensor:
        """Add the blocks that this pass completes to a store of `contexts`, and return that."""
        spec, ends = self.spec, contexts.block_ends(self.spec.every)
        projected = torch.cat([self.linear_kv(hidden)[0], self.linear_gate(hidden)[0]], dim=2)
        recent = contexts.recent(self, all_tokens(projected), spec.reach, ends)
        entries = self.norm(recomputed(self._pooled, *recent))
        starts = contexts.positions[ends] - (spec.every - 1)
        entries = _rotated(entries, metadata.ropes[spec.ROPE].at(starts, entries.dtype))
        by_token = entries.new_zeros(contexts.length, 1, spec.width).index_copy(0, ends, entries)
        return contexts.keep(self, by_token, spec.every)

    def _pooled(self, store: Tensor, rows: Tensor) -> Tensor:
        """Pool the tokens at `rows` [entry, reach] of the projections into [entry, 1, width]."""
        spec, blocks = self.spec, self.spec.reach // self.spec.every
        read = select_rows(store, rows.clamp(min=0).flatten()).float()
        values, gates = read.view(len(rows), blocks, spec.every, 2, spec.projected).unbind(3)
        is_absent = rows.view(len(rows), blocks, spec.every, 1) < 0  # before the first block
        gates = (gates + self.position_bias).masked_fill(is_absent, -torch.inf)

        def of_each_block(channels: Tensor) -> Tensor:
            """Take a block's own share of the channels, as it has one for each entry it is in."""
            shares = channels.split(spec.width, dim=3)
            return torch.cat([share[:, block] for block, share in enumerate(shares)], dim=1)

        weighted = of_each_block(values) * of_each_block(gates).softmax(dim=1)
        return weighted.sum(dim=1, keepdim=True).to(store.dtype)


class BlockIndexer(Indexer):
    """An indexer whose keys come from a compressor of its own."""

    def __init__(
        self, config: Any, layer_number: int, choice: KeyChoice, keys: Compression, q_rank: int
    ) -> None:
        super().__init__(config, layer_number, choice.top, choice.every)
        self.compressor = Compressor(config, keys)
        self.linear_q = ReplicatedLinear(q_rank, choice.heads * choice.width, config)
        self.linear_weights = ReplicatedLinear(config.hidden_size, choice.heads, config)

    @torch.no_grad()
    def forward(
        self, hidden: Tensor, latent: Tensor, contexts: Contexts, metadata: AttentionMetadata
    ) -> Tensor:
        weights = all_tokens(self.linear_weights(hidden)[0])[:, 0]
        query = self.linear_q(all_tokens(latent))[0].view(*weights.shape, -1)
        query = _rotated(query, metadata.rotations[Compression.ROPE])
        return self.choose(contexts, query, self.compressor(hidden, contexts, metadata), weights)


class CompressedSelfAttention(nn.Module):
    """The module of a `CompressedAttention`, for training and generation alike."""

    def __init__(self, config: Any, layer_number: int, spec: CompressedAttention, **_: Any) -> None:
        super().__init__()
        self.spec, self.eps = spec, config.layernorm_epsilon
        self.scale = config.softmax_scale or spec.head_width**-0.5
        self.recomputes = (
            config.recompute_granularity == "selective" and "core_attn" in config.recompute_modules
        )
        hidden, tp = config.hidden_size, config.tensor_model_parallel_size
        modules, outputs = modules_for(config), spec.output_groups * spec.output_rank
        shared = {"config": config, "init_method": config.init_method}
        shared |= {"bias": False, "skip_bias_add": True}
        self.linear_q_down_proj = ReplicatedLinear(hidden, spec.q_rank, config)
        self.q_latent_norm = modules.norm(config, spec.q_rank, self.eps)
        self.linear_q_up_proj = modules.column_linear(
            spec.q_rank, spec.heads * spec.head_width, **shared
        )
        self.linear_kv_proj = ReplicatedLinear(hidden, spec.head_width, config)
        self.kv_norm = modules.norm(config, spec.head_width, self.eps)
        if spec.compression:
            self.compressor = Compressor(config, spec.compression)
        if spec.choice and (keys := spec.indexer_compression):
            self.indexer = BlockIndexer(config, layer_number, spec.choice, keys, spec.q_rank)
        self.sinks = local_parameter(config, spec.heads // tp)
        self.grouped_output = local_parameter(config, outputs // tp, spec.group_width)
        self.linear_proj = modules.row_linear(outputs, hidden, input_is_parallel=True, **shared)

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any
    ) -> tuple[Tensor, None]:
        spec, metadata = self.spec, packed_seq_params
        rotation = metadata.rotations[Compression.ROPE if spec.compression else spec.ROPE]
        key = _rotated(all_tokens(self.kv_norm(self.linear_kv_proj(hidden)[0])), rotation)
        contexts = metadata.attention_backend.contexts(len(key))
        window, rows = contexts.recent(self, key, spec.window)
        sources = [Source(window, window, rows)]
        latent = self.q_latent_norm(self.linear_q_down_proj(hidden)[0])
        if spec.compression:
            entries, every = self.compressor(hidden, contexts, metadata), spec.compression.every
            if spec.choice:
                chosen = self.indexer(hidden, latent, contexts, metadata)
            else:
                chosen = torch.arange(contexts.longest // every + 1, device=key.device)[None]
            # Short sequences fill only the first columns. One is kept, so that every rank takes
            # part in the compressor's backward pass.
            chosen = chosen[:, : max(contexts.longest // every, 1)].expand(len(key), -1)
            sources.append(Source(entries, entries, contexts.rows(chosen, every)))
        query = self.linear_q_up_proj(latent)[0].view(len(key), -1, spec.head_width)
        output = recomputed(
            lambda x: self._attend(x, sources, rotation), query, when=self.recomputes
        )
        return self.linear_proj(output)

    def _attend(self, query: Tensor, sources: list[Source], rotation: Rotation) -> Tensor:
        """Attend, and project each group of heads. [token, head, width] -> [token, 1, outputs]."""
        spec, (cos, sin) = self.spec, rotation
        query = _rotated(F.rms_norm(query, query.shape[2:], eps=self.eps), rotation)
        mixed = attend_to_rows(query, sources, AttentionOptions(self.scale, sinks=self.sinks))
        # The values are the rotated keys, so turning back leaves them their relative positions.
        groups = _rotated(mixed, (cos, -sin)).view(len(query), -1, spec.group_width)
        matrices = self.grouped_output.view(-1, spec.output_rank, spec.group_width)
        output = torch.bmm(groups.transpose(0, 1), matrices.mT)
        return output.transpose(0, 1).reshape(len(query), 1, -1)
