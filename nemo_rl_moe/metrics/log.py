"""A run's log folder: its metrics, samples and messages, the latest expert load, and the recipe."""

import contextlib
import itertools
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.redaction import scrub_document

FORMAT_VERSION = 1
METRICS, SAMPLES, LOAD = "metrics.jsonl", "samples.jsonl", "expert_load.json"
RECIPE, FAILURE, MESSAGES = "recipe.yaml", "failure.txt", "messages.jsonl"
_HEADER = "# nemo-rl-moe resolved recipe"


def recipe_text(recipe: Mapping[str, Any]) -> str:
    header = f"{_HEADER}, format version {FORMAT_VERSION}\n"
    return header + yaml.safe_dump(dict(recipe), sort_keys=False)


class _Messages(logging.Handler):
    """Appends the package's log to messages.jsonl. It holds messages back until it is opened."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.is_open = path, False
        self.step = 0  # the last that has been logged
        self.held: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "is_progress", False):  # metrics.jsonl has what those lines say
            self.add(record.levelname.lower(), record.getMessage())

    def add(self, level: str, message: str) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self.held.append({"time": time, "level": level, "message": message})
        if self.is_open:
            self.write()

    def write(self) -> None:
        """Write what is held. A full disk is left for the metrics' write to report."""
        held, self.held, self.is_open = self.held, [], True
        lines = [_line({"step": self.step, **scrub_document(each)}) for each in held]
        with contextlib.suppress(OSError), self.path.open("ab") as file:
            file.writelines(lines)


class RunLog:
    """Writes the files of a run's log folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / METRICS
        self.messages = _Messages(folder / MESSAGES)

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """Keep what the package logs during the block. Nothing is written before `begin`."""
        package = logging.getLogger("nemo_rl_moe")
        package.addHandler(self.messages)
        try:
            yield
        finally:
            package.removeHandler(self.messages)

    @contextlib.contextmanager
    def keeping_the_error(self) -> Iterator[None]:
        """Keep the error that ends the block, even before `begin`, unless it refuses the run."""
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, RunError | InputError)
            self.messages.add("error", str(error) if is_ours else repr(error))
            if not isinstance(error, InputError):
                self.messages.write()
            raise

    def begin(self, recipe: Mapping[str, Any], last: Mapping[str, Any]) -> Path | None:
        """Rewind the log to the step whose metrics are `last`, which is empty for a new run.

        If that would drop a line or overwrite a user's own recipe.yaml, the earlier files are first
        copied into `earlier-N/`, which is returned. A resumed run keeps all its messages.
        """
        try:
            lines, step = self._lines(METRICS), last.get("step", 0)
            kept = [line for line in lines if _step_of(line) < step]
            if last:
                kept.append(_line(last))
            samples = self._lines(SAMPLES)
            kept_samples = [line for line in samples if last and _step_of(line) <= step]
            is_the_users = any(
                not line.startswith(_HEADER.encode()) for line in self._lines(RECIPE)[:1]
            )
            said = self._lines(MESSAGES)
            kept_said = said if last or self.messages.is_open else []
            drops = set(lines) - set(kept) or len(kept_samples) < len(samples) or said != kept_said
            copies = self._copy_aside() if drops or is_the_users else None
            self._replace(METRICS, kept)
            self._replace(SAMPLES, kept_samples)
            self._replace(MESSAGES, [line for line in kept_said if line.endswith(b"\n")])
            self.messages.step = step
            self.messages.write()
            if not last:
                (self.folder / LOAD).unlink(missing_ok=True)
            (self.folder / RECIPE).write_text(recipe_text(recipe), encoding="utf-8")
        except OSError as error:
            raise RunError(f"{self.folder} cannot be written: {error.strerror}.") from None
        return copies

    def steps(self) -> list[dict[str, Any]]:
        """Read the metrics that `begin` has kept."""
        return list(map(json.loads, self._lines(METRICS)))

    def _lines(self, name: str) -> list[bytes]:
        path = self.folder / name
        return path.read_bytes().splitlines(keepends=True) if path.exists() else []

    def _replace(self, name: str, lines: Sequence[bytes]) -> None:
        temporary = self.folder / f"{name}.new"
        temporary.write_bytes(b"".join(lines))
        os.replace(temporary, self.folder / name)

    def _copy_aside(self) -> Path:
        candidates = (self.folder / f"earlier-{n}" for n in itertools.count(1))
        copies = next(path for path in candidates if not path.exists())
        copies.mkdir()
        for name in (METRICS, SAMPLES, MESSAGES, LOAD, RECIPE):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, copies / name)
        return copies

    def write(
        self,
        metrics: Mapping[str, Any],
        samples: Sequence[Mapping[str, Any]],
        load: Mapping[int, list[int]],
        again: bool = False,
    ) -> None:
        """Append a step's metrics and samples. With `again`, the metrics replace the last step's.

        `load` has the number of tokens that each expert got in the step, by layer.
        """
        try:
            if again:
                self._replace(METRICS, [*self._lines(METRICS)[:-1], _line(metrics)])
            for name, objects in ((METRICS, [] if again else [metrics]), (SAMPLES, samples)):
                with (self.folder / name).open("ab") as file:
                    file.writelines(map(_line, objects))
            self.messages.step = metrics["step"]
            if load:
                self._replace(LOAD, [_line({"step": metrics["step"], "layers": load})])
        except OSError as error:
            raise RunError(f"{self.folder} cannot be written: {error.strerror}.") from None

    def keep_failure(self, details: str) -> Path:
        with (
            contextlib.suppress(OSError),
            (self.folder / FAILURE).open("a", encoding="utf-8") as file,
        ):
            file.write(f"{details}\n\n")
        return self.folder / FAILURE


def _line(metrics: Mapping[str, Any]) -> bytes:
    """Encode one line of JSON, with null for NaN and infinity, which JSON lacks."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()
    }
    return json.dumps({**finite, "format_version": FORMAT_VERSION}).encode() + b"\n"


def _step_of(line: bytes) -> float:
    """The step of a line, or infinity for a line that a crash cut short."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
