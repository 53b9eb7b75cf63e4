"""The clipped policy-gradient loss of GRPO and DAPO."""

import torch
from torch import Tensor

from nemo_rl_moe.algorithms.custom_loss import CustomLoss, LossInputs, token_losses
from nemo_rl_moe.algorithms.loss import Loss, LossTokens, Outputs
from nemo_rl_moe.config.schema.algorithm import LossConfig
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import SAMPLING_SET, TOP_IDS, TOP_LOGPROBS, Totals


class PolicyGradient(Loss):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        self.cfg = spec.settings["loss_fn"]
        self.custom = spec.custom_loss.load() if spec.custom_loss else None

    @property
    def couples_tokens(self) -> bool:
        return (
            self.custom is not None
            or self.cfg["sequence_level_importance_ratios"]
            or self.cfg["truncated_importance_sampling_type"] == "seq-mask-tis"
            or self.cfg["off_policy_mask_threshold"] is not None
        )

    def __call__(
        self, outputs: Outputs, tokens: LossTokens, totals: Totals
    ) -> tuple[Tensor, dict[str, Tensor]]:
        with_entropy = bool(self.cfg["entropy_coeff"])
        # A step without any episode has no columns.
        centers = self.cfg["score_centering"] and len(tokens.rollout) > 0
        rows = outputs.logprobs(with_entropy, tokens.columns[TOP_IDS] if centers else None)
        entropy = rows[2] if with_entropy else None
        top = rows[2 + with_entropy :].T if centers else None
        return policy_loss(rows[0], rows[1], tokens, self.cfg, totals, entropy, self.custom, top)


LOSS = PolicyGradient


