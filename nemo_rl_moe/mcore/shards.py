"""Map each of this rank's parameters to the slices of Hugging Face tensors that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.modules import projection_name
from nemo_rl_moe.models.sandwich import PER_LAYER_TABLE
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, SCORE, layer_prefix
from nemo_rl_moe.models.weights import Linear, PerHead, Replicated, RowRange, Split, Table

ALL = slice(None)


@dataclass(frozen=True)
class ShardSlice:
    """A slice of a Hugging Face tensor, and where it lies in a local parameter."""

    name: str
    source: tuple[slice, ...]  # in the whole tensor
    local: tuple[int | slice, ...]  # in the local parameter


@dataclass(frozen=True)
class ShardedParam:
    """A local parameter, and the slices of Hugging Face tensors that it holds."""

    tensor: Tensor
    slices: Sequence[ShardSlice]
    split: bool = False  # over TP, or ETP for an expert's
    expert: bool = False
    sharded: bool = False  # no other data-parallel rank holds these rows
    mtp: bool = False  # it belongs to a multi-token-prediction layer


@dataclass(frozen=True)
class Projection:
    """This rank's part of a linear layer."""

    name: str  # as LoRA's patterns see it
    module: Any
    rows: list[list[RowRange]]  # one list for each expert in the module, or just one
    first_parts: list[str]  # per expert too: the Hugging Face module that names a shared LoRA A
    columns: slice
    split: Split
    expert: bool = False

    def sharded_params(self) -> Iterator[ShardedParam]:
        module, by_rows = self.module, self.split == "out"
        yield ShardedParam(
            module.weight, list(self._by_row("weight", self.columns)), bool(self.split), self.expert
        )
        if getattr(module, "bias", None) is not None:
            yield ShardedParam(module.bias, list(self._by_row("bias")), by_rows, self.expert)
        if adapter := getattr(module, "adapter", None):
            a = [
                ShardSlice(f"{first}.lora_A.weight", (ALL, self.columns), self._at(i))
                for i, first in enumerate(self.first_parts)
            ]
            yield ShardedParam(adapter.lora_A, a, self.split == "in", self.expert)
            yield ShardedParam(
                adapter.lora_B, list(self._by_row("lora_B.weight", ALL)), by_rows, self.expert
            )

    def _at(self, expert: int) -> tuple[int, ...]:
        return (expert,) if self.module.weight.dim() == 3 else ()

    def _by_row(self, suffix: str, *columns: slice) -> Iterator[ShardSlice]:
        for expert, rows in enumerate(self.rows):
            at = 0
            for name, start, stop in rows:
                local: tuple[int | slice, ...] = (*self._at(expert), slice(at, at + stop - start))
                yield ShardSlice(f"{name}.{suffix}", (slice(start, stop), *columns), local)
                at += stop - start


def sharded_params(gpt: Any, model: Model) -> Iterator[ShardedParam]:
    """Yield every parameter of this rank, and buffers such as the routers' biases."""
    tables = [(gpt.embedding.word_embeddings.weight, EMBEDDING)] if gpt.pre_process else []
    if gpt.post_process:
        yield from replicated(gpt.decoder, model.final_weights(gpt.config.hidden_size))
        if model.scalar_head:
            yield _whole(gpt.output_layer.weight, SCORE)
        elif gpt.output_layer.weight is not None:
            tables.append((gpt.output_layer.weight, EMBEDDING if model.tied_embeddings else HEAD))
    yield from (table(tensor, name, model.vocab_size) for tensor, name in tables)
    if gpt.pre_process and (inputs := model.per_layer_inputs):
        module = gpt.per_layer_embedding
        yield table(module.table.weight, PER_LAYER_TABLE, inputs.rows)
        yield from replicated(module, list(inputs.replicated(gpt.config.hidden_size)))
    for layer in gpt.decoder.layers:
        index = layer.layer_number - 1
        yield from of_layer(layer, gpt.described_layers[index], layer_prefix(index))


def table(tensor: Tensor, name: str, vocab_size: int) -> ShardedParam:
    """This rank's rows of the embedding or of the output layer."""
    start = min(parallel_state.get_tensor_model_parallel_rank() * len(tensor), vocab_size)
    stop = min(start + len(tensor), vocab_size)  # the rest is padding
    own = ShardSlice(name, (slice(start, stop), ALL), (slice(0, stop - start),))
    return ShardedParam(tensor, [own], split=True)


