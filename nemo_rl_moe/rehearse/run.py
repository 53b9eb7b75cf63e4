"""Run a rehearsal and say what it showed."""

import logging
import math
from collections.abc import Iterator
from itertools import chain

from nemo_rl_moe.checks.check import require_runnable
from nemo_rl_moe.checks.explain import differences, effective_values
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.cluster.workers import Launcher
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY, CodeRef
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.rehearse.compare import (
    MOST_PROB_ERROR,
    MOST_PROB_ERROR_IN_FLOAT32,
    TOLERANCE,
    prob_error,
    trace,
)
from nemo_rl_moe.rehearse.engine import rehearse_engine
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts, record_on_one_cpu_rank
from nemo_rl_moe.rehearse.lockstep import Recording, compare, record
from nemo_rl_moe.rehearse.shrink import (
    AGE,
    STEPS,
    covering_layouts,
    layout_of_role,
    long_completions,
    pairs_of_kinds,
    synchronous,
    tiny_recipe,
)
from nemo_rl_moe.rehearse.tiny_model import MOMENT_DTYPES
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig

logger = logging.getLogger(__name__)

_SEEDS_FOR_A_GRADIENT = 6
_ENGINE_DIFFERS = "the engine does not compute the policy's model"
_VLLM_KWARGS = "policy.generation.vllm_kwargs"


def rehearse(recipe: LoadedRecipe, device: str = "cpu", verbose: bool = False) -> bool:
    """Run a rehearsal. True if all layouts match one CPU rank and the engine matches the policy."""
    resolved = ResolvedConfig.of(recipe)
    require_runnable(resolved)
    for model in (resolved, *resolved.roles.values()):
        if model.source is None:
            message = "has an unknown shape. Name a folder that holds its config.json."
            raise RecipeError([model.at(MODEL_KEY, message)])
    with driver_environment(resolved.recipe.with_overrides([f"cluster.device={device}"]).settings):
        layouts = covering_layouts(resolved, most_ranks(resolved, device))
        with open_hosts(resolved, device, max(layout.ranks for layout in layouts)) as cluster:
            rehearsal = Rehearsal(resolved, device, cluster)
            rehearsal.run(layouts, verbose)
        if not rehearse_engine(resolved, device):
            rehearsal.failures.append(_ENGINE_DIFFERS)
    rehearsal.log_what_it_cannot_show(layouts)
    if not rehearsal.failures:
        logger.info("The rehearsal passed.")
        return True
    logger.info(f"The rehearsal FAILED: {', and '.join(dict.fromkeys(rehearsal.failures))}.")
    if rehearsal.layout_differs in rehearsal.failures and resolved.get(LOSS_KEY):
        logger.info(f"  {LOSS_KEY} must not mix sequences: the layout decides which meet.")
    return False


