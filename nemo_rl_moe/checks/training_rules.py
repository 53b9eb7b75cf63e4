"""Rules on batch sizes, the loss and the optimizer, which hold for any model."""

from collections.abc import Iterator

from nemo_rl_moe.config.algorithms import ALGORITHMS
from nemo_rl_moe.config.functions import ESTIMATOR_KEY, LOSS_KEY
from nemo_rl_moe.config.inactive import OFF, inactive_keys
from nemo_rl_moe.config.merging import COMMAND_LINE
from nemo_rl_moe.config.schema.algorithm import ESTIMATORS, OTHER_ESTIMATORS
from nemo_rl_moe.config.validation import show
from nemo_rl_moe.errors import Finding, did_you_mean
from nemo_rl_moe.spec.effective import CFG
from nemo_rl_moe.spec.policy_spec import (
    CORRECTION,
    settings_with_correction,
    why_the_engine_differs,
)
from nemo_rl_moe.spec.resolved import ResolvedConfig

_NOT_WITH_CENTERING = (
    "custom",
    "disable_ppo_ratio",
    "ratio_clip_c",
    "sequence_level_importance_ratios",
    "truncated_importance_sampling_type",
    "use_cispo",
)


def batch_sizes(resolved: ResolvedConfig) -> Iterator[Finding]:
    config, rollout, batch = resolved.algorithm, resolved.rollout_size, resolved.batch_size
    product = f"{config.rows_per_step} prompts x {config.sequences_per_row} generations = {rollout}"
    if rollout % batch:
        yield resolved.at(
            "policy.train_global_batch_size",
            f"does not divide a step's sequences.\n  {product}. Use {rollout}, or a divisor of it.",
        )
    elif resolved.get("loss_fn.force_on_policy_ratio") and batch != rollout:
        yield resolved.at(
            "loss_fn.force_on_policy_ratio",
            "needs one optimizer step a rollout.\n"
            f"  {product}, and policy.train_global_batch_size = {batch}. "
            f"Set that to {rollout}, or this to false.",
        )


