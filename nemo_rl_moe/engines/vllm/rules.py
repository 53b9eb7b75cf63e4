"""vLLM's rules for `check`: on its parallel sizes, its installation, and its arguments."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from nemo_rl_moe.config.inactive import COLOCATED, RESOURCES, VLLM_CFG, VLLM_KWARGS
from nemo_rl_moe.config.schema.marks import as_bool
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.engines.vllm import drafting, fp8_rules, spec
from nemo_rl_moe.engines.vllm.install import (
    INSTEAD_OF_A_PIPELINE,
    NEWEST,
    OLDEST,
    flashinfer_must_compile,
    how_to_install,
    series_name,
    vllm_build,
    vllm_series,
    why_no_pipeline,
    why_no_routes_on_cpu,
    why_not_on_cpu,
)
from nemo_rl_moe.engines.vllm.spec import EP, PP, TP, VllmLayout, VllmSpec, padded_vocabulary
from nemo_rl_moe.errors import Finding, InputError, Level
from nemo_rl_moe.models.as_trained import config_as_trained, differences
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.layers import head_widths
from nemo_rl_moe.models.mixers import CompressedAttention, GatedDeltaNet, Mamba2
from nemo_rl_moe.models.mlps import DenseMLP, MixtureOfExperts
from nemo_rl_moe.models.sandwich import borrows
from nemo_rl_moe.models.source import RANDOM, describe
from nemo_rl_moe.models.streams import GatedStreams
from nemo_rl_moe.spec.engine import EngineRules
from nemo_rl_moe.spec.layout import divisors
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig

_CPU_HEAD_WIDTHS = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_CPU_HIDDEN_MULTIPLE = 32


def replicas(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    layout = vllm.layout
    if layout.ep > 1 and layout.ep % layout.tp:
        yield resolved.at(
            EP,
            f"is not a multiple of tensor_parallel_size = {layout.tp}.\n"
            "  vLLM spreads the experts over whole TP groups. "
            f"Use 1, or {math.ceil(layout.ep / layout.tp) * layout.tp}.",
        )
        return
    if not resolved.get(COLOCATED) and not resolved.placement.non_colocated:
        return  # its ranks are unknown until the split is valid
    if layout.ranks % layout.replica_size == 0:
        return
    widest, kind = (EP, "expert") if layout.dp > 1 else (TP, "tensor")
    options = {
        widest: [
            _with_width(layout, size) for size in divisors(layout.ranks, resolved.get(widest))
        ],
        PP: [replace(layout, pp=size) for size in divisors(layout.ranks, layout.pp)],
    }
    fixes = [
        _changes(layout, working[-1])
        for tried in options.values()
        if (working := [each for each in tried if _works(resolved, each)])
    ]
    owner = f"{RESOURCES} gives it" if resolved.placement.non_colocated else "the cluster has"
    yield resolved.at(
        widest if resolved.get(widest) > 1 else PP,
        "does not fit.\n"
        f"  A replica of vLLM is {kind} {resolved.get(widest)} x pipeline {layout.pp} = "
        f"{layout.replica_size} ranks, and {owner} {layout.ranks} "
        f"({resolved.placement.generation}).\n"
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


def _works(resolved: ResolvedConfig, layout: VllmLayout) -> bool:
    if layout.ranks % layout.replica_size or (layout.ep > 1 and layout.ep % layout.tp):
        return False
    return resolved.source is None or _tensor_problem(resolved, layout) is None


def _tensor_problem(resolved: ResolvedConfig, layout: VllmLayout) -> str | None:
    """The first dimension that TP cannot split, as a clause."""
    fields, tp = resolved.fields, layout.tp
    totals = {"attention heads": fields.num_attention_heads}
    for mlp in dict.fromkeys(layer.mlp for layer in resolved.layers):
        if isinstance(mlp, DenseMLP):
            totals["hidden units a dense layer"] = mlp.width
        elif isinstance(mlp, MixtureOfExperts):
            totals["hidden units an expert"] = mlp.expert_width if layout.ep == 1 else 0
            totals["hidden units a shared expert"] = (
                0 if layout.copies_shared_experts else mlp.shared_width
            )
    if isinstance(mixer := resolved.model.options.recurrent, Mamba2) and mixer.groups == 1:
        totals["recurrent heads"] = mixer.heads
    elif mixer:
        totals["groups of recurrent heads"] = mixer.groups
    if isinstance(attention := resolved.layers[0].mixer, CompressedAttention):
        totals["groups of attention's output"] = attention.output_groups
    totals["tokens, as vLLM pads them"] = padded_vocabulary(resolved.model.vocab_size)
    for what, total in totals.items():
        if total % tp:
            return (
                f"does not divide the model's {total} {what} "
                f"({total} = {tp} x {total // tp} + {total % tp})"
            )
    for kv_heads in resolved.model.kv_head_counts(fields):
        if kv_heads % tp and tp % kv_heads:
            return f"neither divides the model's {kv_heads} KV heads nor is a multiple of them"
    if resolved.model.family == "qwen3_moe" and tp > fields.num_moe_experts:
        return f"is more than the model's {fields.num_moe_experts} experts, which vLLM refuses"
    return None


def tensor_split(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    layout = vllm.layout
    if problem := _tensor_problem(resolved, layout):
        sizes = divisors(resolved.fields.num_attention_heads, layout.tp)
        best = max(tp for tp in sizes if not _tensor_problem(resolved, replace(layout, tp=tp)))
        yield resolved.at(TP, f"{problem}.\n  Use tensor_parallel_size={best}.")


def experts_and_layers(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Require an expert for each EP rank and a layer for each stage. Shares may be uneven."""
    layout, layers, experts = (
        vllm.layout,
        resolved.fields.num_layers,
        resolved.fields.num_moe_experts,
    )
    if layout.ep > 1 and not experts:
        yield resolved.at(
            EP, f"needs experts, and a {resolved.model.family} model is dense. Use 1."
        )
    elif layout.ep > max(experts, 1):
        yield resolved.at(
            EP, f"is more than the model's {experts} experts. Use {experts} or fewer."
        )
    if layout.pp > layers:
        yield resolved.at(PP, f"is more than the model's {layers} layers. Use {layers} or fewer.")
    elif layout.pp > 1 and any(borrows(layer.mixer) for layer in resolved.layers):
        why = "needs layers that keep their own keys and values, and this model's share them."
        yield resolved.at(PP, f"{why} Use 1.", "unsupported")


