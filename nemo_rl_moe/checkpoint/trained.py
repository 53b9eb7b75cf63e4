"""A checkpoint's weights by Hugging Face name, with LoRA merged into the base."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.checkpoint.boxes import BoxReader
from nemo_rl_moe.checkpoint.checksums import digest_of_files
from nemo_rl_moe.checkpoint.manifest import Checkpoint, Manifest
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.mlps import ROUTER_BIAS
from nemo_rl_moe.models.naming import Stacking, renamed
from nemo_rl_moe.models.source import RANDOM, describe, fetch_folder
from nemo_rl_moe.models.stored import fingerprint, weight_files
from nemo_rl_moe.models.tensors import lora_a_name, shape_of, tensor_shapes

NAME_THE_BASE = "Name the folder of the model that training started from with --base."


def base_folder(manifest: Manifest, given: Path | None, weights: bool) -> Path | None:
    """Where the base model is, or None for a random one. Raises InputError with a clause."""
    if manifest.base.startswith(RANDOM):
        return None
    known = manifest.model_folder and os.path.isdir(manifest.model_folder)
    return given or fetch_folder(
        str(manifest.model_folder if known else manifest.model_name), weights
    )


class TrainedWeights:
    def __init__(self, checkpoint: Checkpoint, dtype: str | None) -> None:
        """`dtype` is that of the weights that it gives; None is the training precision."""
        self.manifest, self.reader = checkpoint.manifest, BoxReader(checkpoint.tensor_files)
        self.model = describe(self.manifest.model_config).model
        self.fields = self.manifest.fields
        self.shapes = tensor_shapes(self.model, self.fields)
        self.peft = self.manifest.peft or {"dim": 1, "alpha": 1}
        self.training_dtype = getattr(torch, self.fields.params_dtype)
        self.dtype = getattr(torch, dtype) if dtype else self.training_dtype
        # Squared norms over the tensors merged so far: of the adapters' change, and of what
        # rounding did to it.
        self.change = self.rounding = 0.0

    @property
    def share_lost(self) -> float:
        return math.sqrt(self.rounding / self.change) if self.change else 0.0

    def factors(self, weight: str) -> tuple[Tensor, Tensor] | None:
        module = weight.removesuffix(".weight")
        if not self.reader.has(f"{module}.lora_B.weight"):
            return None
        return self._read(lora_a_name(module, self.shapes)), self._read(f"{module}.lora_B.weight")

    def as_published(self, folder: Path | None) -> Iterator[tuple[str, Tensor]]:
        """Every tensor as the family's own files have it: by name, with experts stacked or not."""
        base = self._base(folder) if self.manifest.peft else None
        naming, stacks = self.model.naming, defaultdict(list)
        for name in self.shapes:
            stacking = Stacking.of(name, self.fields.gated_linear_unit)
            if naming.experts == "apart" or stacking is None:
                yield renamed(name, naming.published), self._merged(name, base)
                continue
            stacks[stacking.name].append(self._merged(name, base))
            if len(stacks[stacking.name]) == stacking.parts * self.fields.num_moe_experts:
                stack = torch.stack(stacks.pop(stacking.name)).unflatten(0, (-1, stacking.parts))
                if naming.experts == "interleaved":
                    stack = stack.transpose(1, 2).flatten(1, 2).transpose(1, -1)
                else:
                    stack = stack.flatten(1, 2)
                yield renamed(stacking.name, naming.published), stack
        if self.model.own_fields.moe_router_enable_expert_bias:
            # The family's files have one, even where training had none.
            shapes = tensor_shapes(
                self.model, self.fields.changed({"moe_router_enable_expert_bias": True})
            )
            yield from (
                (renamed(name, naming.published), torch.zeros(shape))
                for name, shape in shapes.items()
                if name not in self.shapes
            )

    def _read(self, name: str) -> Tensor:
        return self.reader.read(name, shape_of(name, self.shapes, self.peft["dim"]))

    def _merged(self, name: str, base: BaseWeights | None) -> Tensor:
        if base is None or self.reader.has(name):
            weight = self._read(name)
        else:
            with base:  # as training had it
                weight = base.read(name).to(self.training_dtype).to(torch.float32, copy=True)
        if not (factors := self.factors(name)):
            return weight if name.endswith(ROUTER_BIAS) else weight.to(self.dtype)
        change = factors[1] @ factors[0] * (self.peft["alpha"] / self.peft["dim"])
        merged = (weight + change).to(self.dtype)
        self.change += float(change.norm()) ** 2
        self.rounding += float((merged.float() - weight - change).norm()) ** 2
        return merged

    def _base(self, given: Path | None) -> BaseWeights:
        manifest = self.manifest
        try:
            folder = base_folder(manifest, given, weights=True)
        except InputError as error:
            raise InputError(
                f"The adapters need {manifest.model_name}, but {error}. {NAME_THE_BASE}"
            ) from None
        if folder is None:
            return BaseWeights(
                self.model, self.fields, None, int(manifest.base.removeprefix(RANDOM))
            )
        same = fingerprint(folder, 0) == manifest.base
        if not same or (
            manifest.base_sha256 and digest_of_files(weight_files(folder)) != manifest.base_sha256
        ):
            raise InputError(
                f"{folder} does not hold the weights that these adapters were trained on. "
                f"{NAME_THE_BASE}"
            )
        return BaseWeights(self.model, self.fields, folder, 0)
