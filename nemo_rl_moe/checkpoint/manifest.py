"""A checkpoint's manifest, and how a checkpoint is opened and verified against it.

Everything in a checkpoint is JSON, YAML or safetensors: nothing is unpickled.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.checkpoint import migrations
from nemo_rl_moe.checkpoint.checksums import (
    BLOCKS,
    Block,
    Blocks,
    blocks_of,
    first_damage,
    read_blocks,
)
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.secrets import masked
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.derived import MANIFEST

FORMAT_VERSION = 2
RECIPE, TOKENIZER, HELD_OUT = "recipe.yaml", "tokenizer", "held_out.json"
WARM_START = "warm_start.json"  # the checkpoint or adapter that the run began from
HUB_COMMITS = "hub_commits.json"  # see checkpoint.hub_commits
MERGED_ADAPTER = "merged_adapter.json"  # see checkpoint.rounding
Verify = Callable[[list[Block]], str | None]  # the signature of `first_damage`


class Damaged(InputError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json: training progress, the model, and each file's checksum."""

    step: int  # with the recipe's seed, this also fixes the sampling RNG state
    position: dict[str, Any]  # in the training prompts
    metrics: dict[str, Any]  # of that step
    schedule_steps: int  # optimizer steps
    updates: int  # optimizer steps that were not skipped
    optimizer: str | None  # the optimizer whose state is stored, if any
    model_name: str
    model_folder: str | None
    model_config: dict[str, Any]  # config.json, with the recipe's overrides
    # A fingerprint of the base weights, from a sample of their values, or the seed of random ones.
    base: str
    backend: dict[str, Any]
    peft: dict[str, Any] | None
    stop_tokens: list[int]
    files: dict[str, str]  # SHA-256 by relative path
    # Added in format version 2. The defaults describe a checkpoint of version 1.
    schedule_tick: str = "optimizer_step"
    base_sha256: str | None = None  # a checksum of every byte of the base weights
    generation_config: dict[str, Any] | None = None  # the base model's
    # The `name` and `sha256` of each input: the data, the rewards and the tokenizer.
    inputs: dict[str, dict[str, str]] | None = None

    @property
    def fields(self) -> BackendFields:
        """The Megatron field values in `backend`, as typed attributes."""
        return BackendFields.of(self.backend)

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps(dataclasses.asdict(self)))  # as a reader will see it
        document = {
            "format_version": FORMAT_VERSION,
            "sha256": _digest(content),
            "checkpoint": content,
        }
        (folder / MANIFEST).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format version {version}, from a newer nemo-rl-moe. "
                    "Upgrade to open it."
                )
            if document["sha256"] != _digest(document["checkpoint"]):
                raise Damaged(f"{folder / MANIFEST} does not match its checksum")
            content = document["checkpoint"]
            if version == 1:
                content["model_config"] = migrations.model_config_of_version_1(
                    content["model_config"]
                )
            return cls(**content)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"{folder / MANIFEST} cannot be read ({type(error).__name__})") from None


@dataclass(frozen=True)
class Checkpoint:
    """A `step_N` folder with its manifest."""

    folder: Path
    manifest: Manifest

    @classmethod
    def verified(cls, folder: Path, verify: Verify = first_damage) -> "Checkpoint":
        """Open a checkpoint, or raise Damaged for the first file that differs from its checksum.

        `verify` may hash the files in other processes.
        """
        checkpoint, by_file = cls(folder, Manifest.read(folder)), {}
        if BLOCKS in checkpoint.manifest.files:
            _refuse(first_damage(list(checkpoint._blocks(BLOCKS))))
            by_file = read_blocks(folder)
        names = [name for name in checkpoint.manifest.files if name != BLOCKS]
        _refuse(
            verify(
                [block for name in names for block in checkpoint._blocks(name, by_file.get(name))]
            )
        )
        return checkpoint

    def _blocks(self, name: str, listed: Blocks | None = None) -> Iterator[Block]:
        """Return a file's blocks to verify: those `listed`, or else the whole file as one."""
        path = self.folder / name
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise Damaged(f"{path} lies outside the checkpoint")
        try:
            size = path.stat().st_size
        except OSError as error:
            raise Damaged(f"{path} cannot be read ({error.strerror})") from None
        if listed and size != sum(each for each, _ in listed):
            raise Damaged(f"{path} does not match its checksum")
        return blocks_of(path, listed or [(size, self.manifest.files[name])])

    @property
    def recipe(self) -> dict[str, Any]:
        return saved_recipe(self.folder)

    def of_role(self, name: str) -> "Checkpoint | None":
        """The subfolder that holds a role which trains. Its files are verified with the others."""
        if f"{name}/{MANIFEST}" not in self.manifest.files:
            return None
        return Checkpoint(self.folder / name, Manifest.read(self.folder / name))

    @property
    def tensor_files(self) -> list[Path]:
        return [self.folder / name for name in self.manifest.files if name.startswith("rank_")]


def saved_recipe(folder: Path) -> dict[str, Any]:
    """Read the recipe saved in a checkpoint's folder, by dotted key, with credentials masked."""
    return masked(dict(leaves(yaml.safe_load((folder / RECIPE).read_bytes()))))


def _refuse(damage: str | None) -> None:
    if damage:
        raise Damaged(damage)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
