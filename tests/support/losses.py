"""Losses and estimators of a user's own."""

import torch


def grpo_with_kl(inputs):
    """The built-in loss with its defaults, and a KL penalty of 0.05."""
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    gain = torch.minimum(ratio * inputs.advantages, ratio.clamp(0.8, 1.2) * inputs.advantages)
    gap = inputs.reference_logprobs - inputs.logprobs
    weight = (inputs.logprobs - inputs.logprobs.detach()).exp()
    return 0.05 * weight * (gap.exp() - gap - 1) - gain


def by_sequence(inputs):
    drift, ids = inputs.logprobs - inputs.rollout_logprobs + 0.1, inputs.sequence_ids
    sums = drift.new_zeros(int(ids.max()) + 1).index_add(0, ids, drift)
    return -inputs.advantages * sums[ids].exp()


def mixes_sequences(inputs):
    return -inputs.logprobs * (inputs.advantages - inputs.advantages.mean())


def a_scalar(inputs):
    return inputs.logprobs.sum()


def above_the_least(rewards):
    return rewards - rewards.min()
