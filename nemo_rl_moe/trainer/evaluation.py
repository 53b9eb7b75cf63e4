"""Score a recipe's model, or a checkpoint of it, on the validation prompts, or compare two."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_rl_moe.algorithms.rewards import vary
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.checkpoint.store import open_checkpoint
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.cluster.workers import Launcher, WorkerGroup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.rewards import has_rewards
from nemo_rl_moe.errors import InputError, RecipeError, RunError
from nemo_rl_moe.metrics.samples import log_samples, sample_record
from nemo_rl_moe.metrics.summary import (
    Estimate,
    best_of,
    by_source,
    first_unscored,
    mean_by_reward,
    mean_length,
    mean_reward,
    truncation_rate,
    unscored_share,
)
from nemo_rl_moe.redaction import scrub
from nemo_rl_moe.rollout.engine import Engine
from nemo_rl_moe.trainer.collectors import open_collectors
from nemo_rl_moe.trainer.engines import open_engine
from nemo_rl_moe.trainer.failures import FailureWatch
from nemo_rl_moe.trainer.launch import on_demand
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import Prepared, prepare
from nemo_rl_moe.trainer.restarts import Restarts
from nemo_rl_moe.trainer.resume import base_sha256, on_ranks, require_same_model, with_same_held_out
from nemo_rl_moe.trainer.roles import start_roles
from nemo_rl_moe.types import Group


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on the validation prompts."""

    step: int  # of the checkpoint; 0 is the base model
    prompts: int
    samples_per_prompt: int
    accuracy: Estimate  # the mean reward of the scored episodes
    pass_at: dict[int, Estimate]
    rewards: dict[str, float]  # each one's own mean, where there are several
    mean_length: float
    truncation_rate: float
    reward_failures: int
    sources: dict[str, Estimate] = field(default_factory=dict)  # accuracy, where there are several
    is_pass_rate: bool = True  # false where a reward is outside [0, 1]: `pass_at` is best of k
    unscored: float = 0.0  # the share of episodes that are in none of the rewards above
    comparison: "Comparison | None" = None


@dataclass(frozen=True)
class Comparison:
    """A model's scores minus a baseline's, paired by prompt."""

    baseline: Evaluation
    prompts: int  # that have a scored episode of both models
    better: int  # of those prompts, by their mean reward
    worse: int
    accuracy: Estimate
    pass_at: dict[int, Estimate]
    sources: dict[str, Estimate]


class CheckedModel(NamedTuple):
    """A model that has been checked against the recipe. Without a checkpoint, it is the base."""

    run: Prepared
    checkpoint: Checkpoint | None

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    def workers(self, launcher: Launcher) -> WorkerGroup:
        """Start the ranks, with this model's weights."""
        workers = WorkerGroup(launcher.start(self.run.spec), self.run.spec)
        if self.checkpoint:
            workers.restore(self.checkpoint)
        return workers

    @contextlib.contextmanager
    def engine(self, launcher: Launcher, workers: WorkerGroup) -> Iterator[Engine]:
        restarts = Restarts(self.run.resolved.recipe)
        with open_engine(self.run, launcher, workers, restarts.allow) as engine:
            engine.update_weights(Policy(workers, version=self.step))
            yield engine


class _Scored(NamedTuple):
    """A model's episodes on the validation prompts."""

    step: int
    groups: list[Group]
    reward_failures: int


