"""The parts of Hugging Face tensors that a rank of the policy can give to a weight update."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from nemo_rl_moe.mcore import shards
from nemo_rl_moe.mcore.lora import Adapter
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.shards import ShardSlice
from nemo_rl_moe.models.tensors import Shape, lora_a_name
from nemo_rl_moe.transfer.buckets import Box, TensorInfo, parts_by_name
from nemo_rl_moe.transfer.schedule import Offer


class HeldParts:
    """This rank's parts of `tensors`, by their names and boxes."""

    def __init__(self, model: PolicyModel, tensors: Sequence[TensorInfo]) -> None:
        self.model = model
        shapes = {info.name: info.shape for info in tensors}
        parts = parts_by_name(model.sharded_params)
        self.parts = {
            name: {
                _box(part, shape): (tensor, part)
                for tensor, part in parts.get(_name_in_the_policy(name, shapes), ())
                if all(_box(part, shape))  # a rank's part of the vocabulary may be all padding
            }
            for name, shape in shapes.items()
        }
        self.factors: dict[str, tuple[Adapter, Tensor]] = {}

    def offer(self, node: str) -> Offer:
        return Offer(node, [(name, box) for name, own in self.parts.items() for box in own])

    def boxes(self, name: str) -> list[Box]:
        return list(self.parts[name])

    def read(self, name: str, box: Box) -> Tensor:
        """One of this rank's parts, with LoRA merged in from its own parts of A and B."""
        tensor, part = self.parts[name][box]
        values = tensor[part.local]
        if part.name not in self.factors:
            return values
        adapter, a = self.factors[part.name]
        b = adapter.lora_B[part.local]
        return torch.addmm(values.float(), b.float(), a.float(), alpha=adapter.scale)

    @contextlib.contextmanager
    def merging(self) -> Iterator[None]:
        """Hold the A matrix of each adapter that travels merged, so that `read` can merge it.

        If the experts are sharded, getting those matrices is a collective.
        """
        for projection in shards.projections(self.model.gpt):
            adapter = getattr(projection.module, "adapter", None)
            if adapter and projection.name not in self.model.spec.engine.unmerged:
                factor = adapter.whole(adapter.lora_A).detach()
                by_expert = factor if factor.dim() == 3 else factor[None]
                for rows, a in zip(projection.rows, by_expert, strict=True):
                    self.factors |= {f"{each.module}.weight": (adapter, a) for each in rows}
        yield
        self.factors.clear()


def _name_in_the_policy(name: str, shapes: Mapping[str, Shape]) -> str:
    """Modules that Megatron stacks share one LoRA A matrix, which has the first one's name."""
    module = name.removesuffix(".lora_A.weight")
    return name if module == name else lora_a_name(module, shapes)


def _box(part: ShardSlice, shape: Shape) -> Box:
    return tuple(range(size)[each] for size, each in zip(shape, part.source, strict=True))
