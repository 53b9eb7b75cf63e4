"""Our core attention module, and the gated attention that some families need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from nemo_rl_moe.mcore.contexts import Contexts
from nemo_rl_moe.mcore.rope import Rope, Rotation, rotate
from nemo_rl_moe.mcore.segments import Recur
from nemo_rl_moe.mcore.spans import AttentionOptions

# (layer, query, key, value, scoring) -> output, each tensor [token, head, width].
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


class AttentionBackend(NamedTuple):
    """The attention backend of a forward pass. Training and each KV cache supply their own."""

    attend: Attend
    recur: Recur
    contexts: Callable[[int], Contexts]  # for sparse attention, given the pass's number of rows
    # Set if `attend` uses a KV cache: whether this pass is a prefill or a decode step.
    phase: Literal["prefill", "decode"] | None = None


@dataclass(kw_only=True)
class AttentionMetadata(PackedSeqParams):
    """The RoPE angles, the attention backend and the token ids of one forward pass.

    It travels as `packed_seq_params`, which Megatron hands to every layer, also in recomputation.
    """

    rotation: Rotation
    attention_backend: AttentionBackend
    # The ids of the tokens that this rank has between the layers, on every pipeline stage.
    tokens: Tensor = field(default_factory=Tensor)
    # Each of `Model.ropes` by its name, and its angles at this pass's positions.
    ropes: dict[str, Rope] = field(default_factory=dict)
    rotations: dict[str, Rotation] = field(default_factory=dict)
    # Inside a layer: what came in beside the residual stream, and will go on with it.
    carried: dict[str, Tensor] = field(default_factory=dict)
    # The keys that an indexer chose, by each layer that passes them on to the next.
    choices: dict[int, Tensor] = field(default_factory=dict)


class CoreAttention(nn.Module):
    """Replaces Megatron's core attention: applies RoPE, then calls the attention backend."""

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1
        self.scale = config.softmax_scale or config.kv_channels**-0.5
        # `mcore.build` sets these where the layer has them.
        self.window = 0
        self.clip: float | None = None
        self.sinks: nn.Parameter | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        *,
        packed_seq_params: AttentionMetadata,
        **_: Any,
    ) -> Tensor:  # [token, 1, head, width] -> [token, 1, head * width]
        metadata = packed_seq_params
        if self.clip:
            query, key, value = (x.clamp(-self.clip, self.clip) for x in (query, key, value))
        query, key = self.rotated(query, metadata), self.rotated(key, metadata)
        return self.attend(query, key, value.squeeze(1), metadata)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Attend with heads [token, head, width] that have already been rotated."""
        scoring = AttentionOptions(self.scale, self.window, self.sinks)
        context = metadata.attention_backend.attend(self.layer, query, key, value, scoring)
        return context.reshape(context.shape[0], 1, -1)

    def rotated(self, heads: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Apply RoPE to the start of each head. [token, 1, head, width] -> [token, head, width]."""
        heads, width = heads.squeeze(1), 2 * metadata.rotation[0].shape[-1]
        if not width:
            return heads
        if width == heads.shape[-1]:
            return rotate(heads.unflatten(2, (2, -1)), metadata.rotation)
        turning, rest = heads.split([width, heads.shape[-1] - width], dim=-1)
        return torch.cat([rotate(turning.unflatten(2, (2, -1)), metadata.rotation), rest], dim=-1)


class GatedSelfAttention(SelfAttention):
    """Gated attention in Hugging Face's layout, where each query head is followed by its gate.

    Megatron puts a group's gates after all of its queries.
    """

    def get_query_key_value_tensors(
        self, hidden_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, ...]:
        config, stack = self.config, self.linear_qkv(hidden_states)[0]
        copies = max(config.tensor_model_parallel_size // config.num_query_groups, 1)
        group, share = divmod(parallel_state.get_tensor_model_parallel_rank(), copies)
        if copies > 1:  # this many TP ranks share one KV group
            stack = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(stack)
            stack = stack.chunk(config.num_query_groups, dim=-1)[group]
        width, repeats = config.kv_channels, config.num_attention_heads // config.num_query_groups
        pairs = stack.unflatten(-1, (-1, repeats + 1, 2, width))  # the last is a key and a value
        key, value = pairs[:, :, :, -1].unbind(-2)
        query, gate = pairs[:, :, :, :-1].flatten(2, 3).chunk(copies, dim=2)[share].unbind(-2)
        return self.q_layernorm(query), self.k_layernorm(key), value, gate
