"""Rules on the rank grids, on what the model allows, and on a non-colocated engine's share."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace

from nemo_rl_moe.config.inactive import COLOCATED, ENGINE, RESOURCES
from nemo_rl_moe.config.roles import roles_of
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.models.mixers import CompressedAttention
from nemo_rl_moe.models.mlps import DenseMLP, MixtureOfExperts
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.layout import ENDS, FIELDS, divisors, even_split
from nemo_rl_moe.spec.resolved import ResolvedConfig

_WORDS = {"tp": "tensor", "cp": "context", "pp": "pipeline", "ep": "expert", "etp": "expert-tensor"}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def rank_grids(resolved: ResolvedConfig) -> Iterator[Finding]:
    layout = resolved.layout
    if not resolved.get(COLOCATED) and not resolved.placement.non_colocated:
        return  # the policy's ranks are unknown until the split is valid
    owner = "the cluster has"
    if resolved.layout_section != CFG:
        owner = f"{RESOURCES} gives generation"
    elif resolved.is_a_role:
        asked = resolved.as_role.role.resources
        owner = f"{asked.key} gives it" if asked else "it shares the policy's"
    elif resolved.placement.non_colocated:
        owner = f"{RESOURCES} leaves the policy"
    elif resolved.placement.roles:
        owner = "the other models leave the policy"
    for grid in (("tp", "cp", "pp"), ("pp", "ep", "etp")):
        sizes = {name: getattr(layout, name) for name in grid}
        product = math.prod(sizes.values())
        if layout.ranks % product == 0:
            continue
        # Largest first, and what the command line changed before the rest.
        used = sorted(
            (name for name in grid if sizes[name] > 1),
            key=lambda name: (
                resolved.backend[FIELDS[name]].origin != "override",
                -getattr(layout, name),
            ),
        )
        smaller = {
            name: _largest_that_works(resolved, name, product // sizes[name]) for name in used
        }
        fixes = [f"{FIELDS[name]}={size}" for name, size in smaller.items() if size]
        arithmetic = " x ".join(f"{_WORDS[name]} {size}" for name, size in sizes.items())
        yield resolved.at_field(
            FIELDS[used[0]],
            f"does not fit.\n  {arithmetic} = {product} ranks, "
            f"and {owner} {layout.ranks} ({resolved.placement.policy}).\n"
            f"  Use {', or '.join([*fixes, f'a multiple of {product} ranks'])}.",
        )


def one_process(resolved: ResolvedConfig) -> Iterator[Finding]:
    key, layout, cluster = "cluster.in_process", resolved.layout, resolved.settings["cluster"]
    if not cluster["in_process"]:
        return
    if resolved.placement.ranks > 1:
        changes = [
            f"cluster.{name}=1"
            for name in ("num_nodes", "gpus_per_node")
            if resolved.get(f"cluster.{name}") > 1
        ]
        changes += [
            f"{CFG}.{name}=1" for short, name in FIELDS.items() if getattr(layout, short) > 1
        ]
        changes += [
            f"{CFG}.{name}=null"
            for name in (*ENDS, "sequence_parallel")
            if resolved.fields.values[name]
        ]
        changes += [f"{key}=1" for key in resolved.engine.parallel_keys if resolved.get(key) > 1]
        more = ""
        if resolved.placement.non_colocated:
            changes.append(f"{COLOCATED}=true")
            more = f" and {resolved.placement.non_colocated.ranks} more for generation"
        for role in roles_of(resolved.recipe):
            if role.resources:
                changes.append(f"{role.resources.key}=null")
                more += f" and more for the {role.name}"
        yield resolved.at(
            key,
            f"runs one rank, and the recipe has {layout}{more}.\n"
            f"  Turn it off, or add {' '.join(changes)}",
        )
    if cluster["address"] not in (None, "local"):
        yield resolved.at(
            key, "uses no Ray cluster, and cluster.address names one. Set either to null."
        )


def _largest_that_works(resolved: ResolvedConfig, short: str, others: int) -> int | None:
    """A smaller size that fits its grid beside `others` ranks, and that the model allows."""
    ranks, field = resolved.layout.ranks, FIELDS[short]
    rules = {"tp": heads_and_widths, "pp": pipeline_split, "ep": experts, "etp": experts}
    if ranks % others:
        return None
    for size in reversed(divisors(ranks // others, getattr(resolved.layout, short) - 1)):
        tried = replace(
            resolved,
            backend=resolved.backend | {field: replace(resolved.backend[field], value=size)},
        )
        if not (resolved.source and short in rules and any(rules[short](tried))):
            return size
    return None


def sequence_parallelism(resolved: ResolvedConfig) -> Iterator[Finding]:
    tp, on = resolved.layout.tp, resolved.fields.sequence_parallel
    if on and tp == 1:
        yield resolved.at_field(
            "sequence_parallel", "needs tensor_model_parallel_size above 1. Set it to false."
        )
    if not on and tp > 1 and (resolved.fields.num_moe_experts or resolved.layout.ep > 1):
        yield resolved.at_field(
            "sequence_parallel",
            f"cannot train experts at tensor_model_parallel_size = {tp}: every TP rank "
            "would dispatch the same tokens.\n"
            f"  Set {resolved.layout_section}.sequence_parallel=true.",
        )


def _divides(resolved: ResolvedConfig, short: str, total: int, what: str) -> Iterator[Finding]:
    size = getattr(resolved.layout, short)
    if total % size:
        yield resolved.at_field(
            FIELDS[short],
            f"does not divide the model's {total} {what} "
            f"({total} = {size} x {total // size} + {total % size}).\n"
            f"  Use {FIELDS[short]}={divisors(total, size)[-1]}, or another divisor of {total}.",
        )


def experts(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields = resolved.fields
    if fields.num_moe_experts:
        yield from _divides(resolved, "ep", fields.num_moe_experts, "experts")
        yield from _divides(resolved, "etp", fields.moe_ffn_hidden_size, "hidden units an expert")
    elif resolved.layout.ep > 1:
        yield resolved.at_field(
            FIELDS["ep"], f"needs experts, and a {resolved.model.family} model is dense. Use 1."
        )


def heads_and_widths(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields, tp = resolved.fields, resolved.layout.tp
    heads, counts = fields.num_attention_heads, resolved.model.kv_head_counts(fields)
    kv_heads = next((n for n in counts if n % tp and tp % n), counts[0])
    yield from _divides(resolved, "tp", heads, "attention heads")
    if kv_heads % tp and tp % kv_heads and kv_heads != heads:
        yield resolved.at_field(
            FIELDS["tp"],
            f"neither divides the model's {kv_heads} KV heads nor is a multiple of them.\n"
            f"  Use {FIELDS['tp']}={divisors(kv_heads, tp)[-1]}.",
        )
    elif tp > kv_heads and heads % tp == 0 and resolved.model.options.sandwich:
        stacks = (each for layer in dict.fromkeys(resolved.layers) for each in layer.linears)
        for rows in {each.rows for each in stacks if each.name.endswith("linear_qkv")}:
            yield from _divides(resolved, "tp", rows, "query, key and value channels")
    elif tp > kv_heads and heads % tp == 0:
        stacked = heads * (1 + bool(fields.attention_output_gate)) + 2 * kv_heads
        yield from _divides(
            resolved, "tp", stacked * fields.kv_channels, "query, key and value channels"
        )
    yield from _recurrent_groups(resolved)
    if isinstance(mixer := resolved.layers[0].mixer, CompressedAttention) and heads % tp == 0:
        yield from _divides(resolved, "tp", mixer.output_groups, "groups of attention's output")
    mlps = dict.fromkeys(layer.mlp for layer in resolved.layers)
    for width in (mlp.width for mlp in mlps if isinstance(mlp, DenseMLP)):
        yield from _divides(resolved, "tp", width, "hidden units a dense layer")
    for width in (mlp.shared_width for mlp in mlps if isinstance(mlp, MixtureOfExperts)):
        yield from _divides(resolved, "tp", width, "hidden units a shared expert")


def _recurrent_groups(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require that TP divides the recurrent head groups, and CP those on one TP rank."""
    if not (mixer := resolved.model.options.recurrent):
        return
    tp, what = resolved.layout.tp, "groups of recurrent heads"
    if mixer.groups % tp:
        yield from _divides(resolved, "tp", mixer.groups, what)
    else:
        yield from _divides(resolved, "cp", mixer.groups // tp, what + " on a TP rank" * (tp > 1))
    if any(layer.ngrams for layer in resolved.layers):
        total = resolved.model.stream_count * resolved.fields.hidden_size
        short, total = ("tp", total) if total % tp else ("cp", total // tp)
        yield from _divides(resolved, short, total, "channels of the n-grams' convolution")


def pipeline_split(resolved: ResolvedConfig) -> Iterator[Finding]:
    layers, stages = resolved.fields.num_layers, resolved.layout.pp
    if layers > len(resolved.layers):
        yield resolved.at_field(
            "num_layers", f"is more than the model's {len(resolved.layers)} layers."
        )
    if why := resolved.model.why_not_cut_to(layers):
        yield resolved.at_field("num_layers", f"cannot cut this model there: {why}.", "unsupported")
    if resolved.stages is not None:
        return
    ends = {
        name: resolved.fields.values[name]
        for name in ENDS
        if resolved.fields.values[name] is not None
    }
    if stages > layers:
        yield resolved.at_field(
            FIELDS["pp"], f"is more than the model's {layers} layers. Use {layers} or fewer."
        )
        return
    rest, middle = layers - sum(ends.values()), stages - len(ends)
    taken = "".join(f" - {size}" for size in ends.values())
    arithmetic = f"{layers}{taken} = " if ends else ""
    first, last = even_split(layers, stages)
    blamed = next(
        (name for name in (FIELDS["pp"], *ends) if resolved.backend[name].origin == "override"),
        None,
    )
    yield resolved.at_field(
        blamed or next(iter(ends), FIELDS["pp"]),
        f"does not split the model's {layers} layers over {_counted(stages, 'pipeline stage')}.\n"
        f"  {arithmetic}{rest} layers are left for {max(middle, 0)} equal stages.\n"
        f"  Use {ENDS[0]}={first or 'null'} and {ENDS[1]}={last or 'null'}.",
    )


ALL = (rank_grids, sequence_parallelism, experts, heads_and_widths, pipeline_split)


_NODES, _GPUS = f"{RESOURCES}.num_nodes", f"{RESOURCES}.gpus_per_node"


def split(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Require a non-colocated engine to take whole nodes, or some GPUs of the only node."""
    if resolved.get(COLOCATED):
        return
    nodes, per_node = astuple(resolved.left_by_roles)
    if nodes == 1:
        if resolved.get(_NODES) not in (None, 1):
            yield resolved.at(
                _NODES,
                "does not suit cluster.num_nodes = 1, which counts generation's nodes too.\n"
                "  Set it to 1 or null, or raise cluster.num_nodes.",
            )
        yield from _leaves_both_sides_some(
            resolved, _GPUS, "cluster.gpus_per_node", per_node, "GPUs"
        )
        return
    if resolved.get(_GPUS) not in (None, per_node):
        yield resolved.at(
            _GPUS,
            f"differs from cluster.gpus_per_node = {per_node}.\n"
            f"  On several nodes, generation takes whole ones. Use {per_node}.",
        )
    yield from _leaves_both_sides_some(resolved, _NODES, "cluster.num_nodes", nodes, "nodes")


def _leaves_both_sides_some(
    resolved: ResolvedConfig, key: str, of_key: str, total: int, unit: str
) -> Iterator[Finding]:
    taken = resolved.get(key)
    rest = "what the other models leave of " if total < resolved.get(of_key) else ""
    if any(finding.key in (key, RESOURCES) for finding in resolved.recipe.findings):
        return  # already reported
    if total == 1:
        yield resolved.at(
            COLOCATED,
            "needs a rank for each side, and the cluster has one.\n"
            f"  Set it to true, or add cluster.gpus_per_node=2 {key}=1",
        )
        return
    fix = f"Use 1 to {total - 1}" if total > 2 else "Use 1"
    if not taken:
        finding = resolved.at(
            key,
            f"gives generation no {unit}, and it is not colocated.\n"
            f"  They come out of {rest}{of_key} = {total}. {fix}, or set {COLOCATED}=true.",
        )
        yield finding if taken == 0 else replace(finding, source=resolved.recipe.source(COLOCATED))
    elif taken >= total:
        yield resolved.at(
            key,
            f"leaves the policy no {unit}.\n"
            f"  They come out of {rest}{of_key}: {total} - {taken} = {total - taken}. "
            f"{fix}, or raise {of_key}.",
        )


def engine_layout(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Apply the layout rules to the built-in engine, without repeating the policy's faults."""
    if (engine := resolved.engine_config) is None:
        return
    yield from rank_grids(engine)
    with_the_shape = (experts, heads_and_widths, pipeline_split) if resolved.source else ()
    for rule in (sequence_parallelism, *with_the_shape):
        inherited = any(rule(resolved))
        yield from (each for each in rule(engine) if not inherited or _is_stated(resolved, each))


def _is_stated(resolved: ResolvedConfig, finding: Finding) -> bool:
    return finding.key.startswith(ENGINE) and resolved.stated(finding.key)
