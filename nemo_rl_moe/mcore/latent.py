"""DeepSeek's multi-latent attention (MLA), built from Megatron's parallel linear layers.

Megatron's own module takes positions from a token's row, so it cannot serve shared prompts or our
KV cache, and without Transformer Engine its gradients under TP differ from one rank's. Here the
down projections are replicated, and the rotary key, which every head uses, has its gradient summed
over the TP ranks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.indexer import Indexer
from nemo_rl_moe.mcore.modules import modules_for
from nemo_rl_moe.mcore.parameters import ReplicatedLinear, replicated_parameter
from nemo_rl_moe.mcore.rope import rotate
from nemo_rl_moe.mcore.spans import AttentionOptions
from nemo_rl_moe.models.mixers import LatentChoice, MultiLatentAttention
from nemo_rl_moe.moe.grouped import linear
from nemo_rl_moe.moe.recomputation import recomputed

_LATENT_EPS = 1e-6  # Transformers uses this for the inner norms, whatever rms_norm_eps says


def _rotated(heads: Tensor, metadata: AttentionMetadata) -> Tensor:
    """Apply RoPE to heads in DeepSeek's interleaved layout, where a pair's values are adjacent."""
    return rotate(heads.unflatten(2, (-1, 2)).mT, metadata.rotation)


class LatentIndexer(Indexer):
    """DeepSeek-V3.2's indexer, whose queries come from the latent of attention's queries."""

    def __init__(self, config: Any, layer_number: int, spec: LatentChoice) -> None:
        super().__init__(config, layer_number, spec.top)
        self.spec = spec
        self.wq_b = ReplicatedLinear(config.q_lora_rank, spec.heads * spec.width, config)
        self.wk = replicated_parameter(config, spec.width, config.hidden_size)
        self.k_norm_weight = replicated_parameter(config, spec.width)
        self.k_norm_bias = replicated_parameter(config, spec.width)
        self.weights_proj = replicated_parameter(config, spec.heads, config.hidden_size)

    @torch.no_grad()
    def forward(self, hidden: Tensor, latent: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Choose the keys of all the pass's tokens, which sequence parallelism has split."""
        key = linear(hidden, self.wk)
        key = F.layer_norm(key, key.shape[2:], self.k_norm_weight, self.k_norm_bias, _LATENT_EPS)
        weights = linear(hidden, self.weights_proj)
        if self.config.sequence_parallel:
            joined = torch.cat([latent, key, weights], dim=2)
            joined = tensor_parallel.gather_from_sequence_parallel_region(joined)
            latent, key, weights = joined.split([x.shape[2] for x in (latent, key, weights)], 2)
        query = self.wq_b(latent.contiguous())[0].view(len(latent), self.spec.heads, -1)
        contexts = metadata.attention_backend.contexts(len(query))
        keys = contexts.keep((self.layer, "indexer"), self._rotated(key, metadata))
        return self.choose(contexts, self._rotated(query, metadata), keys, weights[:, 0])

    def _rotated(self, heads: Tensor, metadata: AttentionMetadata) -> Tensor:
        turning, rest = heads.tensor_split([self.config.qk_pos_emb_head_dim], dim=2)
        if self.spec.interleaved:
            return torch.cat([_rotated(turning, metadata), rest], dim=2)
        return torch.cat([rotate(turning.unflatten(2, (2, -1)), metadata.rotation), rest], dim=2)


