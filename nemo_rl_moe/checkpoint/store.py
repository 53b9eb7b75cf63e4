"""A run's folder of checkpoints. `step_N` appears by one rename, after every byte in it is on disk."""

import contextlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl_moe.checkpoint.checksums import first_damage
from nemo_rl_moe.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, Manifest, Verify
from nemo_rl_moe.errors import InputError

_UNFINISHED = ".unfinished"  # being written or being deleted: never read


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: set[Path] = set()

    def steps(self) -> dict[int, Path]:
        """Oldest first."""
        found = (path for path in self.folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name))
        return dict(sorted((int(path.name[5:]), path) for path in found))

    def latest(self, say: Callable[[str], None], verify: Verify = first_damage) -> Checkpoint | None:
        """The newest whole one. Damaged ones are named, and stay."""
        for path in reversed(steps := list(self.steps().values())):
            try:
                return Checkpoint.verified(path, verify)
            except Damaged as error:
                self.damaged.add(path)
                say(f"warning: the checkpoint {path.name} is damaged, and is kept but not used: {error}.")
        if steps:
            raise InputError(f"Every checkpoint in {self.folder} is damaged. Restore one, or name another folder.")
        return None

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields an empty folder, which becomes the step's checkpoint where the block ends well."""
        final, draft = self.folder / f"step_{step}", self.folder / f"step_{step}{_UNFINISHED}"
        for stale in self.folder.glob(f"step_*{_UNFINISHED}"):
            shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                flush(path)
            if final.exists():  # a damaged one, which this run has caught up with
                final.rename(
                    next(p for n in itertools.count(1) if not (p := final.with_suffix(f".damaged-{n}")).exists())
                )
            draft.rename(final)
            self.damaged.discard(final)
            flush(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def prune(self, keep: int, metric: str, higher_is_better: bool) -> None:
        """Keep the best by `metric`, and always the latest. Without a value one ranks last; ties go to the newer."""
        ranks: dict[Path, tuple[float, int]] = {}
        for step, path in self.steps().items():
            with contextlib.suppress(InputError):  # what cannot be read is not ours to delete
                if path not in self.damaged:
                    value: Any = Manifest.read(path).metrics.get(metric)
                    known = isinstance(value, int | float) and not math.isnan(value)
                    ranks[path] = (value if higher_is_better else -value) if known else -math.inf, step
        for path in sorted(ranks, key=ranks.__getitem__, reverse=True)[keep:]:
            if path != list(ranks)[-1]:
                shutil.rmtree(path.rename(path.with_suffix(_UNFINISHED)), ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_checkpoint(source: Path, say: Callable[[str], None], verify: Verify = first_damage) -> Checkpoint:
    """`source` is a `step_N` folder, or the folder that holds them for the latest."""
    source = source.expanduser().absolute()
    if (source / MANIFEST).exists():
        return Checkpoint.verified(source, verify)
    checkpoint = CheckpointStore(source).latest(say, verify)
    if checkpoint is None:
        raise InputError(f"{source} is neither a checkpoint nor a folder of step_N checkpoints.")
    return checkpoint
