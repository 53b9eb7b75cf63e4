"""Overrides that make a recipe tiny but keep its switches, and layouts to rehearse it in."""

import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl_moe.config.algorithms import OPDAlgorithm
from nemo_rl_moe.config.datasets import DIGIT_REVERSAL
from nemo_rl_moe.config.functions import ESTIMATOR_KEY
from nemo_rl_moe.config.inactive import ASYNC_RL, OPD
from nemo_rl_moe.config.keys import key_at, lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.rewards import REWARD_MODEL
from nemo_rl_moe.config.roles import REWARD_ROLE
from nemo_rl_moe.rehearse import script
from nemo_rl_moe.rehearse.tiny_model import in_layout, tiny_model
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig

MOST_RANKS = 8
STEPS = 3
AGE = 1  # the max staleness; with more, no step would sample from updated weights
_PROMPTS, _GENERATIONS, _NEW_TOKENS = 4, 4, 6
_TURNS = 3
# Each prompt ends two tokens past a boundary that a shorter one would never reach. At 64 tokens a
# recurrent chunk, a tile of windowed attention and the KV cache's largest block end, and at 128 a
# chunk of Mamba's fused kernel. A file of digits pads the drill's four tokens to these lengths.
_PROMPT_TOKENS = (66, 130)
_DRILLS = [
    {
        "dataset_name": DIGIT_REVERSAL,
        "prompt_file": str(Path(__file__).with_name(f"prompt_{length}_tokens.txt")),
        "split_validation_size": 0.005,
    }
    for length in _PROMPT_TOKENS
]
# Completions that cross a recurrent chunk, by device. Only CUDA has the fused kernels.
_NEW_TOKENS_PAST_A_CHUNK = {"cpu": 72, "cuda": 136}
_NEW_TOKENS_IN_LOW_PRECISION = 24
_REWARDS = [
    {"function": f"{script.__name__}:checksum", "num_workers": 1},
    {"function": "position_match"},
]
_FOLLOWED = (
    "policy.precision",
    "policy.max_total_sequence_length",
    "policy.train_global_batch_size",
    "policy.train_micro_batch_size",
    "policy.sequence_packing.train_mb_tokens",
    "policy.logprob_chunk_size",
)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Format values as `key=value` overrides.

    A mapping is first set to null, so that it replaces the recipe's rather than merging into it.
    """
    lines = []
    for key, value in values.items():
        if isinstance(value, dict):
            lines.append(f"{key}=null")
        lines.append(f"{key}={json.dumps(value)}")
    return lines


def overridden(recipe: LoadedRecipe, overrides: list[str]) -> LoadedRecipe:
    """The recipe with overrides. A `${...}` whose target they withdraw keeps its value."""
    changed = recipe.with_overrides(overrides)
    kept = {
        each.key: lookup(recipe.shown, each.key)
        for each in changed.findings
        if each.blocks and (stated := changed.statement(each.key)) and "${" in str(stated.value)
    }
    return changed.with_overrides(as_overrides(kept)) if kept else changed


def synchronous(recipe: LoadedRecipe) -> list[str]:
    """The overrides with which a tiny recipe's generation no longer runs ahead."""
    return [f"{recipe.algorithm.async_key}=null"] if recipe.algorithm.generates else []