def replicated(module: Any, weights: Sequence[Replicated], prefix: str = "") -> list[ShardedParam]:
    return [_whole(attrgetter(each.name)(module), prefix + each.hf_name) for each in weights]


def of_layer(layer: Any, spec: LayerSpec, prefix: str) -> Iterator[ShardedParam]:
    """Yield the parameters of a transformer layer whose Hugging Face names begin with `prefix`."""
    yield from replicated(layer, spec.replicated, prefix)
    for weight in spec.per_head:
        yield _per_head(attrgetter(weight.name)(layer), weight, prefix)
    for split in spec.tables:
        yield _table(layer, split, prefix)
    for projection in _projections_of(layer, spec, prefix):
        yield from projection.sharded_params()


def projections(gpt: Any) -> Iterator[Projection]:
    """Yield every linear layer in this rank's transformer layers."""
    for layer in gpt.decoder.layers:
        index = layer.layer_number - 1
        yield from _projections_of(layer, gpt.described_layers[index], layer_prefix(index))


def _projections_of(layer: Any, spec: LayerSpec, prefix: str) -> Iterator[Projection]:
    for linear in spec.linears:
        for module, experts in modules_of(layer, linear):
            yield _projection(layer.layer_number - 1, prefix, linear, module, experts)


def modules_of(layer: Any, linear: Linear) -> list[tuple[Any, Sequence[int | None]]]:
    """Return the modules that implement `linear` in a layer, each with its experts' indices."""
    if not linear.experts:
        return [(layer.get_submodule(linear.name), [None])]
    parent, _, name = linear.name.rpartition(".")
    experts, indices = layer.get_submodule(parent), layer.mlp.local_expert_indices
    if not hasattr(experts, "local_experts"):  # grouped into one module
        return [(getattr(experts, name), indices)]
    return [
        (getattr(expert, name), [index])
        for expert, index in zip(experts.local_experts, indices, strict=True)
    ]


def _projection(
    index: int, prefix: str, linear: Linear, module: Any, experts: Sequence[int | None]
) -> Projection:
    if linear.experts:
        rank = parallel_state.get_expert_tensor_parallel_rank()
        ranks = parallel_state.get_expert_tensor_parallel_world_size()
    else:
        rank = parallel_state.get_tensor_model_parallel_rank()
        ranks = parallel_state.get_tensor_model_parallel_world_size()
    ranges = linear.local_rows(rank, ranks)
    rows = [
        [RowRange(prefix + name.format(expert=expert), start, stop) for name, start, stop in ranges]
        for expert in experts
    ]
    return Projection(
        name=projection_name(index, linear),
        module=module,
        rows=rows,
        first_parts=[prefix + linear.parts[0][0].format(expert=expert) for expert in experts],
        columns=linear.local_columns(rank, ranks),
        split=linear.split,
        expert=bool(linear.experts),
    )


def _per_head(tensor: Tensor, weight: PerHead, prefix: str) -> ShardedParam:
    rank = parallel_state.get_tensor_model_parallel_rank()
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    slices, at = [], 0
    for name, start, stop in weight.local_rows(rank, ranks):
        source = slice(start, stop), *[ALL] * len(weight.row_shape)
        slices.append(ShardSlice(prefix + name, source, (slice(at, at + stop - start),)))
        at += stop - start
    return ShardedParam(tensor, slices, split=True)


def _table(layer: Any, table: Table, prefix: str) -> ShardedParam:
    """Describe a rank's rows of a table. Its gradient is reduced as an expert's is."""
    module = layer.get_submodule(table.name.removesuffix(".weight"))
    first, slices = module.group.rank() * len(module.weight), []
    for name, top, bottom in table.shards():
        start, stop = max(top, first), min(bottom, first + len(module.weight))
        if start < stop:
            source, local = slice(start - top, stop - top), slice(start - first, stop - first)
            slices.append(ShardSlice(prefix + name, (source, ALL), (local,)))
    sharded = layer.config.moe_shard_expert_weights
    return ShardedParam(module.weight, slices, split=True, expert=True, sharded=sharded)


def _whole(tensor: Tensor, name: str) -> ShardedParam:
    return ShardedParam(tensor, [ShardSlice(name, (ALL,) * tensor.dim(), ())])
