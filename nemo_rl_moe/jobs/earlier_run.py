"""Whether a job starts afresh or goes on from a checkpoint, and whether that is the same run."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.checkpoint.manifest import saved_recipe
from nemo_rl_moe.checkpoint.store import CheckpointStore
from nemo_rl_moe.config.algorithms import ALGORITHMS
from nemo_rl_moe.config.catalog import SHIPPED
from nemo_rl_moe.config.keys import leaves, with_defaults
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.secrets import masked
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, InputError
from nemo_rl_moe.jobs.job import ClusterJob

# These say how long a run lasts, where it runs, and what it records, but not what it learns.
_EXTENDS_A_RUN = re.compile(
    rf"({'|'.join(each.section for each in ALGORITHMS)})"
    r"\.(max_num_(steps|epochs)|max_val_samples|stop_at_\w+|val_\w+)"
    r"|(checkpointing|cluster|logger)(\..*)?"
)
_INTERPOLATION = re.compile(r"\$\{([\w.]+)\}")
_MOST_SHOWN = 5


def start_of(
    job: ClusterJob, folder: Path, is_visible: bool, changes_are_meant: bool
) -> Iterator[Finding]:
    """Say how a job that saves in `folder` starts. Refuses another experiment's folder.

    `is_visible` says whether this machine has that folder's file system.
    """
    recipe, key = job.resolved.recipe, job.checkpoint_key
    if not (latest := _latest(folder)):
        start = "It starts afresh" if is_visible else "It resumes from any there, unchecked"
        yield Finding("note", key, f"the job saves checkpoints in {folder}. {start}.")
        if _inherits_its_folder(recipe, key):
            message = (
                f"this job changes the recipe and inherits its {key}, so it and any other job "
                f"there would resume from each other's checkpoints. Give it its own {key}."
            )
            yield Finding("warning", key, message)
        return
    step, saved = latest
    if (changes := list(_changes(saved, recipe))) and not changes_are_meant:
        keys = " and ".join(job.outputs)
        more = [f"and {len(changes) - _MOST_SHOWN} more"] if changes[_MOST_SHOWN:] else []
        raise InputError(
            f"{folder} holds step {step} of another experiment, which this job would continue: "
            f"{'; '.join(changes[:_MOST_SHOWN] + more)}.\n  To start afresh, name another {keys}. "
            "To go on from that step with these changes, add --resume-changed."
        )
    yield Finding(
        "note", key, f"the job saves checkpoints in {folder}. It resumes from step {step}."
    )


def _latest(folder: Path) -> tuple[int, dict[str, Any]] | None:
    """The newest step whose recipe can be read. The run itself verifies the rest."""
    for step, path in reversed(CheckpointStore(folder).steps().items()):
        try:
            return step, saved_recipe(path)
        except (OSError, yaml.YAMLError):
            continue
    return None


def _changes(saved: dict[str, Any], recipe: LoadedRecipe) -> Iterator[str]:
    defaults = dict(leaves(with_defaults({})))
    then, now = defaults | saved, defaults | masked(dict(leaves(recipe.shown)))
    for key in then | now:
        if then.get(key) != now.get(key) and not _only_extends(recipe, key):
            yield f"{key} was {show(then.get(key))} and is {show(now.get(key))}"


def _only_extends(recipe: LoadedRecipe, key: str) -> bool:
    """Whether a key, or the key that it interpolates, may change within the same experiment."""
    statement = recipe.statement(key)
    follows = _INTERPOLATION.fullmatch(str(statement.value)) if statement else None
    return any(map(_EXTENDS_A_RUN.fullmatch, [key, follows[1] if follows else ""]))


def _inherits_its_folder(recipe: LoadedRecipe, folder_key: str) -> bool:
    """Whether the user changes the experiment, and leaves the folder as it was shipped."""
    users = {
        key
        for key, (*_, last) in recipe.statements.items()
        if not (last.file and last.file.is_relative_to(SHIPPED))
    }
    sections = {key.rpartition(".")[0] for key in recipe.statements}
    changes = (key for key in users - sections - {"defaults"} if not _only_extends(recipe, key))
    return folder_key not in users and any(changes)
