"""The base model's weights, read from files or drawn at random from each tensor's name."""

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl_moe.checkpoint import int4
from nemo_rl_moe.checkpoint.manifest import MERGED_ADAPTER
from nemo_rl_moe.checkpoint.rounding import round_stochastically, rounding_noise
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models.mlps import EXPERT_TABLE
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.naming import Stacking
from nemo_rl_moe.models.stored import (
    MXFP4_BLOCK,
    PACKED_FP4,
    Location,
    Stored,
    StoredWeights,
    reading,
)
from nemo_rl_moe.models.tensors import EMBEDDING, Shape, mtp_shapes, tensor_shapes

# Gemma 4's numbered norms and its scales, which start at 1.
_FACTORS = "norm_1.weight", "norm_2.weight", "router.scale", "per_expert_scale", "layer_scalar"


def seeded_normal(seed: int, name: str, shape: Shape, deviation: float) -> Tensor:
    return torch.randn(shape, generator=_generator(f"{seed}/{name}")) * deviation


def _generator(key: str) -> torch.Generator:
    digest = hashlib.sha256(key.encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def stack_experts(parts: list[Tensor], model: Model) -> Tensor:
    """Stack one projection of all routed experts. `parts` go expert by expert, gate before up."""
    stack = torch.stack(parts).unflatten(0, (model.own_fields.num_moe_experts, -1))
    if model.naming.experts == "interleaved":
        return stack.transpose(1, 2).flatten(1, 2).transpose(1, -1).contiguous()
    return stack.flatten(1, 2)


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Dequantise MXFP4 weights.

    `blocks` [row, block, byte] hold two E2M1 values a byte, low bits first. `scales` are E8M0.
    """
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(2)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return torch.ldexp(values, scales[..., None].int() - 127).flatten(1)


def from_packed_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Dequantise rows of an MXFP4 matrix as DeepSeek-V4 stores it, in bytes [row, column / 2]."""
    blocks = packed.view(torch.uint8).unflatten(1, (-1, MXFP4_BLOCK // 2))
    return _from_mxfp4(blocks, scales.view(torch.uint8))


class BaseWeights(ExitStack):
    """Reads any slice of a base model's tensor, by its Hugging Face name.

    Files stay open, and their pages mapped, until `close`. It can be read from again afterwards.
    """

    def __init__(
        self,
        model: Model,
        fields: BackendFields,
        folder: Path | None,
        seed: int,
        mtp_layers: int = 0,
    ) -> None:
        super().__init__()
        self.model, self.seed = model, seed
        self.shapes = tensor_shapes(model, fields) | mtp_shapes(model, fields, mtp_layers)
        self.stored = StoredWeights(folder, model) if folder else None
        self.opened: dict[Path, Any] = {}
        self.holds_merged_adapter = bool(folder and (folder / MERGED_ADAPTER).is_file())

    def read_as(self, name: str, dtype: torch.dtype, source: tuple[slice, ...] = ()) -> Tensor:
        """Read a slice's initial values in `dtype`, rounded alike in every parallel layout."""
        values = self.read(name, source)
        nearest = values.to(dtype)
        may_lose_it = self.holds_merged_adapter and dtype == torch.bfloat16
        if may_lose_it and not torch.equal(nearest.to(values.dtype), values):
            noise = rounding_noise(self.shapes[name], _generator(f"rounding/{name}"))
            return round_stochastically(values, noise[source])
        return nearest

    def read(self, name: str, source: tuple[slice, ...] = ()) -> Tensor:
        shape = self.shapes[name]
        if self.stored is None or self.stored.is_left_to_draw(name):
            return self._draw(name, shape)[source]
        at = self.stored.locate(name, shape)
        parts = zip(shape, source or [slice(None)] * len(shape), strict=True)
        ranges = [range(size)[part] for size, part in parts]
        if not all(ranges):
            return torch.empty(list(map(len, ranges)))
        if at.stacking and self.model.naming.experts == "interleaved":
            return self._interleaved(at, at.stacking)[source]
        if at.int4_group and at.scales:
            whole_rows = slice(ranges[0].start, ranges[0].stop), slice(None)
            packed, scales = (
                self._slice(each, None, whole_rows) for each in (at.tensor, at.scales)
            )
            values = int4.dequantise(packed, scales, at.int4_group, shape[1])
            return values[:, ranges[1].start : ranges[1].stop]
        if at.tensor.dtype == PACKED_FP4 and at.scales:
            own = (slice(ranges[0].start, ranges[0].stop),)
            values = from_packed_fp4(*(self._slice(x, None, own) for x in (at.tensor, at.scales)))
            return values[:, ranges[1].start : ranges[1].stop]
        expert, first = (at.stacking.expert, at.stacking.part) if at.stacking else (None, 0)
        above = at.first_row + first * shape[0]
        ranges[0] = range(ranges[0].start + above, ranges[0].stop + above)
        values = self._slice(at.tensor, expert, tuple(slice(r.start, r.stop) for r in ranges))
        if at.scales is None or self.model.fp8_block is None:
            return values
        rows, columns = (
            torch.arange(r.start, r.stop) // n
            for r, n in zip(ranges, self.model.fp8_block, strict=True)
        )
        scales = self._slice(at.scales, expert, (slice(None), slice(None)))
        return values.float() * scales.float()[rows][:, columns]

    def _draw(self, name: str, shape: Shape) -> Tensor:
        if name.endswith(EXPERT_TABLE):
            scores = shape[0], self.model.own_fields.num_moe_experts
            return seeded_normal(self.seed, name, scores, 1.0).topk(shape[1]).indices
        if name.endswith(_FACTORS):
            return torch.ones(shape)
        if name.endswith("q_norm.weight") and self.model.fields.get("softmax_scale") == 1:
            # This gives unscaled attention the scores of other families, which round no worse.
            return torch.full(shape, shape[0] ** -0.5)
        if name.endswith(("norm.weight", ".D", "hc.scale", "hc_scale")):
            centred = self.model.own_fields.layernorm_zero_centered_gamma
            is_offset = centred and "linear_attn" not in name
            return torch.zeros(shape) if is_offset else torch.ones(shape)
        deviation = shape[-1] ** -0.5 if name.endswith("conv1d.weight") else self.model.init_std
        return seeded_normal(self.seed, name, shape, deviation)

    def _interleaved(self, at: Location, stacking: Stacking) -> Tensor:
        rows = slice(stacking.part, None, stacking.parts)
        values = self._slice(at.tensor, stacking.expert, ())
        if at.scales is None:
            return values.t()[rows]
        return _from_mxfp4(values[rows], self._slice(at.scales, stacking.expert, ())[rows])

    def has_a_head_of_its_own(self) -> bool:
        """Whether the files hold an output layer that differs from the embedding."""
        if self.stored is None or not (head := self.stored.head):
            return False
        embedding = self.stored.locate(EMBEDDING, self.shapes[EMBEDDING]).tensor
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
            with reading(stored.file):
                self.opened[stored.file] = self.enter_context(safe_open(stored.file, "pt"))
            self.callback(self.opened.pop, stored.file)
        lazy = self.opened[stored.file].get_slice(stored.name)
        return lazy[index] if expert is None else lazy[(slice(expert, expert + 1), *index)][0]
