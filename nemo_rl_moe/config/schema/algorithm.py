"""The schema of the `grpo` and `loss_fn` sections."""

from typing import Annotated, Literal

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    NO_VISION,
    Count,
    Flag,
    Honoured,
    Integer,
    NoEffect,
    NonNegative,
    Positive,
    Real,
    Share,
    Size,
    Text,
    Unsupported,
    open_section,
    section,
)

# The keys of `reward_penalties`, each with the name under which its share of episodes is logged.
REWARD_PENALTIES = {
    "penalize_duplicated_reasoning": "reasoning_equal_to_final_answer_rate",
    "penalize_empty_final_answer": "empty_final_answer_rate",
    "penalize_unwanted_tokens": "unwanted_token_rate",
    "penalize_malformed_think_tag": "malformed_think_tag_rate",
}
ESTIMATORS = ("grpo", "reinforce_plus_plus", "gdpo", "opd")
OTHER_ESTIMATORS = ("gae", "raw_reward")


@section
class ScalingConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag, Honoured("Clamp rewards to the source range and map them to the target range.", False)
    ]
    source_min: Annotated[Real, Honoured("Maps to target_min.", 0.0)]
    source_max: Annotated[Real, Honoured("Maps to target_max.", 1.0)]
    target_min: Annotated[Real, Honoured("The lowest scaled reward.", 0.0)]
    target_max: Annotated[Real, Honoured("The highest scaled reward.", 1.0)]


@section
class ShapingConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Penalise long completions.", False)]
    max_response_length: Annotated[
        Size | None,
        Honoured("The length that gets the whole penalty; null is the longest completion.", None),
    ]
    overlong_buffer_length: Annotated[
        Size, Honoured("The penalty starts this many tokens earlier.", 128)
    ]
    overlong_buffer_penalty: Annotated[NonNegative, Honoured("The whole penalty.", 1.0)]
    stop_properly_penalty_coef: Annotated[
        Share | None,
        Honoured("Instead of the length penalty, multiply a truncated completion's reward.", None),
    ]


@section
class EstimatorConfig(TypedDict, total=False):
    name: Annotated[
        Text,
        Honoured(
            f"{', '.join(ESTIMATORS)}, or a `FILE.py:function` of one group's rewards.",
            "grpo",
            dict.fromkeys(OTHER_ESTIMATORS, f"Only {', '.join(ESTIMATORS)} are built."),
        ),
    ]
    normalize_rewards: Annotated[Flag, Honoured("Wins over the key of this name in grpo.")]
    use_leave_one_out_baseline: Annotated[Flag, Honoured("Wins over the key of this name in grpo.")]
    minus_baseline: Annotated[
        Flag, Honoured("REINFORCE++ first subtracts each group's mean.", True)
    ]
    reward_weights: Annotated[
        list[Real] | None,
        Honoured("GDPO's, in the order of the rewards' names; null is their own weights.", None),
    ]


@section
class AsyncConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Let generation run ahead of training.", False)]
    max_trajectory_age_steps: Annotated[
        Count, Honoured("The most steps between a token's weights and those that train on it.", 1)
    ]
    in_flight_weight_updates: Annotated[
        Flag, Honoured("Update the engine's weights while completions are under way.", False)
    ]
    recompute_kv_cache_after_weight_updates: Annotated[
        Flag, Honoured("After such an update, compute their KV cache again.", False)
    ]
    max_generation_failures: Annotated[
        Count, NoEffect("cluster.max_restarts counts the failures to survive", loud=True)
    ]


@section
class OnPolicyConfig(TypedDict, total=False):
    """The keys of every algorithm that trains on its own samples."""

    seed: Annotated[Count, Honoured("Seeds the data order, sampling, and any random weights.", 42)]
    max_rollout_turns: Annotated[
        Size, Honoured("The most turns of an episode. Unless it is stated, an agent has 1,000.", 8)
    ]
    val_start_at: Annotated[
        Integer, Honoured("The first step that may be validated periodically.", -1)
    ]
    val_at_end: Annotated[Flag, Honoured("Validate after the last step.", False)]
    val_batch_size: Annotated[
        Size | None, Honoured("Validation prompts generated at once; null is all.", None)
    ]
    val_num_generations_per_prompt: Annotated[Size, Honoured("The k of validation/pass_k.", 1)]
    stop_at_validation_metric: Annotated[
        Literal["accuracy", "pass_k"] | None,
        Honoured("End the run once this reaches the threshold.", None),
    ]
    stop_at_validation_threshold: Annotated[
        Real | None, Honoured("See stop_at_validation_metric.", None)
    ]


