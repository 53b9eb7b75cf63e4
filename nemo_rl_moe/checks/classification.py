"""Say which stated keys have no effect, and which are switched on though unsupported."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nemo_rl_moe.checks import async_rules, data_rules
from nemo_rl_moe.config.algorithms import ALGORITHMS
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY
from nemo_rl_moe.config.inactive import VLLM_CFG, inactive_keys
from nemo_rl_moe.config.keys import Key, keys_of, leaves, lookup
from nemo_rl_moe.config.rewards import uses_a_reward_model
from nemo_rl_moe.config.schema.marks import (
    Backend,
    Honoured,
    ModelSection,
    NoEffect,
    Restated,
    Unsupported,
)
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.config.schema.policy import SPARSE_TRANSPORTS
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, Level
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.engine import ENGINE_FIELDS
from nemo_rl_moe.spec.resolved import ResolvedConfig

_REPORTED_WITH_THE_DATA = [f"data.{name}" for name in data_rules.MISPLACED]
# If the engine had its own value for one of these, it would sample from a different model than
# the one that trains.
DEFINE_THE_MODEL = (
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_enable_expert_bias",
    "moe_expert_precision",
    "model_overrides",
)
_UNLISTED = NoEffect("nothing reads it")  # a key of an open section
_OF_A_BASELINE = ("normalize_rewards", "use_leave_one_out_baseline")
_OF_THE_SURROGATE = (
    "ratio_clip_min",
    "ratio_clip_max",
    "ratio_clip_c",
    "sequence_level_importance_ratios",
    "use_cispo",
    "disable_ppo_ratio",
    "use_on_policy_kl_approximation",
    "reference_policy_kl_type",
    "kl_input_clamp_value",
    "kl_output_clamp_value",
    "truncated_importance_sampling_type",
    "truncated_importance_sampling_ratio",
    "truncated_importance_sampling_ratio_min",
)
_SWITCHED_SECTIONS = (
    f"{CFG}.peft",
    *(each.async_key for each in ALGORITHMS if each.generates),
    *(each.key(name) for each in ALGORITHMS for name in ("reward_scaling", "reward_shaping")),
    "policy.sequence_packing",
    "checkpointing",
)


def _under(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]


def _in_any_algorithm(*names: str) -> list[str]:
    return [each.key(name) for each in ALGORITHMS for name in names]


# Honoured keys that another setting can leave without effect: the keys, when, and why.
_TRANSPORT = "policy.generation.refit_transport"
_IDLE: list[tuple[list[str], Callable[[ResolvedConfig], Any], str]] = [
    (
        _under("data", "add_bos", "add_eos"),
        lambda resolved: resolved.algorithm.rows == "prompts" or resolved.algorithm.scalar_head,
        "it configures the chats of `sft` and `dpo`",
    ),
    (
        [*_in_any_algorithm("max_rollout_turns"), "policy.tokenizer.response_template"],
        lambda resolved: not resolved.has_turns,
        "no source has tools, an environment or an agent",
    ),
    (
        _under("policy.tokenizer", "keep_special_tokens")
        + _under("logger", "num_samples_to_save", "num_val_samples_to_print"),
        lambda resolved: not resolved.algorithm.generates,
        "the algorithm samples nothing",
    ),
    (
        ["grpo.adv_estimator.minus_baseline"],
        lambda resolved: resolved.get(ESTIMATOR_KEY) != "reinforce_plus_plus",
        "it configures reinforce_plus_plus",
    ),
    (
        _under("grpo", *_OF_A_BASELINE) + _under("grpo.adv_estimator", *_OF_A_BASELINE),
        lambda resolved: resolved.get(ESTIMATOR_KEY) not in ("grpo", "gdpo"),
        "it configures the grpo and gdpo estimators",
    ),
    (
        _under("grpo", "reward_scaling", "reward_shaping"),
        lambda resolved: resolved.get(ESTIMATOR_KEY) == "opd",
        "the teachers give the advantages",
    ),
    (
        ["loss_fn.mixed_kl_weight"],
        lambda resolved: resolved.get("loss_fn.kl_type") != "mixed",
        "loss_fn.kl_type is not mixed",
    ),
    (
        _under("loss_fn", *_OF_THE_SURROGATE),
        lambda resolved: resolved.get(LOSS_KEY),
        "loss_fn.custom is the whole loss",
    ),
    (
        _under("loss_fn", "ratio_clip_min", "ratio_clip_max", "use_importance_sampling_correction"),
        lambda resolved: resolved.get("loss_fn.score_centering"),
        "score centering replaces the clipped ratio and the importance weight",
    ),
    (
        _under("loss_fn", "score_centering_ratio_min", "score_centering_ratio_max")
        + _under("loss_fn", "num_sampler_logprobs"),
        lambda resolved: not resolved.get("loss_fn.score_centering"),
        "loss_fn.score_centering is off",
    ),
    (
        _in_any_algorithm("batch_multiplier", "dynamic_sampling_max_gen_batches"),
        lambda resolved: not resolved.algorithm.max_rounds,
        "use_dynamic_sampling is off",
    ),
    (
        _in_any_algorithm(
            "reward_shaping.max_response_length",
            "reward_shaping.overlong_buffer_length",
            "reward_shaping.overlong_buffer_penalty",
        ),
        lambda resolved: (
            resolved.get(resolved.algorithm.key("reward_shaping.stop_properly_penalty_coef"))
            is not None
        ),
        "stop_properly_penalty_coef replaces the length penalty",
    ),
    (
        _under(
            "loss_fn", "reference_policy_kl_type", "kl_input_clamp_value", "kl_output_clamp_value"
        )
        + _under("loss_fn", "use_on_policy_kl_approximation"),
        lambda resolved: not resolved.get("loss_fn.reference_policy_kl_penalty"),
        "the KL penalty is 0",
    ),
    (
        _under(
            "loss_fn",
            "truncated_importance_sampling_ratio",
            "truncated_importance_sampling_ratio_min",
        ),
        lambda resolved: not resolved.get("loss_fn.truncated_importance_sampling_type"),
        "loss_fn.truncated_importance_sampling_type is null",
    ),
    (
        _under(CFG, "recompute_granularity", "recompute_modules"),
        lambda resolved: not resolved.get(f"{CFG}.activation_checkpointing"),
        "activation_checkpointing is off",
    ),
    (
        _under(CFG, "recompute_modules"),
        lambda resolved: resolved.fields.recompute_granularity == "full",
        "recompute_granularity is full",
    ),
    (
        [
            *(f"{CFG}.{name}" for name in keys_of(MegatronConfig) if "moe_" in name),
            f"{CFG}.expert_tensor_parallel_size",
            "policy.router_replay.enabled",
        ],
        lambda resolved: resolved.source and not resolved.fields.num_moe_experts,
        "the model has no experts",
    ),
    (
        _under(
            "cluster", "placement_timeout_seconds", "rank_timeout_seconds", "phase_timeout_seconds"
        ),
        lambda resolved: resolved.get("cluster.in_process"),
        "with cluster.in_process, no other process watches the rank",
    ),
    (
        _under(CFG, "moe_aux_loss_coeff"),
        lambda resolved: resolved.fields.moe_router_load_balancing_type == "none",
        "moe_router_load_balancing_type is none",
    ),
    (
        _under(CFG, "moe_router_load_balancing_type"),
        lambda resolved: (
            resolved.fields.moe_router_load_balancing_type != "none"
            and not resolved.fields.moe_aux_loss_coeff
        ),
        "moe_aux_loss_coeff is 0",
    ),
    (
        _under(CFG, "moe_router_bias_update_rate"),
        lambda resolved: resolved.source and not resolved.fields.moe_router_enable_expert_bias,
        "the router has no bias",
    ),
    (
        _under(f"{CFG}.optimizer", "sgd_momentum"),
        lambda resolved: resolved.fields.optimizer.optimizer == "adam",
        "the optimizer is Adam",
    ),
    (
        _under(f"{CFG}.optimizer", "adam_beta1", "adam_beta2", "adam_eps"),
        lambda resolved: resolved.fields.optimizer.optimizer == "sgd",
        "the optimizer is SGD",
    ),
    (
        _under(CFG, "optimizer.min_lr", "scheduler.lr_decay_iters"),
        lambda resolved: resolved.get(f"{CFG}.scheduler.lr_decay_style") == "constant",
        "lr_decay_style is constant",
    ),
    (
        _under(f"{CFG}.scheduler", "lr_decay_style", "lr_warmup_iters", "lr_warmup_init"),
        lambda resolved: resolved.get("policy.scheduler"),
        "policy.scheduler gives the learning rate",
    ),
    (
        _under(CFG, "distributed_data_parallel_config.bucket_size"),
        lambda resolved: not resolved.fields.ddp.overlap_grad_reduce,
        "overlap_grad_reduce is off",
    ),
    (
        _under(CFG, "checkpoint.async_save"),
        lambda resolved: lookup(resolved.recipe.stated, "checkpointing.async_save") is not None,
        "checkpointing.async_save wins",
    ),
    (
        _under(CFG, "checkpoint.async_save"),
        lambda resolved: not resolved.get("checkpointing.enabled"),
        "checkpointing.enabled is false",
    ),
    (
        ["env.reward_model"],
        lambda resolved: not uses_a_reward_model(resolved.recipe),
        "no source has the reward reward_model",
    ),
    (
        ["logger.wandb"],
        lambda resolved: not resolved.get("logger.wandb_enabled"),
        "logger.wandb_enabled is false",
    ),
    (
        ["logger.tensorboard"],
        lambda resolved: not resolved.get("logger.tensorboard_enabled"),
        "logger.tensorboard_enabled is false",
    ),
    (
        _under(CFG, "optimizer.optimizer_offload_fraction"),
        lambda resolved: not resolved.get(f"{CFG}.optimizer.optimizer_cpu_offload"),
        "optimizer_cpu_offload is off",
    ),
    (
        _under(CFG, "empty_unused_memory_level", "optimizer.optimizer_cpu_offload")
        + _under(VLLM_CFG, "gpu_memory_utilization"),
        lambda resolved: resolved.get("cluster.device") == "cpu",
        "the device is cpu",
    ),
    (
        _under(CFG, "mtp_loss_scaling_factor", "mtp_use_repeated_layer", "mtp_detach_heads"),
        lambda resolved: not resolved.get(f"{CFG}.mtp_num_layers"),
        "mtp_num_layers is 0",
    ),
    (
        [_TRANSPORT],
        lambda resolved: (
            resolved.get(_TRANSPORT) in SPARSE_TRANSPORTS and resolved.engine.colocated
        ),
        "a colocated engine is sent all of its weights",
    ),
    (
        [_TRANSPORT],
        lambda resolved: (
            resolved.get(_TRANSPORT) not in (*SPARSE_TRANSPORTS, "nccl_reshard", "nixl")
        ),
        "no transport plugin is loaded, and weights travel as with nccl_reshard",
    ),
    (
        _under(VLLM_CFG, "enforce_eager"),
        lambda resolved: resolved.get("cluster.device") == "cpu",
        "on cpu, vLLM is always eager",
    ),
]


def classify(resolved: ResolvedConfig) -> Iterator[Finding]:
    idle = {key: reason for keys, applies, reason in _IDLE if applies(resolved) for key in keys}
    idle |= async_rules.idle_keys(resolved)
    unread = inactive_keys(resolved.recipe.values) | resolved.engine.unread_keys(resolved)
    yield from _walk(resolved, resolved.recipe.values, keys_of(), "", idle, unread)


def _is_on(value: Any, off: tuple[Any, ...] = ()) -> bool:
    if isinstance(value, dict):
        return (
            bool(value["enabled"]) if "enabled" in value else any(item for _, item in leaves(value))
        )
    return bool(value) and value not in off


def _walk(
    resolved: ResolvedConfig,
    stated: Any,
    keys: Mapping[str, Key],
    prefix: str,
    idle: dict[str, str],
    unread: dict[str, str],
) -> Iterator[Finding]:
    def no_effect(path: str, reason: str, level: Level = "note") -> Finding:
        return resolved.recipe.finding(level, path, f"{path} has no effect: {reason}.")

    if isinstance(stated, list):
        for index, item in enumerate(stated):
            yield from _walk(resolved, item, keys, f"{prefix}{index}.", idle, unread)
        return
    disabled = prefix[:-1] in _SWITCHED_SECTIONS and not resolved.get(f"{prefix}enabled")
    for name, value in stated.items():
        path, mark = prefix + name, keys[name].mark if name in keys else _UNLISTED
        if value is None or path in _REPORTED_WITH_THE_DATA:
            continue
        if path == "checkpointing.checkpoint_dir" and not resolved.stated("checkpointing.enabled"):
            advice = "Set it to true, or to false to keep no weights."
            yield resolved.at(
                path, f"would stay empty: checkpointing.enabled is not stated. {advice}"
            )
        elif disabled and name != "enabled":
            yield no_effect(path, f"{prefix}enabled is false")
        elif path in unread:
            yield no_effect(path, unread[path])
        elif isinstance(mark, Restated):
            if not (resolved.placement.non_colocated and name in ENGINE_FIELDS):
                yield _restated(resolved, path, name, value, mark)
        elif isinstance(mark, NoEffect):
            missed = mark.loud and _is_on(value, mark.off)
            yield no_effect(path, mark.reason, "warning" if missed else "note")
        elif isinstance(mark, Unsupported):
            yield (
                _unsupported(resolved, path, value, mark)
                if _is_on(value, mark.off)
                else no_effect(path, "it is off")
            )
        elif isinstance(mark, Honoured) and mark.refuses and value in mark.refuses:
            yield resolved.at(path, f"is unsupported. {mark.refuses[value]}", "unsupported")
        elif path in idle:
            yield no_effect(path, idle[path])
        elif isinstance(mark, Honoured) and mark.replaces and value in mark.replaces:
            yield resolved.at(
                path,
                f"is not built, so {mark.replaces[value]} runs. The numbers are the same.",
                "warning",
            )
        elif isinstance(mark, ModelSection):  # the role's own check has the keys of `policy`
            own = {key: item for key, item in value.items() if key in keys[name].own_children}
            yield from _walk(resolved, own, keys[name].children, f"{path}.", idle, unread)
        elif keys[name].children:
            yield from _walk(resolved, value, keys[name].children, f"{path}.", idle, unread)


def _restated(
    resolved: ResolvedConfig, path: str, name: str, value: Any, mark: Restated
) -> Finding:
    """Report an engine key that repeats one of the policy's: a note, a warning or a refusal."""
    original = keys_of(MegatronConfig)[name].mark
    if isinstance(original, Unsupported) and _is_on(value, original.off):
        return _unsupported(resolved, path, value, original)
    in_training = (
        resolved.fields.values[name]
        if isinstance(original, Backend)
        else resolved.get(f"{CFG}.{name}")
    )
    reason = mark.reason
    if engine := resolved.engine_config:
        reason = "apart from its parallel sizes, the engine is built as the policy is"
        if isinstance(original, Backend):
            in_training = engine.fields.values[name]
    if isinstance(value, dict):
        same = all(item in (None, lookup(in_training, key)) for key, item in leaves(value))
    else:
        same = value == in_training or not (value or in_training)
    if same or isinstance(original, NoEffect | Unsupported):
        return resolved.recipe.finding("note", path, f"{path} has no effect: {reason}.")
    if name in DEFINE_THE_MODEL:
        advice = f"Remove it, or give {CFG}.{name} the same value."
        return resolved.recipe.finding(
            "unsupported", path, f"{path} differs from the policy's, and {reason}. {advice}"
        )
    used = "" if isinstance(value, dict) else f", with {name} = {show(in_training)}"
    return resolved.recipe.finding("warning", path, f"{path} has no effect: {reason}{used}.")


def _unsupported(resolved: ResolvedConfig, path: str, value: Any, mark: Unsupported) -> Finding:
    if isinstance(value, dict) and "enabled" in value:
        path, value = f"{path}.enabled", value["enabled"]
    shown = "" if isinstance(value, dict) else f" = {show(value)}"
    return resolved.recipe.finding(
        "unsupported", path, f"{path}{shown} is unsupported. {mark.advice}"
    )
