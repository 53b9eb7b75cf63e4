"""Every finding on a recipe at once, and the overrides with which it passes on fewer GPUs."""

import math
from collections.abc import Iterator

from nemo_rl_moe.checks import (
    async_rules,
    code_rules,
    data_rules,
    distillation_rules,
    dtensor_rules,
    layout_rules,
    model_rules,
    mtp_rules,
    override_rules,
    ppo_rules,
    role_rules,
    training_rules,
)
from nemo_rl_moe.checks.classification import classify
from nemo_rl_moe.config.inactive import COLOCATED
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.errors import Finding, RecipeError
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import ENDS, FIELDS
from nemo_rl_moe.spec.resolved import ResolvedConfig

_OF_TRAINING = (training_rules.optimizer, dtensor_rules.training)
_FOR_ANY_MODEL = (
    classify,
    role_rules.resources,
    role_rules.vocabularies,
    role_rules.reward_model,
    layout_rules.split,
    layout_rules.engine_layout,
    layout_rules.rank_grids,
    layout_rules.one_process,
    layout_rules.sequence_parallelism,
    training_rules.lengths,
    *_OF_TRAINING,
    training_rules.other_algorithms,
    training_rules.head,
    model_rules.kernel_variables,
    data_rules.trackers,
)
_ON_POLICY = (
    training_rules.batch_sizes,
    async_rules.both_sections,
    async_rules.needless_age,
    async_rules.sampler,
)
_POLICY_GRADIENT = (
    *_ON_POLICY,
    training_rules.rewards,
    training_rules.loss,
    training_rules.uncorrected_engine,
    async_rules.correction,
    ppo_rules.kl_in_reward,
)
_OF_THE_ALGORITHM = {
    "dpo": (training_rules.dpo_terms,),
    "rm": (training_rules.reward_model,),
    "ppo": (*_POLICY_GRADIENT, ppo_rules.steps, ppo_rules.critic_batches),
    "grpo": (
        *_POLICY_GRADIENT,
        training_rules.groups,
        training_rules.estimator,
        distillation_rules.teachers,
    ),
    "distillation": (*_ON_POLICY, distillation_rules.top_k),
}
_ON_THE_DATA = (
    data_rules.data,
    data_rules.reasoning,
    code_rules.names,
    code_rules.turns,
    code_rules.gdpo,
)
_WITH_THE_SHAPE = (
    layout_rules.experts,
    layout_rules.heads_and_widths,
    layout_rules.pipeline_split,
    override_rules.unread,
    model_rules.router,
    model_rules.expert_switches,
    model_rules.recomputation,
    model_rules.lora_targets,
    model_rules.lengths,
    model_rules.exportability,
    model_rules.recurrent_kernels,
    mtp_rules.training,
)
_OF_A_ROLE = (layout_rules.rank_grids, layout_rules.sequence_parallelism)
_ORDER = ("unsupported", "error", "warning", "note")


def check(
    resolved: ResolvedConfig, with_the_data: bool = True, loading_code: bool = False
) -> list[Finding]:
    """Run every rule, and return the findings with the most serious first.

    The recipe can run if no finding `blocks`. `loading_code` imports the user's own code, which a
    run does anyway as it starts.
    """
    rules = (
        *_FOR_ANY_MODEL,
        *_OF_THE_ALGORITHM.get(resolved.algorithm.section, ()),
        *((code_rules.loaded,) if loading_code else ()),
        *(_ON_THE_DATA if with_the_data else ()),
        *(_WITH_THE_SHAPE if resolved.source else ()),
    )
    findings = [
        *resolved.recipe.findings,
        *resolved.findings,
        *(finding for rule in rules for finding in rule(resolved)),
        *resolved.engine.findings(resolved, "for_any_model"),
    ]
    if resolved.source:
        findings += resolved.engine.findings(resolved, "with_the_shape")
    # Roles that share a section have the same findings about it.
    findings += dict.fromkeys(f for role in resolved.roles.values() for f in check_role(role))
    # A key that only a fold has set needs no note, as the user never stated it.
    shown = resolved.recipe.shown
    return most_serious_first(
        [f for f in findings if f.level != "note" or lookup(shown, f.key, ...) is not ...]
    )


def check_role(role: ResolvedConfig) -> list[Finding]:
    """Run the rules on a model and its layout for one of a recipe's roles."""
    rules = (
        *_OF_A_ROLE,
        *(_OF_TRAINING if role.algorithm.trains else ()),
        *(_WITH_THE_SHAPE if role.source else ()),
    )
    return [
        *role.recipe.findings,
        *role.findings,
        *(finding for finding in classify(role) if role.as_role.is_its_own(finding.key)),
        *(finding for rule in rules for finding in rule(role)),
    ]


def most_serious_first(findings: list[Finding]) -> list[Finding]:
    """Sort by level. Unsupported features come first, and whole sections before single keys."""

    def rank(finding: Finding) -> tuple[int, bool]:
        return _ORDER.index(finding.level), finding.level == "unsupported" and "." in finding.key

    return sorted(findings, key=rank)


def require_runnable(resolved: ResolvedConfig) -> list[Finding]:
    """The warnings and notes of a recipe that can run. Raises RecipeError for one that cannot."""
    findings = check_role(resolved) if resolved.is_a_role else check(resolved)
    if blocking := [finding for finding in findings if finding.blocks]:
        raise RecipeError(blocking)
    return findings


_TP, _PP = (f"{CFG}.{FIELDS[kind]}" for kind in ("tp", "pp"))


def overrides_for(resolved: ResolvedConfig, gpus: int) -> list[str] | None:
    """Find overrides that run the recipe on as many of `gpus` as it can use, or return None.

    They say nothing about memory.
    """
    for ranks in range(gpus, 0, -1):
        for values in _candidates(resolved, ranks):
            overrides = [f"{resolved.recipe.spell(key)}={value}" for key, value in values.items()]
            changed = ResolvedConfig.of(resolved.recipe.with_overrides(overrides), resolved.folder)
            if not any(finding.blocks for finding in check(changed, with_the_data=False)):
                return overrides
    return None


def _candidates(resolved: ResolvedConfig, ranks: int) -> Iterator[dict[str, object]]:
    """Yield overrides to try: each parallel size cut to a divisor of `ranks`, then all 1."""
    for limit in dict.fromkeys((ranks, 1)):
        values: dict[str, object] = {"cluster.gpus_per_node": ranks}
        if resolved.get("cluster.num_nodes") > 1:
            values["cluster.num_nodes"] = 1
        if resolved.placement.non_colocated:
            values[COLOCATED] = "true"
        for key in (*(f"{CFG}.{name}" for name in FIELDS.values()), *resolved.engine.parallel_keys):
            if limit % (size := resolved.get(key) or 1):
                values[key] = math.gcd(size, limit)
        if values.get(_TP) == 1 and resolved.fields.sequence_parallel:
            values[f"{CFG}.sequence_parallel"] = "false"
        if _PP in values:
            values |= {f"{CFG}.{end}": "null" for end in ENDS if resolved.get(f"{CFG}.{end}")}
        yield values
