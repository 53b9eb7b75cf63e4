"""Follow a run step by step, and keep one finding for each way in which it has failed.

A run and the `diagnose` command feed it the same metrics, so they come to the same findings.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.metrics.curves import Curves
from nemo_rl_moe.metrics.symptoms import RULES


@dataclass
class RunFinding:
    """What went wrong in a run, from which step, on what evidence, and what to try."""

    kind: str
    step: int
    evidence: str  # as it stood when the finding arose
    advice: str
    last_seen: int | None = None  # the last step that had the symptom, if the latest does not

    @property
    def observed(self) -> str:
        passed = "" if self.last_seen is None else f" It was last seen at step {self.last_seen}."
        return self.evidence + passed

    @property
    def message(self) -> str:
        return f"{self.observed} {self.advice}"

    def __str__(self) -> str:
        return f"{self.kind} from step {self.step}: {self.message}"


class Diagnosis:
    def __init__(self, steps: Iterable[Mapping[str, Any]] = ()) -> None:
        """`steps` are the metrics of the steps that the run has already taken."""
        self.curves = Curves()
        self.by_kind: dict[str, RunFinding] = {}
        self.step = 0
        for metrics in steps:
            self.add(metrics)

    def add(self, metrics: Mapping[str, Any]) -> list[RunFinding]:
        """Take a step's metrics, and return the findings that arise with them."""
        self.curves.add(metrics)
        new = []
        for rule in RULES:
            kind, symptom = rule.__name__, rule(self.curves)
            if known := self.by_kind.get(kind):
                known.last_seen = None if symptom else known.last_seen or self.step
            elif symptom:
                self.by_kind[kind] = RunFinding(kind, *symptom)
                new.append(self.by_kind[kind])
        self.step = metrics["step"]
        return new

    @property
    def findings(self) -> list[RunFinding]:
        """The findings in the order in which they began, so that a cause precedes its effects."""
        found = (self.by_kind.get(rule.__name__) for rule in RULES)
        return sorted(filter(None, found), key=lambda finding: finding.step)
