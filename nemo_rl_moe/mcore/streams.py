"""A transformer layer with several residual streams, and Qwen4's connections to them.

Between layers the streams lie side by side, as [token, 1, streams * hidden]. Megatron's pipeline
stages tell each other their shapes, so its schedule and its recomputation take them as they are.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.parameters import replicated_parameter
from nemo_rl_moe.models.streams import GatedStreams
from nemo_rl_moe.moe.dispatchers import FixedShapeDispatcher
from nemo_rl_moe.moe.grouped import linear
from nemo_rl_moe.moe.recomputation import recomputed


class Connection(Protocol):
    """The hyper-connection around one block."""

    def read(self, streams: Tensor) -> tuple[Tensor, Any]:
        """Return the block's input, and what `write` needs."""

    def write(self, streams: Tensor, output: Tensor, carried: Any) -> Tensor:
        """Return the streams after the block."""


class StreamsLayer(TransformerLayer):
    """Megatron's layer, with a hyper-connection in the place of each residual sum."""

    # `mcore.build` sets these.
    attention_connection: Connection
    mlp_connection: Connection

    def forward(
        self, hidden_states: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any
    ) -> tuple[Tensor, None]:
        def attend(hidden: Tensor) -> Tensor:
            return self.self_attention(
                hidden, attention_mask=None, packed_seq_params=packed_seq_params
            )[0]

        def feed_forward(hidden: Tensor) -> Tensor:
            return recomputed(lambda x: self.mlp(x)[0], hidden, when=self.recompute_mlp)

        streams = hidden_states
        if hasattr(self, "ngrams"):
            in_fixed_shapes = isinstance(self.mlp.token_dispatcher, FixedShapeDispatcher)
            streams = streams + self.ngrams(streams, packed_seq_params, in_fixed_shapes)
        streams = self._around(attend, self.input_layernorm, self.attention_connection, streams)
        streams = self._around(feed_forward, self.pre_mlp_layernorm, self.mlp_connection, streams)
        # The pipeline schedule frees a stage's output, which therefore must not be a view.
        return make_viewless_tensor(streams, streams.requires_grad, keep_graph=True), None

    def _around(
        self,
        block: Callable[[Tensor], Tensor],
        norm: nn.Module,
        connection: Connection,
        streams: Tensor,
    ) -> Tensor:
        def read(streams: Tensor) -> Any:
            hidden, carried = connection.read(streams)
            return norm(hidden), carried

        config = self.config
        again = config.recompute_granularity == "selective"
        again = again and "layernorm" in config.recompute_modules
        hidden, carried = recomputed(read, streams, when=again)
        return connection.write(streams, block(hidden), carried)


class StreamsNorm(nn.Module):
    """A zero-centred RMSNorm of each stream alone. It returns [token, 1, stream, hidden]."""

    def __init__(self, config: Any, count: int) -> None:
        super().__init__()
        self.eps, self.shape = config.layernorm_epsilon, (count, config.hidden_size)
        self.weight = replicated_parameter(config, count * config.hidden_size)

    def forward(self, streams: Tensor) -> Tensor:
        normed = F.rms_norm(streams.float().unflatten(2, self.shape), self.shape[1:], eps=self.eps)
        return (normed * (self.weight.float() + 1).view(self.shape)).to(streams.dtype)


class GatedMerge(nn.Module):
    """Merges the streams into one: the mean of the normalised streams, with a gate per channel."""

    def __init__(self, config: Any, spec: GatedStreams) -> None:
        super().__init__()
        self.count, wide = spec.count, spec.count * config.hidden_size
        self.norm = StreamsNorm(config, spec.count)
        self.down = replicated_parameter(config, spec.rank, wide)
        self.up = replicated_parameter(config, wide, spec.rank)

    def forward(self, streams: Tensor) -> Tensor:
        return self.gated_mean(self.norm(streams))

    def gated_mean(self, normed: Tensor) -> Tensor:
        gates = linear(F.silu(linear(normed.flatten(2), self.down) / self.count), self.up)
        return (gates.sigmoid().view_as(normed) * normed).mean(dim=2)


class GatedConnection(GatedMerge):
    """Gives a block the merged streams, and adds its output to each with a gate per stream."""

    def __init__(self, config: Any, spec: GatedStreams) -> None:
        super().__init__(config, spec)
        self.inject = replicated_parameter(config, spec.count, spec.count * config.hidden_size)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(streams)
        gates = 2 * (linear(normed.flatten(2), self.inject) / self.count).sigmoid()
        return self.gated_mean(normed), gates

    def write(self, streams: Tensor, output: Tensor, gates: Tensor) -> Tensor:
        apart = streams.unflatten(2, (self.count, -1))
        return torch.addcmul(apart, output[:, :, None], gates[..., None]).flatten(2)