@section
class RewardedConfig(OnPolicyConfig, total=False):
    """The keys of the algorithms that learn from rewards."""

    num_prompts_per_step: Annotated[Size, Honoured("Groups a step.", 32)]
    num_generations_per_prompt: Annotated[Size, Honoured("Completions a group.", 16)]
    max_val_samples: Annotated[
        Count | None,
        Honoured("The most validation prompts, shared evenly by the sources; null is all.", 256),
    ]
    reward_scaling: ScalingConfig
    reward_shaping: ShapingConfig
    overlong_filtering: Annotated[Flag, Honoured("A truncated completion gets no loss.", False)]
    seq_logprob_error_threshold: Annotated[
        Positive | None,
        Honoured(
            "Nor does one whose mean of exp(abs(logp_old - logp_rollout)) is above this.", None
        ),
    ]
    use_dynamic_sampling: Annotated[
        Flag, Honoured("Drop groups whose rewards are all equal, and draw more.", False)
    ]
    batch_multiplier: Annotated[
        Positive, Honoured("Dynamic sampling draws this many steps' prompts a round.", 1)
    ]
    dynamic_sampling_max_gen_batches: Annotated[Size, Honoured("The most rounds for one step.", 10)]
    skip_reference_policy_logprobs_calculation: Annotated[
        Flag, NoEffect("that pass only runs with a KL penalty")
    ]


@section
class GRPOConfig(RewardedConfig, total=False):
    max_num_steps: Annotated[Size, Honoured("The run ends here, or when the epochs do.", 1_000_000)]
    max_num_epochs: Annotated[Size, Honoured("Passes over the training prompts.", 1)]
    normalize_rewards: Annotated[
        Flag, Honoured("Divide advantages by the group's deviation.", True)
    ]
    use_leave_one_out_baseline: Annotated[
        Flag, Honoured("Compare a completion with the others only.", True)
    ]
    adv_estimator: EstimatorConfig
    advantage_clip_low: Annotated[Real | None, Honoured("The lowest advantage.", None)]
    advantage_clip_high: Annotated[Real | None, Honoured("The highest advantage.", None)]
    async_grpo: AsyncConfig
    val_period: Annotated[Integer, Honoured("Steps between validations; 0 or less is never.", 0)]
    val_at_start: Annotated[Flag, Honoured("Validate before the first step.", False)]
    calculate_advantages_on_gpu: Annotated[Flag, NoEffect("advantages are computed on the driver")]
    deduplicate_multimodal_data: Annotated[Flag, NO_VISION]
    debug_payload_metrics: Annotated[Flag, NoEffect("the sizes of Ray's messages are not measured")]
    invalid_tool_call_advantage: Annotated[
        Real | None, Honoured("The advantage of a turn with a tool call that cannot be read.", None)
    ]
    malformed_thinking_advantage: Annotated[
        Real | None, Honoured("The advantage of a turn with stray reasoning tags.", None)
    ]


@open_section
class PenaltyTokensConfig(TypedDict, total=False):
    unwanted: Annotated[list[Count] | None, Honoured("For penalize_unwanted_tokens.", None)]
    think_open: Annotated[
        Count | None, Honoured("It opens the reasoning; null is the chat template's tag.", None)
    ]
    think_close: Annotated[Count | None, Honoured("Likewise, it closes the reasoning.", None)]


@open_section
class RewardPenaltiesConfig(TypedDict, total=False):
    penalize_duplicated_reasoning: Annotated[
        Flag, Honoured("No reward if a turn's answer equals its reasoning.", False)
    ]
    penalize_empty_final_answer: Annotated[
        Flag, Honoured("No reward if the last turn has neither an answer nor a call.", False)
    ]
    penalize_unwanted_tokens: Annotated[
        Flag, Honoured("No reward if one of token_ids.unwanted is sampled.", False)
    ]
    penalize_malformed_think_tag: Annotated[
        Flag, Honoured("No reward if a turn has too many or too few reasoning tags.", False)
    ]
    token_ids: PenaltyTokensConfig


