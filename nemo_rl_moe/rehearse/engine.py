"""Rehearse a recipe's engine and its placement, where it has its own copy of the weights.

vLLM draws other samples than the built-in engine, so no reference run can be compared. Its
log-probabilities are held to the trainer's after each update instead.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.errors import EngineMismatch
from nemo_rl_moe.models.mixers import GatedDeltaNet
from nemo_rl_moe.rehearse.compare import trace
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts
from nemo_rl_moe.rehearse.sampling import MOST_PROB_ERROR, MOST_PROB_ERROR_IN_FLOAT32, prob_error
from nemo_rl_moe.rehearse.shrink import (
    AGE,
    STEPS,
    SYNCHRONOUS,
    as_overrides,
    covering_layouts,
    long_completions,
    tiny_recipe,
)
from nemo_rl_moe.spec.asynchrony import Lookahead
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.spec.plan import Plan
from nemo_rl_moe.spec.vllm import VllmLayout
from nemo_rl_moe.spec.vllm_install import why_no_vllm, why_not_on_cpu
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)

_GENERATION = "policy.generation"


@dataclass(frozen=True)
class _Engine:
    name: str
    ranks: int
    values: dict[str, Any]  # that select it


@dataclass(frozen=True)
class EngineTrial:
    """A tiny recipe with the engine, in its placement."""

    name: str
    recipe: LoadedRecipe
    ranks: int  # of the policy
    apart: int  # the engine's own

    def passes(self, cluster: Launcher) -> bool:
        """Log each verdict. Only a synchronous run's samples can be held to the trainer's."""
        try:
            if not self._agrees(trace(self.recipe.with_overrides([SYNCHRONOUS]), cluster).metrics):
                return False
            if Lookahead.of(self.recipe.settings).steps:
                return self._stays_young(trace(self.recipe, cluster).metrics)
        except EngineMismatch as mismatch:
            logger.info(f"  MISMATCH: {self.name}: {mismatch}")
            return False
        return True

    def _agrees(self, metrics: list[Metrics]) -> bool:
        error = prob_error(metrics)
        assert error is not None, "a recipe that has an engine samples"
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


def rehearse_engine(plan: Plan, device: str) -> bool:
    """Whether the engine agreed with the policy, or could not be tried here."""
    if (trial := engine_trial(plan, device)) is None:
        return True
    with open_hosts(plan, device, trial.ranks, trial.apart) as cluster:
        return trial.passes(cluster)


def engine_trial(plan: Plan, device: str) -> EngineTrial | None:
    """None where there is nothing to try. Logs what had to be left out."""
    unusable = why_no_vllm(device) if plan.vllm else None
    if plan.vllm and device == "cpu":
        unusable = unusable or why_not_on_cpu(plan.fields) or _lacks_torchvision(plan)
    if unusable:
        logger.info(f"  The built-in engine took vLLM's place, as {unusable}.")
    is_apart = plan.placement.apart is not None
    if not is_apart and (unusable or not plan.vllm):
        return None

    room = most_ranks(plan, device) // (2 if is_apart else 1)  # for each side
    if not room:
        logger.info("  Left out, for want of a second GPU: the engine on ranks of its own.")
        return None
    room = min(room, plan.placement.generation.ranks)
    engine = _vllm(plan, device, room) if plan.vllm and not unusable else _built_in(plan, room)
    layout = covering_layouts(plan, min(room, 2))[0]
    if not is_apart:
        layout = replace(layout, ranks=max(layout.ranks, engine.ranks))
    apart = engine.ranks if is_apart else 0
    name = f"{engine.name}, {'apart from' if apart else 'colocated with'} {layout}"
    recipe = tiny_with_engine(plan, device, layout, engine, apart)
    return EngineTrial(name, recipe, layout.ranks, apart)


def _lacks_torchvision(plan: Plan) -> str | None:
    if plan.model.family.startswith("qwen3_5"):
        return "vLLM's Qwen3.5 imports torchvision, which its CPU build comes without"
    return None


def tiny_with_engine(
    plan: Plan, device: str, layout: Layout, engine: _Engine, apart: int
) -> LoadedRecipe:
    placement = {
        "cluster.device": device,
        "cluster.gpus_per_node": layout.ranks + apart,
        f"{_GENERATION}.colocated": {
            "enabled": not apart,
            "resources": {"gpus_per_node": apart or None},
        },
        f"{CFG}.optimizer.lr": 1e-2,  # so that weights one step old could not pass
        f"{CFG}.scheduler.lr_warmup_iters": 0,
        "policy.refit_buffer_size_gb": 1e-4,  # several buckets
    }
    is_rounded = engine.values.get("policy.precision") == "bfloat16"
    long = long_completions(plan, device) if is_rounded else []
    return tiny_recipe(plan, layout, *as_overrides(engine.values | placement), *long)


def _built_in(plan: Plan, room: int) -> _Engine:
    layout = covering_layouts(plan.engine_apart, room)[0] if plan.engine_apart else Layout(1)
    sizes = {FIELDS[kind]: getattr(layout, kind) for kind in ("tp", "pp", "ep", "etp")}
    values = {f"{_GENERATION}.mcore_generation_config": sizes}
    return _Engine(f"the built-in engine on {layout}", layout.ranks, values)


def _vllm(plan: Plan, device: str, room: int) -> _Engine:
    assert plan.vllm is not None
    layout = _cut(plan.vllm.layout, room)
    cfg = {
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "expert_parallel_size": layout.ep,
        "gpu_memory_utilization": 0.3,
        "enforce_eager": plan.vllm.arguments.get("enforce_eager"),
        "env_vars": dict(plan.vllm.env_vars),
    }
    # The narrowest heads that vLLM's kernels take. On a GPU they need a 16-bit type, too.
    head = 64 if device == "cuda" else 32
    widths = {"head_dim": head, "hidden_size": 4 * head}
    if plan.fields.multi_latent_attention and device == "cuda":
        widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
        widths |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
    elif plan.fields.multi_latent_attention:
        widths = {"qk_rope_head_dim": 8, "qk_nope_head_dim": head - 8}
    if is_delta_net := isinstance(plan.model.options.recurrent, GatedDeltaNet):
        widths |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    values = {
        f"{_GENERATION}.backend": "vllm",
        f"{_GENERATION}.vllm_cfg": cfg,
        f"{_GENERATION}.vllm_kwargs": None,  # they suit the real model's size
        "policy.precision": "bfloat16" if device == "cuda" or is_delta_net else "float32",
        **{f"policy.hf_config_overrides.{name}": width for name, width in widths.items()},
    }
    return _Engine(f"vLLM as {layout}", layout.ranks, values)


def _cut(real: VllmLayout, room: int) -> VllmLayout:
    """One replica with each size cut to 2, less the kinds for which there is no room."""
    sizes = []
    for size in (real.tp, real.dp, real.pp):
        sizes.append(2 if size > 1 and room >= 2 else 1)
        room //= sizes[-1]
    tp, dp, pp = sizes
    return VllmLayout(tp * dp * pp, tp, pp, tp * dp if real.ep > 1 else 1)
