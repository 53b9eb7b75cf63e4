"""Warm-start a run from a checkpoint or a PEFT adapter, by copying it as a Hugging Face model.

The copy is then an ordinary base model: it is the run's reference policy, and what its LoRA
adapters adapt. It lies in Hugging Face's assets cache, which a cluster's nodes share and which may
be cleared at any time. So each checkpoint records the source, from which the copy can be rewritten.

Errors are InputErrors with half a sentence about the source, which the caller completes.
"""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub

from nemo_rl_moe.checkpoint import migrations
from nemo_rl_moe.checkpoint.checksums import digest, digest_of_files
from nemo_rl_moe.checkpoint.manifest import MANIFEST, TOKENIZER, WARM_START, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.store import CheckpointStore
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.models.derived import ADAPTER_CONFIG, adapter_base, checkpoint_in, is_adapter
from nemo_rl_moe.models.source import fetch_folder, is_hub_name, read_json_object
from nemo_rl_moe.models.stored import weight_files

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_CACHE = "nemo-rl-moe", "models"
_CHECKSUM = "weights.sha256"  # a file in the copy, with the checksum of its weights
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", *_TEMPLATES


@dataclass(frozen=True)
class WarmStart:
    """The checkpoint or adapter that a run began from."""

    source: Path | None  # a `step_N` folder or an adapter's. A secret path is not recorded.
    step: int | None  # None for an adapter
    key: str  # a checksum of the source's weights, which also names the copy
    dtype: str  # the run's precision at the time
    version: int = _FORMAT_VERSION

    @classmethod
    def of(cls, folder: Path, dtype: str, earlier: Checkpoint | None) -> "WarmStart | None":
        """Describe the warm start in `folder`, or return None if that holds an ordinary model.

        A run that resumes from its checkpoint `earlier` keeps the source step that it began from.
        """
        checkpoint = checkpoint_in(folder)
        if not checkpoint and not is_adapter(folder):
            return None
        if earlier and (recorded := cls.recorded(earlier)):
            if found := recorded.found_in(folder):
                return found
            if checkpoint and recorded._was_pruned_from(folder, earlier.manifest):
                return recorded
        steps = list(CheckpointStore(folder).steps().values())
        if checkpoint in steps[:-1]:
            raise InputError(f"{steps[-1]} is damaged. To use an earlier step, name {checkpoint}")
        source = (checkpoint or folder).resolve()
        step = Manifest.read(checkpoint).step if checkpoint else None
        return cls(source, step, _key(source, dtype, _FORMAT_VERSION), dtype)

    @classmethod
    def recorded(cls, checkpoint: Checkpoint) -> "WarmStart | None":
        """Read the warm start of the run that saved `checkpoint`, or return None if it had none."""
        manifest = checkpoint.manifest
        if WARM_START in manifest.files:
            record = read_json_object(checkpoint.folder / WARM_START)
            if record["format_version"] > _FORMAT_VERSION:
                raise InputError(f"{checkpoint.folder} is from a newer nemo-rl-moe. Upgrade")
            source = record["source"] and Path(record["source"])
            return cls(source, record["step"], record["key"], record["dtype"])
        if (key := migrations.unrecorded_key(manifest.model_folder, _CACHE)) is not None:
            return cls(None, None, key, manifest.fields.params_dtype, migrations.UNRECORDED)
        return None

    def record(self, folder: Path, with_source: bool) -> None:
        """Write warm_start.json into a checkpoint's folder."""
        if not self.is_recorded:
            return
        record = {
            "format_version": self.version,
            "source": str(self.source) if self.source and with_source else None,
            "step": self.step,
            "key": self.key,
            "dtype": self.dtype,
        }
        (folder / WARM_START).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")

    def is_start_of(self, checkpoint: Checkpoint) -> bool:
        """Whether the run that saved `checkpoint` began from the same source.

        The copies' own checksums cannot tell, since a merge on another CPU may round differently.
        """
        recorded = WarmStart.recorded(checkpoint)
        return self.is_recorded and recorded is not None and recorded.key == self.key

    @property
    def is_recorded(self) -> bool:
        return self.version != migrations.UNRECORDED

    def found_in(self, folder: Path) -> "WarmStart | None":
        """Look for the same weights in `folder`, and return this warm start with that source."""
        if is_adapter(folder):
            candidates = [folder]
        else:
            steps = [folder, *CheckpointStore(folder).steps().values()]
            candidates = [each for each in steps if (each / MANIFEST).is_file()]
        for source in candidates:
            if _key(source, self.dtype, self.version) == self.key:
                step = None if is_adapter(source) else Manifest.read(source).step
                return replace(self, source=source.resolve(), step=step)
        return None

    def _was_pruned_from(self, folder: Path, run: Manifest) -> bool:
        """Whether the source step was pruned from `folder`, which now has only other steps."""
        if not self.is_recorded:
            was_there = Path(run.model_name).expanduser().resolve() == folder.resolve()
            return was_there and is_whole_model(self._copy())
        if self.step is None:
            return False
        was_there = self.source is None or self.source.parent == folder.resolve()
        steps = CheckpointStore(folder).steps()
        return was_there and self.step not in steps and max(steps, default=0) > self.step

    @property
    def present_source(self) -> Path | None:
        """The source's folder, or None if it has been deleted."""
        source = self.source
        return source if source and (is_adapter(source) or (source / MANIFEST).is_file()) else None

    def whole_model(self) -> Path:
        """Return the folder of the cached copy, and write the copy first if it is missing."""
        try:
            copy = self._copy()
            if not is_whole_model(copy):
                self._write_copy(copy)
            if self.source and is_adapter(self.source):
                _copy_generation_config(_base_folder(self.source, weights=False), copy)
        except (OSError, RunError) as error:
            raise InputError(f"its copy cannot be written ({error}). Set HF_ASSETS_CACHE") from None
        return copy

    def _copy(self) -> Path:
        return huggingface_hub.cached_assets_path(*_CACHE, self.key) / "model"

    def _write_copy(self, copy: Path) -> None:
        if (source := self.present_source) is None:
            what = "the weights" if self.step is None else f"step {self.step}"
            raise InputError(
                f"it no longer holds {what}, which the run began from, and the assets cache has "
                "no copy. Restore it"
            )
        logger.info(f"Writing {source} as a whole model, into {copy}.")
        shutil.rmtree(copy, ignore_errors=True)  # what a partial clearing of the cache left
        try:
            if is_adapter(source):
                self._merge_adapter(source, copy)
            else:
                self._export_checkpoint(source, copy)
            (copy / _CHECKSUM).write_text(digest_of_files(weight_files(copy)), encoding="ascii")
        except (OSError, RunError):
            if not is_whole_model(copy):  # otherwise another run has just written the same copy
                raise

    def _export_checkpoint(self, checkpoint: Path, copy: Path) -> None:
        from nemo_rl_moe.checkpoint.export import NoUntrainedParts, export

        dtype = self.dtype if self.dtype == "float32" or not self.is_recorded else None
        try:
            export(checkpoint, copy, dtype=dtype, text_only=not self.is_recorded)
        except NoUntrainedParts:
            logger.warning(
                f"the base model of {checkpoint} is not at hand, so this run's exports will lack "
                "any vision tower or multi-token-prediction layer that it had."
            )
            export(checkpoint, copy, dtype=dtype, text_only=True)

    def _merge_adapter(self, adapter: Path, copy: Path) -> None:
        if not importlib.util.find_spec("peft"):
            raise InputError("an adapter needs this package's [peft] extra")
        from nemo_rl_moe.checkpoint.adapter_import import import_adapter

        base = _base_folder(adapter, weights=True)
        if self.is_recorded:
            import_adapter(adapter, base, copy)
        else:
            migrations.merge_unrecorded_adapter(adapter, base, self.dtype, copy)

    def __str__(self) -> str:
        if self.source and is_adapter(self.source):
            return f"the adapter {self.source}"
        step = "a step" if self.step is None else f"step {self.step}"
        source = self.present_source
        return f"{step} in {source.parent}" if source else f"the cached copy of {step}"