class Rehearsal:
    """Runs a tiny copy of a recipe in each layout, and collects the failures."""

    def __init__(self, resolved: ResolvedConfig, device: str, cluster: Launcher) -> None:
        self.resolved = resolved
        self.device = device
        self.cluster = cluster
        self.section = resolved.algorithm.section
        self.kernels: dict[str, None] = {}  # those that the compared runs used, in order
        self.failures: list[str] = []  # a clause for each run that failed
        cause = "the device or the layout" if device == "cuda" else "the layout"
        self.layout_differs = f"{cause} changes the numbers"

    def run(self, layouts: list[Layout], verbose: bool) -> bool:
        """Compare each layout with one CPU rank, log each verdict, and say whether all agreed."""
        resolved, on_gpus = self.resolved, self.device == "cuda"
        shown = " and ".join(map(str, layouts))
        logger.info(
            f"Rehearsing {resolved.recipe.name}, which has {resolved.layout}, "
            f"as {shown} on {self.device}."
        )
        for name, role in resolved.roles.items():
            own = " and ".join(str(layout_of_role(role, each.ranks)) for each in layouts)
            logger.info(f"The {name} is a tiny {role.model.family}, as {own} on the same ranks.")
        self._log_asynchrony()
        if resolved.has_turns:
            logger.info("Episodes have several turns, with a script in the place of your code.")
        for key in (LOSS_KEY, ESTIMATOR_KEY):
            if (named := CodeRef.at(resolved.recipe, key)).is_own and resolved.algorithm.generates:
                logger.info(f"Every run uses {key} = {named.function}.")
        if verbose:
            logger.info(
                "\n".join(_kept_and_shrunk(resolved, ResolvedConfig.of(self._tiny(layouts[0]))))
            )
        logger.info(
            f"Largest differences from one CPU rank over {STEPS} steps in float32 "
            f"(limit {TOLERANCE:g}):"
        )
        compared = list(layouts)
        if on_gpus and Layout(1) not in layouts:
            compared.append(Layout(1))  # one GPU alone tells a kernel's fault from a collective's
        self._compare(compared)
        long = long_completions(resolved, self.device)
        if long and resolved.model.options.recurrent:
            one_step = [*long, *synchronous(resolved.recipe), f"{self.section}.max_num_steps=1"]
            self._compare(layouts[:1], *one_step, title=", one step with long completions")
        self._run_in_low_precision(layouts[0], *long)
        return not self.failures

    def log_what_it_cannot_show(self, layouts: list[Layout]) -> None:
        if left_out := pairs_of_kinds(self.resolved.layout) - pairs_of_kinds(*layouts):
            pairs = sorted(" with ".join(sorted(pair)) for pair in left_out)
            logger.info(f"Left out, for want of GPUs: {', '.join(pairs)}.")
        cuda = "" if self.device == "cuda" else "CUDA kernels and NCCL, which --device cuda tries; "
        kwargs = "vllm_kwargs; " if self.resolved.get(_VLLM_KWARGS) else ""
        in_flight = (
            "in-flight updates; " if MaxStaleness.of(self.resolved.settings).in_flight else ""
        )
        turns = "your code between turns; " if self.resolved.has_turns else ""
        apart = "a role's own GPUs; " if self.resolved.placement.roles else ""
        logger.info(
            f"Computed with {' and '.join(self.kernels)}. Cannot vouch for: {cuda}memory use and "
            f"speed; the real weights, tokenizer, data and reward; {turns}{kwargs}{in_flight}"
            f"{apart}faults that only appear at sizes above 2."
        )

    def _log_asynchrony(self) -> None:
        staleness = MaxStaleness.of(self.resolved.settings)
        if staleness.steps:
            cut = f", not {staleness.steps}" if staleness.steps > AGE else ""
            logger.info(f"Generation runs {AGE} step ahead of training{cut}.")
        if staleness.in_flight:
            logger.info(
                "In-flight weight updates are switched off: with them, no two runs sample alike."
            )

    def _tiny(self, layout: Layout, *more: str) -> LoadedRecipe:
        return tiny_recipe(self.resolved, layout, f"cluster.device={self.device}", *more)

    def _reference(self, *more: str) -> tuple[int, Recording]:
        """Record a run on one CPU rank, with the first seed that gives every step a gradient."""
        first = self.resolved.algorithm.seed
        for seed in range(first, first + _SEEDS_FOR_A_GRADIENT):
            recipe = self._tiny(Layout(1), *more, f"{self.section}.seed={seed}")
            if self.device == "cuda":
                recording = record_on_one_cpu_rank(recipe)
            else:
                recording = record(recipe, self.cluster)
            if not recording.has_a_zero_gradient:
                return seed, recording
        raise RunError(
            "Gradients are zero, which would prove nothing. Do a group's completions differ?"
        )

    def _compare(self, layouts: list[Layout], *more: str, title: str = "") -> None:
        """Run each layout once, in lockstep with one CPU rank. `more` are overrides for all."""
        seed, reference = self._reference(*more)
        for layout in layouts:
            recipe = self._tiny(layout, *more, f"{self.section}.seed={seed}")
            recording = record(recipe, self.cluster, reference)
            self.kernels[recording.kernels] = None
            found = compare(reference, recording)
            figures, failure = str(found), None
            if (error := prob_error(recording.trace.metrics)) is not None:
                figures += f", token_mult_prob_error {error:.5f}"
                if not error <= MOST_PROB_ERROR_IN_FLOAT32:
                    figures += f" (limit {MOST_PROB_ERROR_IN_FLOAT32:g})"
                    failure = _ENGINE_DIFFERS
            if not found.agrees:
                failure = self.layout_differs
            self._report(failure, f"{layout}{title}: {figures}")

    def _run_in_low_precision(self, layout: Layout, *more: str) -> None:
        """Run briefly in the recipe's own precision, which is too coarse to match a reference.

        It runs synchronously, since stale samples would add an error that is not rounding.
        """
        if not (overrides := low_precisions(self.resolved, self.device)):
            return
        short = [*chain(*overrides.values()), *more, f"{self.section}.max_num_steps=2"]
        short += synchronous(self.resolved.recipe)
        steps = trace(self._tiny(layout, *short), self.cluster).metrics
        precision = " and ".join(overrides)
        text = f"{layout} in {precision}: gradient norm {steps[-1]['train/grad_norm']:.3g}"
        if (error := prob_error(steps)) is not None:
            text += f", token_mult_prob_error {error:.3f} (limit {MOST_PROB_ERROR:g})"
        if not all(math.isfinite(step["train/loss"] + step["train/grad_norm"]) for step in steps):
            self._report(f"training in {precision} is not finite", text, "NOT FINITE")
        else:
            agrees = error is None or error <= MOST_PROB_ERROR
            self._report(None if agrees else _ENGINE_DIFFERS, text)

    def _report(self, failure: str | None, text: str, verdict: str = "MISMATCH") -> None:
        logger.info(f"  {verdict if failure else 'ok'}: {text}")
        if failure:
            self.failures.append(failure)


def low_precisions(resolved: ResolvedConfig, device: str) -> dict[str, list[str]]:
    """The recipe's precisions below float32 by name, with the overrides that restore each."""
    found = {"bfloat16": ["policy.precision=bfloat16"]} if resolved.fields.bf16 else {}
    if resolved.fields.moe_expert_precision:
        name = "MXFP8" if device == "cuda" else "emulated MXFP8"
        found[name] = [f"{CFG}.moe_expert_precision=mxfp8"]
    if rounded := [key for key in MOMENT_DTYPES if resolved.get(key) == "torch.bfloat16"]:
        found["bfloat16 moments"] = [f"{key}=torch.bfloat16" for key in rounded]
    return found


def _kept_and_shrunk(real: ResolvedConfig, tiny: ResolvedConfig) -> Iterator[str]:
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
