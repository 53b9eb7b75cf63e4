"""The multi-token-prediction (MTP) layers, which the last pipeline stage holds."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_rl_moe.mcore import shards
from nemo_rl_moe.mcore.attention import AttentionMetadata
from nemo_rl_moe.mcore.build import build_layer
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.parameters import ReplicatedLinear, local_parameter
from nemo_rl_moe.mcore.router import Router, Routing, RoutingSlot
from nemo_rl_moe.mcore.streams import GatedMerge, StreamsNorm
from nemo_rl_moe.models.mtp import StreamsMtp
from nemo_rl_moe.models.tensors import EMBEDDING
from nemo_rl_moe.spec.policy_spec import PolicySpec


class MtpLayer(nn.Module, ABC):
    """One MTP layer. Its blocks are numbered after the model's layers."""

    def __init__(self, config: Any, spec: PolicySpec, index: int) -> None:
        super().__init__()
        model = spec.model
        assert model.mtp is not None
        self.specs, self.prefixes = model.mtp_blocks(spec.fields), model.mtp.prefixes(index)
        self.own_weights = model.mtp.weights(index, config.hidden_size)
        first = config.num_layers + index * len(self.specs)
        longest = spec.settings["policy"]["max_total_sequence_length"]
        self.embedding_norm = _norm(config)
        self.blocks = nn.ModuleList(
            build_layer(config, model, block, first + number, longest)
            for number, block in enumerate(self.specs)
        )

    @abstractmethod
    def forward(self, embedded: Tensor, earlier: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Return the hidden states that the next depth reads."""

    def for_the_head(self, hidden: Tensor) -> Tensor:
        """Turn those hidden states into the output layer's input."""
        return hidden

    def run_blocks(self, hidden: Tensor, metadata: AttentionMetadata) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, attention_mask=None, packed_seq_params=metadata)[0]
        return hidden

    def sharded_params(self) -> Iterator[shards.ShardedParam]:
        yield from shards.replicated(self, self.own_weights)
        for block, spec, prefix in zip(self.blocks, self.specs, self.prefixes, strict=True):
            yield from shards.of_layer(block, spec, prefix)


def _norm(config: Any) -> RMSNorm:
    return RMSNorm(config, config.hidden_size, config.layernorm_epsilon)


class OneStreamMtpLayer(MtpLayer):
    """DeepSeek's layer, which projects the embedding and the hidden state side by side."""

    def __init__(self, config: Any, spec: PolicySpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.hidden_norm, self.final_norm = _norm(config), _norm(config)
        self.projection = ReplicatedLinear(2 * config.hidden_size, config.hidden_size, config)

    def forward(self, embedded: Tensor, earlier: Tensor, metadata: AttentionMetadata) -> Tensor:
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(earlier)], dim=2)
        return self.final_norm(self.run_blocks(self.projection(both)[0], metadata))


class StreamsMtpLayer(MtpLayer):
    """The layer that `StreamsMtp` describes."""

    def __init__(self, config: Any, spec: PolicySpec, index: int) -> None:
        super().__init__(config, spec, index)
        assert isinstance(spec.model.mtp, StreamsMtp)
        streams, hidden = spec.model.mtp.streams, config.hidden_size
        self.hidden_norm = StreamsNorm(config, streams.count)
        self.of_embedding = ReplicatedLinear(hidden, hidden, config)
        self.of_hidden = ReplicatedLinear(hidden, hidden, config)
        self.stream_merge = GatedMerge(config, streams)

    def forward(self, embedded: Tensor, earlier: Tensor, metadata: AttentionMetadata) -> Tensor:
        added = self.of_embedding(self.embedding_norm(embedded))[0]
        streams = self.of_hidden(self.hidden_norm(earlier))[0] + added[:, :, None]
        return self.run_blocks(streams.flatten(2), metadata)

    def for_the_head(self, hidden: Tensor) -> Tensor:
        return self.stream_merge(hidden)


