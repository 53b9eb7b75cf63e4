"""The `diagnose` command, which says what went wrong in a run."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl_moe.cli.common import AsJson, print_json, reporting
from nemo_rl_moe.errors import inert

Folder = Annotated[str, typer.Argument(metavar="LOG_DIR", help="A run's logger.log_dir.")]


def diagnose(folder: Folder, as_json: AsJson = False) -> None:
    """Say what went wrong in a run, from which step, on what evidence, and what to try."""
    from nemo_rl_moe.metrics.terminal import terminal

    with reporting(as_json), terminal(stderr=True):
        _diagnose_run(Path(folder), as_json)


def _diagnose_run(folder: Path, as_json: bool) -> None:
    from nemo_rl_moe.report.runs import read_run

    run = read_run(folder)
    if as_json:
        listed = [{"kind": f.kind, "step": f.step, "message": f.message} for f in run.findings]
        print_json({"findings": listed})
        return
    print(inert(f"{run.name}: {run.verdict}"))
    for finding in run.findings:
        print(f"\n{finding.kind}, from step {finding.step}")
        for line in inert(f"{finding.observed}\n{finding.advice}").splitlines():
            print(textwrap.indent(textwrap.fill(line.strip(), 98, break_long_words=False), "  "))
