"""Write a LoRA checkpoint as a PEFT adapter, or refuse if PEFT could not load it."""

import contextlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch

from nemo_rl_moe.checkpoint.adapter_import import attach_adapter, peft_error
from nemo_rl_moe.checkpoint.layerwise import empty_model
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.checkpoint.model_folder import write_json
from nemo_rl_moe.checkpoint.store import save_tensors
from nemo_rl_moe.checkpoint.trained import (
    NAME_THE_BASE,
    TrainedWeights,
    base_folder,
    require_base_weights,
)
from nemo_rl_moe.checkpoint.warm_start import is_whole_model
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.as_trained import differences
from nemo_rl_moe.models.derived import ADAPTER_CONFIG, checkpoint_in, is_adapter
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.mixers import Mamba2
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.models.source import RANDOM, describe, find_model, is_hub_name, read_json_object

_EXPORT_MERGED = "Export it merged, without --adapter."
_EXCLUDE = "policy.megatron_cfg.peft.exclude_modules"


def adapted_modules(trained: TrainedWeights) -> list[str]:
    """List the modules that have an adapter. Raises InputError if PEFT cannot represent them."""
    if trained.manifest.peft is None:
        raise InputError("--adapter needs a LoRA checkpoint, and this one holds whole weights.")
    if trained.model.scalar_head:
        raise InputError(f"A reward model's head is not written into an adapter. {_EXPORT_MERGED}")
    modules = [name.removesuffix(".weight") for name in trained.shapes]
    modules = [module for module in modules if trained.reader.has(f"{module}.lora_B.weight")]
    fields = trained.fields
    if fields.moe_router_enable_expert_bias and fields.moe_router_bias_update_rate:
        raise InputError(
            f"A PEFT adapter cannot hold a router's bias, which this run moved. {_EXPORT_MERGED}"
        )
    excluded = {}  # the exclude_modules pattern for each kind of unsupported module
    if any(".experts." in module for module in modules):
        excluded["routed experts"] = "mlp.experts.*"
    is_mamba = isinstance(trained.model.options.recurrent, Mamba2)
    if is_mamba and any(module.endswith(".out_proj") for module in modules):
        excluded["Mamba's out_proj"] = "out_proj"
    if excluded:
        patterns = json.dumps([*trained.manifest.peft["exclude_modules"], *excluded.values()])
        raise InputError(
            f"A PEFT adapter cannot hold this run's adapters on {' or '.join(excluded)}. "
            f"{_EXPORT_MERGED} For a run whose adapter PEFT can load, train with "
            f"'{_EXCLUDE}={patterns}'."
        )
    return modules


def loadable_base(trained: TrainedWeights) -> str | None:
    """Return the hub name or absolute path from which PEFT can load the run's base model.

    Returns None if Transformers cannot load the base: a random model, a checkpoint or an adapter.
    """
    manifest, given = trained.manifest, trained.given_base
    if manifest.base.startswith(RANDOM):
        return None
    if given is None:
        if trained.warm_start:
            return None
        # The folder of a hub model is a snapshot in the hub's cache, which other machines lack.
        is_snapshot = Path(manifest.model_folder or "").parent.name == "snapshots"
        if is_snapshot and is_hub_name(manifest.model_name):
            return manifest.model_name
        named = filter(None, (manifest.model_folder, os.path.expanduser(manifest.model_name)))
        given = next((Path(each) for each in named if is_whole_model(Path(each))), None)
        if given is None:
            raise InputError(
                f"PEFT could not load this adapter, as its base model is no longer at "
                f"{manifest.model_name}. {NAME_THE_BASE}"
            )
    elif checkpoint_in(given) or is_adapter(given):
        return None
    require_base_weights(manifest, given)
    return str(given.absolute()) if _transformers_loads(given) else None


