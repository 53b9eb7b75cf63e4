"""Rules on vLLM's parallel sizes, and on what its layers ask of the model's dimensions."""

import math
from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_moe.config.dormant import COLOCATED, RESOURCES, VLLM_CFG
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.models.layers import head_widths
from nemo_rl_moe.models.mixers import Mamba2
from nemo_rl_moe.models.mlps import DenseMLP, MixtureOfExperts
from nemo_rl_moe.models.source import RANDOM
from nemo_rl_moe.spec.layout import divisors
from nemo_rl_moe.spec.plan import MODEL_KEY, Plan
from nemo_rl_moe.spec.vllm import VllmLayout, VllmSpec, padded_vocabulary

TP, PP, EP = (f"{VLLM_CFG}.{kind}_parallel_size" for kind in ("tensor", "pipeline", "expert"))
_CPU_HEAD_WIDTHS = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_CPU_HIDDEN_MULTIPLE = 32


def replicas(plan: Plan, vllm: VllmSpec) -> Iterator[Finding]:
    layout = vllm.layout
    if layout.ep > 1 and layout.ep % layout.tp:
        yield plan.at(
            EP,
            f"is not a multiple of tensor_parallel_size = {layout.tp}.\n"
            "  vLLM spreads the experts over whole TP groups. "
            f"Use 1, or {math.ceil(layout.ep / layout.tp) * layout.tp}.",
        )
        return
    if not plan.get(COLOCATED) and not plan.placement.apart:
        return  # its ranks are unknown until the split is mended
    if layout.ranks % layout.replica_size == 0:
        return
    widest, kind = (EP, "expert") if layout.dp > 1 else (TP, "tensor")
    options = {
        widest: [_with_width(layout, size) for size in divisors(layout.ranks, plan.get(widest))],
        PP: [replace(layout, pp=size) for size in divisors(layout.ranks, layout.pp)],
    }
    fixes = [
        _changes(layout, working[-1])
        for tried in options.values()
        if (working := [each for each in tried if _works(plan, each)])
    ]
    owner = f"{RESOURCES} gives it" if plan.placement.apart else "the cluster has"
    yield plan.at(
        widest if plan.get(widest) > 1 else PP,
        "does not fit.\n"
        f"  A replica of vLLM is {kind} {plan.get(widest)} x pipeline {layout.pp} = "
        f"{layout.replica_size} ranks, and {owner} {layout.ranks} ({plan.placement.generation}).\n"
        f"  Use {', or '.join([*fixes, f'a multiple of {layout.replica_size} ranks'])}.",
    )


def _with_width(layout: VllmLayout, size: int) -> VllmLayout:
    """The layout with `size` ranks to a pipeline stage."""
    return replace(layout, tp=min(layout.tp, size), ep=min(layout.ep, size))


def _changes(old: VllmLayout, new: VllmLayout) -> str:
    sizes = {TP: (old.tp, new.tp), PP: (old.pp, new.pp), EP: (old.ep, new.ep)}
    return " and ".join(
        f"{key.rpartition('.')[2]}={after}"
        for key, (before, after) in sizes.items()
        if before != after
    )


def _works(plan: Plan, layout: VllmLayout) -> bool:
    if layout.ranks % layout.replica_size or (layout.ep > 1 and layout.ep % layout.tp):
        return False
    return plan.source is None or _tensor_problem(plan, layout) is None


