"""Write this rank's part of a checkpoint, and read it back in any layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core import parallel_state
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_moe.backend.optimizer import Optimization
from nemo_rl_moe.backend.shards import Holding
from nemo_rl_moe.checkpoint.boxes import WEIGHT, BoxReader, rectangles
from nemo_rl_moe.checkpoint.manifest import Checkpoint, file_digest
from nemo_rl_moe.checkpoint.store import flush
from nemo_rl_moe.models.tensors import shape_of, tensor_shapes

_STATE = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


@dataclass(frozen=True)
class _Run:
    """Consecutive elements of a local tensor."""

    kind: str
    first: int
    values: Tensor


def _stored(built: Optimization) -> list[Holding]:
    """With LoRA, what training cannot change is left to the base weights."""
    network = built.network
    frozen = {id(p) for p in network.gpt.parameters() if network.adapters and not p.requires_grad}
    return [holding for holding in network.holdings if id(holding.tensor) not in frozen]


def _runs(built: Optimization, holding: Holding, with_optimizer: bool) -> Iterator[_Run]:
    """What this rank must write of `holding`, such that every element is written once over all ranks."""
    tensor, state = holding.tensor, parallel_state
    tensor_rank = state.get_expert_tensor_parallel_rank() if holding.expert else state.get_tensor_model_parallel_rank()
    replica = (
        state.get_expert_data_parallel_rank()
        if holding.expert
        else state.get_data_parallel_rank(with_context_parallel=True)
    )
    repeats = (tensor_rank > 0 and not holding.split) or getattr(tensor, "shared", False)
    sharded = tensor.requires_grad and built.config.use_distributed_optimizer
    if repeats or (replica > 0 and not sharded and not holding.sharded):
        return
    if not tensor.requires_grad:
        yield _Run(WEIGHT, 0, tensor)
    elif master := built.master_of(tensor):
        yield _Run(WEIGHT, master.first, master.values if with_optimizer else master.values.to(tensor.dtype))
        for kind in _STATE[built.config.optimizer] if with_optimizer else ():
            yield _Run(kind, master.first, master.state.get(kind, torch.zeros_like(master.values)))


@torch.no_grad()
def save(built: Optimization, path: Path, with_optimizer: bool) -> str:
    """Returns the file's checksum."""
    boxes: dict[str, Tensor] = {}
    for holding in _stored(built):
        for run in _runs(built, holding, with_optimizer):
            for piece in holding.pieces:
                part = holding.tensor[piece.local]  # whole rows, so its elements are consecutive
                offset = int(part.storage_offset() - holding.tensor.storage_offset())
                start, stop = max(offset, run.first), min(offset + part.numel(), run.first + run.values.numel())
                if start < stop:
                    values = run.values.view(-1)[start - run.first : stop - run.first]
                    boxes |= rectangles(run.kind, piece.name, piece.source, part[0].numel(), start - offset, values)
    save_file(boxes, path)
    flush(path)
    return file_digest(path)


@torch.no_grad()
def restore(built: Optimization, checkpoint: Checkpoint) -> None:
    spec, manifest, reader = built.network.spec, checkpoint.manifest, BoxReader(checkpoint.tensor_files)
    shapes, rank = tensor_shapes(spec.model, spec.fields), spec.settings["policy"]["megatron_cfg"]["peft"]["dim"]
    kinds = _STATE[manifest.optimizer] if manifest.optimizer and manifest.optimizer == built.config.optimizer else ()

    def read(holding: Holding, kind: str) -> Tensor:
        whole = torch.zeros(holding.tensor.shape)
        for piece in holding.pieces:
            if kind == WEIGHT or reader.has(piece.name, kind):  # a router that was frozen has no state
                whole[piece.local] = reader.read(piece.name, shape_of(piece.name, shapes, rank), piece.source, kind)
        return whole

    for holding in _stored(built):
        weight = read(holding, WEIGHT)
        holding.tensor.copy_(weight)
        if holding.tensor.requires_grad and (master := built.master_of(holding.tensor)):
            own = slice(master.first, master.first + master.values.numel())
            master.values.view(-1).copy_(weight.view(-1)[own])
            for kind in kinds:
                values = read(holding, kind).view(-1)[own].view_as(master.values)
                master.state[kind] = values.to(built.home_of_moments(master), copy=True)
    built.resume_at(manifest.schedule_steps, manifest.updates if kinds else 0)
