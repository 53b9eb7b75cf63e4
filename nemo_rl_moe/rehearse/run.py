"""Run a rehearsal and say what it showed."""

import itertools
import logging
import math
from collections.abc import Iterator

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.checks.explain import differences, effective_values
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.rehearse.compare import TOLERANCE, trace
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts, record_on_one_cpu_rank
from nemo_rl_moe.rehearse.lockstep import Comparison, Recording, compare, record
from nemo_rl_moe.rehearse.shrink import (
    STEPS,
    as_overrides,
    covering_layouts,
    layout_overrides,
    pairs_of_kinds,
    shrunk,
)
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.plan import MODEL_KEY, Plan
from nemo_rl_moe.trainer.loop import Metrics
from nemo_rl_moe.types import Launcher

logger = logging.getLogger(__name__)

_CANNOT_VOUCH = (
    "Cannot vouch for: {}memory use and speed; the real weights, tokenizer, data and reward; "
    "faults that only appear at sizes above 2."
)
# Generation and training use different attention kernels. Rounding parts them by a few percent, a wrong kernel by more.
_MOST_PROB_ERROR = 1.2
_SEEDS_FOR_A_GRADIENT = 6


def rehearse(recipe: LoadedRecipe, device: str = "cpu", verbose: bool = False) -> bool:
    """Whether every layout on `device` agreed with one CPU rank."""
    plan = Plan.of(recipe)
    require_runnable(plan)
    if plan.source is None:
        raise RecipeError(
            [plan.at(MODEL_KEY, "has an unknown shape. Name a folder that holds its config.json.")]
        )
    with driver_environment(plan.recipe.with_overrides([f"cluster.device={device}"]).settings):
        layouts = covering_layouts(plan, most_ranks(plan, device))
        with open_hosts(plan, device, max(layout.ranks for layout in layouts)) as cluster:
            return Rehearsal(plan, device, cluster).run(layouts, verbose)