def _tensor_problem(plan: Plan, layout: VllmLayout) -> str | None:
    """The first dimension that TP cannot split, as a clause."""
    fields, tp = plan.fields, layout.tp
    totals = {"attention heads": fields.num_attention_heads}
    for mlp in dict.fromkeys(layer.mlp for layer in plan.layers):
        if isinstance(mlp, DenseMLP):
            totals["hidden units a dense layer"] = mlp.width
        elif isinstance(mlp, MixtureOfExperts):
            totals["hidden units an expert"] = mlp.expert_width if layout.ep == 1 else 0
            totals["hidden units a shared expert"] = (
                0 if layout.copies_shared_experts else mlp.shared_width
            )
    if isinstance(mixer := plan.model.options.recurrent, Mamba2) and mixer.groups == 1:
        totals["recurrent heads"] = mixer.heads
    elif mixer:
        totals["groups of recurrent heads"] = mixer.groups
    totals["tokens, as vLLM pads them"] = padded_vocabulary(plan.model.vocab_size)
    for what, total in totals.items():
        if total % tp:
            return (
                f"does not divide the model's {total} {what} "
                f"({total} = {tp} x {total // tp} + {total % tp})"
            )
    if (kv_heads := fields.num_query_groups) % tp and tp % kv_heads:
        return f"neither divides the model's {kv_heads} KV heads nor is a multiple of them"
    if plan.model.family == "qwen3_moe" and tp > fields.num_moe_experts:
        return f"is more than the model's {fields.num_moe_experts} experts, which vLLM refuses"
    return None


def tensor_split(plan: Plan, vllm: VllmSpec) -> Iterator[Finding]:
    layout = vllm.layout
    if problem := _tensor_problem(plan, layout):
        sizes = divisors(plan.fields.num_attention_heads, layout.tp)
        best = max(tp for tp in sizes if not _tensor_problem(plan, replace(layout, tp=tp)))
        yield plan.at(TP, f"{problem}.\n  Use tensor_parallel_size={best}.")


def experts_and_layers(plan: Plan, vllm: VllmSpec) -> Iterator[Finding]:
    """vLLM takes uneven shares of both, but no rank may be left without any."""
    layout, layers, experts = vllm.layout, plan.fields.num_layers, plan.fields.num_moe_experts
    if layout.ep > 1 and not experts:
        yield plan.at(EP, f"needs experts, and a {plan.model.family} model is dense. Use 1.")
    elif layout.ep > max(experts, 1):
        yield plan.at(EP, f"is more than the model's {experts} experts. Use {experts} or fewer.")
    if layout.pp > layers:
        yield plan.at(PP, f"is more than the model's {layers} layers. Use {layers} or fewer.")


def cpu_widths(plan: Plan, vllm: VllmSpec) -> Iterator[Finding]:
    fields = plan.fields
    if plan.get("cluster.device") != "cpu":
        return

    def takes(width: int) -> str:
        widths = ", ".join(map(str, _CPU_HEAD_WIDTHS))
        return f"has heads {width} wide, and vLLM on cpu takes {widths}"

    def refuse(problem: str, name: str, size: int) -> Finding:
        fix = "Use another model"
        if plan.get(MODEL_KEY).startswith(RANDOM):
            fix = f"Set policy.hf_config_overrides.{name}={size}"
        return plan.at(MODEL_KEY, f"{problem}.\n  {fix}, or policy.generation.backend=megatron.")

    width, _ = head_widths(fields)
    if fields.multi_latent_attention:  # vLLM expands the latents, to heads of the keys' width
        if width not in _CPU_HEAD_WIDTHS and vllm.env_vars.get("VLLM_MLA_DISABLE") != "0":
            wider = next((each for each in _CPU_HEAD_WIDTHS if each > width), _CPU_HEAD_WIDTHS[-1])
            yield refuse(takes(width), "qk_nope_head_dim", wider - fields.qk_pos_emb_head_dim)
    elif width not in _CPU_HEAD_WIDTHS:
        yield refuse(
            takes(width),
            "head_dim",
            min(_CPU_HEAD_WIDTHS, key=lambda each: abs(each - width)),
        )
    if (hidden := fields.hidden_size) % _CPU_HIDDEN_MULTIPLE:
        yield refuse(
            f"has a hidden size of {hidden}, and vLLM on cpu takes multiples of "
            f"{_CPU_HIDDEN_MULTIPLE}",
            "hidden_size",
            hidden + -hidden % _CPU_HIDDEN_MULTIPLE,
        )
