"""Rehearse a recipe's engine and its placement, if the engine has its own copy of the weights.

Each engine draws its own samples, so no reference run can be compared. Instead, its
log-probabilities are checked against the trainer's after each update.
"""

import logging
import math
from dataclasses import dataclass, replace

from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.errors import EngineMismatch
from nemo_rl_moe.rehearse.compare import (
    MOST_PROB_ERROR,
    MOST_PROB_ERROR_IN_FLOAT32,
    prob_error,
    trace,
)
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts
from nemo_rl_moe.rehearse.shrink import (
    AGE,
    STEPS,
    as_overrides,
    covering_layouts,
    long_completions,
    overridden,
    synchronous,
    tiny_recipe,
)
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import TinyEngine
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)

_GENERATION = "policy.generation"


@dataclass(frozen=True)
class EngineTrial:
    """A tiny recipe with the engine, in its placement."""

    name: str
    recipe: LoadedRecipe
    ranks: int  # of the policy
    engine_ranks: int  # 0 if it is colocated

    def passes(self, cluster: Launcher) -> bool:
        """Run the trial and log each verdict. Only a synchronous run checks log-probabilities."""
        in_turn = overridden(self.recipe, synchronous(self.recipe))
        try:
            if not self._agrees(trace(in_turn, cluster).metrics):
                return False
            if MaxStaleness.of(self.recipe.settings).steps:
                return self._stays_young(trace(self.recipe, cluster).metrics)
        except EngineMismatch as mismatch:
            logger.info(f"  MISMATCH: {self.name}: {mismatch}")
            return False
        return True

    def _agrees(self, metrics: list[Metrics]) -> bool:
        if (error := prob_error(metrics)) is None:  # distillation has none under top-k or top-p
            logger.info(f"  ok: {self.name}: it agreed with the policy at the first weight update")
            return True
        exact = self.recipe.settings["policy"]["precision"] == "float32"
        limit = MOST_PROB_ERROR_IN_FLOAT32 if exact else MOST_PROB_ERROR
        logger.info(
            f"  {'ok' if error <= limit else 'MISMATCH'}: {self.name}: token_mult_prob_error at "
            f"most {error:.5f} over {STEPS} steps (limit {limit:g})"
        )
        return error <= limit

    def _stays_young(self, metrics: list[Metrics]) -> bool:
        age = max(step.get("train/trajectory_age_max", 0) for step in metrics)
        verdict = "ok" if age <= AGE else "TOO OLD"
        if not all(math.isfinite(step["train/loss"] + step["train/grad_norm"]) for step in metrics):
            verdict = "NOT FINITE"
        logger.info(
            f"  {verdict}: the same, with generation ahead: trajectory_age_max {age:g} "
            f"(limit {AGE})"
        )
        return verdict == "ok"


def rehearse_engine(resolved: ResolvedConfig, device: str) -> bool:
    """Whether the engine agreed with the policy, or could not be tried here."""
    if (trial := engine_trial(resolved, device)) is None:
        return True
    with open_hosts(resolved, device, trial.ranks, trial.engine_ranks) as cluster:
        return trial.passes(cluster)


def engine_trial(resolved: ResolvedConfig, device: str) -> EngineTrial | None:
    """Build the engine's trial, or None if there is nothing to try. Logs what it leaves out."""
    has_own_ranks = not resolved.engine.colocated
    room = most_ranks(resolved, device) // (2 if has_own_ranks else 1)  # for each side
    room = min(room, resolved.placement.generation.ranks)
    engine = resolved.engine.shrunk(resolved, device, room)
    if isinstance(engine, str):
        logger.info(f"  The built-in engine took {resolved.engine.name}'s place, as {engine}.")
        engine = None
    if not (engine or has_own_ranks):
        return None
    if not room:
        logger.info("  Left out, for want of a second GPU: the engine on ranks of its own.")
        return None
    engine = engine or _reference_engine(resolved, room)
    layout = covering_layouts(resolved, min(room, 2))[0]
    if not has_own_ranks:
        layout = replace(layout, ranks=max(layout.ranks, engine.ranks))
    engine_ranks = engine.ranks if has_own_ranks else 0
    name = f"{engine.name}, {'not colocated with' if engine_ranks else 'colocated with'} {layout}"
    recipe = tiny_with_engine(resolved, device, layout, engine, engine_ranks)
    return EngineTrial(name, recipe, layout.ranks, engine_ranks)


def tiny_with_engine(
    resolved: ResolvedConfig, device: str, layout: Layout, engine: TinyEngine, engine_ranks: int
) -> LoadedRecipe:
    placement = {
        "cluster.device": device,
        "cluster.gpus_per_node": layout.ranks + engine_ranks,
        f"{_GENERATION}.colocated": {
            "enabled": not engine_ranks,
            "resources": {"gpus_per_node": engine_ranks or None},
        },
        f"{CFG}.optimizer.lr": 1e-2,  # so that weights one step old could not pass
        f"{CFG}.scheduler.lr_warmup_iters": 0,
        "policy.refit_buffer_size_gb": 1e-4,  # several buckets
    }
    is_rounded = engine.values.get("policy.precision") == "bfloat16"
    long = long_completions(resolved, device) if is_rounded else []
    return tiny_recipe(resolved, layout, *as_overrides(engine.values | placement), *long)


def _reference_engine(resolved: ResolvedConfig, room: int) -> TinyEngine:
    """The engine of the reference run, on at most `room` ranks of its own."""
    layout = (
        covering_layouts(resolved.engine_config, room)[0] if resolved.engine_config else Layout(1)
    )
    sizes = {FIELDS[kind]: getattr(layout, kind) for kind in ("tp", "pp", "ep", "etp")}
    values = {f"{_GENERATION}.mcore_generation_config": sizes}
    return TinyEngine(f"the built-in engine on {layout}", layout.ranks, values)
