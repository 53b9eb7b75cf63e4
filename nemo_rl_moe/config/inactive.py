"""Find a recipe's inactive keys: those of an engine, placement or mode that it does not use.

Nothing reads an inactive key, so it may hold any value.
"""

from collections.abc import Mapping
from typing import Any

from nemo_rl_moe.config.algorithms import ALGORITHMS, AlgorithmConfig
from nemo_rl_moe.config.keys import keys_of, leaves, lookup, model_sections
from nemo_rl_moe.config.schema.marks import as_bool
from nemo_rl_moe.config.schema.ppo import GAEConfig

GENERATION = "policy.generation"
ENGINE = f"{GENERATION}.mcore_generation_config"
VLLM_CFG = f"{GENERATION}.vllm_cfg"
VLLM_KWARGS = f"{GENERATION}.vllm_kwargs"
COLOCATED = f"{GENERATION}.colocated.enabled"
RESOURCES = f"{GENERATION}.colocated.resources"
BUCKET = "policy.refit_buffer_size_gb"
ASYNC_RL, OPD = "async_rl", "on_policy_distillation"
OFF = "it is off"
_WEIGHT_TRANSFER_KEYS = (BUCKET, f"{GENERATION}.refit_transport", f"{GENERATION}.refit_cfg")
# NeMo RL's other engines, with their sections. `config/other_engines.py` folds them onto vLLM's.
_RUN_ON_VLLM = {
    "sglang": ("sglang_cfg", "sglang_kwargs"),
    "trtllm": ("trtllm_cfg", "trtllm_kwargs"),
    "dynamo": ("dynamo_cfg",),
}
_OF_GAE = (
    "value",
    "value_loss_fn",
    *(
        f"ppo.adv_estimator.{name}"
        for name in keys_of(GAEConfig)
        if name.startswith(("gae", "len"))
    ),
)
_RL_KEYS = (
    "loss_fn",
    "env",
    "data.rest",
    "reward_penalties",
    ASYNC_RL,
    GENERATION,
    BUCKET,
    "policy.router_replay",
)


def algorithm_of(values: Mapping[str, Any]) -> type[AlgorithmConfig]:
    """Find the algorithm whose section is switched on. `values` need not be validated."""
    for algorithm in ALGORITHMS:
        section = values.get(algorithm.section)
        if isinstance(section, Mapping) and not _is_switched_off(section):
            return algorithm
    return ALGORITHMS[-1]


def inactive_keys(values: Mapping[str, Any]) -> dict[str, str]:
    """Map each inactive key to the reason why nothing reads it. `values` need not be validated."""
    algorithm = algorithm_of(values)
    reasons = (
        _of_other_algorithms(values, algorithm)
        | _of_other_backends(values)
        | _of_generation_in_roles(values)
    )
    reasons |= dict.fromkeys(algorithm.unread_keys, f"`{algorithm.section}` does not read it")
    if _is_switched_off(lookup(values, OPD)):
        reasons[OPD] = OFF
    elif algorithm.section != "grpo":
        reasons[OPD] = "it configures `grpo`"
    if not algorithm.generates:
        why = f"the recipe runs its `{algorithm.section}` section, and so samples nothing"
        return reasons | dict.fromkeys(_RL_KEYS, why)
    backend = lookup(values, f"{GENERATION}.backend")
    uses_vllm = backend in ("vllm", *_RUN_ON_VLLM)
    colocated = as_bool(lookup(values, COLOCATED)) is not False
    unused = [] if uses_vllm else [VLLM_CFG, VLLM_KWARGS]
    for other in (other for other in _RUN_ON_VLLM if other != backend):
        unused += [f"{GENERATION}.{name}" for name in _RUN_ON_VLLM[other]]
    reasons |= dict.fromkeys(unused, "it configures another generation engine")
    if colocated:
        reasons[RESOURCES] = "generation shares the training ranks"
    if colocated and not uses_vllm and not lookup(values, f"{ENGINE}.precision"):
        reasons |= dict.fromkeys(
            _WEIGHT_TRANSFER_KEYS,
            "generation runs on the policy's own weights, so nothing is transferred",
        )
    if _is_switched_off(lookup(values, algorithm.async_key)):
        reasons[algorithm.async_key] = OFF
    must_agree = as_bool(lookup(values, f"{algorithm.async_key}.enabled"))
    if lookup(values, "grpo.adv_estimator.name") != "gdpo":
        reasons["grpo.adv_estimator.reward_weights"] = "it configures gdpo"
    if lookup(values, "ppo.adv_estimator.name") == "raw_reward":
        reasons |= dict.fromkeys(_OF_GAE, "raw_reward has no critic")
    if not must_agree and _is_switched_off(lookup(values, ASYNC_RL)):
        reasons[ASYNC_RL] = OFF
    return reasons


def _of_other_algorithms(
    values: Mapping[str, Any], algorithm: type[AlgorithmConfig]
) -> dict[str, str]:
    """The sections that only the algorithms which do not run would read."""
    reasons = {}
    for other in ALGORITHMS:
        if other is not algorithm:
            is_off = _is_switched_off(values.get(other.section))
            instead = f"the recipe runs its `{algorithm.section}` section"
            reasons[other.section] = OFF if is_off else instead
            reasons |= dict.fromkeys(other.other_keys, f"it configures `{other.section}`")
    return {key: why for key, why in reasons.items() if key not in algorithm.other_keys}


def _of_generation_in_roles(values: Mapping[str, Any]) -> dict[str, str]:
    """The keys of each role's `generation`, but the temperature, which also divides its logits."""
    stated = {
        key: lookup(values, key) for key in (f"{each}.generation" for each in model_sections())
    }
    return {
        f"{key}.{name}": "only the policy generates"
        for key, section in stated.items()
        for name in (section if isinstance(section, Mapping) else ())
        if name != "temperature"
    }


def _of_other_backends(values: Mapping[str, Any]) -> dict[str, str]:
    """For each model, the keys of the training backend that it does not name.

    Once the DTensor backend's keys are folded onto Megatron's, both are enabled and active.
    """
    reasons: dict[str, str] = {}
    for section in ("policy", *model_sections()):
        dtensor, megatron = f"{section}.dtensor_cfg", f"{section}.megatron_cfg"
        if not as_bool(lookup(values, f"{dtensor}.enabled")):
            why = "it configures the DTensor backend; see the one under megatron_cfg"
            reasons |= {dtensor: OFF, f"{section}.optimizer": why, f"{section}.scheduler": why}
        elif not as_bool(lookup(values, f"{megatron}.enabled")):
            reasons[megatron] = f"{dtensor}.enabled is true"
    return reasons


def is_inactive(key: str, inactive: Mapping[str, str]) -> bool:
    """Whether `key`, or a section around it, is among the `inactive` keys."""
    return any(f"{key}.".startswith(f"{section}.") for section in inactive)


def _is_switched_off(section: Any) -> bool:
    """Whether a section is off: `enabled` is false, or it lacks that key and any true value."""
    if not isinstance(section, Mapping):
        return False
    if "enabled" in section:
        return not as_bool(section["enabled"])
    return not any(value for _, value in leaves(section))


def without_inactive(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with null in place of each inactive key that is stated."""
    kept = dict(values)
    for key in inactive_keys(values):
        if lookup(kept, key) is not None:
            kept = replaced(kept, key, None)
    return kept


def replaced(tree: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy with `value` at a dotted key, whose sections must exist."""
    name, _, rest = key.partition(".")
    return {**tree, name: replaced(tree[name], rest, value) if rest else value}
