"""Locate and validate tensors in a folder of safetensors files, reading only the headers."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import int4
from nemo_rl_moe.models.mlps import EXPERT_TABLE
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.naming import Stacking
from nemo_rl_moe.models.source import RANDOM, names_a_classifier, read_json_object
from nemo_rl_moe.models.tensors import EMBEDDING, HEAD, SCORE, Shape, hash_constants, table_shards

MXFP4_BLOCK = 32  # values that share a scale
_PLAIN = ("F64", "F32", "F16", "BF16")
PACKED_FP4 = "I8"  # how DeepSeek-V4 stores an MXFP4 matrix, with two values in each byte


@dataclass(frozen=True)
class Stored:
    """One tensor's entry in a safetensors header."""

    file: Path
    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Location:
    """Where one of our tensors is stored, and what is needed to decode it."""

    tensor: Stored
    stacking: Stacking | None = None  # where all experts share one tensor
    scales: Stored | None = None  # of FP8 or MXFP4 blocks, or of INT4 groups
    int4_group: int | None = None  # set if the tensor is packed INT4
    first_row: int = 0  # of a table's shard, where the files hold that table whole


class StoredWeights:
    """An index of the tensors in a model folder, looked up by our tensor names."""

    def __init__(self, folder: Path, model: Model) -> None:
        self.folder, self.model = folder, model
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} holds a PEFT adapter (adapter_config.json), which Transformers would "
                "apply and we would not. Merge it into the weights, or move it out of the folder."
            )
        self.tensors: dict[str, Stored] = {}
        self.duplicates: dict[str, Stored] = {}
        self.table_shards = table_shards(model)
        for stored in (stored for file in weight_files(folder) for stored in _header(file)):
            (self.duplicates if stored.name in self.tensors else self.tensors)[stored.name] = stored

    def locate(self, name: str, shape: Shape) -> Location:
        """Find a tensor. Raises InputError if it is missing or has the wrong shape or dtype."""
        if stored := self._find(name):
            if name.endswith(EXPERT_TABLE):
                _require(stored, shape, ("I64", "I32", *_PLAIN))
                return Location(stored)
            if stored.dtype == PACKED_FP4 and (scales := self.scales_of(stored.name)):
                _require(stored, (shape[0], shape[-1] // 2), (PACKED_FP4,))
                _require(scales, (shape[0], -(-shape[-1] // MXFP4_BLOCK)), ("F8_E8M0", "U8"))
                return Location(stored, None, scales)
            return Location(stored, None, self._fp8_scales(stored, shape))
        if (group := self.model.int4_group) and (packed := self._find(name + int4.PACKED)):
            return Location(packed, None, self._int4_scales(packed, shape, group), group)
        if name in self.table_shards:
            table, whole_shape, first_row = self.table_shards[name]
            if stored := self._find(table):
                _require(stored, whole_shape, _PLAIN)
                return Location(stored, first_row=first_row)
        if stacking := Stacking.of(name, self.model.own_fields.gated_linear_unit):
            experts, rows = self.model.own_fields.num_moe_experts, shape[0] * stacking.parts
            is_interleaved = self.model.naming.experts == "interleaved"
            if stored := self._find(stacking.name):
                inner = (*shape[1:], rows) if is_interleaved else (rows, *shape[1:])
                return Location(stored, stacking, self._fp8_scales(stored, (experts, *inner)))
            blocks, scales = (self._find(f"{stacking.name}_{x}") for x in ("blocks", "scales"))
            if is_interleaved and blocks and scales:
                count = experts, rows, -(-shape[1] // MXFP4_BLOCK)
                _require(blocks, (*count, MXFP4_BLOCK // 2), ("U8",))
                _require(scales, count, ("U8",))
                return Location(blocks, stacking, scales)
        first, *others = self._names(name) + (self._names(stacking.name) if stacking else [])
        also = f" (also looked for {', '.join(others)})" if others else ""
        raise InputError(
            f"The weights in {self.folder} lack the tensor {first}{also}. "
            "Fetch or export them again."
        )

    @property
    def head(self) -> Stored | None:
        """The vocabulary head, which the files may hold even if the model's is tied or scalar."""
        return self._find(HEAD)

    def scales_of(self, name: str) -> Stored | None:
        """Return a stored tensor's block scales, under DeepSeek-V3's name for them or V4's."""
        beside = f"{name.removesuffix('.weight')}.scale"
        return self.tensors.get(f"{name}_scale_inv") or self.tensors.get(beside)

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def is_left_to_draw(self, name: str) -> bool:
        """Whether `name` is a new scalar head, on a model whose files are not a classifier's."""
        if name != SCORE or name in self.tensors:
            return False
        return not names_a_classifier(read_json_object(self.folder / "config.json"))

    def verify(self, shapes: Mapping[str, Shape]) -> list[str]:
        """Check that every tensor in `shapes` is stored, and return the unused tensors' names."""
        if SCORE in shapes and "score.bias" in self.tensors:
            raise InputError(
                f"The head in {self.folder} has a bias, and only a head without one is built. Use "
                "a model that Transformers loads with AutoModelForSequenceClassification."
            )
        head = self.tensors.get(SCORE) if SCORE in shapes else None
        if head and len(head.shape) == 2 and head.shape[0] != 1:
            raise InputError(
                f"The classifier in {self.folder} has {head.shape[0]} outputs, and a reward model "
                "or a critic has one. Name a model that was trained with num_labels=1."
            )
        used = set(self._names(HEAD))
        used |= self._verify_hashes()
        for name, shape in shapes.items():
            if self.is_left_to_draw(name):
                continue
            at = self.locate(name, shape)
            if name.endswith(EXPERT_TABLE) and at.tensor.dtype not in _PLAIN:
                _require_distinct_experts(at.tensor, self.model.own_fields.num_moe_experts)
            used |= {each.name for each in (at.tensor, at.scales) if each}
            if at.int4_group:
                used.add(at.tensor.name.removesuffix(int4.PACKED) + int4.SHAPE)
        return [name for name in self.tensors if name not in used and "inv_freq" not in name]

    def _verify_hashes(self) -> set[str]:
        """Check any stored constants of n-gram hashes against the config's, and name them."""
        names = set()
        for name, values in hash_constants(self.model, self.model.own_fields).items():
            if stored := self._find(name):
                _require(stored, (len(values),), ("I64",))
                with reading(stored.file), safe_open(stored.file, "numpy") as opened:
                    found = opened.get_tensor(stored.name).tolist()
                if found != values:
                    raise InputError(
                        f"{stored.file}: {stored.name} is not what seed, vocab_size and "
                        "ngram_vocab_size_base give, so n-grams would read other rows of their "
                        "table. Give those keys the values with which the model was made."
                    )
                names.add(stored.name)
        return names

    def _fp8_scales(self, stored: Stored, shape: Shape) -> Stored | None:
        """Check a tensor's shape and dtype, and return its FP8 block scales if it has any."""
        block = self.model.fp8_block
        scales = self.scales_of(stored.name) if block else None
        _require(stored, shape, (*_PLAIN, "F8_E4M3") if scales else _PLAIN)
        if scales and block:
            *experts, rows, columns = shape
            blocks = (*experts, -(-rows // block[0]), -(-columns // block[1]))
            if scales.shape != blocks or scales.dtype not in (*_PLAIN, "F8_E8M0"):
                raise InputError(
                    f"{scales.file}: {scales.name} is {scales.dtype} {list(scales.shape)}, and "
                    f"the weight_block_size in config.json needs floating-point {list(blocks)}."
                )
        return scales

    def _int4_scales(self, packed: Stored, shape: Shape, group: int) -> Stored:
        """Check a packed matrix's shape and dtype, and return the scales of its groups."""
        *rows, columns = shape
        _require(packed, (*rows, -(-columns // int4.VALUES_PER_WORD)), ("I32",))
        name = packed.name.removesuffix(int4.PACKED) + int4.SCALES
        if not (scales := self.tensors.get(name)):
            raise InputError(f"The weights in {self.folder} lack {name}. Fetch them again.")
        _require(scales, (*rows, -(-columns // group)), _PLAIN)
        return scales

    def _names(self, name: str) -> list[str]:
        spellings = self.model.naming.spellings
        is_tied = name == EMBEDDING and self.model.tied_embeddings
        return spellings(name) + (spellings(HEAD) if is_tied else [])

    def _find(self, name: str) -> Stored | None:
        stored = next(filter(None, map(self.tensors.get, self._names(name))), None)
        if stored and (duplicate := self.duplicates.get(stored.name)):
            raise InputError(
                f"{stored.name} is in both {stored.file} and {duplicate.file.name}. "
                "Remove the stale file."
            )
        return stored


def _require(stored: Stored, shape: Shape, dtypes: tuple[str, ...]) -> None:
    if stored.shape != shape:
        raise InputError(
            f"{stored.file}: {stored.name} has the shape {list(stored.shape)}, and "
            f"config.json with policy.hf_config_overrides gives {list(shape)}."
        )
    if stored.dtype not in dtypes:
        raise InputError(
            f"{stored.file}: {stored.name} is {stored.dtype}. Only floating-point tensors are "
            f"read, FP8 ones with {stored.name}_scale_inv and a block size in config.json, "
            "INT4 that is packed in I32, and the MXFP4 of GPT-OSS and DeepSeek-V4."
        )


def _require_distinct_experts(stored: Stored, experts: int) -> None:
    """Check a hash router's table, as the dispatchers cannot send a token twice to one expert."""
    with reading(stored.file), safe_open(stored.file, "numpy") as opened:
        table = opened.get_tensor(stored.name).copy()
    table.sort()
    if table.min() < 0 or table.max() >= experts or (table[:, 1:] == table[:, :-1]).any():
        raise InputError(
            f"{stored.file}: {stored.name} must give each token {table.shape[1]} different "
            f"experts below {experts}. Transformers leaves a new model's table at zero, so fill it "
            "before you save the model."
        )


def fingerprint(folder: Path | None, seed: int) -> str:
    """Return a cheap fingerprint of the base weights, from samples of their files.

    Random weights have no folder, and are identified by their seed.
    """
    if folder is None:
        return f"{RANDOM}{seed}"
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with reading(path), path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that Transformers would read, or all shards if the index is lost."""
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


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read a model's file or folder as an InputError that names it."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Fetch the model again.") from None


def _header(file: Path) -> list[Stored]:
    with reading(file), safe_open(file, "numpy") as opened:
        names = opened.keys()
        slices = {name: opened.get_slice(name) for name in names}
        return [
            Stored(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()
        ]
