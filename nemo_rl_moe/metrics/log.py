"""A run's folder: `metrics.jsonl`, one object a step, and `recipe.yaml`."""

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.errors import RunError

FORMAT_VERSION = 1
METRICS, RECIPE, FAILURE = "metrics.jsonl", "recipe.yaml", "failure.txt"


def recipe_text(recipe: Mapping[str, Any]) -> str:
    header = f"# nemo-rl-moe resolved recipe, format version {FORMAT_VERSION}\n"
    return header + yaml.safe_dump(dict(recipe), sort_keys=False)


class RunLog:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / METRICS

    def begin(self, recipe: Mapping[str, Any], last: Mapping[str, Any]) -> Path | None:
        """Make the file end at the step whose metrics are `last`; empty, for a new run.

        Where that drops any line, the earlier files are first copied into `earlier-N/`, which is returned.
        """
        try:
            lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
            kept = [line for line in lines if _step_of(line) < last.get("step", 0)] + [_line(last)] * bool(last)
            copies = self._copy_aside() if set(lines) - set(kept) else None
            (draft := self.path.with_suffix(".new")).write_bytes(b"".join(kept))
            os.replace(draft, self.path)
            (self.folder / RECIPE).write_text(recipe_text(recipe), encoding="utf-8")
        except OSError as error:
            raise RunError(f"{self.folder} cannot be written: {error.strerror}.") from None
        return copies

    def _copy_aside(self) -> Path:
        copies = next(path for n in itertools.count(1) if not (path := self.folder / f"earlier-{n}").exists())
        copies.mkdir()
        for name in (METRICS, RECIPE):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, copies / name)
        return copies

    def write(self, metrics: Mapping[str, Any]) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(metrics))
        except OSError as error:
            raise RunError(f"{self.path} cannot be written: {error.strerror}.") from None

    def keep_failure(self, details: str) -> Path:
        with contextlib.suppress(OSError), (self.folder / FAILURE).open("a", encoding="utf-8") as file:
            file.write(f"{details}\n\n")
        return self.folder / FAILURE


def _line(metrics: Mapping[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so those are written as null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
    return json.dumps({**finite, "format_version": FORMAT_VERSION}).encode() + b"\n"


def _step_of(line: bytes) -> float:
    """A line that a crash cut short belongs to no step."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
