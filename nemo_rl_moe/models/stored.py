"""Where each tensor lies in a folder of safetensors files. Only their headers are read."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.source import RANDOM, read_json_object
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, Shape

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_PLAIN = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Location:
    tensor: Stored
    expert: int | None = None  # the index, where all experts share one tensor
    first_row: int = 0  # where gate and up share one
    scales: Stored | None = None  # of FP8 blocks


class StoredWeights:
    def __init__(self, folder: Path, model: Model) -> None:
        self.folder, self.model = folder, model
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} holds a PEFT adapter (adapter_config.json), which Transformers would "
                "apply and we would not. Merge it into the weights, or move it out of the folder."
            )
        self.tensors: dict[str, Stored] = {}
        self.doubles: dict[str, Stored] = {}
        for stored in (stored for file in weight_files(folder) for stored in _header(file)):
            (self.doubles if stored.name in self.tensors else self.tensors)[stored.name] = stored

    def locate(self, name: str, shape: Shape) -> Location:
        """Raises InputError where the tensor is missing, misshapen, or cannot be decoded."""
        stored = self._find(name)
        expert, first_row, expected = None, 0, shape
        if stored is None and (match := _EXPERT.fullmatch(name)):
            expert, kind = int(match[2]), match[3]
            stored = self._find(_fused(name))
            first_row = shape[0] if kind == "up" else 0
            expected = (
                self.model.own_fields.num_moe_experts,
                shape[0] * (1 if kind == "down" else 2),
                shape[1],
            )
        if stored is None:
            names = list(self._names(name if expert is None else _fused(name)))
            also = (
                f" (also looked for {', '.join(n for n in names if n != name)})"
                if names != [name]
                else ""
            )
            raise InputError(
                f"The weights in {self.folder} lack the tensor {name}{also}. "
                "Fetch or export them again."
            )
        if double := self.doubles.get(stored.name):
            raise InputError(
                f"{stored.name} is in both {stored.file} and {double.file.name}. "
                "Remove the stale file."
            )
        if stored.shape != expected:
            raise InputError(
                f"{stored.file}: {stored.name} has the shape {list(stored.shape)}, and "
                f"config.json with policy.hf_config_overrides gives {list(expected)}."
            )
        scales = self.tensors.get(f"{stored.name}_scale_inv") if self.model.fp8_block else None
        if stored.dtype not in _PLAIN and not (stored.dtype == "F8_E4M3" and scales):
            raise InputError(
                f"{stored.file}: {stored.name} is {stored.dtype}. Only floating-point tensors are "
                f"read, and FP8 ones with {stored.name}_scale_inv and a block size in config.json."
            )
        if scales and self.model.fp8_block:
            *experts, rows, columns = stored.shape
            blocks = (
                *experts,
                -(-rows // self.model.fp8_block[0]),
                -(-columns // self.model.fp8_block[1]),
            )
            if scales.shape != blocks or scales.dtype not in _PLAIN:
                raise InputError(
                    f"{scales.file}: {scales.name} is {scales.dtype} {list(scales.shape)}, and "
                    f"the weight_block_size in config.json needs floating-point {list(blocks)}."
                )
        return Location(stored, expert, first_row, scales)

    def verify(self, shapes: Mapping[str, Shape]) -> None:
        for name, shape in shapes.items():
            self.locate(name, shape)

    def _names(self, name: str) -> Iterator[str]:
        yield name
        yield from (
            name.replace(ours, theirs) for ours, theirs in self.model.stored_names if ours in name
        )
        if name == EMBEDDING and self.model.tied_embeddings:
            yield HEAD

    def _find(self, name: str) -> Stored | None:
        return next(
            (self.tensors[alias] for alias in self._names(name) if alias in self.tensors), None
        )


def fingerprint(folder: Path | None, seed: int) -> str:
    """Tell most base weights apart at once, by samples of their files or by a random one's seed."""
    if folder is None:
        return f"{RANDOM}{seed}"
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _fused(name: str) -> str:
    return _EXPERT.sub(lambda m: f"{m[1]}.{'down' if m[3] == 'down' else 'gate_up'}_proj", name)


def weight_files(folder: Path) -> list[Path]:
    """The files that Transformers would read. Shards that have lost their index are taken too."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        if files := sorted(folder.glob("model*.safetensors")):
            return files
        raise InputError(
            f"{folder} holds no model.safetensors. "
            "Save the model with Transformers' save_pretrained."
        )
    try:
        return [
            folder / name for name in sorted(set(read_json_object(index)["weight_map"].values()))
        ]
    except (InputError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is not a safetensors index. Fetch the model again.") from None


def _header(file: Path) -> list[Stored]:
    try:
        with safe_open(file, "numpy") as opened:
            names = opened.keys()
            slices = {name: opened.get_slice(name) for name in names}
            return [
                Stored(file, name, tuple(s.get_shape()), s.get_dtype())
                for name, s in slices.items()
            ]
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} cannot be read ({error}). Fetch the model again.") from None
