"""Turn a checkpoint into a Hugging Face folder, one shard in memory at a time."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from nemo_rl_moe.checkpoint.manifest import TOKENIZER, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.store import open_checkpoint, save_tensors
from nemo_rl_moe.checkpoint.trained import NAME_THE_BASE, TrainedWeights, base_folder
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.models.as_trained import config_as_trained, differences
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.models.source import describe, find_model, generation_config

logger = logging.getLogger(__name__)

_NOTICEABLE_LOSS = 0.02  # of the adapters' change


def export(
    source: Path,
    out: Path,
    adapter: bool = False,
    base: Path | None = None,
    shard_bytes: int = 2 << 30,
    dtype: str | None = None,
    inexact: bool = False,
) -> None:
    """Write a checkpoint as a Hugging Face model, or as a PEFT adapter.

    `source` is a `step_N` folder, or the folder that holds them. `out` appears whole or not at all.
    """
    checkpoint = open_checkpoint(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one.")
    manifest, trained = checkpoint.manifest, TrainedWeights(checkpoint, dtype)
    config, unstated = config_as_trained(describe(manifest.model_config).config, manifest.fields)
    faults = [
        f"a {trained.model.family} config.json cannot state {name} = {manifest.backend[name]}"
        for name in unstated
    ]
    if adapter:
        faults += _beyond_an_adapter(checkpoint, config, base)
    if faults:
        message = f"The export would not be the model that trained: {'; '.join(faults)}."
        if not inexact:
            raise InputError(f"{message} Add --inexact to write it all the same.")
        logger.warning(message)
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.absolute().parent) as scratch:
            draft = Path(scratch) / "model"
            _copy_tokenizer(checkpoint, draft)
            if adapter:
                _write_adapter(trained, draft)
            else:
                _write_shards(trained.as_published(base), draft, shard_bytes)
                _write_configs(trained, config, _base_generation_config(manifest, base), draft)
            os.replace(draft, out.absolute())
    except (OSError, SafetensorError) as error:
        raise RunError(f"{out} cannot be written: {error}") from None
    _report_rounding(trained)
    logger.info(f"Exported step {manifest.step} to {out}.")


def _copy_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy contents only, so that the modes follow this process's umask."""
    folder.mkdir()
    for name in checkpoint.manifest.files:
        if name.startswith(f"{TOKENIZER}/"):
            copy = folder / Path(name).relative_to(TOKENIZER)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, copy)


def _report_rounding(trained: TrainedWeights) -> None:
    name = str(trained.dtype).removeprefix("torch.")
    if trained.share_lost > _NOTICEABLE_LOSS and name != "float32":
        logger.warning(
            f"rounding to {name} lost {trained.share_lost:.0%} of the change "
            "that the adapters made. "
            "To keep it, export with --dtype float32, or with --adapter."
        )
    elif trained.dtype.itemsize < trained.training_dtype.itemsize:
        logger.warning(
            f"the weights trained in float32, and rounding them to {name} loses small changes."
        )


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def write() -> None:
        save_tensors(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            write()
            size = 0
        held[name] = tensor.contiguous()
        size += tensor.nbytes
        total += tensor.nbytes
    write()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(
            folder / "model.safetensors.index.json",
            {"metadata": {"total_size": total}, "weight_map": places},
        )


def _write_configs(
    trained: TrainedWeights, config: dict[str, Any], generation: dict[str, Any], folder: Path
) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own = generation.get("eos_token_id")
    if own is None:
        own = []
    listed = own if isinstance(own, list) else [own]
    stop_tokens = list(dict.fromkeys([*listed, *trained.manifest.stop_tokens]))
    # Where a generation_config.json exists, Transformers no longer takes these from config.json.
    special = {name: config.get(name) for name in ("bos_token_id", "pad_token_id")}
    generation = {name: value for name, value in special.items() if value is not None} | generation
    if stop_tokens != listed:
        generation["eos_token_id"] = stop_tokens
    _write_json(folder / "generation_config.json", generation)
    facts = {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
        "dtype": str(trained.dtype).removeprefix("torch."),
    }
    # Without the key, a reader would take its family's default for the end token.
    _write_json(
        folder / "config.json", {"eos_token_id": next(iter(stop_tokens), None)} | config | facts
    )


def _base_generation_config(manifest: Manifest, given: Path | None) -> dict[str, Any]:
    """The base model's sampling defaults, which a checkpoint of version 1 does not hold."""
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


def _beyond_an_adapter(
    checkpoint: Checkpoint, config: dict[str, Any], given: Path | None
) -> list[str]:
    """What the recipe changed that an adapter cannot carry.

    An adapter is loaded onto the base model as it was published, without the recipe's overrides.
    """
    manifest, published = checkpoint.manifest, None
    if not any(key.startswith("policy.hf_config_overrides.") for key in checkpoint.recipe):
        published = describe(manifest.model_config).model
    else:
        with contextlib.suppress(InputError):
            published = find_model(
                str(base_folder(manifest, given, weights=False) or manifest.model_name)
            ).model
    if published is None:
        return [
            "the recipe overrode config.json, and "
            "the base model is not at hand to compare (see --base)"
        ]
    exported = describe(config | {"model_type": manifest.model_config["model_type"]}).model
    changed = [
        name for name in differences(published, exported) if name not in ("fp8_block", "init_std")
    ]
    if (
        published.own_fields.moe_router_enable_expert_bias
        and not manifest.fields.moe_router_enable_expert_bias
    ):
        changed.append("moe_router_enable_expert_bias")
    if not changed:
        return []
    return [f"an adapter cannot carry the recipe's {', '.join(changed)}, as a merged export does"]


def _write_adapter(trained: TrainedWeights, folder: Path) -> None:
    manifest = trained.manifest
    if manifest.peft is None:
        raise InputError("--adapter needs a LoRA checkpoint, and this one holds whole weights.")
    modules = [name.removesuffix(".weight") for name in trained.shapes]
    modules = [module for module in modules if trained.reader.has(f"{module}.lora_B.weight")]
    fields = trained.fields
    moved_bias = fields.moe_router_enable_expert_bias and fields.moe_router_bias_update_rate
    if moved_bias or any(".experts." in module for module in modules):
        raise InputError(
            "A PEFT adapter cannot hold adapters on routed experts, or a router's bias. "
            "Export it merged."
        )
    renames = trained.model.naming.in_transformers
    targets = {module: renamed(module, renames) for module in modules}
    tensors = {
        f"base_model.model.{target}.lora_{side}.weight": factor.to(trained.dtype)
        for module, target in targets.items()
        for side, factor in zip("AB", trained.factors(f"{module}.weight") or (), strict=True)
    }
    save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": manifest.model_name,
    }
    sizes = {
        "r": trained.peft["dim"],
        "lora_alpha": trained.peft["alpha"],
        "target_modules": list(targets.values()),
    }
    _write_json(folder / "adapter_config.json", config | sizes)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
