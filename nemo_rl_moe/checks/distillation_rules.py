"""Rules on distillation: what its loss cannot do, and which teacher each source has."""

from collections.abc import Iterator

from nemo_rl_moe.config.algorithms import OPDAlgorithm
from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY
from nemo_rl_moe.config.inactive import ASYNC_RL, OPD
from nemo_rl_moe.config.rewards import has_rewards
from nemo_rl_moe.config.teachers import (
    MODELS,
    PLACEMENT,
    is_a_size,
    origins_of,
    teacher_models,
    teacher_of,
)
from nemo_rl_moe.errors import Finding, did_you_mean
from nemo_rl_moe.spec.resolved import ResolvedConfig

_ENABLED, _DEFAULT = f"{OPD}.enabled", f"{OPD}.default_teacher_alias"


def top_k(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Rules on the `distillation` section."""
    key, cfg = "distillation.topk_logits_k", resolved.settings["loss_fn"]
    if resolved.get(key) == 1 and not cfg["zero_outside_topk"]:
        yield resolved.at(
            key,
            "gives both models a probability of 1 on that token, so nothing is learned.\n"
            "  Use 2 or more, or set loss_fn.zero_outside_topk=true.",
        )
    instead = {
        LOSS_KEY: f"For a loss of your own, use `grpo` with {ESTIMATOR_KEY}=opd.",
        ASYNC_RL: f"Set {resolved.algorithm.async_key}.enabled=true to let generation run ahead.",
    }
    for unread, advice in instead.items():
        if resolved.stated(unread):
            message = f"{unread} has no effect beside `distillation`. {advice}"
            yield resolved.recipe.finding("warning", unread, message)


def teachers(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Rules on `on_policy_distillation`, which goes together with the `opd` estimator."""
    if not isinstance(resolved.algorithm, OPDAlgorithm):
        if resolved.get(_ENABLED):
            advice = f"Set {ESTIMATOR_KEY}=opd, or this to false."
            yield resolved.at(_ENABLED, f"names teachers that nothing would ask. {advice}")
    elif not (resolved.get(_ENABLED) and teacher_models(resolved.recipe)):
        advice = f"Set {_ENABLED}=true, and {MODELS}.SOURCE=MODEL for each training source."
        yield resolved.at(ESTIMATOR_KEY, f"needs teachers.\n  {advice}")
    else:
        yield from _names(resolved)
        yield from _sizes(resolved)


def _names(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require a teacher for each source. A teacher of no source is a misspelling, or is wasted."""
    recipe, default = resolved.recipe, resolved.get(_DEFAULT)
    models, taught = teacher_models(recipe), sources(recipe, "train")
    if resolved.algorithm.validates and not has_rewards(recipe):  # so teachers judge a validation
        taught += sources(recipe, "validation")
    labels = [source.label for source in taught]

    def error(key: str, text: str) -> Finding:
        return recipe.finding("error", key, f"{key} {text}")

    if default and default not in models:
        yield resolved.at(_DEFAULT, f"is not a name in {MODELS}.{did_you_mean(default, models)}")
    for name in models:
        if "." in name:
            yield error(MODELS, f"has a name with a dot, {name}. Give its source another `name`.")
        elif name not in labels and name != default:
            hint = did_you_mean(name, labels) or f" They are {', '.join(labels)}."
            yield error(f"{MODELS}.{name}", f"has the name of no training source.{hint}")
    for name in resolved.get(f"{PLACEMENT}.teacher_overrides") or ():
        if name not in models:
            key = f"{PLACEMENT}.teacher_overrides.{name}"
            yield error(key, f"is not a name in {MODELS}.{did_you_mean(name, models)}")
    for source in taught:
        if teacher_of(recipe, source.label) is None:
            is_strict = resolved.get(f"{OPD}.strict_agent_name_match")
            fallback = "" if is_strict else f", or {_DEFAULT}"
            yield error(source.path, f"has no teacher. Set {MODELS}.{source.label}{fallback}.")


def _sizes(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Check each `num_nodes` and `gpus_per_node`. The roles' own check has the other keys."""
    stated = (origins_of(resolved.recipe, name) for name in teacher_models(resolved.recipe))
    keys = (each.get(name) for each in stated for name in ("num_nodes", "gpus_per_node"))
    for key in dict.fromkeys(filter(None, keys)):
        if not resolved.get(f"{PLACEMENT}.enabled"):
            yield resolved.at(key, f"has no effect: {PLACEMENT}.enabled is false.", "note")
        elif not is_a_size(resolved.get(key)):
            yield resolved.at(key, "is refused: it must be a whole number above 0.")
