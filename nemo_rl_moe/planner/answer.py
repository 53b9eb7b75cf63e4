"""Everything that `plan` reports on a recipe, as one document."""

import math
from dataclasses import asdict, replace
from typing import Any

from nemo_rl_moe.checks import layout_rules
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.planner.case import Case, LayerKind
from nemo_rl_moe.planner.cost import step_seconds
from nemo_rl_moe.planner.hardware import Device
from nemo_rl_moe.planner.memory import BUCKET, LAST_UPDATE, RUNTIME, Stage, whole_gpu
from nemo_rl_moe.planner.parameters import model_counts
from nemo_rl_moe.planner.search import Proposal, Search, Split, obstacles, propose_splits
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.resolved import ResolvedConfig

_PROPOSALS = 4
_LORA = f"LoRA ({CFG}.peft.enabled=true)"
_REMEDIES = {
    "weights": (
        f"more ranks for PP, EP or TP, {CFG}.moe_shard_expert_weights, or policy.precision=bfloat16"
    ),
    "gradients": f"more ranks for PP, EP or TP, or {_LORA}",
    "optimizer": (
        "more ranks with use_distributed_optimizer, "
        f"{CFG}.optimizer.optimizer_cpu_offload=true, or {_LORA}"
    ),
    "activations": (
        f"{CFG}.activation_checkpointing=true, "
        "a lower policy.sequence_packing.train_mb_tokens, or CP"
    ),
    "logits": "policy.logprob_chunk_size, or a lower policy.sequence_packing.train_mb_tokens",
    "KV cache": "a lower policy.generation.mcore_generation_config.buffer_size_gb",
    "workspace": (
        "a lower policy.sequence_packing.train_mb_tokens or "
        "mcore_generation_config.max_tokens, or more ranks"
    ),
    "reference": f"loss_fn.reference_policy_kl_penalty=0, or {_LORA}",
    "checkpoint": "checkpointing.save_optimizer=false, or more nodes",
    RUNTIME: "nothing: every rank needs it",
    LAST_UPDATE: "policy.generation.refit_transport=null",
    BUCKET: "a lower policy.refit_buffer_size_gb, down to the largest tensor",
}


def largest_term(
    case: Case, stages: list[Stage], on_host: bool = False, side: str = "policy"
) -> dict[str, Any]:
    """The largest term of the fullest phase of any stage. `side` says whose stages they are."""
    phases = [
        (index, *each)
        for index, s in enumerate(stages)
        for each in ((on_host and s.host) or s.device).items()
    ]
    stage, phase, terms = max(phases, key=lambda each: sum(each[2].values()))
    name = max(terms, key=terms.__getitem__)
    remedy = _remedy(case, name, side)
    if on_host and name == "optimizer":
        remedy = "more nodes, or a lower optimizer_offload_fraction"
    where = "host" if on_host else "device"
    return {
        "term": name,
        "bytes": terms[name],
        "stage": stage,
        "phase": phase,
        "where": where,
        "side": side,
        "remedy": remedy,
    }


def _remedy(case: Case, term: str, side: str) -> str:
    """What shrinks a term. On the policy's ranks, a role's term begins with the role's name."""
    owner, _, of_owner = term.rpartition(" ")
    if role := case.roles.get(owner):
        return _remedy(role, of_owner, side)
    if role := case.roles.get(side):
        return _remedy(role, term, side)
    own = case.generation.remedies
    remedy = ({**_REMEDIES, **own} if side == "engine" else {**own, **_REMEDIES})[term]
    return case.as_role.reworded(remedy) if case.as_role else remedy


