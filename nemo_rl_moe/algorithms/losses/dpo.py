"""The loss of Direct Preference Optimization, on pairs of a chosen and a rejected episode."""

from torch import Tensor

from nemo_rl_moe.algorithms.loss import Loss, LossTokens, Outputs, unfiltered_logprobs
from nemo_rl_moe.algorithms.losses.bradley_terry import mean_over_pairs, preference_loss
from nemo_rl_moe.types import Totals


class DirectPreference(Loss):
    """The Bradley-Terry loss of rewards that are log-ratios to the reference, and an SFT term."""

    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert tokens.reference is not None
        cfg, logp = self.spec.settings["dpo"], unfiltered_logprobs(outputs)

        def per_sequence(values: Tensor, averaged: bool) -> Tensor:
            sums = tokens.by_sequence(values)
            return sums / tokens.lengths if averaged else sums

        rewards = per_sequence(logp - tokens.reference, cfg["preference_average_log_probs"])
        preference, metrics = preference_loss(rewards, totals, cfg["reference_policy_kl_penalty"])
        sft = mean_over_pairs(-per_sequence(logp, cfg["sft_average_log_probs"])[::2], totals)
        loss = cfg["preference_loss_weight"] * preference + cfg["sft_loss_weight"] * sft
        terms = {"loss": loss, "preference_loss": preference, "sft_loss": sft}
        return loss, {name: term.detach().double() for name, term in terms.items()} | metrics


LOSS = DirectPreference
