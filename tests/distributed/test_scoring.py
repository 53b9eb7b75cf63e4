"""Per-token values reach the right episode, on their way to the ranks and back."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_moe.algorithms.loss import filtered_logprobs
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Sampling
from tests.support.rig import ONE

PROMPTS = [[5, 6, 7], [8, 9], [4, 3, 2, 7, 5]]
NO_KL = "loss_fn.reference_policy_kl_penalty=0"


def with_masks(groups, mask_of):
    return [
        replace(g, episodes=[replace(e, loss_mask=mask_of(len(e.tokens))) for e in g.episodes])
        for g in groups
    ]


def every_other(length):
    return np.arange(length) % 2 == 0


@pytest.mark.rotating(core=["dp"])
@pytest.mark.parametrize(
    "layout",
    [Layout(2), Layout(4, tp=2, cp=2), Layout(4, pp=2)],
    ids=["dp", "tp-cp", "dp-pp"],
)
def test_scores_are_the_engines_log_probabilities(rig, layout):
    policy = rig.policy(layout=layout)
    groups = with_masks(policy.rollout(PROMPTS, 5), every_other)
    found = score(policy.workers, groups, filtered_logprobs, Sampling())
    for group, columns in zip(groups, found, strict=True):
        for episode, column in zip(group.episodes, columns, strict=True):
            np.testing.assert_allclose(column, episode.logprobs * episode.loss_mask, atol=1e-5)


def test_a_token_without_an_advantage_adds_no_gradient(rig):
    groups = rig.policy(NO_KL, layout=ONE).rollout(PROMPTS, 3)
    by_token = [
        replace(
            group,
            advantages=[
                np.float32(advantage) * every_other(len(episode.tokens))
                for episode, advantage in zip(group.episodes, group.advantages, strict=True)
            ],
        )
        for group in groups
    ]
    masked = with_masks(groups, every_other)
    gradients = []
    for batch in (by_token, masked):
        tokens = sum(episode.num_loss_tokens for group in batch for episode in group.episodes)
        _, own = rig.policy(NO_KL).train(batch)
        gradients.append({name: torch.as_tensor(each) * tokens for name, each in own.items()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