def answer(
    resolved: ResolvedConfig, device: Device, host_memory: int | None, **assumed: Any
) -> dict[str, Any]:
    """Build `plan`'s report. If the layout cannot start, it describes the best one that can."""
    for model in (resolved, *resolved.roles.values()):
        if model.source is None:
            raise RecipeError(
                replace(f, level=f.level if f.blocks else "error") for f in model.findings
            )
    illegal = [finding for rule in layout_rules.ALL for finding in rule(resolved)]
    blocking = obstacles(resolved)
    illegal += [
        f for f in resolved.engine.findings(resolved, "of_the_policy_layout") if f in blocking
    ]
    if other := [f for f in blocking if f not in illegal or f.key.endswith(".num_layers")]:
        raise RecipeError(other)
    case = Case.of(resolved, **assumed)
    search = Search(resolved, case, device, host_memory)
    proposals = search.best(_PROPOSALS)
    if illegal:
        case = search.variant(
            proposals[0].layout if proposals else search.leanest(resolved.layout.ranks)[0], False
        )
    stages = [whole_gpu(case, stage, search.engine) for stage in range(len(case.stages))]
    of_roles = [stage for name in case.separate_roles for stage in search.roles[name]]
    peak = max(stage.peak for stage in (*stages, *search.engine, *of_roles))
    room = search.others_fit and all(map(search.holds, stages))
    if not search.engine_fits:
        largest = largest_term(case, search.engine, side="engine")
    elif short := next((name for name in case.roles if not search.role_fits(name)), None):
        largest = largest_term(case, search.roles[short], side=short)
    else:
        largest = largest_term(case, stages, on_host=not room and peak <= device.memory)
    fewest = search.fewest_nodes(proposals[0] if proposals else None)
    is_async = MaxStaleness.of(resolved.settings).steps > 0
    splits = propose_splits(resolved, case, device, host_memory) if is_async else None
    base = model_counts(
        replace(case, layers=[LayerKind(kind.spec, frozenset()) for kind in case.layers])
    )
    return {
        "parameters": base.held,
        "expert_parameters": base.expert,
        "trained_parameters": search.whole.trained,
        "fits": room and not illegal,
        "peak_bytes": peak,
        "host_bytes": max(map(search.host_bytes, stages)),
        "gpu": {"name": device.name, "bytes": device.memory},
        "host_memory": host_memory,
        "layout": str(case.layout),
        "cannot_start": list(map(str, illegal)),
        "assumed": {
            "prompt_tokens": case.prompt,
            "completion_tokens": case.completion,
            "imbalance": case.imbalance,
        },
        "stages": list(map(_stage_entry, stages)),
        "engine": _engine_entry(search, stages),
        "roles": {name: _role_entry(search, name) for name in case.roles},
        "largest_term": largest | {"remedy": resolved.recipe.spell(largest["remedy"])},
        "seconds": step_seconds(case, search.whole, device),
        "overlapped": is_async and case.non_colocated is not None,
        "alternatives": list(map(_entry, proposals)),
        "fewest_nodes": fewest and {"nodes": search.nodes(fewest.layout), **_entry(fewest)},
        "splits": splits and list(map(_split_entry, splits)),
    }


def _engine_entry(search: Search, policy_stages: list[Stage]) -> dict[str, Any]:
    """The engine's part of the document. It has no stages if it shares the policy's weights."""
    case, engine, memory = search.case, search.case.generation, search.device.memory
    gpus = policy_stages if case.engine_sleeps else search.engine
    problems = (engine.too_little_memory(memory), engine.too_much_memory(gpus, memory))
    sequences = engine.replica_sequences if case.algorithm.generates else 0
    at_once = engine.sequences_at_once(memory)
    return {
        "backend": search.resolved.get("policy.generation.backend"),
        "colocated": not case.non_colocated,
        "ranks": case.generation_ranks,
        "splits_a_node": search.splits_a_node,
        "layout": str(engine.layout),
        "fits": search.engine_fits,
        "sequences": sequences,
        "sequences_at_once": at_once,
        "waves": math.ceil(sequences / at_once),
        "problems": [problem for problem in problems if problem],
        "stages": list(map(_stage_entry, search.engine)),
    }


def _role_entry(search: Search, name: str) -> dict[str, Any]:
    """A role's part of the document. It has no stages if it is a phase of the policy's."""
    role = search.case.roles[name]
    return {
        "parameters": model_counts(role).held,
        "colocated": not role.has_own_ranks,
        "layout": str(role.layout),
        "fits": search.role_fits(name),
        "stages": list(map(_stage_entry, search.roles[name])) if role.has_own_ranks else [],
    }


def _stage_entry(stage: Stage) -> dict[str, Any]:
    return asdict(stage) | {"peak_bytes": stage.peak, "peak_phase": stage.phase}


def _split_entry(split: Split) -> dict[str, Any]:
    return _entry(split.proposal) | {
        "training": asdict(split.placement.policy),
        "generation": asdict(split.placement.generation),
        "engine_layout": split.engine_layout,
    }


def _entry(proposal: Proposal) -> dict[str, Any]:
    return asdict(proposal) | {"layout": str(proposal.layout)}
