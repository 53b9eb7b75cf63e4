"""Turn a checkpoint into a Hugging Face folder, one shard in memory at a time."""

import copy
import itertools
import logging
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from nemo_rl_moe.checkpoint import adapter_export
from nemo_rl_moe.checkpoint.classifier import finish_classifier
from nemo_rl_moe.checkpoint.manifest import TOKENIZER, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.model_folder import SHARD_BYTES, ShardWriter, new_folder, write_json
from nemo_rl_moe.checkpoint.rounding import mark_merged_adapter
from nemo_rl_moe.checkpoint.store import open_checkpoint
from nemo_rl_moe.checkpoint.trained import NAME_THE_BASE, TrainedWeights, base_folder
from nemo_rl_moe.checkpoint.trained_mtp import TrainedMtp
from nemo_rl_moe.checkpoint.untrained import UntrainedParts
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.models.as_trained import config_as_trained
from nemo_rl_moe.models.fp8 import Fp8
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.models.source import describe, generation_config, may_have_untrained_parts

logger = logging.getLogger(__name__)

_BASE = "base"  # a subfolder of an exported adapter, for a base that Transformers cannot load
# A gated delta net's gates have too few rows to fill a block, so vLLM could not load them in FP8.
_NEVER_QUANTISED = ("in_proj_b",)


class NoUntrainedParts(InputError):
    """The base model is not at hand, and only its untrained parts are needed."""


