"""The schema of PPO's sections: `ppo` and `value_loss_fn`. The critic's `value` is a role's."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.algorithm import AsyncConfig, RewardedConfig
from nemo_rl_moe.config.schema.marks import (
    Count,
    Flag,
    Honoured,
    Integer,
    NoEffect,
    NonNegative,
    Share,
    Size,
    section,
)


@section
class GAEConfig(TypedDict, total=False):
    name: Annotated[
        Literal["gae", "raw_reward"],
        Honoured("`raw_reward` gives each token its episode's reward, and has no critic.", "gae"),
    ]
    gae_gamma: Annotated[Share, Honoured("The discount from one sampled token to the next.", 1.0)]
    gae_lambda: Annotated[
        Share, Honoured("1 trusts the reward, and 0 the critic's next value.", 0.95)
    ]
    gae_lambda_value: Annotated[
        Share | None, Honoured("The lambda of the critic's returns; null is gae_lambda.", None)
    ]
    gae_lambda_policy: Annotated[
        Share | None, Honoured("The lambda of the advantages; null is gae_lambda.", None)
    ]
    length_adaptive_alpha: Annotated[
        NonNegative, Honoured("Above 0, the advantages' lambda is 1 - 1 / (alpha x length).", 0.0)
    ]
    normalize_advantages: Annotated[
        Flag, Honoured("Standardise the advantages over the step's tokens.", True)
    ]


@section
class AsyncPPOConfig(AsyncConfig, total=False):
    warmup_generation_lead_steps: Annotated[
        Size | None, NoEffect("generation keeps its usual lead while the critic warms up")
    ]
    drop_incomplete_targets_on_restore: Annotated[
        Flag, NoEffect("a checkpoint keeps only whole rollouts, and the others are sampled again")
    ]


@section
class PPOConfig(RewardedConfig, total=False):
    max_num_steps: Annotated[Size, Honoured("The run ends here, or when the epochs do.", 100_000)]
    max_num_epochs: Annotated[
        Annotated[Integer, Field(ge=-1, le=2**40)],
        Honoured("Passes over the training prompts; -1 is no limit.", 100_000),
    ]
    val_period: Annotated[Integer, Honoured("Steps between validations; 0 or less is never.", 20)]
    val_at_start: Annotated[Flag, Honoured("Validate before the first step.", True)]
    ppo_epochs: Annotated[Size, Honoured("Passes of the policy and the critic over a rollout.", 4)]
    policy_training_start_step: Annotated[
        Count, Honoured("For so many first steps, only the critic trains.", 0)
    ]
    adv_estimator: GAEConfig
    async_ppo: AsyncPPOConfig


@section
class ValueLossConfig(TypedDict, total=False):
    scale: Annotated[NonNegative, Honoured("Multiplies the critic's loss.", 1.0)]
    cliprange: Annotated[
        NonNegative | None,
        Honoured("A value gains nothing by moving further in one step; null or 0 is off.", None),
    ]
