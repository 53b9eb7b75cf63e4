"""Whether a run may go on from a checkpoint, and what it takes over from it."""

import itertools
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl_moe.checkpoint import migrations
from nemo_rl_moe.checkpoint.checksums import (
    Block,
    digest_of_files,
    first_damage,
    hash_blocks,
    shares,
)
from nemo_rl_moe.checkpoint.manifest import HELD_OUT, Checkpoint, Verify
from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.sampling_keys import may_change_sampling
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.data.inputs import FROM_THE_ENVIRONMENT, changed_inputs
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.as_trained import differences
from nemo_rl_moe.models.source import describe
from nemo_rl_moe.models.stored import weight_files
from nemo_rl_moe.rollout.stored import defaults_when_stored, read_rollouts, stored_steps
from nemo_rl_moe.spec.asynchrony import MaxStaleness, OutOfOrder
from nemo_rl_moe.trainer.prepare import TICK_KEY, Prepared
from nemo_rl_moe.trainer.roles import PreparedRole
from nemo_rl_moe.trainer.task import require_same_task
from nemo_rl_moe.types import Rollout

logger = logging.getLogger(__name__)

TrainedModel = Prepared | PreparedRole  # the policy, or a role that trains
_ADAPTER_SHAPE = ("dim", "alpha", "target_modules", "exclude_modules")


def on_ranks(launcher: Callable[[], Launcher], ranks: int) -> Verify:
    """Verify a checkpoint on the ranks, each of which hashes a share.

    They are only started where there is a checkpoint.
    """

    def verify(blocks: list[Block]) -> str | None:
        found = launcher().call_bare(
            _verify_checkpoint, [(share,) for share in shares(blocks, ranks)]
        )
        return next(filter(None, found), None)

    return verify


def _verify_checkpoint(_worker: None, blocks: list[Block]) -> str | None:
    return first_damage(blocks)


def base_sha256(weights: Path | None, launcher: Callable[[], Launcher], ranks: int) -> str | None:
    """The checksum of every byte of the base weights, or None for random ones.

    Each rank's process hashes a share.
    """

    def hash_all(blocks: list[Block]) -> list[str]:
        arguments = [(share,) for share in shares(blocks, ranks)]
        return [
            each for share in launcher().call_bare(_hash_base_weights, arguments) for each in share
        ]

    return digest_of_files(weight_files(weights), hash_all) if weights else None


def _hash_base_weights(_worker: None, blocks: list[Block]) -> list[str]:
    return hash_blocks(blocks)


def adapter_shape(run: TrainedModel) -> dict[str, Any] | None:
    peft: Any = run.resolved.settings["policy"]["megatron_cfg"]["peft"]
    return {name: peft[name] for name in _ADAPTER_SHAPE} if peft["enabled"] else None


def require_same_model(
    checkpoint: Checkpoint, run: TrainedModel, sha256: str | None, advice: str
) -> None:
    """Refuse another model's checkpoint. `sha256` is that of the run's base weights."""
    if reasons := list(_model_differences(checkpoint, run, sha256)):
        raise InputError(
            f"{checkpoint.folder} belongs to another model ({checkpoint.manifest.model_name}): "
            f"{'; '.join(reasons)}.\n  {advice}"
        )


def _model_differences(
    checkpoint: Checkpoint, run: TrainedModel, sha256: str | None
) -> Iterator[str]:
    manifest = checkpoint.manifest
    changed = differences(describe(manifest.model_config).model, run.spec.model)
    if "family" not in changed:
        layers_then = BackendFields.of(manifest.backend).num_layers
        changed["num_layers"] = layers_then, run.spec.fields.num_layers
        then, now = (each.mtp.distinct_layers for each in (manifest.fields, run.spec.fields))
        changed["the number of MTP layers that train"] = then, now
        changed["peft"] = manifest.peft, adapter_shape(run)
    yield from (
        f"{name} was {show(then)} and is {show(now)}"
        for name, (then, now) in changed.items()
        if then != now
    )
    # A warm start goes by its source: merged again on another CPU, its last bits can differ.
    same_start = run.warm_start is not None and run.warm_start.is_start_of(checkpoint)
    if not same_start and (manifest.base != run.base or manifest.base_sha256 not in (None, sha256)):
        hint = "" if run.spec.weights else f" ({run.spec.algorithm.section}.seed draws them)"
        yield f"its base weights are other ones{hint}"


def task_changes(checkpoint: Checkpoint, run: Prepared) -> dict[str, str]:
    """How the run's data and rewards differ from the checkpoint's."""
    if checkpoint.manifest.inputs is None:
        return migrations.task_changes_of_version_1(_recipe_changes(checkpoint, run))
    return changed_inputs(checkpoint.manifest.inputs, run.inputs)


def _recipe_changes(checkpoint: Checkpoint, run: Prepared) -> dict[str, tuple[Any, Any]]:
    then, now = checkpoint.recipe, dict(leaves(run.resolved.recipe.shown))
    return {
        key: (then.get(key), now.get(key)) for key in then | now if then.get(key) != now.get(key)
    }