class LatentAttention(nn.Module):
    def __init__(
        self, config: Any, layer_number: int, spec: MultiLatentAttention, **_: Any
    ) -> None:
        super().__init__()
        self.config, self.layer, self.spec = config, layer_number - 1, spec
        self.indexer = LatentIndexer(config, layer_number, spec.choice) if spec.choice else None
        hidden, heads = config.hidden_size, config.num_attention_heads
        rotary = config.qk_pos_emb_head_dim
        self.heads = heads // config.tensor_model_parallel_size
        self.scale = config.softmax_scale or (config.qk_head_dim + rotary) ** -0.5
        shared = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "skip_bias_add": True,
        }
        modules = modules_for(config)
        column = modules.column_linear
        if config.q_lora_rank:
            self.linear_q_down_proj = ReplicatedLinear(hidden, config.q_lora_rank, config)
            self.q_latent_norm = modules.norm(config, config.q_lora_rank, _LATENT_EPS)
            self.linear_q_up_proj = column(
                config.q_lora_rank, heads * (config.qk_head_dim + rotary), **shared
            )
        else:
            self.linear_q_proj = column(hidden, heads * (config.qk_head_dim + rotary), **shared)
        self.linear_kv_down_proj = ReplicatedLinear(hidden, config.kv_lora_rank + rotary, config)
        self.kv_latent_norm = modules.norm(config, config.kv_lora_rank, _LATENT_EPS)
        self.linear_kv_up_proj = column(
            config.kv_lora_rank, heads * (config.qk_head_dim + config.v_head_dim), **shared
        )
        self.linear_proj = modules.row_linear(
            heads * config.v_head_dim, hidden, input_is_parallel=True, **shared
        )
        self.recomputed = (
            config.recompute_modules if config.recompute_granularity == "selective" else []
        )

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any
    ) -> tuple[Tensor, None]:
        config = self.config
        query = hidden
        if config.q_lora_rank:
            query = self.q_latent_norm(self.linear_q_down_proj(hidden)[0])
        latent, key = self.linear_kv_down_proj(hidden)[0].split(
            [config.kv_lora_rank, config.qk_pos_emb_head_dim], -1
        )
        latent = self.kv_latent_norm(latent)
        scoring = AttentionOptions(
            self.scale, chosen=self._chosen(hidden, query, packed_seq_params)
        )
        if packed_seq_params.attention_backend.phase:
            context = self._attend_to_cached_latents(query, latent, key, packed_seq_params, scoring)
        else:
            inputs = query, latent, self._replicated_over_tp(key), packed_seq_params, scoring
            context = self._maybe_recomputed("mla_up_proj", self._expand_and_attend, *inputs)
        return self.linear_proj(context.flatten(1).unsqueeze(1))

    def _chosen(self, hidden: Tensor, query: Tensor, metadata: AttentionMetadata) -> Tensor | None:
        """The positions that each token attends to, or None if no token sees more than those.

        A choice that is passed on stays in `metadata`, where recomputation finds it too.
        """
        spec, choices, backend = self.spec, metadata.choices, metadata.attention_backend
        if not spec.indexer:
            return None
        if self.indexer is None:
            chosen = choices.pop(self.layer - 1) if backend.phase else choices[self.layer - 1]
        elif (kept := choices.get(self.layer)) is None:
            chosen = self.indexer(hidden, query, metadata)
        else:
            chosen = kept
        if spec.passes_choice:
            choices[self.layer] = chosen
        return chosen if backend.contexts(len(chosen)).longest > spec.indexer.top else None

    def _replicated_over_tp(self, by_token: Tensor) -> Tensor:
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(by_token)
        return tensor_parallel.copy_to_tensor_model_parallel_region(by_token)

    def _query(self, hidden: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
        """Project the queries, and return each head's part without RoPE and its rotated part."""
        config = self.config
        query = (self.linear_q_up_proj if config.q_lora_rank else self.linear_q_proj)(hidden)[0]
        widths = [config.qk_head_dim, config.qk_pos_emb_head_dim]
        plain, rotary = query.view(len(query), self.heads, -1).split(widths, dim=-1)
        return plain, _rotated(rotary, metadata)

    def _heads(self, key_value: Tensor, rotated_key: Tensor) -> tuple[Tensor, Tensor]:
        """Build the key and value heads from the up projection's output and the rotary key."""
        widths = [self.config.qk_head_dim, self.config.v_head_dim]
        plain, value = key_value.view(len(key_value), self.heads, -1).split(widths, dim=-1)
        return torch.cat([plain, rotated_key.expand(-1, self.heads, -1)], dim=-1), value

    def _expand_and_attend(
        self,
        hidden: Tensor,
        latent: Tensor,
        rotary_key: Tensor,
        metadata: AttentionMetadata,
        scoring: AttentionOptions,
    ) -> Tensor:
        query = torch.cat(self._query(hidden, metadata), dim=-1)
        key, value = self._heads(self.linear_kv_up_proj(latent)[0], _rotated(rotary_key, metadata))
        inputs = self.layer, query, key, value, scoring
        return self._maybe_recomputed("core_attn", metadata.attention_backend.attend, *inputs)

    def _attend_to_cached_latents(
        self,
        hidden: Tensor,
        latent: Tensor,
        rotary_key: Tensor,
        metadata: AttentionMetadata,
        scoring: AttentionOptions,
    ) -> Tensor:
        """Attend with a KV cache that holds each token's latent and rotary key as one head.

        Prefill expands the latents that it reads into keys and values. Decoding absorbs the up
        projection instead: the keys' half into the query, and the values' half into the output.
        """
        rank, dtype, up = self.config.kv_lora_rank, latent.dtype, self._up_projection()
        plain, rotated = self._query(hidden, metadata)
        rotated_key = _rotated(self._replicated_over_tp(rotary_key), metadata)
        cached = torch.cat([self._replicated_over_tp(latent), rotated_key], dim=-1)

        def expand(read: Tensor) -> tuple[Tensor, Tensor]:
            key_value = F.linear(read[:, 0, :rank].to(up.dtype), up).to(dtype)
            return self._heads(key_value, read[..., rank:])

        def times_each_head(heads: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(heads.transpose(0, 1).to(up.dtype), matrices).transpose(0, 1).to(dtype)

        if metadata.attention_backend.phase == "prefill":
            query, scoring = torch.cat([plain, rotated], dim=-1), scoring._replace(expand=expand)
            return metadata.attention_backend.attend(self.layer, query, cached, cached, scoring)
        of_keys, of_values = up.view(self.heads, -1, rank).tensor_split([plain.shape[2]], dim=1)
        query = torch.cat([times_each_head(plain, of_keys), rotated], dim=-1)
        mixed = metadata.attention_backend.attend(self.layer, query, cached, cached, scoring)
        return times_each_head(mixed[..., :rank], of_values.mT)

    def _up_projection(self) -> Tensor:
        """Return the KV up projection, with LoRA merged in float32 to keep small updates."""
        weight, lora = (
            self.linear_kv_up_proj.weight,
            getattr(self.linear_kv_up_proj, "adapter", None),
        )
        if lora is None or not lora.enabled:
            return weight.float() if kernels.needs_widening(weight) else weight
        return weight.float().addmm(lora.lora_B.float(), lora.lora_A.float(), alpha=lora.scale)

    def _maybe_recomputed(self, name: str, function: Any, *inputs: Any) -> Tensor:
        return recomputed(function, *inputs, when=name in self.recomputed)
