"""The Bradley-Terry loss of a reward model, on pairs of a chosen and a rejected episode."""

import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.algorithms.loss import Loss, LossTokens, Outputs
from nemo_rl_moe.types import Totals


def mean_over_pairs(values: Tensor, totals: Totals) -> Tensor:
    """A microbatch's share of the step's mean, given one value for each of its pairs."""
    return values.sum() / (totals.sequences / 2)


def preference_loss(
    rewards: Tensor, totals: Totals, beta: float = 1.0
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the mean of `-log sigmoid(beta * (chosen - rejected))`, and the rewards' metrics.

    `rewards` has one value for each sequence, and each chosen one precedes its rejected one.
    """
    chosen, rejected = rewards[::2], rewards[1::2]
    per_pair = {
        "accuracy": chosen > rejected,
        "rewards_chosen_mean": chosen,
        "rewards_rejected_mean": rejected,
    }
    metrics = {name: mean_over_pairs(x.detach().double(), totals) for name, x in per_pair.items()}
    return mean_over_pairs(-F.logsigmoid(beta * (chosen - rejected)), totals), metrics


class BradleyTerry(Loss):
    """Each episode has one loss token, whose predicting row gives the episode's reward."""

    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = preference_loss(outputs.values(), totals)
        return loss, {"loss": loss.detach().double(), **metrics}


LOSS = BradleyTerry
