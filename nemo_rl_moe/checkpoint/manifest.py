"""A checkpoint's table of contents. Everything in a checkpoint is JSON, YAML or safetensors: nothing is unpickled."""

import dataclasses
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.errors import InputError

FORMAT_VERSION = 1
MANIFEST, RECIPE, TOKENIZER = "manifest.json", "recipe.yaml", "tokenizer"


class Damaged(InputError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Manifest:
    step: int  # with the recipe's seed, also the state of sampling
    position: dict[str, int]  # in the training prompts
    metrics: dict[str, Any]  # of that step
    schedule_steps: int
    updates: int  # optimizer steps that were not skipped
    optimizer: str | None  # whose state is stored
    model_name: str
    model_folder: str | None
    model_config: dict[str, Any]  # config.json, with the recipe's overrides
    base: str  # the fingerprint of the weights that training started from
    backend: dict[str, Any]
    peft: dict[str, Any] | None
    stop_tokens: list[int]
    files: dict[str, str]  # SHA-256 by relative path

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps(dataclasses.asdict(self)))  # as a reader will see it
        document = {"format_version": FORMAT_VERSION, "sha256": _digest(content), "checkpoint": content}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format version {version}, from a newer nemo-rl-moe. Upgrade to open it."
                )
            if document["sha256"] != _digest(document["checkpoint"]):
                raise Damaged(f"{folder / MANIFEST} does not match its checksum")
            return cls(**document["checkpoint"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{folder / MANIFEST} cannot be read ({type(error).__name__})") from None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def verified(cls, folder: Path) -> "Checkpoint":
        """Raises Damaged, naming the first file that differs from its checksum."""
        manifest = Manifest.read(folder)

        def verify(name: str) -> None:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise Damaged(f"{folder / name} lies outside the checkpoint")
            try:
                found = file_digest(folder / name)
            except OSError as error:
                raise Damaged(f"{folder / name} cannot be read ({error.strerror})") from None
            if found != manifest.files[name]:
                raise Damaged(f"{folder / name} does not match its checksum")

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(verify, manifest.files))
        return cls(folder, manifest)

    @property
    def tensor_files(self) -> list[Path]:
        return [self.folder / name for name in self.manifest.files if name.endswith(".safetensors")]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