class Rehearsal:
    def __init__(self, plan: Plan, device: str, cluster: Launcher) -> None:
        self.plan, self.device, self.cluster = plan, device, cluster
        self.seeds = itertools.count(plan.get("grpo.seed"))
        self.references: list[tuple[int, Recording]] = []  # each with its seed

    def run(self, layouts: list[Layout], verbose: bool) -> bool:
        plan, on_gpus = self.plan, self.device == "cuda"
        shown = " and ".join(map(str, layouts))
        logger.info(
            f"Rehearsing {plan.recipe.name}, which has {plan.layout}, as {shown} on {self.device}."
        )
        for line in _kept_and_shrunk(plan, Plan.of(self._tiny(layouts[0]))) if verbose else ():
            logger.info(line)
        logger.info(
            f"Largest differences from one CPU rank over {STEPS} steps in float32 (limit {TOLERANCE:g}):"
        )
        # One GPU alone tells a kernel's fault from a collective's.
        verdicts = list(
            map(self._agrees, dict.fromkeys([*layouts, Layout(1)]) if on_gpus else layouts)
        )
        agrees = self._runs_in_low_precision(layouts[0]) and all(verdicts)
        if left_out := pairs_of_kinds(plan.layout) - pairs_of_kinds(*layouts):
            logger.info(
                f"Left out, for want of GPUs: {', '.join(sorted(' with '.join(sorted(pair)) for pair in left_out))}."
            )
        logger.info(
            _CANNOT_VOUCH.format(
                "" if on_gpus else "CUDA kernels and NCCL, which --device cuda tries; "
            )
        )
        cause = "the device or the layout" if on_gpus else "the layout"
        logger.info(
            "The rehearsal passed."
            if agrees
            else f"The rehearsal FAILED: {cause} changes the numbers."
        )
        return agrees

    def _tiny(self, layout: Layout, *more: str) -> LoadedRecipe:
        overrides = [*as_overrides(shrunk(self.plan)), *layout_overrides(self.plan, layout)]
        return self.plan.recipe.with_overrides([*overrides, f"cluster.device={self.device}", *more])

    def _reference(self, index: int) -> tuple[int, Recording]:
        """One CPU rank's run, with the next seed under which every optimizer step has a gradient."""
        if index == len(self.references):
            for seed in itertools.islice(self.seeds, _SEEDS_FOR_A_GRADIENT):
                recipe = self._tiny(Layout(1), f"grpo.seed={seed}")
                found = (
                    record_on_one_cpu_rank(recipe)
                    if self.device == "cuda"
                    else record(recipe, self.cluster)
                )
                if not found.has_a_zero_gradient:
                    self.references.append((seed, found))
                    break
            else:
                raise RunError(
                    "Gradients are zero, which would prove nothing. Do a group's completions differ?"
                )
        return self.references[index]

    def _compare(self, layout: Layout, index: int) -> Comparison:
        seed, reference = self._reference(index)
        return compare(
            reference, record(self._tiny(layout, f"grpo.seed={seed}"), self.cluster, reference)
        )

    def _agrees(self, layout: Layout) -> bool:
        """Now and then rounding settles a tie between two tokens or experts otherwise. A fault does not need a tie."""
        found = self._compare(layout, 0)
        if not found.agrees and all(
            (other := self._compare(layout, index)).agrees for index in (1, 2)
        ):
            first, *others = (seed for seed, _ in self.references[:3])
            logger.info(f"  ok: {layout}, with seeds {others[0]} and {others[1]}: {other}")
            logger.info(
                f"      Seed {first} alone differed, as a tie in sampling or routing makes it: {found}"
            )
            return True
        logger.info(f"  {'ok' if found.agrees else 'MISMATCH'}: {layout}: {found}")
        return found.agrees

    def _runs_in_low_precision(self, layout: Layout) -> bool:
        """Rounding changes the samples, so there is no other run to compare with."""
        overrides = {"bfloat16": "policy.precision=bfloat16"} if self.plan.fields.bf16 else {}
        if self.plan.fields.moe_expert_precision:
            overrides["MXFP8" if self.device == "cuda" else "emulated MXFP8"] = (
                f"{CFG}.moe_expert_precision=mxfp8"
            )
        if not overrides:
            return True
        last = trace(
            self._tiny(layout, *overrides.values(), "grpo.max_num_steps=2"), self.cluster
        ).metrics[-1]
        verdict = _verdict_alone(last)
        logger.info(
            f"  {verdict}: {layout} in {' and '.join(overrides)}: gradient norm {last['train/grad_norm']:.3g}, "
            f"token_mult_prob_error {last['train/token_mult_prob_error']:.3f} (limit {_MOST_PROB_ERROR:g})"
        )
        return verdict == "ok"


def _verdict_alone(metrics: Metrics) -> str:
    if not math.isfinite(metrics["train/loss"] + metrics["train/grad_norm"]):
        return "NOT FINITE"
    return "ok" if metrics["train/token_mult_prob_error"] <= _MOST_PROB_ERROR else "MISMATCH"


def _kept_and_shrunk(real: Plan, tiny: Plan) -> Iterator[str]:
    changed, values = differences(real, tiny), effective_values(real)

    def short(name: str) -> str:
        return name.removeprefix("policy.").removeprefix("megatron_cfg.")

    def is_set(name: str) -> bool:
        return (
            real.backend[name].origin != "megatron" if name in real.backend else real.stated(name)
        )

    kept = [
        f"{short(name)}={show(value)}"
        for name, value in values.items()
        if name not in changed and is_set(name)
    ]
    yield "Kept:\n  " + "\n  ".join(kept)
    noise = ("policy.hf_config_overrides", "logger.", "moe_layer_freq")
    listed = [
        f"{short(name)}: {show(a)} -> {show(b)}"
        for name, (a, b) in changed.items()
        if not name.startswith(noise)
    ]
    yield "Shrunk:\n  " + "\n  ".join(listed)
