"""The `diagnose` command, which says what went wrong in a run, or why an engine disagrees."""

import dataclasses
import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from nemo_rl_moe.cli.common import AsJson, Overrides, print_json, reporting
from nemo_rl_moe.cli.evaluate import CheckpointFolder
from nemo_rl_moe.config.loading import LoadedRecipe, read_recipe
from nemo_rl_moe.errors import InputError, inert

Subject = Annotated[
    str,
    typer.Argument(
        metavar="LOG_DIR|RECIPE", help="A run's logger.log_dir, or with --mismatch a recipe."
    ),
]
Mismatch = Annotated[
    bool,
    typer.Option(
        "--mismatch", help="Sample a small batch, and find why the engine and the trainer disagree."
    ),
]


def diagnose(
    subject: Subject,
    overrides: Overrides = None,
    mismatch: Mismatch = False,
    checkpoint: CheckpointFolder = None,
    as_json: AsJson = False,
) -> None:
    """Say what went wrong in a run, from which step, on what evidence, and what to try."""
    from nemo_rl_moe.metrics.terminal import terminal

    with reporting(as_json), terminal(stderr=True):
        if mismatch:
            _diagnose_mismatch(read_recipe(subject, overrides or ()), checkpoint, as_json)
        elif overrides or checkpoint:
            raise InputError("Overrides and --checkpoint go with a recipe and --mismatch.")
        else:
            _diagnose_run(Path(subject), as_json)


def _diagnose_mismatch(recipe: LoadedRecipe, checkpoint: Path | None, as_json: bool) -> None:
    from nemo_rl_moe.trainer.mismatch.experiment import diagnose_mismatch

    found = diagnose_mismatch(recipe, checkpoint)
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    print(
        f"Log-probabilities differ by {found.total:.2g} on average, over {found.tokens:,} tokens."
    )
    print(f"\n  {'cause':14}{'change':>9}{'share':>7}")
    for cause, change in found.causes.items():
        print(f"  {cause:14}{change:9.2g}{change / (sum(found.causes.values()) or 1):7.0%}")
    if not found.shows_layers:
        print("\nThe engine cannot show its layers. vLLM can with vllm_cfg.enforce_eager=true.")
    elif found.first_layer is None:
        print("\nNo layer differs by more than rounding.")
    else:
        print(f"\nThe first layer that differs by more than rounding is layer {found.first_layer}.")
    if not found.shows_routes:
        print("The engine cannot record its routes here, so flipped routes count as kernels.")
    if (share := found.indexer_disagreement) is not None:
        print(f"The two sides' indexers differ in {share:.2%} of the keys that they choose.")
    cause, change = next(iter(found.causes.items()))
    largest = f"The largest cause is {cause}. " if change else ""
    print(textwrap.fill(largest + found.advice, 100))
    if found.override:
        print(inert(f"Against it, set {shlex.quote(found.override)}"))


def _diagnose_run(folder: Path, as_json: bool) -> None:
    from nemo_rl_moe.report.runs import read_run

    run = read_run(folder)
    if run.steps and not any(key.startswith(("train/", "validation")) for key in run.keys):
        raise InputError(
            f"{run.name} has no train/ or validation/ metric, so there is nothing to diagnose. "
            "Name the logger.log_dir of a run of nemo-rl-moe."
        )
    if as_json:
        listed = [{"kind": f.kind, "step": f.step, "message": f.message} for f in run.findings]
        print_json({"findings": listed})
        return
    print(inert(f"{run.name}: {run.verdict}"))
    for finding in run.findings:
        print(f"\n{finding.kind}, from step {finding.step}")
        for line in inert(f"{finding.observed}\n{finding.advice}").splitlines():
            print(textwrap.indent(textwrap.fill(line.strip(), 98, break_long_words=False), "  "))