def export(
    source: Path,
    out: Path,
    adapter: bool = False,
    base: Path | None = None,
    shard_bytes: int = SHARD_BYTES,
    dtype: str | None = None,
    inexact: bool = False,
    unquantised: Sequence[str] = (),
    text_only: bool = False,
) -> None:
    """Write a checkpoint as a Hugging Face model, or as a PEFT adapter.

    `source` is a `step_N` folder, or the folder that holds them. `out` appears whole or not at all.
    With the `dtype` fp8, a module whose name holds one of `unquantised` stays in bfloat16.
    `text_only` leaves out the base's vision tower and multi-token-prediction layers.
    """
    checkpoint = open_checkpoint(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one.")
    manifest, trained = checkpoint.manifest, TrainedWeights(checkpoint, base)
    fp8 = _fp8_settings(trained, dtype, adapter, unquantised)
    config, unstated = config_as_trained(describe(manifest.model_config).config, manifest.fields)
    faults = [
        f"a {trained.model.family} config.json cannot state {name} = {manifest.backend[name]}"
        for name in unstated
    ]
    modules = adapter_export.adapted_modules(trained) if adapter else []
    base_name = adapter_export.loadable_base(trained) if adapter else None
    if base_name:
        faults += adapter_export.changes_lost_in_adapter(checkpoint, config, base_name)
    if faults:
        message = f"The export would not be the model that trained: {'; '.join(faults)}."
        if not inexact:
            raise InputError(f"{message} Add --inexact to write it all the same.")
        logger.warning(message)
    stated_dtype = getattr(torch, dtype) if dtype and not fp8 else None
    parts = UntrainedParts() if text_only or base_name else _untrained_parts(trained)
    mtp, parts = (None, parts) if text_only else TrainedMtp.take_from(parts, trained)
    writer = _Writer(checkpoint, trained, mtp, parts, config, stated_dtype, shard_bytes)
    if parts.base and parts.stored:
        logger.info(f"Copying {len(parts.stored)} untrained tensors from {parts.base.folder}.")
    try:
        with new_folder(out) as draft:
            if adapter:
                is_wrapped = bool(trained.model.naming.in_wrapper and parts.wrapper)
                if base_name:
                    is_wrapped = adapter_export.loads_in_wrapper(trained, base_name)
                named = base_name or str(out.absolute() / _BASE)
                writer.write_adapter(draft, modules, named, is_wrapped)
                if base_name is None:
                    logger.info(f"Transformers cannot load its base, so that is in {out / _BASE}.")
                    writer.write_base(draft / _BASE)
            elif fp8:
                writer.write_quantised(draft, fp8)
            else:
                writer.write_merged(draft)
    except (OSError, SafetensorError) as error:
        raise RunError(f"{out} cannot be written: {error}") from None
    logger.info(f"Exported step {manifest.step} to {out}.")


def _untrained_parts(trained: TrainedWeights) -> UntrainedParts:
    if not may_have_untrained_parts(trained.manifest.model_config):
        return UntrainedParts()
    try:
        stored = trained.base.stored
    except InputError as error:
        if trained.manifest.peft:  # LoRA needs the base in any case
            raise
        raise NoUntrainedParts(
            f"{error} Or add --text-only, to export without any vision tower or "
            "multi-token-prediction layer of that model."
        ) from None
    if stored is None:
        return UntrainedParts()
    parts = UntrainedParts.of(stored, trained.fields.num_layers)
    if not parts.stored and trained.warm_start and not trained.given_base:
        logger.warning(
            f"the export is the text model alone, as the cached copy {stored.folder} is. If the "
            "first base model had more, move that copy away, and export again."
        )
    return parts


def _fp8_settings(
    trained: TrainedWeights, dtype: str | None, adapter: bool, unquantised: Sequence[str]
) -> Fp8 | None:
    if dtype != "fp8":
        if unquantised:
            raise InputError("--unquantised has no effect without --dtype fp8. Add that.")
        return None
    if adapter:
        raise InputError("A PEFT adapter cannot be FP8. Leave out --adapter or --dtype fp8.")
    if trained.model.naming.experts == "interleaved":
        raise InputError(
            f"Neither vLLM nor Transformers loads FP8 blocks for {trained.model.family}. "
            "Use --dtype bfloat16."
        )
    if trained.model.family == "deepseek_v4":
        raise InputError(
            "deepseek_v4 has an FP8 format of its own, which is read but not written. "
            "Use --dtype bfloat16."
        )
    layers, naming = trained.model.layers(trained.fields), trained.model.naming
    for word in unquantised:
        if Fp8(keywords=(word,)).matrices(layers, naming) == Fp8().matrices(layers, naming):
            logger.warning(
                f"--unquantised {word} has no effect: no module that would be quantised has that "
                "in its name. Give a part of a Hugging Face name, such as o_proj or layers.0."
            )
    return Fp8(keywords=(*_NEVER_QUANTISED, *unquantised))


@dataclass(frozen=True)
class _Writer:
    """Writes the files of one export: a merged model, an adapter, or an adapter's base."""

    checkpoint: Checkpoint
    trained: TrainedWeights
    mtp: TrainedMtp | None
    untrained: UntrainedParts
    config: dict[str, Any]  # config.json of the text model that trained
    stated_dtype: torch.dtype | None
    shard_bytes: int

    def write_merged(self, folder: Path) -> None:
        """Write the merged model, by default in the narrowest dtype that preserves what trained."""
        trained = self.trained
        exact_dtype = torch.float32 if trained.needs_float32 else trained.training_dtype
        dtype = self.stated_dtype or exact_dtype
        self._write_model(folder, trained.merged(dtype, masters=bool(self.stated_dtype)), dtype)
        if trained.needs_float32 and dtype == torch.float32:
            mark_merged_adapter(folder)
        if dtype != exact_dtype and dtype == torch.bfloat16:
            logger.warning(f"{self._loss_in_bfloat16()}. Export without --dtype to keep it.")
        elif dtype != trained.training_dtype and not self.stated_dtype:
            logger.info(f"The weights are float32, because {self._loss_in_bfloat16()}.")

    def write_quantised(self, folder: Path, fp8: Fp8) -> None:
        """Write the merged model in block-wise FP8, as a weight update would send it."""
        model = self.trained.model
        layers, naming = model.layers(self.trained.fields), model.naming
        quantisation = fp8.hf_config(layers, naming, naming.published + self.untrained.renames)
        quantisation["modules_to_not_convert"] += self.untrained.unquantised_modules()
        quantisation["modules_to_not_convert"] += self.mtp.modules() if self.mtp else []
        stated = {"quantization_config": quantisation}
        tensors = self.trained.quantised(fp8.matrices(layers, naming))
        replace(self, config=self.config | stated)._write_model(folder, tensors, torch.bfloat16)

    def _loss_in_bfloat16(self) -> str:
        trained = self.trained
        if trained.rounding_loss.is_noticeable:
            lost = f"{trained.rounding_loss.share:.0%} of the change that the adapters made"
        elif trained.needs_float32:
            lost = "part of the adapter that the run started from"
        else:
            lost = "part of what trained in float32"
        return f"rounding to bfloat16 loses {lost}"

    def write_adapter(
        self, folder: Path, modules: list[str], base_name: str, is_wrapped: bool
    ) -> None:
        dtype = self.stated_dtype or self.trained.training_dtype
        _copy_tokenizer(self.checkpoint, folder)
        adapter_export.write_adapter(self.trained, modules, base_name, dtype, folder, is_wrapped)
        wrapper = self.trained.model.family if is_wrapped else None
        adapter_export.require_peft_loads(folder, copy.deepcopy(self.config), wrapper)

    def write_base(self, folder: Path) -> None:
        """Write the model that the adapters were added to."""
        folder.mkdir()
        dtype = self.trained.training_dtype
        if self.trained.began_with_merged_adapter:
            dtype = torch.float32
            mark_merged_adapter(folder)
        self._write_model(folder, self.trained.unadapted(dtype), dtype)

    def _write_model(
        self, folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype
    ) -> None:
        manifest, shards = self.checkpoint.manifest, ShardWriter(folder, self.shard_bytes)
        _copy_tokenizer(self.checkpoint, folder)
        self.untrained.copy_processor(folder)
        text = ((renamed(name, self.untrained.renames), tensor) for name, tensor in tensors)
        rest = self.untrained.tensors(dtype, in_fp8="quantization_config" in self.config)
        mtp = self.mtp.tensors(dtype, masters=bool(self.stated_dtype)) if self.mtp else ()
        for name, tensor in itertools.chain(text, mtp, rest):
            shards.add(name, tensor)
        shards.finish()
        config = self.config | {"dtype": str(dtype).removeprefix("torch.")}
        if self.trained.model.scalar_head:
            write_json(
                folder / "config.json", config | finish_classifier(folder, config["model_type"])
            )
        else:
            generation = _base_generation_config(manifest, self.trained.given_base)
            config, generation = _completed(manifest, config, generation)
            write_json(folder / "generation_config.json", generation)
            write_json(folder / "config.json", self.untrained.config(config))


def _copy_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy the tokenizer's files without their permissions, which follow this process's umask."""
    for name in checkpoint.manifest.files:
        if name.startswith(f"{TOKENIZER}/"):
            target = folder / Path(name).relative_to(TOKENIZER)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, target)


def _completed(
    manifest: Manifest, config: dict[str, Any], generation: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add the model's class and the run's stop tokens to config.json and generation_config.json."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own = generation.get("eos_token_id")
    if own is None:
        own = []
    listed = own if isinstance(own, list) else [own]
    stop_tokens = list(dict.fromkeys([*listed, *manifest.stop_tokens]))
    # Where a generation_config.json exists, Transformers no longer takes these from config.json.
    special = {name: config.get(name) for name in ("bos_token_id", "pad_token_id")}
    generation = {name: value for name, value in special.items() if value is not None} | generation
    if stop_tokens != listed:
        generation["eos_token_id"] = stop_tokens
    facts = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]}
    # Always write eos_token_id, or Transformers would use the model family's default for it.
    return {"eos_token_id": next(iter(stop_tokens), None)} | config | facts, generation


def _base_generation_config(manifest: Manifest, given: Path | None) -> dict[str, Any]:
    """Return the base model's sampling defaults.

    A manifest of format version 1 lacks them, so they are then read from the base model's folder.
    """
    if manifest.generation_config is not None:
        return manifest.generation_config
    try:
        return generation_config(base_folder(manifest, given, weights=False))
    except InputError as error:
        logger.warning(
            f"the export lacks the sampling defaults of {manifest.model_name}: "
            f"{error}. {NAME_THE_BASE}"
        )
        return {}