def is_whole_model(folder: Path) -> bool:
    try:
        return all(path.is_file() for path in (folder / "config.json", *weight_files(folder)))
    except InputError:
        return False


def require_intact_copy(copy: Path, sha256: str | None) -> None:
    """Refuse a cached copy whose weights, with the checksum `sha256`, are not as first written."""
    if (copy / _CHECKSUM).is_file() and (copy / _CHECKSUM).read_text("latin-1") != sha256:
        raise InputError(f"The cached copy {copy} is damaged. Delete it to have it written again.")


def _key(source: Path, dtype: str, version: int) -> str:
    """Compute a copy's cache key from all that its weights depend on, but not the source's path."""
    try:
        parts = _parts_of_key(source, dtype, version)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read ({error.strerror})") from None
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _parts_of_key(source: Path, dtype: str, version: int) -> list[str]:
    if not is_adapter(source):
        parts = [digest(source / MANIFEST), dtype]
    elif version == migrations.UNRECORDED:
        base = _base_folder(source, weights=True)
        parts = migrations.unrecorded_adapter_key_parts(source, base, dtype)
    else:
        files = [source / name for name in _ADAPTER_WEIGHTS if (source / name).is_file()]
        if not files:
            raise InputError(
                f"{source} has no {_ADAPTER_WEIGHTS[0]}. Name a folder that holds the whole adapter"
            )
        base = _base_folder(source, weights=True)
        options = read_json_object(source / ADAPTER_CONFIG) | {"base_model_name_or_path": None}
        files += [base / "config.json", *weight_files(base)]
        parts = [json.dumps(options, sort_keys=True), digest_of_files(files)]
    return parts if version == migrations.UNRECORDED else [*parts, str(version)]