def pending_rollouts(checkpoint: Checkpoint | None, run: Prepared) -> list[Rollout]:
    """The checkpoint's stored rollouts, as far as the run's recipe could have sampled them."""
    if checkpoint is None or not (stored := stored_steps(checkpoint)):
        return []
    age, usable = MaxStaleness.of(run.resolved.settings).steps, []
    changes = _recipe_changes(checkpoint, run)
    for key, default in defaults_when_stored(checkpoint).items():
        if changes.get(key) == (None, default):
            del changes[key]  # the recipe now states what the rollouts were sampled with
    samples_otherwise = any(map(may_change_sampling, changes))
    then = (checkpoint.manifest.inputs or {}).get(FROM_THE_ENVIRONMENT)
    samples_otherwise |= then != run.inputs.get(FROM_THE_ENVIRONMENT)
    samples_otherwise |= OutOfOrder.of(run.resolved.settings) is not None
    if not (samples_otherwise or task_changes(checkpoint, run)):
        rollouts = itertools.islice(read_rollouts(checkpoint, run.prompts), age)
        usable = list(itertools.takewhile(lambda rollout: rollout.ages.max() <= age, rollouts))
    if len(usable) < len(stored):
        logger.info(
            f"The rollouts from step {stored[len(usable)]} on are sampled again: those in the "
            "checkpoint are of other settings, data or rewards."
        )
    return usable


def resting_rows(checkpoint: Checkpoint | None, run: Prepared) -> dict[str, int]:
    """The checkpoint's rows that sit out. Under other data or rewards, none does."""
    if checkpoint is None or task_changes(checkpoint, run):
        return {}
    return checkpoint.manifest.position.get("resting", {})


@dataclass(frozen=True)
class HeldOut:
    """The prompts ever held out of training sources, as `Data.held_out_keys` gives them."""

    keys: list[str]
    by_prompt: bool  # whether the run chose its rows by these, rather than by the seed

    def write(self, folder: Path) -> None:
        content = {"format_version": 1, "by_prompt": self.by_prompt, "prompts": self.keys}
        (folder / HELD_OUT).write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "HeldOut":
        if checkpoint is None or HELD_OUT not in checkpoint.manifest.files:
            return cls([], False)
        content = json.loads((checkpoint.folder / HELD_OUT).read_bytes())
        return cls(content["prompts"], content["by_prompt"])


def with_same_held_out(run: Prepared, checkpoint: Checkpoint) -> Prepared:
    """The run with the checkpoint's validation prompts still held out.

    Where the data has changed, the seed would draw other rows, and the model would be validated on
    trained ones.
    """
    held_out = HeldOut.of(checkpoint)
    changed = any(
        (role.startswith("train.") and role.endswith((".rows", ".columns", ".split")))
        or role.endswith(".split_validation_size")  # a version 1 checkpoint goes by its recipe
        for role in task_changes(checkpoint, run)
    )
    if not (changed or held_out.by_prompt):
        return _split_by_row(run)
    if not held_out.keys:
        return run
    if not run.data.holds_rows_out:
        if changed:
            logger.warning(
                "no source has a split_validation_size now, so rows that were held out are "
                "training rows."
            )
        return run
    run = run.with_data(run.data.holding_out(held_out.keys))
    if not len(run.prompts):
        raise InputError(
            f"Every training row has a prompt that {checkpoint.folder} held out for validation. "
            "Set split_validation_size=0 to train on them, or name another "
            "checkpointing.checkpoint_dir."
        )
    if changed:
        logger.info(
            f"The {sum(map(len, run.data.held_out))} rows whose prompts were held out stay so, "
            "whatever the split says."
        )
    return run


def _split_by_row(run: Prepared) -> Prepared:
    """The run with the rows that its seed drew one by one, as it began with those."""
    if not run.data.keys:
        return run
    logger.warning(
        "this run began with rows held out one by one, and keeps them, although some of their "
        "prompts are also in training rows. A new run holds out whole prompts."
    )
    return run.with_data(run.data.split_by_row())


def continued(run: Prepared, checkpoint: Checkpoint) -> Prepared:
    """The run as it goes on from `checkpoint`. Says what has changed since."""
    manifest, resolved = checkpoint.manifest, run.resolved
    require_same_task(checkpoint, run)
    logger.info(f"Resuming from {checkpoint.folder}.")
    if changed := _recipe_changes(checkpoint, run):
        lines = (f"  {key}: {show(then)} -> {show(now)}" for key, (then, now) in changed.items())
        logger.info("\n".join(["The recipe has changed since:", *lines]))
    if changes := task_changes(checkpoint, run):
        logger.warning(
            f"step {manifest.step} was saved under other data or rewards: "
            f"{'; '.join(changes.values())}.\n"
            "  This run goes on from its weights and its place in the epoch, and never prunes "
            "what was saved under those. For another task, name another "
            "checkpointing.checkpoint_dir."
        )
    if manifest.optimizer != (optimizer := run.spec.fields.optimizer.optimizer):
        logger.warning(f"the checkpoint has no {optimizer} state, so the optimizer starts afresh.")
    if not resolved.stated(TICK_KEY) and not checkpoint.recipe.get(TICK_KEY):
        run = run.with_tick(manifest.schedule_tick)
        if (
            manifest.schedule_tick != resolved.get(TICK_KEY)
            and resolved.rollout_size > resolved.batch_size
        ):
            logger.info(
                f"The schedule goes on counting optimizer steps, as it began. {TICK_KEY}=rollout "
                "would change that."
            )
    _refuse_training_on_held_out_rows(run, checkpoint)
    return with_same_held_out(run, checkpoint)


def _refuse_training_on_held_out_rows(run: Prepared, checkpoint: Checkpoint) -> None:
    """Refuse a resume that omits `split_validation_size`, where the checkpoint's run had one."""
    was_stated = any(role.endswith(".split") for role in checkpoint.manifest.inputs or ())
    is_stated = any("split_validation_size" in each.source.config for each in run.data.train)
    if was_stated and not (is_stated or run.resolved.get("checkpointing.allow_other_task")):
        raise InputError(
            f"{checkpoint.folder} held rows out for validation, and this run would train on them."
            "\n  State data.train.split_validation_size again, or set it to 0 to train on them."
        )
