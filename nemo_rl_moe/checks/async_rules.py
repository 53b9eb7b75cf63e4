"""Rules on asynchronous rollouts, which `async_rl` or a section such as `async_grpo` asks for."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_moe.config.inactive import ASYNC_RL, COLOCATED
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.spec.asynchrony import (
    AGE,
    FRESHEST_FIRST,
    IN_FLIGHT,
    LOOKAHEAD,
    MAX_BUFFERED,
    MAX_IN_FLIGHT,
    READY_FIRST,
    RECOMPUTE,
    SAMPLER,
    STALENESS,
    WINDOWED,
    MaxStaleness,
    OutOfOrder,
    asked_by_async_rl,
    asked_by_the_algorithm,
    sampler_age_key,
)
from nemo_rl_moe.spec.resolved import ResolvedConfig

_CORRECTION = "loss_fn.use_importance_sampling_correction"


def correction(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require the importance-sampling correction, as nothing else accounts for stale samples."""
    asked = asked_by_the_algorithm(resolved.settings) or asked_by_async_rl(resolved.settings)
    if not (asked and asked.steps) or resolved.get(_CORRECTION):
        return
    enabled = f"{resolved.algorithm.async_key}.enabled"
    if resolved.get(enabled):
        place = resolved.recipe.source(enabled)
        finding = resolved.at(
            _CORRECTION,
            "would train on older weights' samples as if they were the policy's own.\n"
            f"  {enabled} ({place}) lets them be {asked.steps} "
            f"{'step' if asked.steps == 1 else 'steps'} old. "
            f"Set {_CORRECTION}=true, or {enabled}=false.",
        )
    else:
        place = resolved.recipe.source(ASYNC_RL)
        finding = resolved.at(
            _CORRECTION,
            f"keeps rollouts synchronous, so {ASYNC_RL} ({place}) has no effect.\n"
            f"  Set {_CORRECTION}=true to let generation run ahead.",
            "warning",
        )
    yield replace(finding, source=finding.source or place)


def both_sections(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require the algorithm's own section and `async_rl` to agree where both are on."""
    ours, theirs = asked_by_the_algorithm(resolved.settings), asked_by_async_rl(resolved.settings)
    if theirs is None:
        return
    place, section = resolved.recipe.source(ASYNC_RL), resolved.algorithm.async_key
    enabled = f"{section}.enabled"
    if ours is None:
        if MaxStaleness.of(resolved.settings).steps and resolved.stated(enabled):
            yield resolved.at(
                enabled,
                f"has no effect: {ASYNC_RL} ({place}) makes rollouts asynchronous.\n"
                f"  Set {ASYNC_RL}=null for synchronous ones, or else {section}=null.",
                "warning",
            )
        return
    pairs = {(f"{section}.{AGE}", sampler_age_key(resolved.settings)): (ours.steps, theirs.steps)}
    if resolved.stated(f"{ASYNC_RL}.{RECOMPUTE}"):
        keys = f"{section}.{RECOMPUTE}", f"{ASYNC_RL}.{RECOMPUTE}"
        pairs[keys] = ours.recompute_kv_cache, theirs.recompute_kv_cache
    for (key, other_key), (value, other) in pairs.items():
        if value != other:
            finding = resolved.at(
                key,
                f"conflicts with {other_key} = {show(other)} "
                f"({resolved.recipe.source(other_key) or place}).\n"
                f"  Give both the same value, or set {ASYNC_RL}=null or {section}=null.",
            )
            yield replace(finding, source=finding.source or resolved.recipe.source(enabled))


def needless_age(resolved: ResolvedConfig) -> Iterator[Finding]:
    staleness, section = MaxStaleness.of(resolved.settings), resolved.algorithm.async_key
    if staleness.steps > 1 and not staleness.in_flight and not resolved.get(COLOCATED):
        yield resolved.at(
            f"{section}.{AGE}",
            "makes samples older for little gain, as each update waits for the completions "
            f"under way.\n  Use 1, or set {section}.{IN_FLIGHT}=true.",
            "warning",
        )


def sampler(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Say where a sampler cannot take groups out of order."""
    if resolved.get(key := f"{SAMPLER}.name") not in (WINDOWED, READY_FIRST):
        return
    if OutOfOrder.of(resolved.settings) is None:
        needs = f"{COLOCATED}=false, {_CORRECTION}=true, an age above 0 and in-flight updates"
        yield resolved.at(
            key, f"has no effect, so steps train in order. It needs {needs}.", "warning"
        )
    elif resolved.algorithm.max_rounds:
        dynamic = resolved.algorithm.key("use_dynamic_sampling")
        advice = "Use in_order, or rest such prompts with data.rest.epochs instead."
        yield resolved.at(key, f"cannot be combined with {dynamic}. {advice}")


def idle_keys(resolved: ResolvedConfig) -> dict[str, str]:
    """The asynchronous keys that the recipe's other settings leave without effect, and why."""
    if not resolved.algorithm.generates:
        return {}
    section = resolved.algorithm.async_key
    in_flight = f"{section}.{IN_FLIGHT}"
    recomputes = [f"{each}.{RECOMPUTE}" for each in (section, ASYNC_RL)]
    idle: dict[str, str] = {}
    if not MaxStaleness.of(resolved.settings).steps:
        idle = dict.fromkeys([in_flight, *recomputes], "with an age of 0, rollouts are synchronous")
    elif resolved.get(COLOCATED):
        reason = "on shared ranks, generation and training take turns, so no update is in flight"
        idle = dict.fromkeys([in_flight, *recomputes], reason)
    elif not MaxStaleness.of(resolved.settings).in_flight:
        idle = dict.fromkeys(recomputes, f"{in_flight} is false")
    rules = OutOfOrder.of(resolved.settings)
    if rules is None:
        idle[MAX_IN_FLIGHT] = "the engine runs as many completions as its KV cache holds"
    if not (rules and rules.drops_stale):
        idle[MAX_BUFFERED] = "the limit on age also bounds the buffer"
        idle[FRESHEST_FIRST] = "it configures the windowed sampler"
    read = sampler_age_key(resolved.settings)
    idle[STALENESS if read == LOOKAHEAD else LOOKAHEAD] = f"this sampler reads {read}"
    return idle
