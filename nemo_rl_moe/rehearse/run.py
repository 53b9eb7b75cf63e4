"""Run a rehearsal and say what it showed."""

import math
from collections.abc import Callable, Iterator

from nemo_rl_moe.batch import Launcher
from nemo_rl_moe.cluster.in_process import driver_environment
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.loop import Metrics
from nemo_rl_moe.plan.check import require_runnable
from nemo_rl_moe.plan.effective import CFG
from nemo_rl_moe.plan.explain import differences, effective_values
from nemo_rl_moe.plan.layout import Layout
from nemo_rl_moe.plan.plan import MODEL_KEY, Plan
from nemo_rl_moe.rehearse.compare import DRIFT_TOLERANCE, TOLERANCE, difference, trace
from nemo_rl_moe.rehearse.hosts import most_ranks, open_hosts, trace_on_one_cpu_rank
from nemo_rl_moe.rehearse.shrink import STEPS, as_overrides, covering_layouts, layout_overrides, pairs_of_kinds, shrunk

_CANNOT_VOUCH = (
    "Cannot vouch for: {}memory use and speed; the real weights, tokenizer, data and reward; "
    "faults that only appear at sizes above 2."
)
# Generation and training use different attention kernels. Rounding parts them by a few percent, a wrong kernel by more.
_MOST_PROB_ERROR = 1.2


def rehearse(recipe: LoadedRecipe, say: Callable[[str], None], device: str = "cpu") -> bool:
    """Whether every layout on `device` agreed with one CPU rank."""
    plan = Plan.of(recipe)
    require_runnable(plan)
    if plan.source is None:
        raise RecipeError([plan.at(MODEL_KEY, "has an unknown shape. Name a folder that holds its config.json.")])
    with driver_environment(plan.recipe.with_overrides([f"cluster.device={device}"]).settings):
        layouts = covering_layouts(plan, most_ranks(plan, device))
        with open_hosts(plan, device, max(layout.ranks for layout in layouts), say) as cluster:
            return _rehearse(plan, layouts, device, cluster, say)


def _rehearse(plan: Plan, layouts: list[Layout], device: str, cluster: Launcher, say: Callable[[str], None]) -> bool:
    def tiny(layout: Layout, *more: str) -> LoadedRecipe:
        overrides = [*as_overrides(shrunk(plan)), *layout_overrides(plan, layout), f"cluster.device={device}"]
        return plan.recipe.with_overrides([*overrides, *more])

    on_gpus = device == "cuda"
    say(f"Rehearsing {plan.recipe.name}, which has {plan.layout}, as {' and '.join(map(str, layouts))} on {device}.")
    for line in _kept_and_shrunk(plan, Plan.of(tiny(layouts[0]))):
        say(line)
    reference = trace_on_one_cpu_rank(tiny(Layout(1))) if on_gpus else trace(tiny(Layout(1)), cluster)
    if not any(metrics["train/grad_norm"] > 0 for metrics in reference.metrics):
        raise RunError("Every gradient was zero, so a comparison would prove nothing. Do a group's completions differ?")
    limits = f"limit {TOLERANCE:g}; {DRIFT_TOLERANCE:g} for single tensors after updates"
    say(f"Largest differences from one CPU rank over {STEPS} steps in float32 ({limits}):")
    agrees = True
    # One GPU alone tells a kernel's fault from a collective's.
    for layout in dict.fromkeys([*layouts, Layout(1)]) if on_gpus else layouts:
        found = difference(reference, trace(tiny(layout), cluster))
        say(f"  {'ok' if found.agrees else 'MISMATCH'}: {layout}: {found}")
        agrees &= found.agrees
    coarse = {"bfloat16": "policy.precision=bfloat16"} if plan.fields["bf16"] else {}
    if plan.fields["moe_expert_precision"]:
        coarse["MXFP8" if on_gpus else "emulated MXFP8"] = f"{CFG}.moe_expert_precision=mxfp8"
    if coarse:
        # Rounding changes the samples, so there is no other run to compare with.
        last = trace(tiny(layouts[0], *coarse.values(), "grpo.max_num_steps=2"), cluster).metrics[-1]
        verdict = _verdict_alone(last)
        say(
            f"  {verdict}: {layouts[0]} in {' and '.join(coarse)}: gradient norm {last['train/grad_norm']:.3g}, "
            f"token_mult_prob_error {last['train/token_mult_prob_error']:.3f} (limit {_MOST_PROB_ERROR:g})"
        )
        agrees &= verdict == "ok"
    if left_out := pairs_of_kinds(plan.layout) - pairs_of_kinds(*layouts):
        say(f"Left out, for want of GPUs: {', '.join(sorted(' with '.join(sorted(pair)) for pair in left_out))}.")
    say(_CANNOT_VOUCH.format("" if on_gpus else "CUDA kernels and NCCL, which --device cuda tries; "))
    cause = "the device or the layout" if on_gpus else "the layout"
    say("The rehearsal passed." if agrees else f"The rehearsal FAILED: {cause} changes the numbers.")
    return agrees


def _verdict_alone(metrics: Metrics) -> str:
    if not math.isfinite(metrics["train/loss"] + metrics["train/grad_norm"]):
        return "NOT FINITE"
    return "ok" if metrics["train/token_mult_prob_error"] <= _MOST_PROB_ERROR else "MISMATCH"


def _kept_and_shrunk(real: Plan, tiny: Plan) -> Iterator[str]:
    changed, values = differences(real, tiny), effective_values(real)

    def short(name: str) -> str:
        return name.removeprefix("policy.").removeprefix("megatron_cfg.")

    def is_set(name: str) -> bool:
        return real.backend[name].origin != "megatron" if name in real.backend else real.stated(name)

    kept = [f"{short(name)}={show(value)}" for name, value in values.items() if name not in changed and is_set(name)]
    yield "Kept:\n  " + "\n  ".join(kept)
    noise = ("policy.hf_config_overrides", "logger.", "moe_layer_freq")
    listed = [
        f"{short(name)}: {show(a)} -> {show(b)}" for name, (a, b) in changed.items() if not name.startswith(noise)
    ]
    yield "Shrunk:\n  " + "\n  ".join(listed)
