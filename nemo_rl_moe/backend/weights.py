"""Fill a rank's tensors from files, or at random. Either way by Hugging Face name, so the layout does not matter."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl_moe.backend.shards import Holding, Piece
from nemo_rl_moe.models.stored import Location, Stored, StoredWeights
from nemo_rl_moe.models.tensors import Shape, tensor_shapes
from nemo_rl_moe.plan.spec import PolicySpec


@torch.no_grad()
def load_weights(holdings: Iterable[Holding], spec: PolicySpec) -> None:
    shapes = tensor_shapes(spec.model, spec.fields)
    stored = StoredWeights(spec.weights, spec.model) if spec.weights else None
    for holding in holdings:
        holding.tensor.zero_()  # the vocabulary's padding belongs to no piece
        with _Files() as files:  # closed after each tensor, or the mapped pages would pile up
            for piece in holding.pieces:
                if ".lora_" in piece.name:
                    values = _draw_adapter(piece.name, shapes, spec)[piece.source]
                elif stored:
                    values = _read(
                        files, stored.locate(piece.name, shapes[piece.name]), piece, shapes[piece.name], spec
                    )
                else:
                    values = _draw(piece.name, shapes[piece.name], spec)[piece.source]
                holding.tensor[piece.local].copy_(values)


class _Files(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.opened: dict[Any, Any] = {}

    def read(self, stored: Stored, expert: int | None, index: tuple[slice, ...]) -> Tensor:
        if stored.file not in self.opened:
            self.opened[stored.file] = self.enter_context(safe_open(stored.file, "pt"))
        lazy = self.opened[stored.file].get_slice(stored.name)
        return lazy[index] if expert is None else lazy[(slice(expert, expert + 1), *index)][0]


def _read(files: _Files, at: Location, piece: Piece, shape: Shape, spec: PolicySpec) -> Tensor:
    ranges = [range(size)[part] for part, size in zip(piece.source, shape, strict=True)]
    if not all(ranges):
        return torch.empty(list(map(len, ranges)))
    ranges[0] = range(ranges[0].start + at.first_row, ranges[0].stop + at.first_row)
    values = files.read(at.tensor, at.expert, tuple(slice(r.start, r.stop) for r in ranges))
    if at.scales is None or spec.model.fp8_block is None:
        return values
    rows, columns = (
        torch.arange(r.start, r.stop) // size for r, size in zip(ranges, spec.model.fp8_block, strict=True)
    )
    return values.float() * files.read(at.scales, at.expert, (slice(None), slice(None)))[rows][:, columns].float()


def _normal(name: str, shape: Shape, deviation: float, spec: PolicySpec) -> Tensor:
    digest = hashlib.sha256(f"{spec.settings['grpo']['seed']}/{name}".encode()).digest()
    return torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest[:7]))) * deviation


def _draw(name: str, shape: Shape, spec: PolicySpec) -> Tensor:
    return torch.ones(shape) if name.endswith("norm.weight") else _normal(name, shape, spec.model.init_std, spec)


def _draw_adapter(name: str, shapes: dict[str, Shape], spec: PolicySpec) -> Tensor:
    peft = spec.settings["policy"]["megatron_cfg"]["peft"]
    module, _, factor = name.partition(".lora_")
    width_out, width_in = shapes[f"{module}.weight"]
    shape = (peft["dim"], width_in) if factor[0] == "A" else (width_out, peft["dim"])
    deviations = {"xavier": math.sqrt(2 / sum(shape)), "kaiming": (3 * shape[1]) ** -0.5, "normal": 0.2, "zero": 0.0}
    method = peft["lora_A_init_method"] if factor[0] == "A" else peft["lora_B_init_method"]
    return _normal(name, shape, deviations[method], spec)
