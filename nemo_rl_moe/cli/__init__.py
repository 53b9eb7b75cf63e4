"""The command line. Each command has a module, which imports heavy libraries only when it runs."""

import io
import sys
from typing import Annotated

import typer

from nemo_rl_moe import __version__
from nemo_rl_moe.cli import (
    check,
    data,
    diagnose,
    diff,
    evaluate,
    explain,
    export,
    fetch,
    launch,
    plan,
    recipes,
    rehearse,
    report,
    serve,
    sft,
    train,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    recipes.recipes,
    train.train,
    sft.sft,
    check.check,
    explain.explain,
    diff.diff,
    plan.plan,
    rehearse.rehearse,
    data.data,
    fetch.fetch,
    launch.launch,
    evaluate.evaluate,
    serve.serve,
    diagnose.diagnose,
    report.report,
    export.export,
):
    app.command("eval" if command is evaluate.evaluate else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nemo-rl-moe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """GRPO and DAPO for Mixture-of-Experts models. Exit status: 0 done, 1 the run failed, 2 the
    input was refused.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Write line by line, for a log file. A locale that cannot show a model's text must not
        # end the run.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    app(prog_name="nemo-rl-moe")
