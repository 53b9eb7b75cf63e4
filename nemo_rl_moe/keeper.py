"""When a run saves, and whether it may resume from what it finds."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_moe.batch import Launcher, Ranks
from nemo_rl_moe.checkpoint.checksums import BLOCKS, Block, digest, first_damage, shares, write_blocks
from nemo_rl_moe.checkpoint.manifest import RECIPE, TOKENIZER, Checkpoint, Manifest, Verify
from nemo_rl_moe.checkpoint.store import CheckpointStore
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.data.prompts import Position
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.metrics.log import recipe_text
from nemo_rl_moe.models.source import describe
from nemo_rl_moe.plan.plan import MODEL_KEY
from nemo_rl_moe.prepare import Prepared

_ADAPTER_SHAPE = ("dim", "alpha", "target_modules", "exclude_modules")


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
        return cls(checkpoint.manifest.step, Position(**checkpoint.manifest.position), checkpoint.manifest.metrics)


def _adapter_shape(run: Prepared) -> dict[str, Any] | None:
    peft: Any = run.plan.settings["policy"]["megatron_cfg"]["peft"]
    return {name: peft[name] for name in _ADAPTER_SHAPE} if peft["enabled"] else None


def _model_differences(manifest: Manifest, run: Prepared) -> Iterator[str]:
    def facts(model: Any, layers: int, peft: Any) -> dict[str, Any]:
        described = dataclasses.asdict(model)
        return {**described.pop("fields"), **described, "num_layers": layers, "peft": peft}

    then = facts(describe(manifest.model_config).model, manifest.backend["num_layers"], manifest.peft)
    now = facts(run.spec.model, run.spec.fields["num_layers"], _adapter_shape(run))
    for name in ["family"] if then["family"] != now["family"] else then:
        if then[name] != now[name]:
            yield f"{name} was {show(then[name])} and is {show(now[name])}"
    if manifest.base != run.base:
        yield "its base weights are other ones" + ("" if run.spec.weights else " (grpo.seed draws them)")


def require_same_model(checkpoint: Checkpoint, run: Prepared, advice: str) -> None:
    if reasons := list(_model_differences(checkpoint.manifest, run)):
        raise InputError(
            f"{checkpoint.folder} belongs to another model ({checkpoint.manifest.model_name}): "
            f"{'; '.join(reasons)}.\n  {advice}"
        )


def on_ranks(launcher: Callable[[], Launcher], ranks: int) -> Verify:
    """Each rank's process hashes its share of a checkpoint. They are only started where there is one."""

    def verify(blocks: list[Block]) -> str | None:
        found = launcher().call_bare(_verify_checkpoint, [(share,) for share in shares(blocks, ranks)])
        return next(filter(None, found), None)

    return verify


def _verify_checkpoint(_worker: None, blocks: list[Block]) -> str | None:
    return first_damage(blocks)


class Keeper:
    """With checkpointing off it finds nothing and saves nothing."""

    def __init__(self, run: Prepared, say: Callable[[str], None]) -> None:
        self.run, self.say, self.started = run, say, time.monotonic()
        self.cfg = run.plan.settings["checkpointing"]
        folder = self.cfg["checkpoint_dir"] or Path(run.plan.get("logger.log_dir")) / "checkpoints"
        self.store = CheckpointStore(Path(os.path.expanduser(folder)).absolute()) if self.cfg["enabled"] else None
        self.saved_step: int | None = None

    def find(self, launcher: Callable[[], Launcher]) -> Checkpoint | None:
        """The checkpoint to resume from. Refuses another model's, and shows how the recipe has changed since."""
        verify = on_ranks(launcher, self.run.spec.layout.ranks)
        checkpoint = self.store.latest(self.say, verify) if self.store else None
        self.saved_step = checkpoint.manifest.step if checkpoint else None
        if checkpoint is None:
            return None
        require_same_model(
            checkpoint, self.run, "Restore those settings, or name another checkpointing.checkpoint_dir."
        )
        self.say(f"Resuming from {checkpoint.folder}.")
        then = dict(leaves(yaml.safe_load((checkpoint.folder / RECIPE).read_bytes())))
        now = dict(leaves(self.run.plan.recipe.shown))
        if changed := [key for key in then | now if then.get(key) != now.get(key)]:
            lines = (f"  {key}: {show(then.get(key))} -> {show(now.get(key))}" for key in changed)
            self.say("\n".join(["The recipe has changed since:", *lines]))
        if checkpoint.manifest.optimizer != (optimizer := self.run.spec.fields["optimizer.optimizer"]):
            self.say(f"warning: the checkpoint has no {optimizer} state, so the optimizer starts afresh.")
        return checkpoint

    def is_due(self, step: int) -> bool:
        return step % self.cfg["save_period"] == 0

    def is_out_of_time(self, next_step_seconds: float) -> bool:
        if not (self.store and (limit := self.cfg["checkpoint_must_save_by"])):
            return False
        days, hours, minutes, seconds = map(int, limit.split(":"))
        return (
            time.monotonic() - self.started + next_step_seconds >= ((days * 24 + hours) * 60 + minutes) * 60 + seconds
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
                    self.say(f"warning: step {progress.step} has no {metric}, so keep_top_k ranks it last.")
                self.store.prune(keep, metric, self.cfg["higher_is_better"])
        except OSError as error:
            raise RunError(
                f"The checkpoint of step {progress.step} cannot be written in {self.store.folder}: {error}. "
                "Earlier ones are whole; make room and run the same command again."
            ) from None
        self.say(f"Saved {self.store.folder / f'step_{progress.step}'}.")

    def _manifest(self, ranks: Ranks, progress: Progress, folder: Path) -> Manifest:
        plan, spec = self.run.plan, self.run.spec
        assert plan.source is not None
        (folder / RECIPE).write_text(recipe_text(plan.recipe.shown), encoding="utf-8")
        self.run.tokenizer.save(folder / TOKENIZER)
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
            optimizer=spec.fields["optimizer.optimizer"] if self.cfg["save_optimizer"] else None,
            model_name=plan.recipe.shown["policy"]["model_name"],
            model_folder=str(spec.weights) if spec.weights and MODEL_KEY not in plan.recipe.secrets else None,
            model_config=dict(plan.source.config),
            base=self.run.base,
            backend=dict(spec.fields),
            peft=_adapter_shape(self.run),
            stop_tokens=sorted(spec.stop_tokens),
            files=files | {name: each.checksum for name, each in zip(names, saved, strict=True)},
        )