@section
class LossConfig(TypedDict, total=False):
    custom: Annotated[
        Text | None,
        Honoured(
            "A `FILE.py:function` that gives each token's whole loss, KL term included.", None
        ),
    ]
    entropy_coeff: Annotated[
        Real, Honoured("Subtract so much of the policy's entropy from each token's loss.", 0.0)
    ]
    ratio_clip_min: Annotated[Share, Honoured("The ratio is clipped at 1 minus this.", 0.2)]
    ratio_clip_max: Annotated[NonNegative, Honoured("The ratio is clipped at 1 plus this.", 0.2)]
    ratio_clip_c: Annotated[
        Positive | None, Honoured("The dual clip for negative advantages; above 1.", None)
    ]
    token_level_loss: Annotated[
        Flag, Honoured("Average over the step's tokens; false averages by sequence.", True)
    ]
    sequence_level_importance_ratios: Annotated[
        Flag, Honoured("GSPO: one ratio for a whole sequence.", False)
    ]
    force_on_policy_ratio: Annotated[
        Flag, Honoured("Insist on one optimizer step a rollout, so the ratio is 1.", False)
    ]
    use_cispo: Annotated[
        Flag, Honoured("CISPO: the clipped ratio weights logp and has no gradient.", False)
    ]
    disable_ppo_ratio: Annotated[Flag, Honoured("REINFORCE: the loss is -A logp.", False)]
    reference_policy_kl_penalty: Annotated[
        NonNegative, Honoured("The weight of the KL to the first weights.", 0.01)
    ]
    reference_policy_kl_type: Annotated[
        Literal["k1", "k2", "k3"], Honoured("The KL estimator.", "k3")
    ]
    kl_input_clamp_value: Annotated[
        Positive | None, Honoured("Bounds the log-ratio in the KL.", 20.0)
    ]
    kl_output_clamp_value: Annotated[Positive | None, Honoured("Bounds a token's KL.", 10.0)]
    use_on_policy_kl_approximation: Annotated[
        Flag, Honoured("Weight the KL by exp(logp - logp_rollout).", False)
    ]
    use_importance_sampling_correction: Annotated[
        Flag,
        Honoured(
            "Weight the loss by exp(logp_old - logp_rollout). When absent, it is on where the "
            "engine samples from FP8 weights, a 16-bit merge of LoRA, or unquantised experts.",
            False,
        ),
    ]
    truncated_importance_sampling_type: Annotated[
        Literal["tis", "icepop", "seq-mask-tis"] | None,
        Honoured(
            "Clamp that weight, zero its outliers, or zero sequences whose geometric mean is one.",
            None,
        ),
    ]
    truncated_importance_sampling_ratio: Annotated[
        Positive | None, Honoured("The weight's upper bound.", None)
    ]
    truncated_importance_sampling_ratio_min: Annotated[
        NonNegative | None, Honoured("Its lower bound.", None)
    ]
    sampling_replay: Annotated[
        Flag, Honoured("Normalise over the tokens that the sampler's top-k and top-p kept.", True)
    ]
    sampling_replay_max_tokens: Annotated[
        Size, Honoured("The largest such set that is recorded whole.", 64)
    ]
    score_centering: Annotated[
        Flag,
        Honoured("Subtract the sampler's expected score, in place of clipping the ratio.", False),
    ]
    num_sampler_logprobs: Annotated[
        Size, Honoured("The sampler's likeliest tokens over which that expectation is taken.", 8)
    ]
    score_centering_ratio_min: Annotated[
        NonNegative,
        Honoured("With it, a token has no weight if its ratio to the sampler is less.", 0.5),
    ]
    score_centering_ratio_max: Annotated[Positive, Honoured("Or if that ratio is more.", 5.0)]
    off_policy_mask_threshold: Annotated[
        NonNegative | None,
        Honoured(
            "Ignore negative advantages in a sequence whose mean of logp_rollout - logp is above "
            "this.",
            None,
        ),
    ]

    kl_type: Annotated[
        Literal["forward", "reverse", "mixed"],
        Honoured("Distillation's KL. Forward is KL(teacher, student).", "mixed"),
    ]
    mixed_kl_weight: Annotated[Share, Honoured("The forward KL's share of the mixed one.", 0.5)]
    zero_outside_topk: Annotated[
        Flag,
        Honoured(
            "The teacher has no probability outside its top k, and the student's there is "
            "penalised. Otherwise the student is renormalised over those tokens too.",
            False,
        ),
    ]

    use_kl_in_reward: Annotated[
        Flag, Honoured("PPO has the KL term in the rewards, and not in the loss.", False)
    ]
    positive_example_nll_weight: Annotated[
        NonNegative, Unsupported("VAPO's term is not built; set it to 0.")
    ]