def _in_the_section(resolved: ResolvedConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` for which the algorithm's section has a key, under their dotted keys."""
    dotted = {resolved.algorithm.key(name): value for name, value in values.items()}
    return {key: value for key, value in dotted.items() if key_at(key)}


def shrunk(resolved: ResolvedConfig) -> dict[str, Any]:
    """The values that every rehearsal of this recipe overrides, whatever its layout."""
    values = tiny_model(resolved) | _workload(resolved)
    values |= (
        _rollouts(resolved) | _asynchrony(resolved) if resolved.algorithm.generates else _chats()
    )
    return values


def _workload(resolved: ResolvedConfig) -> dict[str, Any]:
    section = resolved.algorithm.section
    return {
        "cluster.device": "cpu",
        "cluster.max_restarts": 0,
        "checkpointing": None,
        "logger": None,
        f"{section}.max_num_steps": STEPS,
        f"{section}.val_period": STEPS if resolved.algorithm.val_period > 0 else 0,
        "policy.max_total_sequence_length": _longest_sequence(resolved, _NEW_TOKENS) + 2,
        "policy.train_micro_batch_size": 3,
        "policy.sequence_packing.train_mb_tokens": sum(_PROMPT_TOKENS) + 32,
        "policy.logprob_chunk_size": resolved.get("policy.logprob_chunk_size") and 5,
    }


def _turns(resolved: ResolvedConfig) -> int:
    if resolved.has_agents:
        return _TURNS
    return min(resolved.algorithm.max_turns, _TURNS) if resolved.has_turns else 1


def _longest_sequence(resolved: ResolvedConfig, tokens_a_turn: int) -> int:
    turns = _turns(resolved)
    return max(_PROMPT_TOKENS) + turns * tokens_a_turn + (turns - 1) * script.LONGEST_OBSERVATION


def _sources(resolved: ResolvedConfig) -> list[dict[str, Any]]:
    """The drills with their rewards, and with a script in the place of what acts between turns."""
    rewards = _REWARDS if resolved.get(ESTIMATOR_KEY) == "gdpo" else _REWARDS[:1]
    if REWARD_ROLE in resolved.roles:
        rewards = [*rewards, {"function": REWARD_MODEL}]
    between_turns = {"environment": f"{script.__name__}:Environment"} if resolved.has_turns else {}
    short, long = (drill | between_turns for drill in _DRILLS)
    if resolved.has_agents:  # it writes its own prompt
        long = _DRILLS[1] | {"agent": f"{script.__name__}:agent", "prompt_file": None}
    return [source | {"rewards": rewards} for source in (short, long)]


def _chats() -> dict[str, Any]:
    return {"data": {"train": _DRILLS}, "policy.train_global_batch_size": _PROMPTS * _GENERATIONS}


def _rollouts(resolved: ResolvedConfig) -> dict[str, Any]:
    generation = resolved.settings["policy"]["generation"]
    own = {
        "max_rollout_turns": _turns(resolved),
        "adv_estimator.reward_weights": None,
        "reward_scaling.source_min": 0,
        "reward_scaling.source_max": 1,
        "num_prompts_per_step": _PROMPTS,
        "num_generations_per_prompt": _GENERATIONS,
        "batch_multiplier": 2,
        "dynamic_sampling_max_gen_batches": 20,
        "topk_logits_k": 5,
        "ppo_epochs": min(resolved.algorithm.passes, 2),
        "policy_training_start_step": 0,
        "val_start_at": -1,
        "stop_at_validation_metric": None,
        "reward_shaping.max_response_length": _NEW_TOKENS,
        "reward_shaping.overlong_buffer_length": 2,
    }
    return _in_the_section(resolved, own) | {
        # The layouts are compared on the same samples; `rehearse/engine.py` tries the engine.
        "policy.generation.backend": "megatron",
        "reward_penalties": None,
        "policy.generation.colocated": None,
        "env.sliding_puzzle_game": None,
        "data": {"train": _sources(resolved)},
        "policy.train_global_batch_size": _PROMPTS
        * _GENERATIONS
        // min(resolved.rollout_size // resolved.batch_size, 2),
        "policy.generation.max_new_tokens": _NEW_TOKENS,
        "policy.generation.top_k": generation["top_k"] and min(generation["top_k"], 8),
        "policy.generation.stop_token_ids": None,
        "policy.generation.ignore_eos": False,
        "policy.generation.stop_strings": generation["stop_strings"] and ["=="],
    }


def long_completions(resolved: ResolvedConfig, device: str) -> list[str]:
    """Overrides for longer completions, on which the engine is checked against the trainer.

    In bfloat16 the two often route a token differently, and a mean over a few dozen tokens could
    pass its limit for that alone. A recurrent model's completions also cross a chunk: the engine
    decodes a token at a time, so it shows a fault at a chunk's end that every layout has.
    """
    if not resolved.algorithm.generates:
        return []
    is_recurrent = resolved.model.options.recurrent is not None
    tokens = _NEW_TOKENS_PAST_A_CHUNK[device] if is_recurrent else _NEW_TOKENS_IN_LOW_PRECISION
    longest = _longest_sequence(resolved, tokens)
    own = {
        "overlong_filtering": False,
        "reward_shaping.max_response_length": tokens,
        "val_period": 0,
        "val_at_start": False,
        "val_at_end": False,
    }
    return as_overrides(
        {
            **_in_the_section(resolved, own),
            "policy.max_total_sequence_length": longest,
            "policy.sequence_packing.train_mb_tokens": 2 * longest,
            "policy.generation.max_new_tokens": tokens,
            "policy.generation.ignore_eos": True,
            "policy.generation.stop_strings": None,
        }
    )


def _asynchrony(resolved: ResolvedConfig) -> dict[str, Any]:
    """Overrides for async RL. In-flight updates are off, as they make sampling depend on a race."""
    ahead = {"enabled": True, "max_trajectory_age_steps": AGE}
    is_ahead = MaxStaleness.of(resolved.settings).steps
    return {ASYNC_RL: None, resolved.algorithm.async_key: ahead if is_ahead else None}


def covering_layouts(resolved: ResolvedConfig, most: int = MOST_RANKS) -> list[Layout]:
    """The layouts to rehearse the policy in. The first has enough ranks for each role's too."""
    first, *others = _cut_layouts(resolved, most)
    of_roles = (_cut_layouts(role, most)[0].ranks for role in resolved.roles.values())
    return [replace(first, ranks=max([first.ranks, *of_roles])), *others]


def layout_of_role(role: ResolvedConfig, ranks: int) -> Layout:
    """A role's layout in a rehearsal, where it shares the policy's ranks."""
    return replace(_cut_layouts(role, ranks)[0], ranks=ranks)


def _cut_layouts(resolved: ResolvedConfig, most: int) -> list[Layout]:
    """A model's layout with each size cut to 2.

    Where that is too many ranks, a few layouts that hold every pair of kinds that can fit.
    """
    real = resolved.layout
    sizes = {name: min(getattr(real, name), 2) for name in ("dp", *FIELDS)}
    sizes["edp"] = min(real.edp, 2) if resolved.fields.num_moe_experts else 1

    def without(*dropped: str) -> Layout:
        kept = sizes | dict.fromkeys(dropped, 1)
        stage = max(
            math.prod(kept[name] for name in grid)
            for grid in (("tp", "cp", "dp"), ("ep", "etp", "edp"))
        )
        return Layout(stage * kept["pp"], **{name: kept[name] for name in FIELDS})

    if without().ranks <= most:
        return [without()]
    if most >= MOST_RANKS:
        return list(
            dict.fromkeys([without("dp", "edp"), without("pp"), without("tp", "cp", "etp")])
        )
    subsets = (
        dropped
        for count in range(len(sizes) + 1)
        for dropped in itertools.combinations(sizes, count)
    )
    fitting = [layout for dropped in subsets if (layout := without(*dropped)).ranks <= most]
    layouts: list[Layout] = []
    while True:
        covered = pairs_of_kinds(*layouts)
        gains = {layout: len(pairs_of_kinds(layout) - covered) for layout in fitting}
        if not any(gains.values()):
            break
        layouts.append(max(gains, key=gains.__getitem__))
    return layouts or [Layout(1)]


def pairs_of_kinds(*layouts: Layout) -> set[frozenset[str]]:
    """The kinds of parallelism that any of the layouts uses, singly and in pairs."""
    kinds = (
        [name.upper() for name in ("dp", *FIELDS) if getattr(layout, name) > 1]
        for layout in layouts
    )
    return {frozenset(pair) for each in kinds for pair in itertools.product(each, each)}


def tiny_recipe(resolved: ResolvedConfig, layout: Layout, *more: str) -> LoadedRecipe:
    overrides = [*as_overrides(shrunk(resolved)), *layout_overrides(resolved, layout), *more]
    return overridden(resolved.recipe, overrides)


def layout_overrides(resolved: ResolvedConfig, layout: Layout) -> list[str]:
    """Overrides that put the tiny policy in `layout`, and each role, made tiny, on its ranks."""
    values = {"cluster.num_nodes": 1, "cluster.gpus_per_node": layout.ranks}
    values |= in_layout(resolved, layout)
    roles = {
        name: tiny_model(role) | in_layout(role, layout_of_role(role, layout.ranks))
        for name, role in resolved.roles.items()
    }
    if isinstance(resolved.algorithm, OPDAlgorithm):
        values |= _as_teachers_of_sources(resolved, roles)
    else:
        for name, own in roles.items():
            values |= _in_its_section(resolved.roles[name], own)
    return as_overrides(values)


def _in_its_section(resolved: ResolvedConfig, tiny: dict[str, Any]) -> dict[str, Any]:
    """A tiny role under its own keys. Its precision and batches follow the tiny policy's."""
    role = resolved.as_role.role
    following: dict[str, Any] = {key: f"${{{key}}}" for key in _FOLLOWED}
    if not role.reads_episodes:  # its default leaves room for the tokens that it adds
        following["policy.max_total_sequence_length"] = None
    own = {role.own_key(key): value for key, value in (tiny | following).items()}
    return own | ({role.resources.key: None} if role.resources else {})


def _as_teachers_of_sources(
    resolved: ResolvedConfig, tiny: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """The sections for the tiny teachers of `opd`. Each gets drills of its own name."""
    models, settings = {}, {}
    for number, (name, own) in enumerate(tiny.items()):
        stated = resolved.roles[name].recipe.values["policy"].get("megatron_cfg") or {}
        cfg = {key.removeprefix(f"{CFG}."): v for key, v in own.items() if key.startswith(CFG)}
        models[f"teacher_{number}"] = own["policy.model_name"]
        settings[f"teacher_{number}"] = {
            "hf_config_overrides": own["policy.hf_config_overrides"],
            "megatron_cfg_overrides": {**stated, **cfg},
        }
    section = {
        "enabled": True,
        "teacher_model_by_agent_name": models,
        "deduplicate_shared_teacher_checkpoints": False,
        "non_colocated_teachers": {"teacher_overrides": settings},
    }
    drills = [drill | {"name": name} for name in models for drill in _sources(resolved)]
    return {OPD: section, "data": {"train": drills}}
