"""Rules on the torch optimizer and schedulers that a recipe for the DTensor backend names.

A class is only ever compared with a table. Nothing that a recipe names here is imported.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import cast

from nemo_rl_moe.config.dtensor import OPTIMIZERS
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.schema.dtensor import SCHEDULER_MODULE, SCHEDULERS, SchedulerEntry
from nemo_rl_moe.errors import Finding, did_you_mean
from nemo_rl_moe.spec.resolved import ResolvedConfig

_SWITCH, _OPTIMIZER = "policy.dtensor_cfg.enabled", "policy.optimizer.name"
_SCHEDULER, _OVERRIDES = "policy.scheduler", "policy.hf_config_overrides"


def training(resolved: ResolvedConfig) -> Iterator[Finding]:
    if resolved.get(_SWITCH):
        yield from _optimizer(resolved)
        yield from _schedule(resolved)
        yield from _auxiliary_loss(resolved)


def _optimizer(resolved: ResolvedConfig) -> Iterator[Finding]:
    name, advice = resolved.get(_OPTIMIZER), "Use torch.optim.AdamW or torch.optim.Adam."
    if name is None and resolved.stated("policy.optimizer"):
        yield resolved.at(_OPTIMIZER, f"must be stated. {advice}")
    elif name is not None and name not in OPTIMIZERS:
        yield resolved.at(_OPTIMIZER, f"is unsupported. {advice}", "unsupported")


def _schedule(resolved: ResolvedConfig) -> Iterator[Finding]:
    stated = resolved.get(_SCHEDULER)
    if not stated:
        return
    if isinstance(stated, dict):
        yield from _scheduler(resolved, _SCHEDULER, cast(SchedulerEntry, stated))
        return
    entries = {f"{_SCHEDULER}.{index}": entry for index, entry in enumerate(stated)}
    switches = [key for key, entry in entries.items() if entry.keys() == {"milestones"}]
    for key in (key for key in entries if key not in switches):
        yield from _scheduler(resolved, key, entries[key])
    count = len(entries) - len(switches)
    ticks = entries[switches[0]]["milestones"] if len(switches) == 1 else None
    if ticks is None or len(ticks) != count - 1 or any(a >= b for a, b in pairwise([0, *ticks])):
        message = (
            f"{_SCHEDULER} lists {count} schedulers, and so needs one entry `milestones: [...]`, "
            "with a tick for each scheduler but the first. The ticks must rise from 1 on."
        )
        yield resolved.recipe.finding("error", _SCHEDULER, message)


def _scheduler(resolved: ResolvedConfig, key: str, entry: SchedulerEntry) -> Iterator[Finding]:
    known = {f"{SCHEDULER_MODULE}.{kind}": arguments for kind, arguments in SCHEDULERS.items()}
    name = entry.get("name") or ""
    if name not in known:
        advice = did_you_mean(name, known) or f" Use {SCHEDULER_MODULE}'s {', '.join(SCHEDULERS)}."
        yield resolved.at(f"{key}.name", f"is unsupported.{advice}", "unsupported")
        return
    if entry.get("milestones") is not None:
        yield resolved.at(f"{key}.milestones", "belongs in a list entry of its own.")
    required, optional = known[name]
    given = [each for each, value in (entry.get("kwargs") or {}).items() if value is not None]
    for argument in (each for each in given if each not in required + optional):
        takes = ", ".join(required + optional)
        yield resolved.at(f"{key}.kwargs.{argument}", f"is refused: {name} takes {takes}.")
    refused = [finding.key for finding in resolved.recipe.findings]
    for argument in required:
        if argument not in given and f"{key}.kwargs.{argument}" not in refused:
            yield resolved.at(f"{key}.name", f"needs kwargs.{argument}.")


def _auxiliary_loss(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Refuse a balancing loss in the model's config, which Automodel's own MoE layers would add."""
    for key, value in leaves(resolved.get(_OVERRIDES) or {}, _OVERRIDES):
        if key.endswith(".router_aux_loss_coef") and value:
            advice = (
                "Set it to 0, and state moe_router_load_balancing_type and moe_aux_loss_coeff in "
                "policy.dtensor_cfg.on_megatron."
            )
            why = "Automodel takes that loss over each microbatch."
            yield resolved.at(key, f"is unsupported. {why} {advice}", "unsupported")
