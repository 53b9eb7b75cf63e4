"""The schema of `async_rl`, NeMo RL's single-controller section for asynchronous rollouts.

No key has a default here, since any value that is true switches the section on.
"""

from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import Count, Flag, Honoured, NoEffect, Open, section

_RESTARTS = NoEffect("cluster.max_restarts counts the failures to survive")
_NO_DROPS = NoEffect("a prompt whose rollout fails is never dropped or replaced")
_DROP_BUDGET = NoEffect(_NO_DROPS.reason, loud=True)
_DEADLINES = "cluster.phase_timeout_seconds and vllm_cfg.stall_timeout_seconds end a stalled run"
_OF_NEMO_GYM = "it configures NeMo Gym"


@section
class SamplerConfig(TypedDict, total=False):
    name: Annotated[
        Literal["in_order", "weight_fifo", "windowed", "ready_first", "custom"],
        Honoured(
            "in_order (also when absent) and weight_fifo train on the prompts in order. "
            "ready_first takes the groups that are ready, and windowed also drops stale ones.",
            refuses={
                "custom": "Such a class works on NeMo RL's own buffer. Use in_order, weight_fifo, "
                "ready_first or windowed.",
            },
        ),
    ]
    max_lookahead_versions: Annotated[
        Count, Honoured("in_order's greatest age in steps; 0 is synchronous, and absent is 1.")
    ]
    max_staleness_versions: Annotated[Count, Honoured("The same, for the other samplers.")]
    sample_freshest_first: Annotated[
        Flag, Honoured("windowed trains on the newest ready groups, not the oldest.")
    ]
    target: Annotated[Any, NoEffect("it configures a custom sampler")]


@section
class RolloutFailureConfig(TypedDict, total=False):
    max_infra_attempts_per_prompt: Annotated[Any, _RESTARTS]
    max_data_attempts_per_prompt: Annotated[Any, _RESTARTS]
    backoff_base_s: Annotated[Any, _RESTARTS]
    max_backoff_s: Annotated[Any, _RESTARTS]
    max_skipped_prompts: Annotated[Count, _DROP_BUDGET]
    max_consecutive_dropped_prompts: Annotated[Count, _DROP_BUDGET]
    min_step_batch_fraction: Annotated[Any, _NO_DROPS]
    on_dropped_prompt: Annotated[Any, _NO_DROPS]
    max_replacement_attempts: Annotated[Any, _NO_DROPS]
    replacement_reserve_prompts: Annotated[Any, _NO_DROPS]
    native: Annotated[Open, NoEffect(_DEADLINES, loud=True)]
    nemo_gym: Annotated[Open, NoEffect(_OF_NEMO_GYM)]


@section
class AsyncRLConfig(TypedDict, total=False):
    sampler: SamplerConfig
    recompute_kv_cache_after_weight_updates: Annotated[
        Flag, Honoured("As in grpo.async_grpo. With this section, updates are in flight.")
    ]
    min_groups_for_streaming_train: Annotated[
        Count, NoEffect("a step trains once all of its groups are there")
    ]
    max_inflight_prompts: Annotated[
        Count, Honoured("For ready_first and windowed: the most groups under way.")
    ]
    max_buffered_rollouts: Annotated[
        Count, Honoured("For windowed: the most groups under way or ready; at least a step's.")
    ]
    diagnostics: Annotated[
        Flag, NoEffect("logger.num_samples_to_save keeps completions to read", loud=True)
    ]
    rollout_failure: RolloutFailureConfig
    stall_watchdog: Annotated[Open, NoEffect(_DEADLINES)]
    generation_fleet_health: Annotated[
        Open, NoEffect("the ranks are always watched; see cluster.rank_timeout_seconds")
    ]
    generation_router: Annotated[Open, NoEffect(_OF_NEMO_GYM, loud=True)]