def policy_loss(
    logp: Tensor,
    unfiltered: Tensor,
    tokens: LossTokens,
    cfg: LossConfig,
    totals: Totals,
    entropy: Tensor | None = None,
    custom: CustomLoss | None = None,
    top: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return these tokens' share of the step's policy-gradient loss and metrics.

    `unfiltered` holds the log-probabilities before top-k and top-p. The KL uses those, since
    filtering the reference model could exclude a sampled token. A `custom` loss replaces the
    surrogate, its importance-sampling correction and the KL term. `top`, the log-probabilities of
    the sampler's likeliest tokens, replaces the first two with score centering.
    """
    old = logp.detach() if tokens.old is None else tokens.old
    log_ratio = logp - old
    if cfg["sequence_level_importance_ratios"]:
        log_ratio = tokens.sequence_mean(log_ratio)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - cfg["ratio_clip_min"], 1 + cfg["ratio_clip_max"])
    if custom:
        reference, ids = tokens.reference, tokens.sequence
        inputs = LossInputs(logp, old, tokens.rollout, reference, tokens.advantages, ids)
        losses = token_losses(custom, inputs) if len(logp) else logp
    elif top is not None:
        losses = -tokens.advantages * _centered_score(logp, top, tokens, cfg)
    else:
        losses = _surrogate(logp, ratio, clipped, tokens.advantages, cfg)
        if cfg["use_importance_sampling_correction"]:
            losses = losses * _importance_weights(old - tokens.rollout, tokens, cfg)
    per_token = {
        "token_mult_prob_error": (old - tokens.rollout).abs().double().exp(),
        "approx_entropy": -old,
        "probs_ratio": ratio,
        "clip_fraction": ratio != clipped,
    }
    if top is not None:
        per_token["sampler_top_mass"] = tokens.columns[TOP_LOGPROBS].exp().sum(dim=1)
    if SAMPLING_SET in tokens.columns:
        per_token["sampling_set_replayed"] = (tokens.columns[SAMPLING_SET] < 0).any(dim=1)
    if (threshold := cfg["off_policy_mask_threshold"]) is not None:
        drift = tokens.sequence_mean(tokens.rollout - logp.detach())
        per_token["off_policy_masked"] = is_masked = (tokens.advantages < 0) & (drift > threshold)
        losses = losses.masked_fill(is_masked, 0)
    if tokens.reference is not None:
        penalty, per_token["kl"] = kl_terms(unfiltered, tokens.reference, tokens.rollout, cfg)
        if not custom:
            losses = losses + cfg["reference_policy_kl_penalty"] * penalty
    if entropy is not None:
        losses, per_token["entropy"] = losses - cfg["entropy_coeff"] * entropy, entropy
    if cfg["token_level_loss"]:
        loss = losses.sum() / totals.loss_tokens
    else:
        loss = (losses / tokens.lengths[tokens.sequence]).sum() / totals.sequences
    metrics = {
        name: values.detach().sum(dtype=torch.float64) / totals.loss_tokens
        for name, values in per_token.items()
    }
    return loss, metrics | {"loss": loss.detach().double()}


def _surrogate(
    logp: Tensor, ratio: Tensor, clipped: Tensor, advantages: Tensor, cfg: LossConfig
) -> Tensor:
    if cfg["disable_ppo_ratio"]:
        return -advantages * logp
    if cfg["use_cispo"]:
        return -advantages * clipped.detach() * logp
    losses = torch.maximum(-advantages * ratio, -advantages * clipped)
    if (bound := cfg["ratio_clip_c"]) is not None:
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * bound), losses)
    return losses


def _centered_score(logp: Tensor, top: Tensor, tokens: LossTokens, cfg: LossConfig) -> Tensor:
    """Return a term whose gradient is the weighted score, less its expectation under the sampler.

    The expectation is exact over the sampler's top tokens. The others count as one, with one ratio,
    and their scores sum to minus those of the top tokens, as the policy's expected score is 0.
    """

    def is_kept(ratio: Tensor) -> Tensor:
        low, high = cfg["score_centering_ratio_min"], cfg["score_centering_ratio_max"]
        return (low <= ratio) & (ratio <= high)

    with torch.no_grad():
        ratio = (logp - tokens.rollout).exp()
        sampler = tokens.columns[TOP_LOGPROBS].exp()
        policy = top.exp().where(sampler > 0, 0)
        policys_rest, samplers_rest = (1 - x.sum(dim=1, keepdim=True) for x in (policy, sampler))
        rest = policys_rest.clamp(min=0) / samplers_rest.clamp(min=torch.finfo(top.dtype).tiny)
        expected = policy * is_kept(policy / sampler) - policy * is_kept(rest)
    return ratio.where(is_kept(ratio), 0) * logp - (expected * top).sum(dim=1)


def _importance_weights(drift: Tensor, tokens: LossTokens, cfg: LossConfig) -> Tensor:
    """Return the importance weights that correct for the engine-trainer log-probability gap."""
    log_weights = tokens.sequence_sum(drift) if cfg["sequence_level_importance_ratios"] else drift
    weights = log_weights.exp().nan_to_num(0.0, 0.0, 0.0)
    kind = cfg["truncated_importance_sampling_type"]
    high = cfg["truncated_importance_sampling_ratio"]
    if kind is None or high is None:
        return weights
    low = cfg["truncated_importance_sampling_ratio_min"] or 0.0
    if kind == "tis":
        return weights.clamp(low, high)
    judged = tokens.sequence_mean(drift).exp() if kind == "seq-mask-tis" else weights
    return weights * ((low <= judged) & (judged <= high))


def kl_terms(
    logp: Tensor, reference: Tensor, rollout: Tensor, cfg: LossConfig
) -> tuple[Tensor, Tensor]:
    """Return each token's KL term for the loss, and its unweighted estimate for the metrics.

    The tokens were sampled from the policy, so the KL also depends on the parameters through each
    token's sampling probability. `weight` carries that part of the gradient. Without it, k1's
    expected gradient is zero.
    """
    log_ratio = reference - logp
    d = _within(log_ratio, cfg["kl_input_clamp_value"])
    kind = cfg["reference_policy_kl_type"]
    if kind == "k1":
        estimate = -d
    elif kind == "k2":
        estimate = d.square() / 2
    else:
        estimate = d.expm1() - d

    log_weight = logp - (rollout if cfg["use_on_policy_kl_approximation"] else logp.detach())
    log_weight = torch.where(d == log_ratio, log_weight, log_weight.detach())
    # Masked before exp, whose gradient at an overflow would be NaN.
    weight = log_weight.masked_fill(~log_weight.detach().exp().isfinite(), -torch.inf).exp()
    bound = cfg["kl_output_clamp_value"]
    return _within(weight * estimate, bound), _within(estimate, bound)


def _within(values: Tensor, bound: float | None) -> Tensor:
    return values if bound is None else values.clamp(-bound, bound)
