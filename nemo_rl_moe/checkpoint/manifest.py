"""A checkpoint's table of contents. Everything in a checkpoint is JSON, YAML or safetensors: nothing is unpickled."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.checkpoint.checksums import BLOCKS, Block, Blocks, first_damage, located, read_blocks
from nemo_rl_moe.errors import InputError

FORMAT_VERSION = 1
MANIFEST, RECIPE, TOKENIZER = "manifest.json", "recipe.yaml", "tokenizer"
Verify = Callable[[list[Block]], str | None]  # as `first_damage`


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
    def verified(cls, folder: Path, verify: Verify = first_damage) -> "Checkpoint":
        """Raises Damaged, naming the first file that differs from its checksum. `verify` may hash them elsewhere."""
        checkpoint, by_file = cls(folder, Manifest.read(folder)), {}
        if BLOCKS in checkpoint.manifest.files:
            _refuse(first_damage(list(checkpoint._blocks(BLOCKS))))
            by_file = read_blocks(folder)
        names = [name for name in checkpoint.manifest.files if name != BLOCKS]
        _refuse(verify([block for name in names for block in checkpoint._blocks(name, by_file.get(name))]))
        return checkpoint

    def _blocks(self, name: str, listed: Blocks | None = None) -> Iterator[Block]:
        """A file that has no list of blocks is one block."""
        path = self.folder / name
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise Damaged(f"{path} lies outside the checkpoint")
        try:
            size = path.stat().st_size
        except OSError as error:
            raise Damaged(f"{path} cannot be read ({error.strerror})") from None
        if listed and size != sum(each for each, _ in listed):
            raise Damaged(f"{path} does not match its checksum")
        return located(path, listed or [(size, self.manifest.files[name])])

    @property
    def tensor_files(self) -> list[Path]:
        return [self.folder / name for name in self.manifest.files if name.endswith(".safetensors")]


def _refuse(damage: str | None) -> None:
    if damage:
        raise Damaged(damage)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