def evaluate(
    recipe: LoadedRecipe,
    folder: Path | None,
    cluster: Launcher | None = None,
    out: Path | None = None,
    against: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Score the checkpoint in `folder`, or else the base model, and write nothing but `out`.

    It uses a validation's random streams, so it gives what training logged for that step.
    `against` is another checkpoint, or the text "base", to compare with on the same prompts.
    """
    if against and not folder:
        raise InputError(
            "--against names the second of two models. Add --checkpoint for the first."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(driver_environment(recipe.settings))
        if out:
            _require_new(out)
        run = _prepare(recipe, folder)
        launcher = on_demand(cluster, stack, run, None)
        models = [open_model(run, folder, launcher)]
        if against == "base":
            models.append(CheckedModel(models[0].run, None))
        elif against:
            models.append(open_model(_prepare(recipe, Path(against)), Path(against), launcher))
            _require_same_prompts(*models)
        scored = [_score(each, launcher()) for each in models]
    log_samples(scored[0].groups[: run.resolved.settings["logger"]["num_val_samples_to_print"]])
    if out:
        _write_completions(scored, out)
    found = _summary(scored[0])
    return replace(found, comparison=_compare(*scored)) if against else found


def _prepare(recipe: LoadedRecipe, folder: Path | None) -> Prepared:
    run = prepare(recipe.for_command("eval"), training=False, checkpoint=folder)
    if not has_rewards(run.resolved.recipe):
        key = "data.default.env_name"
        message = f"The recipe names no reward to score the model by. Set {key}."
        raise RecipeError([recipe.finding("error", key, message)])
    if not run.validation:
        message = (
            "There are no validation prompts. Set data.validation, or "
            f"data.train.split_validation_size; and {run.algorithm.key('max_val_samples')} above 0."
        )
        raise RecipeError([recipe.finding("error", "data.validation", message)])
    return run


def open_model(
    run: Prepared, folder: Path | None, launcher: Callable[[], Launcher]
) -> CheckedModel:
    if folder is None:
        return CheckedModel(run, None)
    checkpoint = open_checkpoint(folder, on_ranks(launcher, run.spec.layout.ranks))
    weights = run.spec.weights if checkpoint.manifest.base_sha256 else None
    sha256 = base_sha256(weights, launcher, run.spec.layout.ranks)
    advice = "Give the recipe and the overrides that it was trained with."
    require_same_model(checkpoint, run, sha256, advice)
    return CheckedModel(with_same_held_out(run, checkpoint), checkpoint)


def _require_same_prompts(model: CheckedModel, baseline: CheckedModel) -> None:
    own, others = ([prompt.text for prompt in each.run.validation] for each in (model, baseline))
    if own != others:
        raise InputError(
            "The two checkpoints held out different validation prompts, so one may have trained on "
            "the other's.\n  Name prompts that neither trained on in data.validation, and set "
            "data.train.split_validation_size=0."
        )


def _score(model: CheckedModel, launcher: Launcher) -> _Scored:
    with open_collectors(model.run) as collector_for:
        workers = model.workers(launcher)
        roles = start_roles(model.run.roles, launcher, workers)
        with model.engine(launcher, workers) as engine:
            collector = collector_for(engine, roles)
            groups = collector.validation_groups(model.run.validation, model.step)
    return _Scored(model.step, groups, collector.scorer.failures.total())


def _require_new(out: Path) -> None:
    """Check that `out` can be created as a new file, before any work is done."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(exist_ok=False)
        out.unlink()
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be made: {error.strerror}. Name a new file."
        ) from None


def _write_completions(scored: Sequence[_Scored], out: Path) -> None:
    """Write the first model's completions, and then those of the baseline if there is one."""
    try:
        with out.open("x", encoding="utf-8") as file:
            for model, mark in zip(scored, ({}, {"baseline": True}), strict=False):
                for group in model.groups:
                    origin = {"source": group.prompt.source, "place": scrub(group.prompt.place)}
                    for sample in range(len(group.episodes)):
                        record = {**origin, "sample": sample, **sample_record(group, sample)}
                        print(json.dumps({**record, **mark, "format_version": 1}), file=file)
    except OSError as error:
        raise RunError(f"{out} cannot be written: {error.strerror}.") from None


def _summary(scored: _Scored) -> Evaluation:
    step, groups, reward_failures = scored
    FailureWatch().check(groups)
    if unscored_share(groups) == 1:
        raise RunError(f"Every episode is unscored, first for {first_unscored(groups)}")
    rewards = np.array([group.rewards for group in groups])
    count, sources = rewards.shape[1], by_source(groups)
    ks = [k for k in range(1, count + 1) if k.bit_count() == 1 or k == count]
    return Evaluation(
        step=step,
        prompts=len(groups),
        samples_per_prompt=count,
        accuracy=mean_reward(rewards),
        pass_at={k: Estimate.of(best_of(rewards, k)) for k in ks},
        rewards={
            name.removeprefix("reward/"): value for name, value in mean_by_reward(groups).items()
        },
        mean_length=mean_length(groups),
        truncation_rate=truncation_rate(groups),
        reward_failures=reward_failures,
        sources={
            name: mean_reward(own) for name, own in sources.items() if not np.isnan(own).all()
        },
        is_pass_rate=bool(np.nanmin(rewards) >= 0 and np.nanmax(rewards) <= 1),
        unscored=unscored_share(groups),
    )


def _compare(model: _Scored, baseline: _Scored) -> Comparison:
    summary = _summary(baseline)
    pairs = [
        (own, other)
        for own, other in zip(model.groups, baseline.groups, strict=True)
        if own.is_scored.any() and other.is_scored.any()
    ]
    if not pairs:
        raise RunError("No prompt has a scored episode of both models, so they cannot be compared.")
    own, other = (np.array([group.rewards for group in side]) for side in zip(*pairs, strict=True))
    means = np.stack([np.nanmean(own, axis=1), np.nanmean(other, axis=1)], axis=1)
    gains = np.where(vary(means), means[:, 0] - means[:, 1], 0.0)  # rounding makes no winner
    sources = np.array([group.prompt.source for group, _ in pairs])
    return Comparison(
        baseline=summary,
        prompts=len(pairs),
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
        accuracy=Estimate.of_differences(gains),
        pass_at={
            k: Estimate.of_differences(best_of(own, k) - best_of(other, k)) for k in summary.pass_at
        },
        sources={
            name: Estimate.of_differences(gains[sources == name])
            for name in summary.sources
            if name in sources
        },
    )
