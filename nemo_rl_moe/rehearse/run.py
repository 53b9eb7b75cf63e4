"""Run a rehearsal and say what it showed."""

import itertools
import logging
import math
from collections.abc import Iterator

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.checks.explain import differences, effective_values
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY, Named
from nemo_rl_moe.config.interactions import interactions
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.rehearse.compare import TOLERANCE, trace
from nemo_rl_moe.rehearse.engine import MOST_PROB_ERROR, rehearse_engine
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts, record_on_one_cpu_rank
from nemo_rl_moe.rehearse.lockstep import Comparison, Recording, compare, record
from nemo_rl_moe.rehearse.shrink import (
    AGE,
    STEPS,
    SYNCHRONOUS,
    covering_layouts,
    pairs_of_kinds,
    tiny_recipe,
)
from nemo_rl_moe.spec.asynchrony import Lookahead
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.plan import MODEL_KEY, Plan
from nemo_rl_moe.types import Metrics

logger = logging.getLogger(__name__)

_SEEDS_FOR_A_GRADIENT = 6
_PROB_ERROR = "train/token_mult_prob_error"  # which a supervised run lacks
_VLLM_KWARGS = "policy.generation.vllm_kwargs"


def rehearse(recipe: LoadedRecipe, device: str = "cpu", verbose: bool = False) -> bool:
    """Whether every layout on `device` agreed with one CPU rank, and the engine with the policy."""
    plan = Plan.of(recipe)
    require_runnable(plan)
    if plan.source is None:
        raise RecipeError(
            [plan.at(MODEL_KEY, "has an unknown shape. Name a folder that holds its config.json.")]
        )
    with driver_environment(plan.recipe.with_overrides([f"cluster.device={device}"]).settings):
        layouts = covering_layouts(plan, most_ranks(plan, device))
        with open_hosts(plan, device, max(layout.ranks for layout in layouts)) as cluster:
            rehearsal = Rehearsal(plan, device, cluster)
            layouts_agree = rehearsal.run(layouts, verbose)
        engine_agrees = rehearse_engine(plan, device)
    rehearsal.log_what_it_cannot_show(layouts)
    if not layouts_agree:
        cause = "the device or the layout" if device == "cuda" else "the layout"
        logger.info(f"The rehearsal FAILED: {cause} changes the numbers.")
        if plan.get(LOSS_KEY):
            logger.info(f"  {LOSS_KEY} must not mix sequences: the layout decides which meet.")
    elif not engine_agrees:
        logger.info("The rehearsal FAILED: the engine does not compute the policy's model.")
    else:
        logger.info("The rehearsal passed.")
    return layouts_agree and engine_agrees


