"""The weights that training starts from: read from files, or drawn by name in any layout."""

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.stored import Stored, StoredWeights
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, Shape, tensor_shapes


def seeded_normal(seed: int, name: str, shape: Shape, deviation: float) -> Tensor:
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    return torch.randn(shape, generator=generator) * deviation


class BaseWeights(ExitStack):
    """Reads any part of a base tensor.

    Files stay open, and their pages mapped, until `close`. It can be read from again afterwards.
    """

    def __init__(self, model: Model, fields: BackendFields, folder: Path | None, seed: int) -> None:
        super().__init__()
        self.model, self.seed, self.shapes = model, seed, tensor_shapes(model, fields)
        self.stored = StoredWeights(folder, model) if folder else None
        self.opened: dict[Path, Any] = {}

    def read(self, name: str, source: tuple[slice, ...] = ()) -> Tensor:
        shape = self.shapes[name]
        if self.stored is None:
            if name.endswith("norm.weight"):
                return torch.ones(shape)[source]
            return seeded_normal(self.seed, name, shape, self.model.init_std)[source]
        at = self.stored.locate(name, shape)
        ranges = [
            range(size)[part]
            for size, part in zip(shape, source or [slice(None)] * 2, strict=False)
        ]
        if not all(ranges):
            return torch.empty(list(map(len, ranges)))
        ranges[0] = range(ranges[0].start + at.first_row, ranges[0].stop + at.first_row)
        values = self._slice(at.tensor, at.expert, tuple(slice(r.start, r.stop) for r in ranges))
        if at.scales is None or self.model.fp8_block is None:
            return values
        rows, columns = (
            torch.arange(r.start, r.stop) // n
            for r, n in zip(ranges, self.model.fp8_block, strict=True)
        )
        scales = self._slice(at.scales, at.expert, (slice(None), slice(None)))
        return values.float() * scales[rows][:, columns].float()

    def has_a_head_of_its_own(self) -> bool:
        """Whether the files hold an output layer that differs from the embedding."""
        if self.stored is None or not {EMBEDDING, HEAD} <= self.stored.tensors.keys():
            return False
        embedding, head = self.stored.tensors[EMBEDDING], self.stored.tensors[HEAD]
        parts = ((slice(first, first + 4096),) for first in range(0, embedding.shape[0], 4096))
        with self:
            return embedding.shape != head.shape or not all(
                torch.equal(
                    self._slice(embedding, None, part).float(),
                    self._slice(head, None, part).float(),
                )
                for part in parts
            )

    def _slice(self, stored: Stored, expert: int | None, index: tuple[slice, ...]) -> Tensor:
        if stored.file not in self.opened:
            self.opened[stored.file] = self.enter_context(safe_open(stored.file, "pt"))
            self.callback(self.opened.pop, stored.file)
        lazy = self.opened[stored.file].get_slice(stored.name)
        return lazy[index] if expert is None else lazy[(slice(expert, expert + 1), *index)][0]
