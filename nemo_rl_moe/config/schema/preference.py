"""The schema of the `dpo` and `rm` sections, whose algorithms train on preference pairs."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    Count,
    Flag,
    Honoured,
    Integer,
    NoEffect,
    NonNegative,
    Positive,
    Size,
    section,
)

_NO_STEPS = "Use -1 for no limit."
_PERIOD = "Steps between validations; 0 or less is never."
_BATCHES = "A validation takes so many batches; 0 or less is every pair."
_BATCH_SIZE = "Pairs in each of those."
_AT_START = "Validate before the first step."


class _PairwiseConfig(TypedDict, total=False):
    max_num_epochs: Annotated[Size, Honoured("Passes over the training pairs.", 1)]
    seed: Annotated[Count, Honoured("Seeds the data order, and any random weights.", 42)]
    val_at_end: Annotated[Flag, Honoured("Validate after the last step.", False)]
    val_micro_batch_size: Annotated[Size, NoEffect("validation is packed as training is")]


@section
class DPOConfig(_PairwiseConfig, total=False):
    max_num_steps: Annotated[Size, Honoured("The run ends here, or when the epochs do.", 150)]
    val_period: Annotated[Integer, Honoured(_PERIOD, 25)]
    val_batches: Annotated[Integer, Honoured(_BATCHES, 8)]
    val_global_batch_size: Annotated[Size, Honoured(_BATCH_SIZE, 8)]
    val_at_start: Annotated[Flag, Honoured(_AT_START, True)]
    reference_policy_kl_penalty: Annotated[
        Positive, Honoured("Beta, which multiplies the difference of a pair's rewards.", 0.05)
    ]
    preference_loss_weight: Annotated[NonNegative, Honoured("Of the preference term.", 1.0)]
    preference_average_log_probs: Annotated[
        Flag, Honoured("A response's reward is a mean over its tokens, not their sum.", False)
    ]
    sft_loss_weight: Annotated[
        NonNegative, Honoured("Of the chosen response's negative log-likelihood.", 0.0)
    ]
    sft_average_log_probs: Annotated[
        Flag, Honoured("That term is a mean over the response's tokens, not their sum.", False)
    ]


@section
class RMConfig(_PairwiseConfig, total=False):
    max_num_steps: Annotated[
        Integer,
        Field(ge=-1),
        Honoured("The run ends here, or when the epochs do; -1 is never.", -1, {0: _NO_STEPS}),
    ]
    val_period: Annotated[Integer, Honoured(_PERIOD, 16)]
    val_batches: Annotated[Integer, Honoured(_BATCHES, -1)]
    val_global_batch_size: Annotated[Size, Honoured(_BATCH_SIZE, 32)]
    val_at_start: Annotated[Flag, Honoured(_AT_START, False)]
