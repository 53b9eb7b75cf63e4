"""Tell a run's own checkpoint from that of another task which used the same folder."""

import os
from typing import Any, NamedTuple

import yaml

from nemo_rl_moe.checkpoint.manifest import RECIPE, Checkpoint
from nemo_rl_moe.config.datasets import DATASETS, OWN_DATA
from nemo_rl_moe.config.inactive import algorithm_of
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.secrets import masked
from nemo_rl_moe.data.inputs import Inputs
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.trainer.prepare import Prepared

_KEY = "checkpointing.allow_other_task"


class _Source(NamedTuple):
    """A training source, by what a recipe calls it and by the checksum of its rows."""

    name: str
    subset: str | None
    split: str
    sha256: str | None

    def is_same(self, other: "_Source") -> bool:
        """Whether two sources have the same rows, or the same name, subset and split."""
        if self.sha256 and self.sha256 == other.sha256:
            return True
        is_same_name = _as_path(self.name) == _as_path(other.name)
        return is_same_name and (self.subset, self.split) == (other.subset, other.split)

    def __str__(self) -> str:
        parts = [part for part in (self.subset, self.split) if part not in (None, "train")]
        return " ".join([self.name, *(f"({part})" for part in parts)])


def require_same_task(checkpoint: Checkpoint, run: Prepared) -> None:
    """Refuse to resume from another algorithm's checkpoint, or from one of other training data."""
    if run.resolved.get(_KEY):
        return
    saved = masked(yaml.safe_load((checkpoint.folder / RECIPE).read_bytes()))
    if (earlier := algorithm_of(saved)).section != run.algorithm.section:
        then, now = earlier.section, run.algorithm.section
        difference = f"it was written by `{then}`, and this run is `{now}`"
    else:
        before = _sources(saved, checkpoint.manifest.inputs or {})
        after = _sources(run.resolved.recipe.shown, run.inputs)
        if _are_among(before, after) and _are_among(after, before):
            return
        then, now = (", ".join(map(str, each)) for each in (before, after))
        difference = f"it trained on {then}, and this run trains on {now}"
    raise InputError(
        f"{checkpoint.folder} belongs to another task: {difference}.\n"
        "  To start afresh, name another logger.log_dir and checkpointing.checkpoint_dir. To start "
        f"from its weights, also set policy.model_name={checkpoint.folder}. To go on from its step "
        f"and its optimizer state, set {_KEY}=true."
    )


def _sources(recipe: Any, inputs: Inputs) -> list[_Source]:
    stated, default = lookup(recipe, "data.train"), lookup(recipe, "data.default") or {}
    found = []
    for index, own in enumerate(stated if isinstance(stated, list) else [stated]):
        config = default | own
        name = config.get("dataset_name") or OWN_DATA
        known = DATASETS.get(name, DATASETS[OWN_DATA])
        subset, split = config.get("subset") or known.subset, config.get("split") or known.split
        sha256 = inputs.get(f"train.{index}.rows", {}).get("sha256")
        found.append(_Source(str(config.get("data_path") or name), subset, split, sha256))
    return found


def _are_among(these: list[_Source], those: list[_Source]) -> bool:
    return all(any(map(each.is_same, those)) for each in these)


def _as_path(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name))
