"""Rules on the router, recomputation, LoRA, lengths and kernels. Most need the model's shape."""

import importlib.util
from collections.abc import Iterator
from itertools import accumulate, pairwise

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.errors import Finding
from nemo_rl_moe.models.as_trained import config_as_trained
from nemo_rl_moe.models.modules import adapted_linears, is_adapted, matches, module_names
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.recurrent_kernels import KERNELS
from nemo_rl_moe.spec.resolved import MODEL_KEY, ResolvedConfig
from nemo_rl_moe.spec.switches import reasons_off


def router(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields = resolved.fields
    experts, topk = fields.num_moe_experts, fields.moe_router_topk
    if not experts:
        return
    softmax = fields.moe_router_score_function == "softmax"
    if fields.moe_router_enable_expert_bias and softmax:
        yield resolved.at_field(
            "moe_router_enable_expert_bias", "needs a sigmoid router, and this one is softmax."
        )
    groups, chosen = fields.moe_router_num_groups, fields.moe_router_group_topk
    if chosen and (not groups or experts % groups or chosen > groups or experts // groups < 2):
        yield resolved.at_field(
            "moe_router_group_topk",
            f"needs the {experts} experts in at least {chosen} equal groups "
            f"of two or more, and there are {groups}.",
        )
    else:
        reach = experts // groups * chosen if chosen else experts
        if topk > reach:
            yield resolved.at_field(
                "moe_router_topk", f"is more than the {reach} experts that a token can choose from."
            )
    if topk == 1 and not (softmax and fields.moe_router_pre_softmax):
        yield resolved.at_field(
            "moe_router_topk",
            "is not built with normalised weights, which are then always 1. "
            "For a softmax router, set "
            f"{CFG}.model_overrides.moe_router_pre_softmax=true.",
        )


def expert_switches(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields = resolved.fields
    if not fields.num_moe_experts:
        return  # every MoE key is reported as having no effect
    for name, reason in reasons_off(fields, resolved.layout).items():
        which = "" if resolved.backend[name].key.endswith(name) else f" for {name}"
        yield resolved.at_field(name, f"is switched off{which}: {reason}.", "warning")
    dispatcher = "moe_token_dispatcher_type"
    if resolved.model_overrides.get(dispatcher) == "flex":
        yield resolved.at_field(
            dispatcher, "is not built, so alltoall runs. The numbers are the same.", "warning"
        )
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    if fields.moe_gradient_scale and peft["enabled"] and not _adapts_experts(resolved):
        yield resolved.at_field(
            "moe_gradient_scale", "has no effect: LoRA leaves the experts frozen.", "warning"
        )
    if fields.moe_expert_precision:
        if not fields.moe_grouped_gemm:
            yield resolved.at_field(
                "moe_expert_precision", f"needs grouped experts. Set {CFG}.moe_grouped_gemm=true."
            )
        if importlib.util.find_spec("torchao") is None:
            yield resolved.at_field(
                "moe_expert_precision", "needs torchao. Install this package's [mxfp8] extra."
            )
        where = (
            "on the CPU"
            if resolved.get("cluster.device") == "cpu"
            else "on any GPU but SM100 (B200, GB200)"
        )
        yield resolved.at_field(
            "moe_expert_precision", f"is emulated {where}: its numerics, but no speed.", "warning"
        )


def _adapts_experts(resolved: ResolvedConfig) -> bool:
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    return any(
        linear.experts
        for index, layer in enumerate(resolved.layers)
        for linear in adapted_linears(index, layer, peft)
    )


def recomputation(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields = resolved.fields
    if fields.recompute_granularity == "selective":
        needs = {"moe_act": "moe_grouped_gemm", "mla_up_proj": "multi_latent_attention"}
        for module, field in needs.items():
            if module in fields.recompute_modules and not fields.values[field]:
                yield resolved.at_field(
                    "recompute_modules", f"names {module}, which needs {field}. Remove it."
                )
    count = fields.recompute_num_layers
    if fields.recompute_granularity != "full":
        for name in ("recompute_method", "recompute_num_layers"):
            if fields.values[name] is not None:
                yield resolved.at_field(
                    name, "needs activation_checkpointing with recompute_granularity full."
                )
    elif fields.recompute_method == "uniform" and (
        odd := [size for size in resolved.stages or [] if size % count]
    ):
        yield resolved.at_field(
            "recompute_num_layers", f"does not divide a stage's {odd[0]} layers. Use 1."
        )


def lora_targets(resolved: ResolvedConfig) -> Iterator[Finding]:
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    if (
        not peft["enabled"]
        or resolved.stages is None
        or resolved.fields.num_layers > len(resolved.layers)
    ):
        return
    findings = list(_lora_patterns(resolved))
    yield from findings
    for start, stop in pairwise(accumulate(resolved.stages, initial=0)):
        if not findings and not any(
            adapted_linears(index, resolved.layers[index], peft) for index in range(start, stop)
        ):
            yield resolved.at(
                f"{CFG}.peft.target_modules",
                f"leaves the pipeline stage of layers {start} to {stop - 1} "
                "nothing to train. Add a module there.",
            )
            return


def _lora_patterns(resolved: ResolvedConfig) -> Iterator[Finding]:
    peft = resolved.settings["policy"]["megatron_cfg"]["peft"]
    stacks = [
        module_names(index, linear, peft)
        for index, layer in enumerate(resolved.layers)
        for linear in layer.linears
        if not linear.frozen
    ]
    names = [name for stack in stacks for name in stack]
    # A list in Hugging Face's names may exclude what we never adapt, such as the output layer.
    lists = ["target_modules", *(["exclude_modules"] if peft["module_names"] == "megatron" else [])]
    for key in (f"{CFG}.peft.{each}" for each in lists):
        for pattern in resolved.get(key):
            if not any(matches(name, pattern, peft) for name in names):
                text = f"names {pattern}, which matches no projection."
                yield resolved.at(key, f"{text} This model has {_last_parts(names)}.")
    is_split = (stack for stack in stacks if len({is_adapted(name, peft) for name in stack}) > 1)
    if stack := next(is_split, None):
        yield resolved.at(
            f"{CFG}.peft.{'target_modules' if peft['target_modules'] else 'exclude_modules'}",
            f"takes only a part of {_last_parts(stack)}, which are one projection in Megatron. "
            "Name all of them, or none.",
        )


def _last_parts(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))


def lengths(resolved: ResolvedConfig) -> Iterator[Finding]:
    model, length = resolved.model, resolved.settings["policy"]["max_total_sequence_length"]
    scaled = model.rope.get("original_max_position_embeddings", 0) * model.rope.get("factor", 1)
    limit = model.max_positions
    if model.rope["rope_type"] == "yarn":
        limit = max(limit, int(scaled))
    if length > limit:
        yield resolved.at(
            "policy.max_total_sequence_length",
            f"is past the model's {limit} positions.\n"
            f"  Use {limit}, or extend them with policy.hf_config_overrides "
            "(rope_scaling, max_position_embeddings).",
        )
    for token in resolved.get("policy.generation.stop_token_ids") or []:
        if token >= model.vocab_size:
            yield resolved.at(
                "policy.generation.stop_token_ids",
                f"names {token}; the model has {model.vocab_size} tokens.",
            )


def kernel_variables(resolved: ResolvedConfig) -> Iterator[Finding]:
    for name, advice in kernel_switches.misspelt(resolved.get(f"{CFG}.env_vars") or {}):
        key = f"{CFG}.env_vars.{name}"
        yield resolved.recipe.finding("error", key, f"{key} chooses no kernels. {advice}")


def recurrent_kernels(resolved: ResolvedConfig) -> Iterator[Finding]:
    mixer = resolved.model.options.recurrent
    if not mixer or resolved.get("cluster.device") == "cpu" or not resolved.fields.bf16:
        return
    if not (kernel := KERNELS[type(mixer)]).is_installed():
        yield resolved.at(
            MODEL_KEY,
            f"has recurrent layers, and {kernel.package} is not installed here.\n"
            "  Where the ranks lack it too, they take a slower path to the same numbers.",
            "warning",
        )
    elif why := kernel.why_not_on_hopper():
        yield resolved.at(
            MODEL_KEY,
            f"has recurrent layers, and {why}.\n"
            "  On an H100 or H200 they take a slower path to the same numbers. "
            "Install torch 2.13 or later, which brings a newer Triton.",
            "warning",
        )


def exportability(resolved: ResolvedConfig) -> Iterator[Finding]:
    assert resolved.source is not None
    depth = resolved.fields.num_layers
    if depth > len(resolved.layers) or resolved.model.why_not_cut_to(depth):
        return  # another rule refuses that
    for name in config_as_trained(resolved.source.config, resolved.fields)[1]:
        if resolved.backend[name].key and not resolved.engine.uses_megatron_model:
            why = (
                f"cannot be stated in a {resolved.model.family} config.json, so "
                f"{resolved.engine.name} would sample from another model. Remove it, or set "
                "policy.generation.backend=megatron."
            )
            yield resolved.at_field(name, why, "unsupported")
        elif resolved.backend[name].key:
            why = (
                f"cannot be stated in a {resolved.model.family} config.json, "
                "so `export` will need --inexact."
            )
            yield resolved.at_field(name, why, "warning")