def _transformers_loads(folder: Path) -> bool:
    """Whether Transformers knows the model's type, or the folder has the model's own code."""
    from transformers import CONFIG_MAPPING

    config = read_json_object(folder / "config.json")
    return config.get("model_type") in CONFIG_MAPPING or "auto_map" in config


def changes_lost_in_adapter(
    checkpoint: Checkpoint, config: dict[str, Any], base_name: str
) -> list[str]:
    """Describe the recipe's changes to the model that an adapter cannot carry.

    An adapter is loaded onto the base model as it was published, without the recipe's overrides.
    """
    manifest, published = checkpoint.manifest, None
    if not any(key.startswith("policy.hf_config_overrides.") for key in checkpoint.recipe):
        published = describe(manifest.model_config).model
    else:
        with contextlib.suppress(InputError):
            given = None if is_hub_name(base_name) else Path(base_name)
            published = find_model(str(base_folder(manifest, given, weights=False))).model
    if published is None:
        return [
            "the recipe overrode config.json, and "
            "the base model is not at hand to compare (see --base)"
        ]
    exported = describe(config | {"model_type": manifest.model_config["model_type"]}).model
    harmless = "fp8_block", "int4_group", "init_std"
    changed = [name for name in differences(published, exported) if name not in harmless]
    if (
        published.own_fields.moe_router_enable_expert_bias
        and not manifest.fields.moe_router_enable_expert_bias
    ):
        changed.append("moe_router_enable_expert_bias")
    if not changed:
        return []
    return [f"an adapter cannot carry the recipe's {', '.join(changed)}, as a merged export does"]


def loads_in_wrapper(trained: TrainedWeights, base_name: str) -> bool:
    """Whether Transformers loads this base in its multimodal class, and not as a text model."""
    if not trained.model.naming.in_wrapper:
        return False
    if is_hub_name(base_name) and not os.path.isdir(trained.manifest.model_folder or ""):
        return True  # as the family is published
    folder = trained.manifest.model_folder if is_hub_name(base_name) else base_name
    config = read_json_object(Path(str(folder), "config.json"))
    return families()[trained.model.family].text_section in config


def write_adapter(
    trained: TrainedWeights,
    modules: list[str],
    base_name: str,
    dtype: torch.dtype,
    folder: Path,
    is_wrapped: bool,
) -> None:
    """Write PEFT's files. `is_wrapped` says that the base loads only in its multimodal class."""
    naming = trained.model.naming
    renames = naming.in_transformers + (naming.in_wrapper if is_wrapped else ())
    targets = {module: renamed(f"{module}.", renames).removesuffix(".") for module in modules}
    tensors = {
        f"base_model.model.{target}.lora_{side}.weight": factor.to(dtype)
        for module, target in targets.items()
        for side, factor in zip("AB", trained.factors(f"{module}.weight") or (), strict=True)
    }
    save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": trained.peft["dim"],
        "lora_alpha": trained.peft["alpha"],
        "target_modules": list(targets.values()),
    }
    if is_wrapped:
        from transformers.models.auto import modeling_auto

        name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[trained.model.family]
        auto_mapping = {"base_model_class": name, "parent_library": "transformers"}
        config |= {"task_type": None, "auto_mapping": auto_mapping}
    write_json(folder / ADAPTER_CONFIG, config)


def require_peft_loads(adapter: Path, config: dict[str, Any], wrapper: str | None) -> None:
    """If PEFT is installed, check that it can load the adapter into a model without weights.

    `config` is the text model's. `wrapper` is the type of the multimodal model around it, if any.
    """
    if not importlib.util.find_spec("peft"):
        return
    from transformers import AutoConfig

    try:
        whole = {"model_type": wrapper, "text_config": config} if wrapper else config
        attach_adapter(empty_model(AutoConfig.for_model(**whole), bool(wrapper)), adapter)
    except Exception as error:  # the libraries raise many kinds
        raise InputError(
            f"The installed PEFT cannot load this adapter: {peft_error(error)}. {_EXPORT_MERGED}"
        ) from None