class Rehearsal:
    def __init__(self, plan: Plan, device: str, cluster: Launcher) -> None:
        self.plan = plan
        self.device = device
        self.cluster = cluster
        self.section = plan.recipe.section
        self.kernels: dict[str, None] = {}  # what has computed in the compared runs, in order
        self.seeds = itertools.count(plan.get("grpo.seed"))
        self.references: list[tuple[int, Recording]] = []  # each with its seed

    def run(self, layouts: list[Layout], verbose: bool) -> bool:
        """Compare each layout with one CPU rank, log each verdict, and say whether all agreed."""
        plan, on_gpus = self.plan, self.device == "cuda"
        shown = " and ".join(map(str, layouts))
        logger.info(
            f"Rehearsing {plan.recipe.name}, which has {plan.layout}, as {shown} on {self.device}."
        )
        self._log_asynchrony()
        for key in (LOSS_KEY, ESTIMATOR_KEY):
            if (named := Named.at(plan.recipe, key)).is_own and not plan.recipe.is_supervised:
                logger.info(f"Every run uses {key} = {named.function}.")
        if verbose:
            logger.info("\n".join(_kept_and_shrunk(plan, Plan.of(self._tiny(layouts[0])))))
        logger.info(
            f"Largest differences from one CPU rank over {STEPS} steps in float32 "
            f"(limit {TOLERANCE:g}):"
        )
        compared = list(layouts)
        if on_gpus and Layout(1) not in layouts:
            compared.append(Layout(1))  # one GPU alone tells a kernel's fault from a collective's
        verdicts = [self._agrees(layout) for layout in compared]
        verdicts.append(self._runs_in_low_precision(layouts[0]))
        return all(verdicts)

    def log_what_it_cannot_show(self, layouts: list[Layout]) -> None:
        if left_out := pairs_of_kinds(self.plan.layout) - pairs_of_kinds(*layouts):
            pairs = sorted(" with ".join(sorted(pair)) for pair in left_out)
            logger.info(f"Left out, for want of GPUs: {', '.join(pairs)}.")
        cuda = "" if self.device == "cuda" else "CUDA kernels and NCCL, which --device cuda tries; "
        kwargs = "vllm_kwargs; " if self.plan.vllm and self.plan.get(_VLLM_KWARGS) else ""
        in_flight = "in-flight updates; " if Lookahead.of(self.plan.settings).in_flight else ""
        turns = "tools and environments; " if interactions(self.plan.recipe) else ""
        logger.info(
            f"Computed with {' and '.join(self.kernels)}. Cannot vouch for: {cuda}memory use and "
            f"speed; the real weights, tokenizer, data and reward; {turns}{kwargs}{in_flight}"
            "faults that only appear at sizes above 2."
        )

    def _log_asynchrony(self) -> None:
        lookahead = Lookahead.of(self.plan.settings)
        if lookahead.steps:
            cut = f", not {lookahead.steps}" if lookahead.steps > AGE else ""
            logger.info(f"Generation runs {AGE} step ahead of training{cut}.")
        if lookahead.in_flight:
            logger.info(
                "In-flight weight updates are switched off: with them, no two runs sample alike."
            )

    def _tiny(self, layout: Layout, *more: str) -> LoadedRecipe:
        return tiny_recipe(self.plan, layout, f"cluster.device={self.device}", *more)

    def _next_reference(self) -> tuple[int, Recording]:
        """One CPU rank's run, under the next seed that gives every optimizer step a gradient."""
        for seed in itertools.islice(self.seeds, _SEEDS_FOR_A_GRADIENT):
            recipe = self._tiny(Layout(1), f"{self.section}.seed={seed}")
            if self.device == "cuda":
                recording = record_on_one_cpu_rank(recipe)
            else:
                recording = record(recipe, self.cluster)
            if not recording.has_a_zero_gradient:
                return seed, recording
        raise RunError(
            "Gradients are zero, which would prove nothing. Do a group's completions differ?"
        )

    def _compare(self, layout: Layout, index: int) -> Comparison:
        """Run `layout` against the reference of that number."""
        if index == len(self.references):
            self.references.append(self._next_reference())
        seed, reference = self.references[index]
        recipe = self._tiny(layout, f"{self.section}.seed={seed}")
        recording = record(recipe, self.cluster, reference)
        self.kernels[recording.kernels] = None
        return compare(reference, recording)

    def _agrees(self, layout: Layout) -> bool:
        """Whether it agrees under the first seed, or else under both of the next two.

        Now and then rounding settles a tie between two tokens or experts otherwise. A fault does
        not need a tie.
        """
        found = self._compare(layout, 0)
        if not found.agrees and self._compare(layout, 1).agrees:
            last = self._compare(layout, 2)
            if last.agrees:
                first, second, third = (seed for seed, _ in self.references)
                logger.info(f"  ok: {layout}, with seeds {second} and {third}: {last}")
                logger.info(
                    f"      Seed {first} alone differed, as a tie in sampling or routing makes it: "
                    f"{found}"
                )
                return True
        logger.info(f"  {'ok' if found.agrees else 'MISMATCH'}: {layout}: {found}")
        return found.agrees

    def _runs_in_low_precision(self, layout: Layout) -> bool:
        """Try the recipe's own precision. Rounding changes the samples, so it has no reference.

        It runs synchronously, as an older sample's error would not be rounding.
        """
        overrides = {"bfloat16": "policy.precision=bfloat16"} if self.plan.fields.bf16 else {}
        if self.plan.fields.moe_expert_precision:
            name = "MXFP8" if self.device == "cuda" else "emulated MXFP8"
            overrides[name] = f"{CFG}.moe_expert_precision=mxfp8"
        if not overrides:
            return True
        short = [*overrides.values(), SYNCHRONOUS, f"{self.section}.max_num_steps=2"]
        last = trace(self._tiny(layout, *short), self.cluster).metrics[-1]
        verdict, figures = _verdict_alone(last), f"gradient norm {last['train/grad_norm']:.3g}"
        if error := last.get(_PROB_ERROR):
            figures += f", token_mult_prob_error {error:.3f} (limit {MOST_PROB_ERROR:g})"
        logger.info(f"  {verdict}: {layout} in {' and '.join(overrides)}: {figures}")
        return verdict == "ok"


def _verdict_alone(metrics: Metrics) -> str:
    if not math.isfinite(metrics["train/loss"] + metrics["train/grad_norm"]):
        return "NOT FINITE"
    return "ok" if metrics.get(_PROB_ERROR, 1.0) <= MOST_PROB_ERROR else "MISMATCH"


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
