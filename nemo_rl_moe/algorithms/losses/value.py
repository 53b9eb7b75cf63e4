"""The loss of PPO's critic: the squared error between its values and the returns."""

import torch
from torch import Tensor

from nemo_rl_moe.algorithms.loss import Loss, LossTokens, Outputs
from nemo_rl_moe.config.schema.ppo import ValueLossConfig
from nemo_rl_moe.types import Totals

# The columns that it reads: the targets, and the values from before the step's first update.
RETURNS, OLD_VALUES = "returns", "old_values"


class ValueLoss(Loss):
    @property
    def couples_tokens(self) -> bool:
        return False

    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return value_loss(outputs.values(), tokens, self.spec.settings["value_loss_fn"], totals)


LOSS = ValueLoss


def value_loss(
    values: Tensor, tokens: LossTokens, cfg: ValueLossConfig, totals: Totals
) -> tuple[Tensor, dict[str, Tensor]]:
    # A step in which no token has loss has no columns.
    returns, old = (tokens.columns.get(name, values.detach()) for name in (RETURNS, OLD_VALUES))
    errors = clipped = (values - returns).square()
    if reach := cfg["cliprange"]:
        clipped = (values.clamp(old - reach, old + reach) - returns).square()
    loss = cfg["scale"] / 2 * torch.maximum(errors, clipped).sum() / totals.loss_tokens
    clip_share = (clipped > errors).sum(dtype=torch.float64) / totals.loss_tokens
    return loss, {"loss": loss.detach().double(), "vf_clipfrac": clip_share}
