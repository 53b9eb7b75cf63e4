"""Run a rehearsal and say what it showed."""

import math
from collections.abc import Callable, Iterator

from nemo_rl_moe.cluster.actors import Cluster, open_cluster
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import RecipeError, RunError
from nemo_rl_moe.plan.check import require_runnable
from nemo_rl_moe.plan.effective import CFG
from nemo_rl_moe.plan.explain import differences, effective_values
from nemo_rl_moe.plan.layout import Layout
from nemo_rl_moe.plan.plan import MODEL_KEY, Plan
from nemo_rl_moe.rehearse.compare import DRIFT_TOLERANCE, TOLERANCE, difference, trace
from nemo_rl_moe.rehearse.shrink import STEPS, as_overrides, covering_layouts, layout_overrides, shrunk

_CANNOT_VOUCH = (
    "Cannot vouch for: CUDA kernels, NCCL, memory use and speed; the real weights, tokenizer, data and reward; "
    "faults that only appear at sizes above 2."
)


def rehearse(recipe: LoadedRecipe, say: Callable[[str], None]) -> bool:
    """Whether every layout agreed with one rank."""
    plan = Plan.of(recipe)
    require_runnable(plan)
    if plan.source is None:
        raise RecipeError([plan.at(MODEL_KEY, "has an unknown shape. Name a folder that holds its config.json.")])
    layouts = covering_layouts(plan)
    with open_cluster(max(layout.ranks for layout in layouts), "cpu") as cluster:
        return _rehearse(plan, layouts, cluster, say)


def _rehearse(plan: Plan, layouts: list[Layout], cluster: Cluster, say: Callable[[str], None]) -> bool:
    def tiny(layout: Layout, *more: str) -> LoadedRecipe:
        return plan.recipe.with_overrides([*as_overrides(shrunk(plan)), *layout_overrides(plan, layout), *more])

    say(f"Rehearsing {plan.recipe.name}, which has {plan.layout}, as {' and '.join(map(str, layouts))}.")
    for line in _kept_and_shrunk(plan, Plan.of(tiny(layouts[0]))):
        say(line)
    reference = trace(tiny(Layout(1)), cluster)
    if not any(metrics["train/grad_norm"] > 0 for metrics in reference.metrics):
        raise RunError("Every gradient was zero, so a comparison would prove nothing. Do a group's completions differ?")
    limits = f"limit {TOLERANCE:g}; {DRIFT_TOLERANCE:g} for single tensors after updates"
    say(f"Largest differences from one rank over {STEPS} steps in float32 ({limits}):")
    agrees = True
    for layout in layouts:
        found = difference(reference, trace(tiny(layout), cluster))
        say(f"  {'ok' if found.agrees else 'MISMATCH'}: {layout}: {found}")
        agrees &= found.agrees
    coarse = {"bfloat16": "policy.precision=bfloat16"} if plan.fields["bf16"] else {}
    if plan.fields["moe_expert_precision"]:
        coarse["emulated MXFP8"] = f"{CFG}.moe_expert_precision=mxfp8"
    if coarse:
        # Rounding changes the samples, so there is nothing to compare with.
        last = trace(tiny(layouts[0], *coarse.values(), "grpo.max_num_steps=2"), cluster).metrics[-1]
        finite = math.isfinite(last["train/loss"] + last["train/grad_norm"])
        say(
            f"  {'ok' if finite else 'NOT FINITE'}: {layouts[0]} in {' and '.join(coarse)}: "
            f"gradient norm {last['train/grad_norm']:.3g}, not compared"
        )
        agrees &= finite
    say(_CANNOT_VOUCH)
    say("The rehearsal passed." if agrees else "The rehearsal FAILED: the layout changes the numbers.")
    return agrees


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
