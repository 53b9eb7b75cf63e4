"""When a run saves, what it prunes, and which checkpoint it resumes from."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from nemo_rl_moe.checkpoint.checksums import digest, write_blocks
from nemo_rl_moe.checkpoint.hub_commits import write_commits
from nemo_rl_moe.checkpoint.manifest import MERGED_ADAPTER, RECIPE, TOKENIZER, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.store import CheckpointStore
from nemo_rl_moe.checkpoint.warm_start import require_intact_copy
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.errors import RunError, afterwards_if_ranks_live
from nemo_rl_moe.metrics.log import recipe_text
from nemo_rl_moe.models.source import generation_config
from nemo_rl_moe.policy.snapshot import SavedShard
from nemo_rl_moe.rollout.stored import write_rollout
from nemo_rl_moe.spec.resolved import MODEL_KEY
from nemo_rl_moe.trainer import resume
from nemo_rl_moe.trainer.background_save import BackgroundSave, WriteShards
from nemo_rl_moe.trainer.prepare import Prepared, checkpoint_folder
from nemo_rl_moe.trainer.resume import TrainedModel
from nemo_rl_moe.trainer.stopping import Progress
from nemo_rl_moe.types import Rollout

logger = logging.getLogger(__name__)

Pending = Callable[[int], Sequence[Rollout]]  # the finished rollouts that follow a step


class CheckpointManager:
    """Finds, saves and prunes a run's checkpoints. With checkpointing off, it does nothing."""

    def __init__(self, run: Prepared) -> None:
        self.run = run
        self.cfg = run.resolved.settings["checkpointing"]
        folder = checkpoint_folder(run.resolved)
        self.store = CheckpointStore(folder) if folder else None
        self.saved_step: int | None = None
        self.unsaved: Progress | None = None  # the last whole step, until a save is tried
        self.pending: Pending = lambda step: ()
        self.is_requested = False  # a callback asked to save this step, whatever the period
        self.background: BackgroundSave | None = None
        self.base_sha256: dict[Path | None, str | None] = {}  # by the folder of base weights
        self.base: dict[Path | None, str] = {}  # their fingerprints
        self.trained_roles: dict[str, WorkerGroup] = {}
        self.held_out = resume.HeldOut([], by_prompt=False)
        # These are read now, since the base's folder may be a cache that is cleared during the run.
        weights = run.spec.weights
        self.generation_config = generation_config(weights)
        self.began_with_merged_adapter = bool(weights and (weights / MERGED_ADAPTER).is_file())

    def find(self, launcher: Callable[[], Launcher]) -> Checkpoint | None:
        """Find the checkpoint to resume from, and adjust `self.run` to continue it.

        Raises InputError if it belongs to another model.
        """
        self.unsaved = None
        if self.store is None:
            return None
        checkpoint = self.store.latest(resume.on_ranks(launcher, self.run.spec.layout.ranks))
        self.saved_step = checkpoint.manifest.step if checkpoint else None
        self._verify_base(self.run, checkpoint, launcher)
        for name, role in self.run.roles.items():
            if role.spec.algorithm.trains:
                self._verify_base(role, checkpoint.of_role(name) if checkpoint else None, launcher)
        if checkpoint:
            self.run = resume.continued(self.run, checkpoint)
        keys = [*resume.HeldOut.of(checkpoint).keys, *self.run.data.held_out_keys()]
        self.held_out = resume.HeldOut(list(dict.fromkeys(keys)), self.run.data.by_prompt)
        return checkpoint

    def _verify_base(
        self, model: TrainedModel, saved: Checkpoint | None, launcher: Callable[[], Launcher]
    ) -> None:
        """Hash a model's base weights, and refuse a checkpoint that began from other ones."""
        weights = model.spec.weights
        if weights not in self.base_sha256:
            ranks, self.base[weights] = self.run.spec.layout.ranks, model.base
            self.base_sha256[weights] = resume.base_sha256(weights, launcher, ranks)
        if model.warm_start and weights:
            require_intact_copy(weights, self.base_sha256[weights])
        if saved:
            advice = "Restore those settings, or name another checkpointing.checkpoint_dir."
            resume.require_same_model(saved, model, self.base_sha256[weights], advice)

    def restore_roles(
        self, roles: Mapping[str, WorkerGroup], checkpoint: Checkpoint | None
    ) -> None:
        """Restore the roles that train. From now on, they are saved with the policy."""
        self.trained_roles = {name: w for name, w in roles.items() if w.spec.algorithm.trains}
        if checkpoint is None:
            return
        for name, workers in self.trained_roles.items():
            if own := checkpoint.of_role(name):
                workers.restore(own)
            else:
                logger.warning(f"the checkpoint has no {name}, so that starts afresh.")

    def reach(self, progress: Progress, pending: Pending = lambda step: ()) -> None:
        """Note that the workers' weights are now those after `progress`."""
        self.unsaved, self.pending = progress, pending

    def save_if_due(self, workers: WorkerGroup) -> None:
        if self.background and self.background.future.done():
            self._finish_background()
        is_requested, self.is_requested = self.is_requested, False
        if self.unsaved and (is_requested or self.unsaved.step % self.cfg["save_period"] == 0):
            self._save(workers, self.run.resolved.get("checkpointing.async_save"))

    @contextlib.contextmanager
    def saving_at_the_end(self, workers: WorkerGroup) -> Iterator[None]:
        """Save the last finished step after the block, even on an error that the ranks survive."""
        try:
            with afterwards_if_ranks_live(lambda: self._save(workers)):
                yield
        finally:
            if self.background:
                self.background.abandon()
                self.background = None

    def _finish_background(self) -> None:
        if self.background:
            try:
                self.background.finish()
            finally:
                if self.background.future.done():
                    self.background = None

    def _save(self, workers: WorkerGroup, in_background: bool = False) -> None:
        self._finish_background()
        progress, self.unsaved = self.unsaved, None
        if self.store is None or progress is None:
            return
        with_optimizer = self.cfg["save_optimizer"]
        progress = dataclasses.replace(progress, metrics=dict(progress.metrics))
        pending = self.pending(progress.step)
        write = functools.partial(self._write, self.store, workers, progress, pending)
        if in_background:
            models = [workers, *self.trained_roles.values()]
            for each in models:
                each.take_snapshot(with_optimizer)
            self.background = BackgroundSave(models, write)
        else:
            write(lambda each, paths: each.save(paths, with_optimizer))

    def _write(
        self,
        store: CheckpointStore,
        workers: WorkerGroup,
        progress: Progress,
        pending: Sequence[Rollout],
        write_shards: WriteShards,
    ) -> None:
        try:
            with store.writing(progress.step) as folder:
                self._write_driver_files(folder, pending)
                shards: dict[Path, SavedShard] = {}
                for name, own in self.trained_roles.items():
                    (folder / name).mkdir()
                    role = self.run.roles[name]
                    shards |= self._write_model(
                        role, own, folder / name, progress, write_shards, {}
                    )
                self._write_model(self.run, workers, folder, progress, write_shards, shards)
            self.saved_step = progress.step
            self._prune(store, progress)
        except OSError as error:
            raise RunError(
                f"The checkpoint of step {progress.step} cannot be written in {store.folder}: "
                f"{error}. Earlier ones are whole; make room and run the same command again."
            ) from None
        logger.info(f"Saved {store.folder / f'step_{progress.step}'}.")

    def _prune(self, store: CheckpointStore, progress: Progress) -> None:
        keep = self.cfg["keep_top_k"]
        if not keep:
            return
        split, _, name = (self.cfg["metric_name"] or "").partition(":")
        name = self.run.algorithm.own_metric_name(name)
        metric = f"{'validation' if split == 'val' else split}/{name}" if name else None
        if metric and metric not in progress.metrics:
            logger.warning(
                f"step {progress.step} has no {metric}, so keep_top_k ranks it last. Nothing is "
                f"deleted until a checkpoint has it."
            )
        higher_is_better = self.cfg["higher_is_better"]
        if higher_is_better is None:
            higher_is_better = not any(part.endswith("loss") for part in name.split("/"))
        store.prune(keep, metric, higher_is_better, self._is_of_this_task)

    def _is_of_this_task(self, checkpoint: Checkpoint) -> bool:
        return not resume.task_changes(checkpoint, self.run)

    def _write_driver_files(self, folder: Path, pending: Sequence[Rollout]) -> None:
        (folder / RECIPE).write_text(recipe_text(self.run.resolved.recipe.shown), encoding="utf-8")
        self.run.chat_format.save(folder / TOKENIZER)
        write_commits(self.run.hub_commits, folder)
        if self.held_out.keys:
            self.held_out.write(folder)
        if self.began_with_merged_adapter:
            from nemo_rl_moe.checkpoint.rounding import mark_merged_adapter

            mark_merged_adapter(folder)
        for rollout in pending:
            write_rollout(rollout, folder)

    def _write_model(
        self,
        model: TrainedModel,
        workers: WorkerGroup,
        folder: Path,
        progress: Progress,
        write_shards: WriteShards,
        of_roles: Mapping[Path, SavedShard],
    ) -> dict[Path, SavedShard]:
        """Write a model's shards, and then a manifest of all that `folder` holds."""
        if model.warm_start:
            model.warm_start.record(folder, with_source=_may_name(model))
        paths = [folder / f"rank_{rank}.safetensors" for rank in range(model.spec.layout.ranks)]
        saved = write_shards(workers, paths)
        shards = {**dict(zip(paths, saved, strict=True)), **of_roles}
        write_blocks(folder, {str(p.relative_to(folder)): s.blocks for p, s in shards.items()})
        others = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        checksums = {path: digest(path) for path in others if path not in shards}
        checksums |= {path: shard.checksum for path, shard in shards.items()}
        files = {str(path.relative_to(folder)): each for path, each in checksums.items()}
        self._manifest(model, progress, files, saved[0]).write(folder)
        return shards

    def _manifest(
        self, model: TrainedModel, progress: Progress, files: dict[str, str], shard: SavedShard
    ) -> Manifest:
        resolved, spec = model.resolved, model.spec
        assert resolved.source is not None
        may_name_the_folder = spec.weights and _may_name(model)
        return Manifest(
            step=progress.step,
            position=progress.position.stored(),
            metrics=progress.metrics,
            schedule_steps=shard.optimizer_steps,
            updates=shard.updates,
            optimizer=spec.fields.optimizer.optimizer if self.cfg["save_optimizer"] else None,
            model_name=lookup(resolved.recipe.shown, _name_key(model)),
            model_folder=str(spec.weights) if may_name_the_folder else None,
            model_config=dict(resolved.source.config),
            base=self.base[spec.weights],
            backend=dict(spec.fields.values),
            peft=resume.adapter_shape(model),
            stop_tokens=sorted(spec.stop_tokens),
            files=files,
            schedule_tick=spec.schedule.tick,
            base_sha256=self.base_sha256[spec.weights],
            generation_config=self.generation_config,
            inputs=self.run.inputs,
        )


def _name_key(model: TrainedModel) -> str:
    """The key with which the user's recipe names the model."""
    return model.resolved.as_role.own_key(MODEL_KEY) if model.resolved.is_a_role else MODEL_KEY


def _may_name(model: TrainedModel) -> bool:
    return _name_key(model) not in model.resolved.recipe.secrets
