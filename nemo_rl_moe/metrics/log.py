"""A run's folder: `metrics.jsonl`, one object a step, and `recipe.yaml`."""

import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.errors import InputError, RunError

FORMAT_VERSION = 1
METRICS, RECIPE, FAILURE = "metrics.jsonl", "recipe.yaml", "failure.txt"


class RunLog:
    """An earlier run's files in the folder are moved into `earlier-N/`, never overwritten."""

    def __init__(self, folder: Path, recipe: Mapping[str, Any]) -> None:
        self.folder, self.path = folder, folder / METRICS
        self.moved_to: Path | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                self.moved_to = next(p for n in itertools.count(1) if not (p := folder / f"earlier-{n}").exists())
                self.moved_to.mkdir()
                for name in (METRICS, RECIPE, FAILURE):
                    if (folder / name).exists():
                        (folder / name).rename(self.moved_to / name)
            header = f"# nemo-rl-moe resolved recipe, format version {FORMAT_VERSION}\n"
            (folder / RECIPE).write_text(header + yaml.safe_dump(dict(recipe), sort_keys=False), encoding="utf-8")
            self.path.touch()
        except OSError as error:
            raise InputError(
                f"logger.log_dir = {folder} cannot be written: {error.strerror}. Name another folder."
            ) from None

    def write(self, metrics: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({**finite, "format_version": FORMAT_VERSION}) + "\n")
        except OSError as error:
            raise RunError(f"{self.path} cannot be written: {error.strerror}.") from None
