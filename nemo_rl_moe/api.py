"""Train and evaluate from Python.

All raise `InputError` where the commands exit 2, and `RunError` for 1.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.metrics.terminal import terminal
from nemo_rl_moe.redaction import for_one_run
from nemo_rl_moe.trainer import evaluation
from nemo_rl_moe.trainer.callbacks import Callback, Step
from nemo_rl_moe.trainer.evaluation import Evaluation
from nemo_rl_moe.trainer.launch import launch

__all__ = ["Evaluation", "InputError", "RunError", "Step", "evaluate", "sft", "train"]


@for_one_run()
def train(
    recipe: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[dict[str, Any]]:
    """Run `nemo-rl-moe train`, and return the `metrics.jsonl` entry of each step that it ran.

    Each of `callbacks` is given a `Step` after each step.
    """
    return launch(read_recipe(recipe, overrides), quiet=quiet, callbacks=callbacks)


@for_one_run()
def sft(
    recipe: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> list[dict[str, Any]]:
    """Run `nemo-rl-moe sft`. The arguments and the result are the same as for `train`."""
    return launch(
        read_recipe(recipe, overrides).for_command("sft"), quiet=quiet, callbacks=callbacks
    )


@for_one_run()
def evaluate(
    recipe: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Evaluation:
    """Score a model on the validation data, as `nemo-rl-moe eval` does.

    `checkpoint` is a `step_N` folder, or the folder that holds them for the latest.
    `against` is another such folder, or "base", and gives the result its `comparison`.
    """
    folder = None if checkpoint is None else Path(checkpoint)
    with terminal(quiet):
        return evaluation.evaluate(
            read_recipe(recipe, overrides),
            folder,
            out=None if out is None else Path(out),
            against=against,
        )
