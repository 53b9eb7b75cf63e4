"""Decide which keys can change a rollout: its prompts, tokens, expert routing or rewards."""

from fnmatch import fnmatchcase

from nemo_rl_moe.config.algorithms import ALGORITHMS

_CFG = "policy.megatron_cfg"
_IN_AN_ALGORITHMS_SECTION = (
    "adv*",
    "*_advantage",
    "async_*",
    "max_num_*",
    "max_val_samples",
    "normalize_rewards",
    "overlong_filtering",
    "seq_logprob_error_threshold",
    "stop_at_validation_*",
    "use_leave_one_out_baseline",
    "val_*",
)
# These keys cannot change a rollout. If one is missing here, a resume only samples again.
_KEYS_NOT_AFFECTING_ROLLOUTS = (
    "checkpointing.*",
    "cluster.*",
    "logger.*",
    "loss_fn.*",
    "async_rl.*",
    *(each.key(name) for each in ALGORITHMS for name in _IN_AN_ALGORITHMS_SECTION),
    *(f"{key}*" for each in ALGORITHMS for key in each.other_keys),
    "policy.dtensor_cfg.*_parallel*",
    "policy.dtensor_cfg.activation_checkpointing",
    "policy.dtensor_cfg.cpu_offload",
    "policy.generation.colocated.*",
    "policy.generation.val_*",
    "policy.generation.*_parallel_size",
    "policy.logprob_*",
    "policy.max_grad_norm",
    "policy.model_name",  # a resume checks by their checksum that the weights are the same
    "policy.optimizer.*",
    "policy.refit_buffer_size_gb",
    "policy.scheduler*",
    "policy.sequence_packing.*",
    "policy.share_prompts",
    "policy.train_*",
    f"{_CFG}.*_parallel_size",
    f"{_CFG}.activation_checkpointing",
    f"{_CFG}.checkpoint.*",
    f"{_CFG}.distributed_data_parallel_config.*",
    f"{_CFG}.moe_grouped_gemm",
    f"{_CFG}.moe_token_dispatcher_type",
    f"{_CFG}.num_layers_in_*",
    f"{_CFG}.optimizer.*",
    f"{_CFG}.recompute_*",
    f"{_CFG}.scheduler.*",
    f"{_CFG}.sequence_parallel",
)
# These keys of the loss decide what the engine records with each token.
_RECORDED = (
    "loss_fn.num_sampler_logprobs",
    "loss_fn.sampling_replay",
    "loss_fn.sampling_replay_max_tokens",
    "loss_fn.score_centering",
)


def may_change_sampling(key: str) -> bool:
    is_harmless = any(fnmatchcase(key, pattern) for pattern in _KEYS_NOT_AFFECTING_ROLLOUTS)
    return key in _RECORDED or not is_harmless