def cpu_widths(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    fields = resolved.fields
    if resolved.get("cluster.device") != "cpu" or resolved.model.options.indexer:
        return

    def takes(width: int) -> str:
        widths = ", ".join(map(str, _CPU_HEAD_WIDTHS))
        return f"has heads {width} wide, and vLLM on cpu takes {widths}"

    def refuse(problem: str, name: str, size: int) -> Finding:
        fix = "Use another model"
        if resolved.get(MODEL_KEY).startswith(RANDOM):
            fix = f"Set policy.hf_config_overrides.{name}={size}"
        return resolved.at(
            MODEL_KEY, f"{problem}.\n  {fix}, or policy.generation.backend=megatron."
        )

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
    elif resolved.model.options.sandwich:
        width = resolved.model.options.attention_of_layer[-1].head_widths[0]
        if width not in _CPU_HEAD_WIDTHS:
            yield refuse(takes(width), "global_head_dim", 64)
    if (hidden := fields.hidden_size) % _CPU_HIDDEN_MULTIPLE:
        yield refuse(
            f"has a hidden size of {hidden}, and vLLM on cpu takes multiples of "
            f"{_CPU_HIDDEN_MULTIPLE}",
            "hidden_size",
            hidden + -hidden % _CPU_HIDDEN_MULTIPLE,
        )


_ADDRESS = "Each process gets its own node's address"
_NO_STATISTICS = "Usage statistics are always off"
_RANKS = "Each process gets its own GPU and rank"
_OUR_VARIABLES = {
    "VLLM_HOST_IP": _ADDRESS,
    "VLLM_LOOPBACK_IP": _ADDRESS,
    "VLLM_NO_USAGE_STATS": _NO_STATISTICS,
    "VLLM_DO_NOT_TRACK": _NO_STATISTICS,
    "DO_NOT_TRACK": _NO_STATISTICS,
    "CUDA_VISIBLE_DEVICES": _RANKS,
    "RANK": _RANKS,
    "LOCAL_RANK": _RANKS,
    "WORLD_SIZE": _RANKS,
    "VLLM_ENABLE_V1_MULTIPROCESSING": "vLLM's engine runs in the process that we start",
}
_ALSO_IN_VLLM_CFG = ("gpu_memory_utilization", "enforce_eager", "enable_prefix_caching")


def installed(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Check vLLM's installation. If it is missing we only warn, as another machine may train."""
    key, device = "policy.generation.backend", resolved.get("cluster.device")
    if unavailable := vllm.why_unavailable(device):
        text = "cannot train from this machine: {}.\n  {}".format(*unavailable)
        yield resolved.at(key, text, "warning")
        return
    if vllm_series() > NEWEST:
        tested = f"{series_name(OLDEST)} to {series_name(NEWEST)}"
        text = f"finds {vllm_build()}, and only {tested} are tested. It may not start."
        yield resolved.at(key, text, "warning")
    if why := why_no_pipeline(vllm.layout.pp):
        text = f"is unsupported: {why}.\n  {INSTEAD_OF_A_PIPELINE}"
        yield resolved.at(f"{VLLM_CFG}.pipeline_parallel_size", text, "unsupported")
    replay = "policy.router_replay.enabled"
    if device == "cpu" and resolved.get(replay) and (why := why_no_routes_on_cpu()):
        yield resolved.at(
            replay, f"is unsupported: {why}.\n  {how_to_install(device)}", "unsupported"
        )
    if device == "cuda" and flashinfer_must_compile():
        text = (
            "finds FlashInfer without its precompiled kernels, so vLLM may download and compile "
            "them for minutes as it starts.\n  Run `vllm download-kernels` in its environment."
        )
        yield resolved.at(key, text, "warning")


def arguments(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    for name, value in (resolved.get(VLLM_KWARGS) or {}).items():
        if value is not None and (verdict := _verdict(resolved, name, value)):
            level, text = verdict
            key = f"{VLLM_KWARGS}.{name}"
            shown = "" if isinstance(value, dict) else f" = {show(value)}"
            yield resolved.recipe.finding(level, key, f"{key}{shown} {text}")


def _verdict(resolved: ResolvedConfig, name: str, value: object) -> tuple[Level, str] | None:
    if not name.isidentifier():
        if "." in name:
            return "error", "is not an argument's name. Write a dotted key as nested sections."
        meant = re.sub(r"\W+", "_", name).strip("_")
        return "error", f"is not an argument's name. Did you mean {meant}?"
    if drafting.asks_for_mtp(name, value):
        instead = "So vLLM decodes one token at a time, from the same distribution."
        if why := drafting.why_no_drafter(resolved):
            return "warning", f"has no effect: {why}. {instead}"
        if not drafting.states_a_length(value):
            return "error", f"needs {drafting.LENGTH}. Set it to a whole number of at least 1."
        return None
    if advice := spec.refusal(name, value):
        return "unsupported", f"is unsupported. {advice}"
    if wanted := spec.type_problem(name, value):
        return "error", f"is refused: {wanted}."
    if resolved.get("cluster.device") == "cpu" and name in (
        "gpu_memory_utilization",
        "enforce_eager",
    ):
        return "note", "has no effect: the device is cpu."
    twin = f"{VLLM_CFG}.{name}"
    if name in _ALSO_IN_VLLM_CFG and resolved.stated(twin) and resolved.get(twin) != value:
        return "warning", f"wins over {twin} = {show(resolved.get(twin))}. State one of them."
    return None


def environment(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Check `vllm_cfg.env_vars`. The messages leave out the values, which may be secrets."""
    for name, value in vllm.env_vars.items():
        key = f"{VLLM_CFG}.env_vars.{name}"
        if name in _OUR_VARIABLES:
            message = f"{key} is one that we set. {_OUR_VARIABLES[name]}; remove it."
            yield resolved.recipe.finding("unsupported", key, message)
        elif not name or "=" in name or "\0" in name + value:
            message = (
                f"{key} cannot be set. A variable's name cannot contain `=`, and neither its name "
                "nor its value can contain NUL. Remove it."
            )
            yield resolved.recipe.finding("error", key, message)
        elif name.startswith("NRL_"):
            yield resolved.recipe.finding(
                "note", key, f"{key} has no effect: only NeMo RL reads it."
            )


def length(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    key, limit = f"{VLLM_CFG}.max_model_len", vllm.max_model_len
    total = resolved.get("policy.max_total_sequence_length")
    if limit == total:
        return
    prompt = min(resolved.get("data.max_input_seq_length") or total, total - 1)
    if prompt >= limit:
        shorter = f", or set data.max_input_seq_length={limit - 1} or less" if limit > 1 else ""
        yield resolved.at(
            key,
            f"may not hold a prompt: one of {prompt} tokens and a first sampled token "
            f"are {prompt + 1}.\n  Use {total}, as policy.max_total_sequence_length{shorter}.",
        )
    else:
        yield resolved.at(
            key,
            f"ends a sequence before policy.max_total_sequence_length = {total} would. "
            f"Use {total}, or lower that.",
            "warning",
        )


def routing_replay(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    key = "policy.router_replay.enabled"
    if not resolved.get(key) or not resolved.fields.num_moe_experts:
        return
    if vllm.layout.pp > 1:
        yield resolved.at(
            f"{VLLM_CFG}.pipeline_parallel_size",
            f"keeps vLLM from returning the routed experts, which {key} needs.\n"
            "  Use 1 and a larger tensor_parallel_size, or turn the replay off.",
        )
    for caching in (f"{section}.enable_prefix_caching" for section in (VLLM_CFG, VLLM_KWARGS)):
        if as_bool(resolved.get(caching)) is False and resolved.get("cluster.device") == "cuda":
            yield resolved.at(
                caching,
                f"has no effect: vLLM returns the routed experts for {key} only with prefix "
                "caching, so that is on. Each weight update empties the cache.",
                "warning",
            )


def same_model(resolved: ResolvedConfig, _vllm: VllmSpec) -> Iterator[Finding]:
    assert resolved.source is not None
    if resolved.fields.num_layers > len(resolved.layers):
        return  # another rule refuses that
    config, _ = config_as_trained(resolved.source.config, resolved.fields)
    trained = describe(config).model
    for name, assumed in families()[resolved.model.family].vllm_assumes.items():
        with contextlib.suppress(InputError):  # then its other keys contradict that value
            if not differences(trained, describe(config | {name: assumed}).model):
                continue
        yield resolved.at(
            MODEL_KEY,
            f"has {name} = {config.get(name)!r:.80}, which vLLM ignores for "
            f"{resolved.model.family}, "
            "so it would sample from another model. Set policy.generation.backend=megatron.",
            "unsupported",
        )


def same_head(resolved: ResolvedConfig, _vllm: VllmSpec) -> Iterator[Finding]:
    key, ours = f"{VLLM_CFG}.fp32_lm_head", "policy.megatron_cfg.fp32_lm_head"
    if resolved.stated(key) and resolved.get(key) != resolved.get(ours):
        why = "so only one side rounds its logits. Remove it, and vLLM follows that key."
        yield resolved.at(key, f"differs from {ours}, {why}", "warning")


def compressed_attention(resolved: ResolvedConfig, _vllm: VllmSpec) -> Iterator[Finding]:
    """Say what vLLM's GPU kernels for DeepSeek-V4 need."""
    mixer, other_engine = resolved.layers[0].mixer, "policy.generation.backend=megatron"
    if not isinstance(mixer, CompressedAttention) or resolved.get("cluster.device") == "cpu":
        return
    if not resolved.fields.bf16 or (mixer.head_width, resolved.model.rotary_width) != (512, 64):
        needs = "bfloat16, and heads of 512 of which RoPE rotates 64"
        yield resolved.at(MODEL_KEY, f"runs in vLLM only with {needs}. Set {other_engine}.")


def sparse_latent_attention(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Say what vLLM's DeepSeek-V3.2 and GLM-5 need."""
    options, other_engine = resolved.model.options, "policy.generation.backend=megatron."
    if not options.indexer:
        return
    if resolved.get("cluster.device") == "cpu":
        text = f"cannot run: vLLM on cpu has no sparse attention. Set {other_engine}"
        yield resolved.at(MODEL_KEY, text, "unsupported")
        return
    if vllm.dtype != "bfloat16":
        key = f"{VLLM_CFG}.precision"
        text = f"cannot run sparse attention in vLLM. Use bfloat16, or set {other_engine}"
        yield resolved.at(key if resolved.stated(key) else "policy.precision", text, "unsupported")
    if vllm.layout.pp > 1 and options.reusing_choice:
        text = (
            "is unsupported: this model's layers share a choice of keys, which vLLM does not pass "
            "between its stages.\n  Use 1, and a larger tensor_parallel_size."
        )
        yield resolved.at(PP, text, "unsupported")


def cpu_layers(resolved: ResolvedConfig, _vllm: VllmSpec) -> Iterator[Finding]:
    if resolved.get("cluster.device") != "cpu":
        return
    other_engine = "policy.generation.backend=megatron."
    if why := why_not_on_cpu(resolved.fields):
        yield resolved.at(MODEL_KEY, f"cannot run: {why}. Set {other_engine}", "unsupported")
    for key in (f"{section}.enable_prefix_caching" for section in (VLLM_CFG, VLLM_KWARGS)):
        if spec.has_mamba(resolved) and resolved.stated(key) and resolved.get(key):
            yield resolved.at(key, "has no effect: vLLM on cpu caches no Mamba states.", "note")
    if isinstance(resolved.model.options.recurrent, GatedDeltaNet) and not resolved.fields.bf16:
        text = f"cannot run a gated delta net in vLLM on cpu. Use bfloat16, or set {other_engine}"
        yield resolved.at("policy.precision", text, "unsupported")


def qwen4(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Refuse what vLLM's Qwen4 lacks: CPU kernels, float32, and n-grams under a pipeline."""
    if not isinstance(resolved.model.options.streams, GatedStreams):
        return
    other_engine = "policy.generation.backend=megatron."
    if resolved.get("cluster.device") == "cpu":
        text = f"cannot run: vLLM has Qwen4's kernels only for GPUs. Set {other_engine}"
        yield resolved.at(MODEL_KEY, text, "unsupported")
    elif vllm.dtype != "bfloat16":
        key = f"{VLLM_CFG}.precision"
        text = f"cannot run Qwen4's attention in vLLM. Use bfloat16, or set {other_engine}"
        yield resolved.at(key if resolved.stated(key) else "policy.precision", text, "unsupported")
    if vllm.layout.pp > 1 and any(layer.ngrams for layer in resolved.layers):
        text = (
            "is unsupported: vLLM's later stages lack the token ids that n-grams need.\n"
            "  Use 1, and a larger tensor_parallel_size or expert_parallel_size."
        )
        yield resolved.at(PP, text, "unsupported")


def cache_budget(resolved: ResolvedConfig, vllm: VllmSpec) -> Iterator[Finding]:
    """Require a stated cache size to hold one sequence. `plan` checks a share of a GPU."""
    key = f"{VLLM_KWARGS}.kv_cache_memory_bytes"
    if (budget := vllm.arguments.get("kv_cache_memory_bytes")) is None:
        return
    layers = math.ceil(resolved.fields.num_layers / vllm.layout.pp)
    per_token = vllm.cache_size(resolved.layers[:layers]).per_token
    if (needed := per_token * vllm.max_model_len) > budget:
        yield resolved.at(
            key,
            "cannot hold one sequence in vLLM's KV cache.\n"
            f"  {vllm.max_model_len} tokens x {per_token} bytes = {needed} bytes "
            f"({needed / 2**30:.3g} GiB). Raise it, or shorten the sequences.",
        )


RULES = EngineRules(
    for_any_model=(replicas, installed, arguments, environment, length, fp8_rules.scales),
    with_the_shape=(
        tensor_split,
        experts_and_layers,
        cpu_widths,
        routing_replay,
        same_model,
        same_head,
        cpu_layers,
        sparse_latent_attention,
        qwen4,
        compressed_attention,
        cache_budget,
        fp8_rules.blocks,
    ),
    of_this_machine=(installed,),
)
