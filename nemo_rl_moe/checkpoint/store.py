"""Write, find and prune a run's checkpoints. Each appears atomically, by a rename."""

import contextlib
import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl_moe.checkpoint.checksums import digest, first_damage
from nemo_rl_moe.checkpoint.manifest import (
    HUB_COMMITS,
    MANIFEST,
    RECIPE,
    WARM_START,
    Checkpoint,
    Damaged,
    Manifest,
    Verify,
)
from nemo_rl_moe.errors import InputError

logger = logging.getLogger(__name__)

_UNFINISHED = ".unfinished"  # the suffix of a checkpoint that is being written, which is never read
_PRUNED_MANIFEST = "manifest.pruned"  # the manifest's name while its files are deleted


class CheckpointStore:
    """A folder of `step_N` checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: set[Path] = set()

    def steps(self) -> dict[int, Path]:
        """Return the checkpoints' folders by step, oldest first."""
        found = (
            path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)
        )
        return dict(sorted((int(path.name[5:]), path) for path in found if not _was_pruned(path)))

    def latest(self, verify: Verify = first_damage) -> Checkpoint | None:
        """Open the newest intact checkpoint. Damaged ones are reported and left in place."""
        for path in reversed(steps := list(self.steps().values())):
            try:
                return Checkpoint.verified(path, verify)
            except Damaged as error:
                self.damaged.add(path)
                logger.warning(
                    f"the checkpoint {path.name} is damaged, and is kept but not used: {error}."
                )
        if steps:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. "
                "Restore one, or name another folder."
            )
        return None

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yield an empty folder, which becomes the step's checkpoint unless the block raises."""
        final, draft = self.folder / f"step_{step}", self.folder / f"step_{step}{_UNFINISHED}"
        for stale in self.folder.glob(f"step_*{_UNFINISHED}"):
            if re.fullmatch(r"step_[0-9]+", stale.stem):
                shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                flush(path)
            if final.exists():
                # Move aside a damaged checkpoint of this step, or a user's files in a pruned one.
                why = "earlier" if _was_pruned(final) else "damaged"
                names = (final.with_suffix(f".{why}-{n}") for n in itertools.count(1))
                final.rename(next(name for name in names if not name.exists()))
            draft.rename(final)
            self.damaged.discard(final)
            flush(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def prune(
        self,
        keep: int,
        metric: str | None,
        higher_is_better: bool,
        is_ours: Callable[[Checkpoint], bool],
    ) -> None:
        """Delete all but the `keep` best checkpoints by `metric` (or the newest), and the latest.

        Only those that `is_ours` accepts are considered. One without a value ranks last, and ties
        go to the newer. If none has a value, all stay.
        """
        ranks: dict[Path, tuple[float, int]] = {}
        for step, path in self.steps().items():
            # A checkpoint that cannot be read is never deleted.
            with contextlib.suppress(InputError, OSError):
                if path not in self.damaged and not path.is_symlink():
                    checkpoint = Checkpoint(path, Manifest.read(path))
                    value: Any = checkpoint.manifest.metrics.get(metric or "")
                    known = isinstance(value, int | float) and not math.isnan(value)
                    score = -math.inf
                    if known:
                        score = value if higher_is_better else -value
                    if is_ours(checkpoint):
                        ranks[path] = (score, step)
        if metric and all(score == -math.inf for score, _ in ranks.values()):
            keep = len(ranks)
        for path in sorted(ranks, key=ranks.__getitem__, reverse=True)[keep:]:
            if path != list(ranks)[-1]:
                (path / MANIFEST).rename(path / _PRUNED_MANIFEST)
        # Also finishes what a crash interrupted.
        for pruned in self.folder.glob(f"step_*/{_PRUNED_MANIFEST}"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                _delete_listed_files(pruned)


def _delete_listed_files(manifest: Path) -> None:
    """Delete the files that a manifest lists. Any other file is the user's, and stays."""
    folder = manifest.parent.resolve()
    listed = [folder / name for name in json.loads(manifest.read_bytes())["checkpoint"]["files"]]
    listed = [path for path in listed if path.parent.resolve().is_relative_to(folder)]
    for path in (*listed, manifest):
        path.unlink(missing_ok=True)
    for parent in sorted(
        {parent for path in listed for parent in path.parents if parent.is_relative_to(folder)}
    )[::-1]:
        with contextlib.suppress(OSError):  # it is not empty
            parent.rmdir()


def _was_pruned(folder: Path) -> bool:
    """Whether a `step_N` folder is being deleted, or holds only what a user put there."""
    names = {path.name for path in folder.glob("*")}
    ours = names & {MANIFEST, RECIPE} or any(
        re.fullmatch(r"rank_[0-9]+\.safetensors", name) for name in names
    )
    return _PRUNED_MANIFEST in names or bool(names and not ours)


def save_tensors(
    tensors: dict[str, Any], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file with the umask's permissions. The library would make it private."""
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def newest_unverified(source: Path) -> Checkpoint | None:
    """Find the newest checkpoint at `source`, without verifying its weights.

    Only the manifest and the warm-start and hub-commit records are verified. Hashing the other
    files needs the ranks.
    """
    source = source.expanduser().absolute()
    for folder in (source, *reversed(CheckpointStore(source).steps().values())):
        with contextlib.suppress(InputError, OSError):
            manifest = Manifest.read(folder)
            records = manifest.files.keys() & {WARM_START, HUB_COMMITS}
            if all(manifest.files[name] == digest(folder / name) for name in records):
                return Checkpoint(folder, manifest)
    return None


def open_checkpoint(source: Path, verify: Verify = first_damage) -> Checkpoint:
    """Open and verify a `step_N` folder, or the latest one in a folder of checkpoints."""
    source = source.expanduser().absolute()
    if (source / MANIFEST).exists():
        if (source.parent / MANIFEST).exists() and not (source / RECIPE).exists():
            raise InputError(
                f"{source} holds only the {source.name} of a checkpoint, which serves to resume "
                f"the run. For the policy, name {source.parent}."
            )
        return Checkpoint.verified(source, verify)
    store = CheckpointStore(source)
    checkpoint = store.latest(verify)
    if checkpoint is None:
        raise InputError(f"{source} is neither a checkpoint nor a folder of step_N checkpoints.")
    if store.damaged:
        raise InputError(
            f"The latest checkpoint in {source} is damaged. To use an earlier one, name "
            f"{checkpoint.folder}."
        )
    return checkpoint
