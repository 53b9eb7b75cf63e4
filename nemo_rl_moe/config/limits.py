"""Limits on a recipe's numbers and on nested values.

They lie far above any real run, and stop absurd ones early.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from nemo_rl_moe.config.algorithms import AlgorithmConfig
from nemo_rl_moe.config.keys import lookup

MAX_DEPTH = 100
TOO_DEEP = f"is nested past the limit of {MAX_DEPTH} levels"
MAX_RANKS, MAX_LOCAL_RANKS = 1 << 18, 256
MAX_SEQUENCES = 1 << 22
MAX_AGE = 1 << 10
MAX_REPEAT, MAX_REPEATED_ROWS = 1_000_000, 50_000_000

_LIMITS = {
    "cluster.num_nodes": 1 << 16,
    "cluster.gpus_per_node": 1 << 12,
    "async_rl.sampler.max_lookahead_versions": MAX_AGE,
    "async_rl.sampler.max_staleness_versions": MAX_AGE,
    "policy.train_global_batch_size": MAX_SEQUENCES,
    "policy.max_total_sequence_length": 1 << 24,
    "policy.generation.mcore_generation_config.buffer_size_gb": 1 << 30,
    "policy.refit_buffer_size_gb": 1 << 10,
    "policy.megatron_cfg.peft.dim": 1 << 14,
}
_IN_THE_ALGORITHMS_SECTION = {
    "num_prompts_per_step": 1 << 20,
    "num_generations_per_prompt": 1 << 16,
    "val_num_generations_per_prompt": 1 << 14,
    "ppo_epochs": 1 << 10,
    "seed": (1 << 63) - 1,
}


def exceeded_limits(
    settings: Mapping[str, Any], algorithm: type[AlgorithmConfig]
) -> Iterator[tuple[str, str]]:
    """Yield each key whose value is too large, with an error message."""
    own = {algorithm.key(name): limit for name, limit in _IN_THE_ALGORITHMS_SECTION.items()}
    if algorithm.generates:
        own[f"{algorithm.async_key}.max_trajectory_age_steps"] = MAX_AGE
    alone = {
        key: limit
        for key, limit in (_LIMITS | own | _repeats(settings)).items()
        if (lookup(settings, key) or 0) > limit
    }
    for key, limit in alone.items():
        yield key, f"{key} = {lookup(settings, key):,} is past the limit of {limit:,}. Lower it."
    if alone:
        return
    names = ["num_prompts_per_step", "num_generations_per_prompt"] if algorithm.generates else []
    if lookup(settings, algorithm.key("use_dynamic_sampling")):
        names.insert(0, "batch_multiplier")
    sequences = list(map(algorithm.key, names))
    products = [
        (["cluster.num_nodes", "cluster.gpus_per_node"], MAX_RANKS, "ranks"),
        (sequences, MAX_SEQUENCES, "sequences"),
    ]
    for keys, limit, unit in products:
        if (total := math.prod(lookup(settings, key) for key in keys)) > limit:
            product = f"{' x '.join(keys)} = {total:,.0f}"
            yield keys[0], f"{product} is past the limit of {limit:,} {unit}. Lower one."


def _repeats(settings: Mapping[str, Any]) -> dict[str, int]:
    places = [f"data.{role}" for role in ("train", "validation", "default")]
    for place in list(places):
        if isinstance(listed := lookup(settings, place), list):
            places += [f"{place}.{index}" for index in range(len(listed))]
    return {f"{place}.repeat": MAX_REPEAT for place in places}


def is_too_deep(value: Any) -> bool:
    """Whether `value` nests past MAX_DEPTH. It goes level by level, so it cannot overflow."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            child for each in children for child in each if isinstance(child, dict | list | tuple)
        ]
        if not level:
            return False
    return True
