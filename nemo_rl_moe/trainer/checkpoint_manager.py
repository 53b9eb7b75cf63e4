"""When a run saves, what it prunes, and which checkpoint it resumes from."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_moe.checkpoint.checksums import BLOCKS, digest, write_blocks
from nemo_rl_moe.checkpoint.manifest import RECIPE, TOKENIZER, Checkpoint, Manifest
from nemo_rl_moe.checkpoint.store import CheckpointStore
from nemo_rl_moe.data.prompts import Position
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.metrics.log import recipe_text
from nemo_rl_moe.models.source import generation_config
from nemo_rl_moe.spec.plan import MODEL_KEY
from nemo_rl_moe.trainer.prepare import Prepared
from nemo_rl_moe.trainer.resume import (
    HeldOut,
    adapter_shape,
    base_sha256,
    continued,
    on_ranks,
    require_same_model,
    task_changes,
)
from nemo_rl_moe.types import Launcher, Ranks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """Where a run stands after a whole step."""

    step: int = 0
    position: Position = field(default_factory=Position)
    metrics: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "Progress":
        if checkpoint is None:
            return cls()
        return cls(
            checkpoint.manifest.step,
            Position(**checkpoint.manifest.position),
            checkpoint.manifest.metrics,
        )


class CheckpointManager:
    """With checkpointing off it finds nothing and saves nothing."""

    def __init__(self, run: Prepared) -> None:
        self.run, self.started = run, time.monotonic()
        self.cfg = run.plan.settings["checkpointing"]
        folder = self.cfg["checkpoint_dir"] or Path(run.plan.get("logger.log_dir")) / "checkpoints"
        self.store = (
            CheckpointStore(Path(os.path.expanduser(folder)).absolute())
            if self.cfg["enabled"]
            else None
        )
        self.saved_step: int | None = None
        self.base_sha256: str | None = None
        self.held_out = HeldOut([], False)
        self.generation_config = generation_config(run.spec.weights)

    def find(self, launcher: Callable[[], Launcher]) -> Checkpoint | None:
        """The checkpoint to resume from. Refuses another model's, and makes `run` the continuation of its own."""
        if self.store is None:
            return None
        checkpoint = self.store.latest(on_ranks(launcher, self.run.spec.layout.ranks))
        self.base_sha256 = self.base_sha256 or base_sha256(self.run, launcher)
        self.saved_step = checkpoint.manifest.step if checkpoint else None
        if checkpoint:
            advice = "Restore those settings, or name another checkpointing.checkpoint_dir."
            require_same_model(checkpoint, self.run, self.base_sha256, advice)
            self.run = continued(self.run, checkpoint)
        keys = dict.fromkeys([*HeldOut.of(checkpoint).keys, *self.run.data.held_out_keys()])
        self.held_out = HeldOut(list(keys), self.run.data.by_prompt)
        return checkpoint

    def is_due(self, step: int) -> bool:
        return step % self.cfg["save_period"] == 0

    def is_out_of_time(self, next_step_seconds: float) -> bool:
        if not (self.store and (limit := self.cfg["checkpoint_must_save_by"])):
            return False
        days, hours, minutes, seconds = map(int, limit.split(":"))
        return (
            time.monotonic() - self.started + next_step_seconds
            >= ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        )

    def save(self, ranks: Ranks, progress: Progress) -> None:
        if self.store is None or progress.step == self.saved_step:
            return
        try:
            with self.store.writing(progress.step) as folder:
                self._manifest(ranks, progress, folder).write(folder)
            self.saved_step = progress.step
            if keep := self.cfg["keep_top_k"]:
                split, _, name = (self.cfg["metric_name"] or "").partition(":")
                metric = f"{'validation' if split == 'val' else split}/{name}"
                if name and name not in (key.partition("/")[2] for key in progress.metrics):
                    logger.warning(
                        f"step {progress.step} has no {metric}, so keep_top_k ranks it last."
                    )
                self.store.prune(keep, metric, self.cfg["higher_is_better"], self._is_this_tasks)
        except OSError as error:
            raise RunError(
                f"The checkpoint of step {progress.step} cannot be written in {self.store.folder}: {error}. "
                "Earlier ones are whole; make room and run the same command again."
            ) from None
        logger.info(f"Saved {self.store.folder / f'step_{progress.step}'}.")

    def _is_this_tasks(self, checkpoint: Checkpoint) -> bool:
        return not task_changes(checkpoint, self.run)

    def _manifest(self, ranks: Ranks, progress: Progress, folder: Path) -> Manifest:
        plan, spec = self.run.plan, self.run.spec
        assert plan.source is not None
        (folder / RECIPE).write_text(recipe_text(plan.recipe.shown), encoding="utf-8")
        self.run.tokenizer.save(folder / TOKENIZER)
        if self.held_out.keys:
            self.held_out.write(folder)
        small = [*(path for path in sorted(folder.rglob("*")) if path.is_file()), folder / BLOCKS]
        names = [f"rank_{rank}.safetensors" for rank in range(spec.layout.ranks)]
        saved = ranks.call("save", [(folder / name, self.cfg["save_optimizer"]) for name in names])
        write_blocks(folder, {name: each.blocks for name, each in zip(names, saved, strict=True)})
        files = {str(path.relative_to(folder)): digest(path) for path in small}
        return Manifest(
            step=progress.step,
            position=dataclasses.asdict(progress.position),
            metrics=progress.metrics,
            schedule_steps=saved[0].schedule_steps,
            updates=saved[0].updates,
            optimizer=spec.fields.optimizer.optimizer if self.cfg["save_optimizer"] else None,
            model_name=plan.recipe.shown["policy"]["model_name"],
            model_folder=str(spec.weights)
            if spec.weights and MODEL_KEY not in plan.recipe.secrets
            else None,
            model_config=dict(plan.source.config),
            base=self.run.base,
            backend=dict(spec.fields.values),
            peft=adapter_shape(self.run),
            stop_tokens=sorted(spec.stop_tokens),
            files=files | {name: each.checksum for name, each in zip(names, saved, strict=True)},
            schedule_tick=spec.schedule.tick,
            base_sha256=self.base_sha256,
            generation_config=self.generation_config,
            inputs=self.run.inputs,
        )
