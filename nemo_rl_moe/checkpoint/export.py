"""Turn a checkpoint into a Hugging Face folder, one shard in memory at a time."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.checkpoint.boxes import BoxReader
from nemo_rl_moe.checkpoint.manifest import TOKENIZER, Checkpoint
from nemo_rl_moe.checkpoint.store import open_checkpoint
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.models.source import RANDOM, describe, fetch_folder
from nemo_rl_moe.models.stored import fingerprint
from nemo_rl_moe.models.tensors import lora_a_name, shape_of, tensor_shapes
from nemo_rl_moe.plan.effective import OVERRIDABLE
from nemo_rl_moe.plan.megatron_defaults import TRANSFORMER

_IN_CONFIG_JSON = [name for name in OVERRIDABLE if name != "num_layers" and not name.startswith("recompute")]

Say = Callable[[str], None]
Named = Iterator[tuple[str, Tensor]]


def export(
    source: Path, out: Path, say: Say, adapter: bool = False, base: Path | None = None, shard_bytes: int = 2 << 30
) -> None:
    """`source` is a `step_N` folder, or the folder that holds them. `out` appears whole or not at all."""
    checkpoint = open_checkpoint(source, say)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one.")
    trained = _Trained(checkpoint)
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.absolute().parent) as scratch:
            draft = Path(shutil.copytree(checkpoint.folder / TOKENIZER, Path(scratch) / "model"))
            if adapter:
                _write_adapter(trained, draft)
            else:
                _write_shards(_as_published(trained, base), draft, shard_bytes)
                _write_json(draft / "config.json", _config(trained, say))
                _write_json(draft / "generation_config.json", {"eos_token_id": checkpoint.manifest.stop_tokens or None})
            os.replace(draft, out.absolute())
    except (OSError, SafetensorError) as error:
        raise RunError(f"{out} cannot be written: {error}") from None
    say(f"Exported step {checkpoint.manifest.step} to {out}.")


class _Trained:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.manifest, self.reader = checkpoint.manifest, BoxReader(checkpoint.tensor_files)
        self.model = describe(self.manifest.model_config).model
        self.shapes = tensor_shapes(self.model, self.manifest.backend)
        self.peft = self.manifest.peft or {"dim": 1, "alpha": 1}
        self.dtype = getattr(torch, self.manifest.backend["params_dtype"])

    def read(self, name: str) -> Tensor:
        return self.reader.read(name, shape_of(name, self.shapes, self.peft["dim"]))

    def factors(self, weight: str) -> tuple[Tensor, Tensor] | None:
        module = weight.removesuffix(".weight")
        if not self.reader.has(f"{module}.lora_B.weight"):
            return None
        return self.read(lora_a_name(module)), self.read(f"{module}.lora_B.weight")

    def merged(self, name: str, base: BaseWeights | None) -> Tensor:
        if base is None or self.reader.has(name):
            weight = self.read(name)
        else:
            with base:
                weight = base.read(name).to(torch.float32, copy=True)
        if factors := self.factors(name):
            weight.addmm_(factors[1], factors[0], alpha=self.peft["alpha"] / self.peft["dim"])
        return weight if name.endswith("correction_bias") else weight.to(self.dtype)


def _base_weights(trained: _Trained, folder: Path | None) -> BaseWeights:
    manifest = trained.manifest
    if manifest.base.startswith(RANDOM):
        return BaseWeights(trained.model, manifest.backend, None, int(manifest.base.removeprefix(RANDOM)))
    advice = "Name the folder of the model that training started from with --base."
    try:
        known = manifest.model_folder and os.path.isdir(manifest.model_folder)
        folder = folder or fetch_folder(str(manifest.model_folder if known else manifest.model_name), weights=True)
    except InputError as error:
        raise InputError(f"The adapters need {manifest.model_name}, but {error}. {advice}") from None
    if fingerprint(folder, 0) != manifest.base:
        raise InputError(f"{folder} does not hold the weights that these adapters were trained on. {advice}")
    return BaseWeights(trained.model, manifest.backend, folder, 0)


def _as_published(trained: _Trained, base_folder: Path | None) -> Named:
    """Under the names, and with the experts stacked or not, as the family's own files have them."""
    base = _base_weights(trained, base_folder) if trained.manifest.peft else None
    renames = trained.model.stored_names
    stacked = any(ours.endswith("gate_up_proj") for ours, _ in renames)

    def published(name: str) -> str:
        return next((name.replace(ours, theirs) for ours, theirs in renames if ours in name), name)

    for name in trained.shapes:
        if not (stacked and ".experts." in name):
            yield published(name), trained.merged(name, base)
        elif first := re.fullmatch(r"(.*\.experts)\.0\.(gate|down)_proj\.weight", name):
            halves = ["gate", "up"] if first[2] == "gate" else ["down"]
            experts = [
                torch.cat([trained.merged(f"{first[1]}.{expert}.{half}_proj.weight", base) for half in halves])
                for expert in range(trained.manifest.backend["num_moe_experts"])
            ]
            yield published(f"{first[1]}.{'_'.join(halves)}_proj"), torch.stack(experts)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, limit: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def write() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            write()
            size = 0
        held[name], size, total = tensor.contiguous(), size + tensor.nbytes, total + tensor.nbytes
    write()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})


def _config(trained: _Trained, say: Say) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model, backend = trained.model, trained.manifest.backend
    family = {name: model.fields.get(name, TRANSFORMER[name]) for name in _IN_CONFIG_JSON}
    if changed := [name for name, value in family.items() if backend[name] != value]:
        say(f"warning: training overrode {', '.join(changed)}, which config.json does not show. Set that there.")
    outdated = ("quantization_config", "auto_map", "torch_dtype", "num_nextn_predict_layers", "layer_types")
    config = {name: value for name, value in trained.manifest.model_config.items() if name not in outdated}
    if not config.get("rope_parameters") or config.get("rope_theta"):
        config["rope_theta"] = model.rope["rope_theta"]
    if config.get("rope_parameters"):
        config["rope_parameters"] = config["rope_parameters"] | {"rope_theta": model.rope["rope_theta"]}
    return config | {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model.family]],
        "dtype": backend["params_dtype"],
        "num_hidden_layers": backend["num_layers"],
        "tie_word_embeddings": model.tied_embeddings,
    }


def _write_adapter(trained: _Trained, folder: Path) -> None:
    manifest = trained.manifest
    if manifest.peft is None:
        raise InputError("--adapter needs a LoRA checkpoint, and this one holds whole weights.")
    modules = [name.removesuffix(".weight") for name in trained.shapes]
    modules = [module for module in modules if trained.reader.has(f"{module}.lora_B.weight")]
    moved_bias = manifest.backend["moe_router_enable_expert_bias"] and manifest.backend["moe_router_bias_update_rate"]
    if moved_bias or any(".experts." in module for module in modules):
        raise InputError("A PEFT adapter cannot hold adapters on routed experts, or a router's bias. Export it merged.")
    tensors = {
        f"base_model.model.{module}.lora_{side}.weight": factor.to(trained.dtype)
        for module in modules
        for side, factor in zip("AB", trained.factors(f"{module}.weight") or (), strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": manifest.model_name}
    sizes = {"r": trained.peft["dim"], "lora_alpha": trained.peft["alpha"], "target_modules": modules}
    _write_json(folder / "adapter_config.json", config | sizes)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