def groups(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Report the settings with which a group's completions cannot be compared."""
    grpo = resolved.settings["grpo"]
    name, estimator = resolved.get(ESTIMATOR_KEY), grpo["adv_estimator"]
    if name == "opd" and not grpo["use_dynamic_sampling"]:
        return  # it compares no completions
    needs_no_peer = ":" in name or (
        name == "reinforce_plus_plus" and not estimator["minus_baseline"]
    )
    if grpo["num_generations_per_prompt"] == 1 and (
        grpo["use_dynamic_sampling"] or not needs_no_peer
    ):
        yield resolved.at(
            "grpo.num_generations_per_prompt",
            "gives every completion an advantage of 0, so nothing is learned. Use 2 or more.",
            "error" if grpo["use_dynamic_sampling"] else "warning",
        )
    if resolved.get("policy.generation.temperature") == 0:
        yield resolved.at(
            "policy.generation.temperature",
            "makes a group's completions equal: nothing to learn.",
            "warning",
        )


def lengths(resolved: ResolvedConfig) -> Iterator[Finding]:
    policy = resolved.settings["policy"]
    total = policy["max_total_sequence_length"]
    if total < 2:
        yield resolved.at(
            "policy.max_total_sequence_length", "leaves no room for a prompt and a completion."
        )
    for key in ("policy.generation.max_new_tokens", "data.max_input_seq_length"):
        if (resolved.get(key) or 0) > total:
            yield resolved.at(
                key, f"is never reached: policy.max_total_sequence_length is {total}.", "warning"
            )
    packing = policy["sequence_packing"]
    if packing["enabled"] and (packing["train_mb_tokens"] or total) < total:
        yield resolved.at(
            "policy.sequence_packing.train_mb_tokens",
            f"cannot hold a sequence of policy.max_total_sequence_length = {total}. "
            f"Use {total} or more.",
        )


def rewards(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Rules on the keys that scale, shape and compare rewards, in the algorithm's section."""
    key, cfg = resolved.algorithm.key, resolved.get(resolved.algorithm.section)
    scaling, shaping = cfg["reward_scaling"], cfg["reward_shaping"]
    limit = shaping["max_response_length"] or resolved.longest_episode
    if (
        shaping["enabled"]
        and shaping["stop_properly_penalty_coef"] is None
        and shaping["overlong_buffer_length"] > limit
    ):
        yield resolved.at(
            key("reward_shaping.overlong_buffer_length"),
            f"is more than the longest response, {limit}, "
            f"so every completion is penalised. Use {limit} or less.",
        )
    if scaling["enabled"] and scaling["source_min"] >= scaling["source_max"]:
        yield resolved.at(
            key("reward_scaling.source_max"), f"must be above source_min = {scaling['source_min']}."
        )
    low, high = cfg.get("advantage_clip_low"), cfg.get("advantage_clip_high")
    if low is not None and high is not None and low > high:
        yield resolved.at(
            key("advantage_clip_high"), f"must not be below advantage_clip_low = {low}."
        )
    if (cfg.get("seq_logprob_error_threshold") or 1) < 1:
        yield resolved.at(
            key("seq_logprob_error_threshold"),
            "would mask every episode, as the error is a ratio of at least 1. Try 2.",
        )
    if cfg.get("stop_at_validation_metric") and cfg["stop_at_validation_threshold"] is None:
        yield resolved.at(
            key("stop_at_validation_metric"), f"needs {key('stop_at_validation_threshold')}."
        )
    if 0 < resolved.algorithm.oversampling * resolved.algorithm.max_rounds < 1:
        yield resolved.at(
            key("batch_multiplier"),
            "can never fill a step within dynamic_sampling_max_gen_batches rounds.",
        )


def other_algorithms(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Warn of another algorithm's section that is switched on, as it would be beside `sft`."""
    section = resolved.algorithm.section
    for other in (each.section for each in ALGORITHMS if each.section != section):
        if resolved.stated(other) and inactive_keys(resolved.recipe.shown)[other] != OFF:
            why = "which has its own steps, epochs and seed"
            message = f"{other} has no effect beside `{section}`, {why}."
            yield resolved.recipe.finding("warning", other, message)


def head(resolved: ResolvedConfig) -> Iterator[Finding]:
    key = "policy.reward_model_cfg.enabled"
    if resolved.get(key) and not resolved.algorithm.scalar_head:
        yield resolved.at(
            key, "asks for a reward model, which a recipe trains with an `rm` section."
        )


def reward_model(resolved: ResolvedConfig) -> Iterator[Finding]:
    for name, needed in (("enabled", True), ("reward_model_type", "bradley_terry")):
        if resolved.get(key := f"policy.reward_model_cfg.{name}") not in (None, needed):
            yield resolved.at(key, f"is not what `rm` trains. Set it to {show(needed)}.")


def dpo_terms(resolved: ResolvedConfig) -> Iterator[Finding]:
    if not (resolved.get("dpo.preference_loss_weight") or resolved.get("dpo.sft_loss_weight")):
        yield resolved.at(
            "dpo.preference_loss_weight",
            "and so is sft_loss_weight: nothing is learned. Raise one.",
        )


def estimator(resolved: ResolvedConfig) -> Iterator[Finding]:
    name = resolved.get(ESTIMATOR_KEY)
    if ":" not in name and name not in ESTIMATORS + OTHER_ESTIMATORS:
        known = f"{', '.join(ESTIMATORS)} or FILE.py:function"
        yield resolved.at(
            ESTIMATOR_KEY, f"is refused: it must be {known}.{did_you_mean(name, ESTIMATORS)}"
        )


def loss(resolved: ResolvedConfig) -> Iterator[Finding]:
    cfg = settings_with_correction(resolved)["loss_fn"]
    for name in ("reference_policy_kl_penalty", "use_importance_sampling_correction"):
        if cfg["custom"] and resolved.stated(f"loss_fn.{name}") and cfg.get(name):
            why = f"{LOSS_KEY} is the whole loss, and its inputs have what that term needs."
            yield resolved.at(f"loss_fn.{name}", f"adds no term: {why}", "warning")
    kind, top, bottom = (
        resolved.get(f"loss_fn.truncated_importance_sampling_{end}")
        for end in ("type", "ratio", "ratio_min")
    )
    conflicts = [
        ("sequence_level_importance_ratios", "token_level_loss"),
        ("use_cispo", "disable_ppo_ratio"),
        ("use_cispo", "force_on_policy_ratio"),
        ("use_cispo", "sequence_level_importance_ratios"),
        ("use_cispo", "ratio_clip_c"),
        ("disable_ppo_ratio", "sequence_level_importance_ratios"),
        ("disable_ppo_ratio", "ratio_clip_c"),
        ("off_policy_mask_threshold", "custom"),
        *(("score_centering", other) for other in _NOT_WITH_CENTERING),
    ]
    if kind == "seq-mask-tis":
        conflicts.append(("truncated_importance_sampling_type", "sequence_level_importance_ratios"))
    for one, other in conflicts:
        if _is_on(cfg.get(one)) and _is_on(cfg.get(other)):
            yield resolved.at(
                f"loss_fn.{one}",
                f"conflicts with loss_fn.{other} = {show(cfg.get(other))}. Turn one off.",
            )
    if cfg["score_centering_ratio_min"] >= (most := cfg["score_centering_ratio_max"]):
        yield resolved.at(
            "loss_fn.score_centering_ratio_min", f"must be below the maximum, {most}."
        )
    if cfg["ratio_clip_c"] is not None and cfg["ratio_clip_c"] <= 1:
        yield resolved.at("loss_fn.ratio_clip_c", "must be above 1, or null.")
    key = "loss_fn.truncated_importance_sampling_type"
    if kind and not cfg["use_importance_sampling_correction"]:
        yield resolved.at(key, "needs loss_fn.use_importance_sampling_correction=true.")
    if kind and (top is None or (bottom is None and kind != "tis")):
        yield resolved.at(
            key,
            f"needs loss_fn.truncated_importance_sampling_ratio{'' if top is None else '_min'}.",
        )
    if top is not None and (bottom or 0) > top:
        yield resolved.at(
            "loss_fn.truncated_importance_sampling_ratio_min", f"is above the upper bound, {top}."
        )


def _is_on(value: object) -> bool:
    return value is not None and value is not False  # a threshold may be 0


def uncorrected_engine(resolved: ResolvedConfig) -> Iterator[Finding]:
    """Warn where the engine samples from other weights, and the recipe corrects for none of it."""
    if not (why := why_the_engine_differs(resolved)) or resolved.get("loss_fn.score_centering"):
        return
    harm = f"samples are taken for the policy's own, although {why}."
    if resolved.get(LOSS_KEY):
        advice = "Weight its loss by exp(old_logprobs - rollout_logprobs)."
        yield resolved.at(LOSS_KEY, f"must correct for the engine, or {harm} {advice}", "warning")
    elif resolved.stated(CORRECTION) and not resolved.get(CORRECTION):
        yield resolved.at(CORRECTION, f"means that {harm} Set it to true.", "warning")


def optimizer(resolved: ResolvedConfig) -> Iterator[Finding]:
    fields, schedule = resolved.fields, resolved.settings["policy"]["megatron_cfg"]["scheduler"]
    lr, decays = fields.optimizer.lr, schedule["lr_decay_style"] != "constant"
    if lr is None:
        if not any(finding.key == f"{CFG}.optimizer.lr" for finding in resolved.recipe.findings):
            yield resolved.at_field(
                "optimizer.lr", "must be stated: Megatron has no learning rate of its own."
            )
    elif decays and (fields.optimizer.min_lr or 0) > lr:
        yield resolved.at_field("optimizer.min_lr", f"is above lr = {lr}. Lower it.")
    elif schedule["lr_warmup_iters"] and schedule["lr_warmup_init"] > lr:
        yield resolved.at(f"{CFG}.scheduler.lr_warmup_init", f"is above lr = {lr}. Lower it.")
    if (
        decays
        and schedule["lr_decay_iters"]
        and schedule["lr_warmup_iters"] >= schedule["lr_decay_iters"]
    ):
        yield resolved.at(
            f"{CFG}.scheduler.lr_warmup_iters",
            f"must be below lr_decay_iters = {schedule['lr_decay_iters']}.",
        )
    start, end = (resolved.get(f"{CFG}.scheduler.{at}_weight_decay") for at in ("start", "end"))
    start, end = (
        fields.optimizer.weight_decay if value is None else value for value in (start, end)
    )
    if end < start or (end != start and schedule["weight_decay_incr_style"] == "constant"):
        yield resolved.at(
            f"{CFG}.scheduler.end_weight_decay",
            f"must equal the starting weight decay, {start}, "
            "or be above it with a weight_decay_incr_style that rises.",
        )
    if fields.optimizer.optimizer == "sgd" and fields.optimizer.use_distributed_optimizer:
        yield resolved.at_field(
            "optimizer.optimizer",
            "cannot be sharded. Set optimizer.use_distributed_optimizer=false.",
        )
    if resolved.get(f"{CFG}.optimizer.optimizer_cpu_offload") and not resolved.get(
        f"{CFG}.optimizer.optimizer_offload_fraction"
    ):
        yield resolved.at(
            f"{CFG}.optimizer.optimizer_offload_fraction",
            "offloads nothing. Set it to 1.",
            "warning",
        )
    exchanged = resolved.get(f"{CFG}.pipeline_dtype")
    if exchanged not in (None, fields.params_dtype):
        yield resolved.at(
            f"{CFG}.pipeline_dtype",
            f"differs from policy.precision, {fields.params_dtype}. Use that.",
        )
    both = resolved.stated("policy.max_grad_norm") and resolved.stated(f"{CFG}.optimizer.clip_grad")
    if both and resolved.get("policy.max_grad_norm") != fields.optimizer.clip_grad:
        clip = f"{CFG}.optimizer.clip_grad = {fields.optimizer.clip_grad}"
        is_an_override = resolved.recipe.source("policy.max_grad_norm") == COMMAND_LINE
        yield resolved.at(
            "policy.max_grad_norm",
            f"has no effect: {clip} wins. Change that key instead.",
            "error" if is_an_override else "warning",
        )
