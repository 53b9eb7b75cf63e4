"""The loss of distillation: a KL between teacher and student, over the teacher's top-k tokens."""

from torch import Tensor

from nemo_rl_moe.algorithms.loss import ChosenLogits, Loss, LossTokens, Outputs
from nemo_rl_moe.config.schema.algorithm import LossConfig
from nemo_rl_moe.types import Totals, sampling_of

TEACHER_LOGITS, TEACHER_IDS = "teacher_logits", "teacher_ids"  # columns of [token, k]
# With `zero_outside_topk`, the teacher's log-probability of every other token, as in NeMo RL.
_LOG_OF_ZERO = -100.0


class TopKKL(Loss):
    couples_tokens = False

    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self.spec.settings
        # So few values cost nothing in float64, where the terms of equal models cancel.
        found = outputs.logits_at(tokens.columns[TEACHER_IDS])
        student = ChosenLogits(*(each.double() for each in found))
        losses = token_losses(student, tokens.columns[TEACHER_LOGITS].double(), settings["loss_fn"])
        logp = student.of_token - student.log_normaliser
        per_token = {
            "loss": losses,
            "teacher_kl": losses,  # the name that it has under `opd` too
            "approx_entropy": -logp,
            "entropy": student.entropy,
            "student_mass_in_topk": (student.logits.logsumexp(1) - student.log_normaliser).exp(),
        }
        # The engine's log-probabilities are of the step's first weights, after top-k and top-p.
        if not (tokens.after_update or sampling_of(settings["policy"]["generation"]).truncates):
            per_token["token_mult_prob_error"] = (logp - tokens.rollout).abs().exp()
        means = {name: values.sum() / totals.loss_tokens for name, values in per_token.items()}
        return means["loss"].float(), {name: mean.detach() for name, mean in means.items()}


LOSS = TopKKL


def token_losses(student: ChosenLogits, teacher_logits: Tensor, cfg: LossConfig) -> Tensor:
    """Return each token's KL. The teacher's distribution is renormalised over its top k."""
    teacher = teacher_logits.log_softmax(1)
    if cfg["zero_outside_topk"]:
        own = student.logits - student.log_normaliser[:, None]
    else:
        own = student.logits.log_softmax(1)
    forward = (teacher.exp() * (teacher - own)).sum(1)
    reverse = (own.exp() * (own - teacher)).sum(1)
    if cfg["zero_outside_topk"]:
        # The same sum over all other tokens, of which only these two totals are needed.
        p_log_p = -student.entropy - (own.exp() * own).sum(1)
        reverse = reverse + p_log_p - _LOG_OF_ZERO * (1 - own.exp().sum(1))
    weight = {"forward": 1.0, "reverse": 0.0, "mixed": cfg["mixed_kl_weight"]}[cfg["kl_type"]]
    return weight * forward + (1 - weight) * reverse
