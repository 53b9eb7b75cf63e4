"""The built-in engine's rules for `check`."""

from collections.abc import Iterator

from nemo_rl_moe.config.inactive import ENGINE, VLLM_CFG
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.spec.engine import EngineRules, EngineSpec
from nemo_rl_moe.spec.resolved import ResolvedConfig


def cache_budget(resolved: ResolvedConfig, _engine: EngineSpec) -> Iterator[Finding]:
    """Require the cache to hold one sequence, in the layout that the engine runs in."""
    if not resolved.algorithm.generates:
        return
    resolved = resolved.engine_config or resolved
    length = resolved.get("policy.max_total_sequence_length")
    key = "policy.generation.mcore_generation_config.buffer_size_gb"
    size = resolved.cache_size
    states = f" + 2 states x {size.per_slot} bytes" if size.per_slot else ""
    if (needed := size.for_one_sequence(length + resolved.longest_episode) / 2**30) > resolved.get(
        key
    ):
        yield resolved.at(
            key,
            "may not hold one prompt and one completion.\n"
            f"  ({length} + {resolved.longest_episode}) tokens x "
            f"{size.per_token} bytes{states} = {needed:.3g} GiB. "
            "Raise it, or shorten the sequences.",
        )


def drafts(resolved: ResolvedConfig, _engine: EngineSpec) -> Iterator[Finding]:
    key = "policy.generation.mcore_generation_config.draft_tokens"
    if resolved.get(key) and resolved.cache_size.per_slot:
        why = "has no effect: a window or a recurrent state cannot take back a rejected token."
        yield resolved.at(key, why, "warning")


def fp8_of_vllm(resolved: ResolvedConfig, engine: EngineSpec) -> Iterator[Finding]:
    """Warn that an FP8 recipe for vLLM samples unquantised once it is moved to this engine."""
    key = f"{VLLM_CFG}.precision"
    is_asked = resolved.algorithm.generates and lookup(resolved.recipe.values, key) == "fp8"
    if is_asked and not engine.fp8:
        message = (
            f"{key} = fp8 has no effect: the built-in engine generates. To emulate FP8 there, set "
            f"{ENGINE}.precision=fp8."
        )
        yield resolved.recipe.finding("warning", key, message)


RULES = EngineRules(
    for_any_model=(fp8_of_vllm,),
    with_the_shape=(cache_budget, drafts),
    of_the_policy_layout=(cache_budget,),
)
