"""Read a run's log folder, also while it is being written or after a crash."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.checkpoint import migrations
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.secrets import masked
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.metrics.curves import Curves, headline
from nemo_rl_moe.metrics.diagnosis import Diagnosis, RunFinding
from nemo_rl_moe.metrics.log import FORMAT_VERSION, LOAD, MESSAGES, METRICS, RECIPE, SAMPLES
from nemo_rl_moe.metrics.symptoms import STEPS_NEEDED

logger = logging.getLogger(__name__)

Series = tuple[list[int], list[float]]  # steps and values


@dataclass(frozen=True)
class Run:
    """The contents of one run's log folder."""

    folder: Path
    steps: list[dict[str, Any]]  # none, if the run failed before its first
    messages: list[dict[str, Any]]
    recipe: dict[str, Any]  # by dotted key

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def last_step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @property
    def headline(self) -> str:
        return headline(self.steps[0] if self.steps else {})

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        return list(_objects(self.folder / SAMPLES))

    @cached_property
    def load(self) -> dict[str, list[int]]:
        """The tokens on each expert, by layer, in the latest step."""
        for latest in _objects(self.folder / LOAD):
            return latest.get("layers", {})
        return migrations.expert_load_in_metrics(self.steps[-1]) if self.steps else {}

    @cached_property
    def curves(self) -> Curves:
        return Curves(self.steps)

    @cached_property
    def findings(self) -> list[RunFinding]:
        """What the metrics show, and then the error that ended the run, if one did."""
        findings = Diagnosis(self.steps).findings
        if self.messages and (last := self.messages[-1]).get("level") == "error":
            evidence = f"The run ended with an error: {last.get('message')}"
            advice = "Mend that, and run the same command again."
            findings.append(RunFinding("failed", self.last_step, evidence, advice))
        return findings

    @property
    def verdict(self) -> str:
        """One sentence on how many findings there are, and how much they could rest on."""
        count, steps = len(self.findings), len(self.steps)
        found = f"{count or 'no'} finding{'s' * (count > 1)} in {steps} step{'s' * (steps != 1)}."
        if count or steps >= STEPS_NEEDED:
            return found
        return f"{found} Most faults take {STEPS_NEEDED} steps to show."

    def series(self, key: str) -> Series:
        """Return the steps at which a metric is finite, and its values there."""
        curve = self.curves[key]
        kept = [index for index, value in enumerate(curve.values) if value != math.inf]
        return [curve.steps[index] for index in kept], [curve.values[index] for index in kept]

    def mean(self, key: str) -> float:
        """A metric's mean over the steps, or 0 where it was never logged."""
        values = self.series(key)[1]
        return sum(values) / max(len(values), 1)

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for step in self.steps for key in step))


def read_run(folder: Path) -> Run:
    folder = (folder.parent if folder.name == METRICS else folder).expanduser()
    messages, steps = list(_objects(folder / MESSAGES)), list[dict[str, Any]]()
    for metrics in _objects(folder / METRICS):
        while steps and steps[-1]["step"] >= metrics["step"]:  # joined logs of a resumed run
            steps.pop()
        steps.append(metrics)
    if not (steps or any(each.get("level") == "error" for each in messages[-1:])):
        if (folder / METRICS).is_file():
            raise InputError(f"{folder / METRICS} has no step yet.")
        below = ", ".join(str(path.parent) for path in sorted(folder.glob(f"*/{METRICS}")))
        hint = f", such as {below}" if below else ""
        raise InputError(f"{folder} has no {METRICS}. Name a run's logger.log_dir{hint}.")
    try:
        recipe = masked(dict(leaves(yaml.safe_load((folder / RECIPE).read_bytes()))))
    except (OSError, yaml.YAMLError, RecursionError):
        recipe = {}
    return Run(folder, steps, messages, recipe)


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of a JSON Lines file that are whole and have a step."""
    damaged = []
    for number, line in enumerate(_lines(path), 1):
        try:
            found = json.loads(line)
            is_newer = found.get("format_version", 1) > FORMAT_VERSION
            if not 0 <= found["step"] < 2**53:
                raise ValueError
            found["step"] = int(found["step"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            damaged += [number] if line.strip() else []
            continue
        if is_newer:
            raise InputError(
                f"{path}:{number} has format version {found['format_version']}. Upgrade "
                "nemo-rl-moe to read it."
            )
        yield found
    if damaged:
        others = f" In all, {len(damaged)} lines are." if len(damaged) > 1 else ""
        logger.warning(f"{path}:{damaged[0]} is not a whole step, and is left out.{others}")


def _lines(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().splitlines() if path.is_file() else []
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
