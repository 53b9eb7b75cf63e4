"""The loss of supervised training: the mean cross-entropy of the step's loss tokens."""

from torch import Tensor

from nemo_rl_moe.algorithms.loss import Loss, LossTokens, Outputs, unfiltered_logprobs
from nemo_rl_moe.types import Totals


class CrossEntropy(Loss):
    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss = -unfiltered_logprobs(outputs).sum() / totals.loss_tokens
        return loss, {"loss": loss.detach().double()}


LOSS = CrossEntropy
