"""A checkpoint's weights by Hugging Face name, with LoRA merged into the base."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint.base import BaseWeights, stack_experts
from nemo_rl_moe.checkpoint.boxes import BoxReader
from nemo_rl_moe.checkpoint.checksums import digest_of_files
from nemo_rl_moe.checkpoint.fp8 import is_quantised, quantise
from nemo_rl_moe.checkpoint.hub_commits import recorded_commits
from nemo_rl_moe.checkpoint.manifest import MERGED_ADAPTER, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.rounding import RoundingLoss
from nemo_rl_moe.checkpoint.warm_start import WarmStart, is_whole_model, require_intact_copy
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.fp8 import SCALES
from nemo_rl_moe.models.mlps import BUFFERS, EXPERT_TABLE
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.naming import Stacking, renamed
from nemo_rl_moe.models.source import RANDOM, at_commits, describe, fetch_folder
from nemo_rl_moe.models.stored import fingerprint, reading, weight_files
from nemo_rl_moe.models.tensors import (
    Shape,
    hash_constants,
    lora_a_name,
    mtp_shapes,
    shape_of,
    tensor_shapes,
)

logger = logging.getLogger(__name__)

NAME_THE_BASE = "Name the folder of the model that training started from with --base."


def base_folder(manifest: Manifest, given: Path | None, weights: bool) -> Path | None:
    """Find the base model's folder, or return None for a random model.

    Raises InputError with half a sentence, which the caller completes.
    """
    if manifest.base.startswith(RANDOM):
        return None
    known = manifest.model_folder and os.path.isdir(manifest.model_folder)
    return given or fetch_folder(
        str(manifest.model_folder if known else manifest.model_name), weights
    )


def require_base_weights(manifest: Manifest, folder: Path) -> None:
    same = fingerprint(folder, 0) == manifest.base
    if not same or (manifest.base_sha256 and _checksum(folder) != manifest.base_sha256):
        raise InputError(
            f"{folder} does not hold the weights that this run started from. {NAME_THE_BASE}"
        )


def _checksum(folder: Path) -> str:
    with reading(folder):
        return digest_of_files(weight_files(folder))


def _warm_start_copy(start: WarmStart, manifest: Manifest, given: Path | None) -> Path:
    """Return the folder of the warm start's cached copy, which is written again if missing.

    Raises InputError with half a sentence, which the caller completes.
    """
    if given:
        if not (found := start.found_in(given)):
            raise InputError(f"{given} does not hold the weights that this run started from")
        return found.whole_model()
    if manifest.model_folder and is_whole_model(Path(manifest.model_folder)):
        return Path(manifest.model_folder)
    places = filter(None, (start.source, Path(os.path.expanduser(manifest.model_name))))
    found = next(filter(None, map(start.found_in, places)), None)
    return (found or replace(start, source=None)).whole_model()


def _trained_mtp_shapes(model: Model, fields: BackendFields) -> dict[str, Shape]:
    return mtp_shapes(model, fields, fields.mtp.distinct_layers)


class TrainedWeights:
    """Reads a checkpoint's trained weights for an export, merged or as LoRA factors.

    `given_base` is where the user says that the run's base model is now.
    """

    def __init__(self, checkpoint: Checkpoint, given_base: Path | None) -> None:
        self.manifest, self.reader = checkpoint.manifest, BoxReader(checkpoint.tensor_files)
        self.given_base, self.warm_start = given_base, WarmStart.recorded(checkpoint)
        self.hub_commits = recorded_commits(checkpoint)
        self.model = describe(self.manifest.model_config).model
        self.fields = self.manifest.fields
        self.shapes = tensor_shapes(self.model, self.fields)
        self.mtp_shapes = _trained_mtp_shapes(self.model, self.fields)
        self.peft = self.manifest.peft or {"dim": 1, "alpha": 1}
        self.training_dtype = getattr(torch, self.fields.params_dtype)
        self.began_with_merged_adapter = MERGED_ADAPTER in self.manifest.files

    @cached_property
    def base(self) -> BaseWeights:
        manifest, given = self.manifest, self.given_base
        if manifest.base.startswith(RANDOM):
            seed = int(manifest.base.removeprefix(RANDOM))
            return BaseWeights(self.model, self.fields, None, seed)
        start = None if given and is_whole_model(given) else self.warm_start
        try:
            with at_commits(self.hub_commits):
                folder = (
                    _warm_start_copy(start, manifest, given)
                    if start
                    else base_folder(manifest, given, weights=True)
                )
        except InputError as error:
            raise InputError(
                f"The export needs {manifest.model_name}, but {str(error).rstrip('.')}. "
                f"{NAME_THE_BASE}"
            ) from None
        assert folder is not None
        if start and start.is_recorded:
            require_intact_copy(folder, _checksum(folder))
        else:
            require_base_weights(manifest, folder)
        weights = BaseWeights(self.model, self.fields, folder, 0, self.fields.mtp.distinct_layers)
        # As it was when the run began.
        weights.holds_merged_adapter = self.began_with_merged_adapter
        return weights

    @cached_property
    def rounding_loss(self) -> RoundingLoss:
        """How much of the adapters' change a bfloat16 merge would lose. Reads the base weights."""
        loss = RoundingLoss()
        for name in self.shapes:
            if (change := self._adapters_change(name)) is not None:
                loss.add(self._base_weight(name), change)
        return loss

    @cached_property
    def needs_float32(self) -> bool:
        """Whether bfloat16 would lose the change of this run's adapter, or its warm start's."""
        if self._restores_rounding:
            return True
        if self.began_with_merged_adapter:
            return bool(self.manifest.peft) or self.training_dtype == torch.float32
        return self.rounding_loss.is_noticeable

    @cached_property
    def _restores_rounding(self) -> bool:
        """Whether the export adds back what was lost when the warm start was rounded to bfloat16.

        This applies only to full fine-tuning.
        """
        was_rounded = self.began_with_merged_adapter and self.training_dtype == torch.bfloat16
        if self.manifest.peft or not was_rounded:
            return False
        try:
            return self.base.holds_merged_adapter
        except InputError as error:
            if self.given_base:
                raise
            logger.warning(
                "these are the bfloat16 weights that trained, in which the adapter that the run "
                f"started from is rounded stochastically. To hold it exactly: {error}"
            )
            return False

    def factors(self, weight: str) -> tuple[Tensor, Tensor] | None:
        module = weight.removesuffix(".weight")
        if not self.reader.has(f"{module}.lora_B.weight"):
            return None
        return self._read(lora_a_name(module, self.shapes)), self._read(f"{module}.lora_B.weight")

    def merged(self, dtype: torch.dtype, masters: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained model's tensors. `masters` takes the float32 master weights."""
        return self._as_published(partial(self.weight, dtype=dtype, masters=masters), dtype)

    def mtp(self, dtype: torch.dtype, masters: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the multi-token-prediction layers that trained."""
        read = partial(self.weight, dtype=dtype, masters=masters)
        return self._published(_trained_mtp_shapes, read, dtype)

    def quantised(self, matrices: frozenset[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained model's tensors, with `matrices` in FP8 and the rest in bfloat16."""
        read = partial(self.weight, dtype=self.training_dtype, masters=False)
        return self._as_published(read, torch.bfloat16, matrices)

    def unadapted(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the model that a LoRA run's adapters were added to."""
        return self._as_published(self._base_weight, dtype)

    def _as_published(
        self, read: Callable[[str], Tensor], dtype: torch.dtype, fp8: frozenset[str] = frozenset()
    ) -> Iterator[tuple[str, Tensor]]:
        yield from self._published(tensor_shapes, read, dtype, fp8)
        for name, values in hash_constants(self.model, self.fields).items():
            yield renamed(name, self.model.naming.published), torch.tensor(values)

    def _published(
        self,
        shapes_of: Callable[[Model, BackendFields], dict[str, Shape]],
        read: Callable[[str], Tensor],
        dtype: torch.dtype,
        fp8: frozenset[str] = frozenset(),
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield these tensors with the name and expert stacking of the family's published files.

        The `fp8` matrices are quantised. Their experts stay apart, as vLLM reads no stacked scales.
        """
        naming, stacks = self.model.naming, defaultdict(list)
        trained = shapes_of(self.model, self.fields)
        for name in trained:
            if is_quantised(name, fp8):
                published = renamed(name, naming.published)
                yield from zip((published, published + SCALES), quantise(read(name)), strict=True)
                continue
            tensor = read(name) if name.endswith(BUFFERS) else read(name).to(dtype)
            if name.endswith(EXPERT_TABLE):
                tensor = tensor.long()
            stacking = Stacking.of(name, self.fields.gated_linear_unit)
            if naming.experts == "apart" or stacking is None:
                yield renamed(name, naming.published), tensor
                continue
            stacks[stacking.name].append(tensor)
            if len(stacks[stacking.name]) == stacking.parts * self.fields.num_moe_experts:
                stack = stack_experts(stacks.pop(stacking.name), self.model)
                yield renamed(stacking.name, naming.published), stack
        if self.model.own_fields.moe_router_enable_expert_bias:
            # The family's files have a router bias, even if training had none.
            shapes = shapes_of(
                self.model, self.fields.changed({"moe_router_enable_expert_bias": True})
            )
            yield from (
                (renamed(name, naming.published), torch.zeros(shape))
                for name, shape in shapes.items()
                if name not in trained
            )

    def _read(self, name: str) -> Tensor:
        shape = self.mtp_shapes.get(name) or shape_of(name, self.shapes, self.peft["dim"])
        return self.reader.read(name, shape)

    def weight(self, name: str, dtype: torch.dtype, masters: bool) -> Tensor:
        if self.manifest.peft and not self.reader.has(name):
            weight, change = self._base_weight(name), self._adapters_change(name)
            return weight if change is None else weight + change
        weight = self._read(name)
        if name.endswith(BUFFERS):
            return weight
        if not masters:
            weight = weight.to(self.training_dtype).float()
        if dtype == torch.float32 and self._restores_rounding:
            with self.base:
                weight -= self.base.read_as(name, self.training_dtype)
                weight += self.base.read(name)
        return weight

    def _base_weight(self, name: str) -> Tensor:
        """Read a base weight as float32, rounded as in training unless an adapter is merged in."""
        is_exact = self.began_with_merged_adapter or name.endswith(BUFFERS)
        with self.base:
            weight = self.base.read_as(name, torch.float32 if is_exact else self.training_dtype)
            return weight.to(torch.float32, copy=True)

    def _adapters_change(self, name: str) -> Tensor | None:
        if not (factors := self.factors(name)):
            return None
        return factors[1] @ factors[0] * (self.peft["alpha"] / self.peft["dim"])