class MtpLayers(nn.Module):
    """A model's MTP layers. If the recipe does not train them, they only wait for a drafter."""

    def __init__(self, gpt: Any, spec: PolicySpec) -> None:
        super().__init__()
        self.config = config = gpt.config
        self.spec, self.slot = spec, RoutingSlot()
        kind = StreamsMtpLayer if isinstance(spec.model.mtp, StreamsMtp) else OneStreamMtpLayer
        self.layers: list[MtpLayer] = [kind(config, spec, i) for i in range(spec.held_mtp_layers)]
        self.registered = nn.ModuleList(self.layers)
        self.blocks: list[Any] = [block for layer in self.layers for block in layer.blocks]
        self.unmerged: Tensor | None = None  # the streams of the pass that these layers follow
        self.counts_load = False  # set during a pass without a gradient that they follow
        if kind is StreamsMtpLayer and spec.fields.mtp.num_layers:
            gpt.decoder.stream_merge.register_forward_pre_hook(self._keep_streams)
        for router in (module for module in self.modules() if isinstance(module, Router)):
            router.slot = self.slot
            router.requires_grad_(not spec.settings["policy"]["megatron_cfg"]["freeze_moe_router"])
        if not spec.fields.mtp.num_layers:
            self.requires_grad_(False)
        self.embedding: nn.Parameter | None = None
        if has_embedding_copy(spec):
            rows = gpt.vocab_size // config.tensor_model_parallel_size
            self.embedding = local_parameter(config, rows, config.hidden_size)
            vars(self.embedding)["shared"] = True  # the first stage counts it, and saves it

    def _keep_streams(self, _merge: nn.Module, inputs: tuple[Tensor]) -> None:
        self.unmerged = inputs[0] if torch.is_grad_enabled() or self.counts_load else None

    def first_input(self, hidden: Tensor) -> Tensor:
        """What the first depth reads, after the forward pass that gave `hidden`."""
        unmerged, self.unmerged = self.unmerged, None
        return hidden if unmerged is None else unmerged

    def sharded_params(self) -> Iterator[shards.ShardedParam]:
        if self.embedding is not None:
            yield shards.table(self.embedding, EMBEDDING, self.spec.model.vocab_size)
        for layer in self.layers:
            yield from (dataclasses.replace(each, mtp=True) for each in layer.sharded_params())

    def layer_of(self, name: str) -> int:
        """The number of the block that has this tensor. The model's own layers come first."""
        prefixes = [prefix for layer in self.layers for prefix in layer.prefixes]
        (block,) = (n for n, prefix in enumerate(prefixes) if name.startswith(prefix))
        return self.config.num_layers + block

    def embed(self, gpt: Any, tokens: Tensor) -> Tensor:
        """Embed the tokens again, as [token, 1, hidden], split as the hidden states are."""
        table = (
            gpt.shared_embedding_or_output_weight() if self.embedding is None else self.embedding
        )
        local = tokens - parallel_state.get_tensor_model_parallel_rank() * len(table)
        is_own = (local >= 0) & (local < len(table))
        is_detached = self.spec.fields.mtp.detach_heads
        rows = F.embedding(
            local.clamp(0, len(table) - 1),
            table.detach() if is_detached and self.embedding is None else table,
        )
        if is_detached and rows.requires_grad:
            rows.register_hook(torch.zeros_like)  # DDP waits for a gradient of the copy
        rows = (rows * is_own[:, None] * self.spec.model.embedding_scale)[:, None]
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows)

    def forward(
        self,
        depth: int,
        embedded: Tensor,
        earlier: Tensor,
        metadata: AttentionMetadata,
        routing: Routing,
    ) -> tuple[Tensor, Tensor]:
        """Run a depth, counted from 0. Returns the next depth's input and the output layer's."""
        layer = self.layers[0 if self.spec.fields.mtp.use_repeated_layer else depth]
        granularity = self.config.recompute_granularity if torch.is_grad_enabled() else None
        if granularity == "full" or (granularity and "moe" in self.config.recompute_modules):
            routing = dataclasses.replace(routing, kept={})
        self.slot.current = routing
        if granularity == "full":
            # Megatron's recomputation passes no gradient unless an input needs one.
            earlier = earlier if earlier.requires_grad else earlier.detach().requires_grad_()
            hidden = tensor_parallel.checkpoint(
                lambda *inputs: layer(*inputs, metadata), False, embedded, earlier
            )
        else:
            hidden = layer(embedded, earlier, metadata)
        if granularity:
            again = dataclasses.replace(routing, tally=None)
            hidden.register_hook(lambda _: setattr(self.slot, "current", again))
        return hidden, layer.for_the_head(hidden)


def has_embedding_copy(spec: PolicySpec) -> bool:
    """Whether the last stage holds the embedding for MTP alone."""
    return spec.fields.mtp.needs_embedding_copy(spec.layout.pp, spec.model.head_is_embedding)


def shared_embedding(gpt: Any, spec: PolicySpec) -> nn.Parameter | None:
    """This rank's embedding, if the first and the last stage each have one for the sake of MTP."""
    if not has_embedding_copy(spec) or not (gpt.pre_process or gpt.post_process):
        return None
    return gpt.embedding.word_embeddings.weight if gpt.pre_process else gpt.mtp_layers.embedding


def sum_embedding_gradients(embedding: nn.Parameter) -> None:
    """Give both copies of the embedding its whole gradient, so that they stay equal."""
    dist.all_reduce(vars(embedding)["main_grad"], group=parallel_state.get_embedding_group())
