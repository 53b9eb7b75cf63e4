"""Copy out this rank's part of a checkpoint, and read it back in any layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_moe.checkpoint.boxes import WEIGHT, BoxReader, rectangles
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.mcore.optimizer import PolicyOptimizer
from nemo_rl_moe.mcore.shards import ShardedParam, ShardSlice
from nemo_rl_moe.models.tensors import mtp_shapes, shape_of, tensor_shapes

_STATE = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


@dataclass(frozen=True)
class _Run:
    """Consecutive elements of a local weight or optimizer state, from flat index `first` on."""

    kind: str
    first: int
    values: Tensor


def _runs(built: PolicyOptimizer, param: ShardedParam, with_optimizer: bool) -> Iterator[_Run]:
    """Yield this rank's share of `param` to save, so that every element is saved exactly once."""
    tensor = param.tensor
    if param.expert:
        tensor_rank = parallel_state.get_expert_tensor_parallel_rank()
        replica = parallel_state.get_expert_data_parallel_rank()
    else:
        tensor_rank = parallel_state.get_tensor_model_parallel_rank()
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    repeats = (tensor_rank > 0 and not param.split) or getattr(tensor, "shared", False)
    sharded = tensor.requires_grad and built.config.use_distributed_optimizer
    if repeats or (replica > 0 and not sharded and not param.sharded):
        return
    if not tensor.requires_grad:
        yield _Run(WEIGHT, 0, tensor)
    elif master := built.master_of(tensor):
        if not with_optimizer:
            yield _Run(WEIGHT, master.first, master.values.to(tensor.dtype))
            return
        yield _Run(WEIGHT, master.first, master.values)
        for kind in _STATE[built.config.optimizer]:
            yield _Run(kind, master.first, master.state.get(kind, torch.zeros_like(master.values)))


@dataclass(frozen=True)
class _Overlap:
    """The elements that a slice and a run have in common."""

    shard_slice: ShardSlice
    width: int  # of the slice's rows
    first: int  # in the slice
    values: Tensor  # a view of the run's values


def _overlaps(param: ShardedParam, run: _Run) -> Iterator[_Overlap]:
    for shard_slice in param.slices:
        part = param.tensor[shard_slice.local]  # whole rows, so its elements are consecutive
        offset = int(part.storage_offset() - param.tensor.storage_offset())
        start = max(offset, run.first)
        stop = min(offset + part.numel(), run.first + run.values.numel())
        if start < stop:
            values = run.values.view(-1)[start - run.first : stop - run.first]
            yield _Overlap(shard_slice, part[0].numel(), start - offset, values)


@torch.no_grad()
def host_copy(built: PolicyOptimizer, with_optimizer: bool) -> dict[str, Tensor]:
    """Copy this rank's part of a checkpoint to the host, so that training can continue."""
    boxes: dict[str, Tensor] = {}
    for param in built.model.checkpointed_params:
        for run in _runs(built, param, with_optimizer):
            for each in _overlaps(param, run):
                boxes |= rectangles(
                    run.kind,
                    each.shard_slice.name,
                    each.shard_slice.source,
                    each.width,
                    each.first,
                    each.values,
                )
    return boxes


@torch.no_grad()
def restore(built: PolicyOptimizer, checkpoint: Checkpoint) -> None:
    """Load a checkpoint. Each rank reads the rows that it updates, and gathers other weights."""
    spec, manifest = built.model.spec, checkpoint.manifest
    reader = BoxReader(checkpoint.tensor_files)
    shapes = tensor_shapes(spec.model, spec.fields)
    shapes |= mtp_shapes(spec.model, spec.fields, spec.fields.mtp.distinct_layers)
    lora_rank = spec.settings["policy"]["megatron_cfg"]["peft"]["dim"]
    kinds: tuple[str, ...] = ()
    if manifest.optimizer and manifest.optimizer == built.config.optimizer:
        kinds = _STATE[manifest.optimizer]

    def fill(param: ShardedParam, run: _Run) -> None:
        for each in _overlaps(param, run):
            name, count = each.shard_slice.name, len(each.values)
            if run.kind != WEIGHT and not reader.has(name, run.kind):
                continue  # a router that was frozen has no state
            rows, *columns = each.shard_slice.source
            rows_before, skipped = divmod(each.first, each.width)
            top = (rows.start or 0) + rows_before
            touched = slice(top, top + math.ceil((skipped + count) / each.width))
            shape = shape_of(name, shapes, lora_rank)
            values = reader.read(name, shape, (touched, *columns), run.kind)
            each.values.copy_(values.view(-1)[skipped : skipped + count])

    for param in built.model.checkpointed_params:
        if not param.tensor.requires_grad:
            fill(param, _Run(WEIGHT, 0, param.tensor))
        elif master := built.master_of(param.tensor):
            fill(param, _Run(WEIGHT, master.first, master.values))
            owned = slice(master.first, master.first + master.values.numel())
            param.tensor.view(-1)[owned] = master.values.view(-1)
            for kind in kinds:
                master.state[kind] = torch.zeros_like(
                    master.values, device=built.moments_device(master)
                )
                fill(param, _Run(kind, master.first, master.state[kind]))
    if built.config.use_distributed_optimizer:
        built.ddp.start_param_sync()
    passes = spec.algorithm.passes_in(manifest.step)
    built.resume_at(passes, manifest.schedule_steps, manifest.updates if kinds else 0)
