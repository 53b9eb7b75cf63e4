"""DeepSeek's latent attention, from Megatron's parallel linear layers.

Megatron's own module takes positions from a token's row, so it cannot serve shared prompts or our
KV cache, and without Transformer Engine its gradients under TP differ from one rank's. Here the
down projections are replicated, and the rotary key, which every head uses, has its gradient summed
over the TP ranks.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl_moe.mcore.attention import AttentionPlan
from nemo_rl_moe.mcore.modules import modules_for
from nemo_rl_moe.mcore.parameters import ReplicatedLinear
from nemo_rl_moe.mcore.rope import rotate
from nemo_rl_moe.mcore.spans import Scoring

_LATENT_EPS = 1e-6  # Transformers uses this for the two inner norms, whatever rms_norm_eps says


class LatentAttention(nn.Module):
    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.config, self.layer = config, layer_number - 1
        hidden, heads = config.hidden_size, config.num_attention_heads
        rotary = config.qk_pos_emb_head_dim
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
        self, hidden: Tensor, *, packed_seq_params: AttentionPlan, **_: Any
    ) -> tuple[Tensor, None]:
        config = self.config
        query = hidden
        if config.q_lora_rank:
            query = self.q_latent_norm(self.linear_q_down_proj(hidden)[0])
        latent, key = self.linear_kv_down_proj(hidden)[0].split(
            [config.kv_lora_rank, config.qk_pos_emb_head_dim], -1
        )
        if config.sequence_parallel:
            key = tensor_parallel.gather_from_sequence_parallel_region(key)
        else:
            key = tensor_parallel.copy_to_tensor_model_parallel_region(key)
        inputs = (query, self.kv_latent_norm(latent), key, packed_seq_params)
        context = self._maybe_recomputed("mla_up_proj", self._expand_and_attend, *inputs)
        return self.linear_proj(context.flatten(1).unsqueeze(1))

    def _expand_and_attend(
        self, query: Tensor, latent: Tensor, rotary_key: Tensor, plan: AttentionPlan
    ) -> Tensor:
        config = self.config
        plain = config.qk_head_dim  # the part of a head that RoPE leaves alone
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        project_query = self.linear_q_up_proj if config.q_lora_rank else self.linear_q_proj
        query = project_query(query)[0]
        query = query.view(len(query), heads, -1)
        key_value = self.linear_kv_up_proj(latent)[0].view(len(query), heads, -1)
        # DeepSeek stores a rotary pair side by side.
        rotated_query, rotated_key = (
            rotate(x[..., 0::2], x[..., 1::2], plan.rotation)
            for x in (query[..., plain:], rotary_key)
        )
        query = torch.cat([query[..., :plain], rotated_query], dim=-1)
        key = torch.cat([key_value[..., :plain], rotated_key.expand(-1, heads, -1)], dim=-1)
        scoring = Scoring(config.softmax_scale or query.shape[-1] ** -0.5)
        return self._maybe_recomputed(
            "core_attn", plan.mixing.attend, self.layer, query, key, key_value[..., plain:], scoring
        )

    def _maybe_recomputed(self, name: str, function: Any, *inputs: Any) -> Tensor:
        if name in self.recomputed and torch.is_grad_enabled():
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return function(*inputs)