def _base_folder(adapter: Path, weights: bool) -> Path:
    config = read_json_object(adapter / ADAPTER_CONFIG)
    name = adapter_base(config)
    if is_hub_name(name) and config.get("revision") not in (None, "main"):
        raise InputError(
            f"it is an adapter of revision {config['revision']} of {name}. Download that revision, "
            f"and name its folder as base_model_name_or_path in {ADAPTER_CONFIG}"
        )
    try:
        base = fetch_folder(name, weights)
    except InputError as error:
        raise InputError(f"it is an adapter of {name}, and {error}") from None
    if checkpoint_in(base):
        raise InputError(
            f"it is an adapter of the checkpoint {name}, which PEFT cannot load. Start from the "
            "checkpoint that it was exported from, or export it again"
        )
    return base


def _copy_generation_config(base: Path, copy: Path) -> None:
    """Keep the copy's sampling defaults equal to the base's, which the key does not cover."""
    current, cached = base / "generation_config.json", copy / "generation_config.json"
    if current.is_file() and not (cached.is_file() and digest(cached) == digest(current)):
        shutil.copyfile(current, cached)


@contextlib.contextmanager
def tokenizer_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder with the current tokenizer of a model, a checkpoint or an adapter.

    An adapter without a vocabulary gets its base's tokenizer, with its own template and settings.
    """
    if checkpoint := checkpoint_in(folder):
        _require_unedited_tokenizer(checkpoint)
        yield checkpoint / TOKENIZER
    elif not is_adapter(folder) or has_vocabulary(folder):
        yield folder
    elif own := [folder / name for name in _TOKENIZER_SETTINGS if (folder / name).exists()]:
        files = {path.name: path for path in _base_folder(folder, weights=False).iterdir()}
        settings = folder / "tokenizer_config.json"
        if settings in own and read_json_object(settings).get("chat_template"):
            # Transformers would prefer the base's template file to the adapter's template.
            files = {name: path for name, path in files.items() if name not in _TEMPLATES}
        with tempfile.TemporaryDirectory() as combined:
            for name, path in (files | {path.name: path for path in own}).items():
                os.symlink(path.absolute(), Path(combined) / name)
            yield Path(combined)
    else:
        yield _base_folder(folder, weights=False)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def _require_unedited_tokenizer(checkpoint: Path) -> None:
    for name, sha256 in Manifest.read(checkpoint).files.items():
        path = checkpoint / name
        if name.startswith(f"{TOKENIZER}/") and not (path.is_file() and digest(path) == sha256):
            raise InputError(
                f"{path} does not match its checksum. Restore it, and state another template with "
                "policy.tokenizer.chat_template"
            )
