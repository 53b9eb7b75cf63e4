"""Rewards, sampling and the loss, against hand calculations."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.algorithms.losses.policy_gradient import policy_loss
from nemo_rl_moe.algorithms.rewards import is_informative, shaped
from nemo_rl_moe.algorithms.sampling import sample
from nemo_rl_moe.config.folding import Folding
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.config.twins import fold_twins
from nemo_rl_moe.types import Episode, Group, Sampling, Totals


def grpo(**stated):
    folding = Folding({"grpo": stated}, {"grpo": []})
    fold_twins(folding, {})
    return with_defaults(folding.values)["grpo"]


def group(rewards, lengths=None, limit=None):
    completions = [
        Episode.sampled(np.zeros(n), np.zeros(n), n == limit) for n in lengths or [1] * len(rewards)
    ]
    return Group(None, completions, [], np.array(rewards, float))


def test_the_length_penalty_does_not_defeat_the_filter():
    cfg = grpo(
        reward_shaping={"enabled": True, "max_response_length": 16, "overlong_buffer_length": 4}
    )
    wrong = group([0] * 4, [2, 4, 14, 16])
    assert shaped(wrong, cfg, 99).tolist() == [0, 0, -0.5, -1]
    assert not is_informative(wrong, cfg)
    assert is_informative(group([0, 1]), cfg)


def test_scaling_clamps_and_comes_before_shaping():
    shaping = {"enabled": True, "stop_properly_penalty_coef": 0.5}
    cfg = grpo(reward_scaling={"enabled": True, "target_min": -1.0}, reward_shaping=shaping)
    assert shaped(group([-3, 0.25, 7, 1], [1, 1, 1, 8], limit=8), cfg, 8).tolist() == [
        -1,
        -0.5,
        1,
        0.5,
    ]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.2, 0.5, 0.3]),
        (Sampling(top_p=0.75), [0, 0.625, 0.375]),
        (Sampling(top_k=2), [0, 0.625, 0.375]),
        (Sampling(top_k=2, top_p=0.6), [0, 1, 0]),
        (Sampling(top_k=99, top_p=1e-9), [0, 1, 0]),
    ],
)
def test_sampling_draws_from_the_cut_distribution(sampling, expected):
    uniforms = (torch.arange(1000, dtype=torch.float64)[None] + 0.5) / 1000
    tokens, logprobs = sample(torch.tensor([[0.2, 0.5, 0.3]]).log(), uniforms, sampling)
    assert (torch.bincount(tokens[0], minlength=3) / 1000).tolist() == pytest.approx(expected)
    assert logprobs.exp()[0].tolist() == pytest.approx([expected[token] for token in tokens[0]])


def loss_of(ratios, advantage, lengths=None, drift=0.0, gap=None, **stated):
    """The loss and its gradient.

    logp - logp_old = log(ratios), and logp_old - logp_rollout = drift.
    """
    lengths = torch.tensor(lengths or [len(ratios)])
    old = torch.full((len(ratios),), -2.0, dtype=torch.float64)
    logp = (old + old.new_tensor(ratios).log()).requires_grad_()
    reference = None if gap is None else logp.detach() + gap
    sequence = torch.arange(len(lengths)).repeat_interleave(lengths)
    tokens = LossTokens(
        sequence, lengths, old.new_tensor(advantage), old - old.new_tensor(drift), old, reference
    )
    cfg = with_defaults({"loss_fn": stated})["loss_fn"]
    loss, metrics = policy_loss(logp, logp, tokens, cfg, Totals(len(lengths), len(ratios), 0))
    return loss.item(), torch.autograd.grad(loss, logp)[0].tolist(), metrics


@pytest.mark.parametrize(
    ("ratio", "advantage", "stated", "loss", "gradient"),
    [
        (1.1, 2, {}, -2.2, -2.2),
        (1.5, 2, {}, -2.4, 0),
        (1.5, 2, {"ratio_clip_max": 0.28}, -2.56, 0),
        (0.5, 2, {}, -1, -1),
        (0.5, -2, {}, 1.6, 0),
        (20, -2, {}, 40, 40),
        (20, -2, {"ratio_clip_c": 10}, 20, 0),
        (1.5, 2, {"use_cispo": True}, -2.4 * (math.log(1.5) - 2), -2.4),
        (1.5, 2, {"disable_ppo_ratio": True}, -2 * (math.log(1.5) - 2), -2),
    ],
)
def test_the_surrogate(ratio, advantage, stated, loss, gradient):
    found, (slope,), _ = loss_of([ratio], advantage, **stated)
    assert (found, slope) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    ("gap", "stated", "kl", "gradient"),
    [
        (0.5, {"reference_policy_kl_type": "k1"}, -0.5, 0.5),
        (0.5, {"reference_policy_kl_type": "k2"}, 0.125, -0.375),
        (0.5, {}, math.exp(0.5) - 1.5, -0.5),
        (5.0, {}, 10, 0),
        (5.0, {"kl_input_clamp_value": 1.0}, math.e - 2, 0),
        (5.0, {"kl_output_clamp_value": None}, math.exp(5) - 6, -5),
        (
            0.5,
            {"reference_policy_kl_type": "k1", "use_on_policy_kl_approximation": True},
            -1.5,
            1.5,
        ),
        # 3 x 4.39: the product is what is clamped.
        (
            2.0,
            {"use_on_policy_kl_approximation": True},
            10,
            0,
        ),
    ],
)
def test_the_kl_term(gap, stated, kl, gradient):
    loss, (slope,), _ = loss_of(
        [1], 0, drift=math.log(3), gap=gap, reference_policy_kl_penalty=0.1, **stated
    )
    assert (loss, slope) == pytest.approx((0.1 * kl, 0.1 * gradient))


def test_a_kl_weight_that_overflows_counts_as_zero():
    stated = {"reference_policy_kl_penalty": 0.1, "use_on_policy_kl_approximation": True}
    assert loss_of([1], 0, drift=1000.0, gap=0.5, **stated)[:2] == (0, [0])


@pytest.mark.parametrize("kind", ["k1", "k3"])
@pytest.mark.parametrize(
    "stale", [False, True], ids=["sampled by the policy", "sampled by older weights"]
)
@given(seed=st.integers(0, 10_000))
def test_the_expected_kl_gradient_is_the_true_kls(kind, stale, seed):
    """Every token of a vocabulary of five, weighted by its chance of being sampled."""
    logits, reference, older = torch.randn(
        3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    logp, reference = logits.requires_grad_().log_softmax(0), reference.log_softmax(0)
    rollout = older.log_softmax(0) if stale else logp.detach()
    stated = {
        "reference_policy_kl_type": kind,
        "use_on_policy_kl_approximation": stale,
        "kl_output_clamp_value": None,
    }
    cfg, expected_loss = (
        with_defaults({"loss_fn": stated | {"reference_policy_kl_penalty": 1.0}})["loss_fn"],
        0,
    )
    for token in torch.arange(5)[:, None]:
        one = LossTokens(
            token * 0, torch.tensor([1]), torch.zeros(1), rollout[token], None, reference[token]
        )
        expected_loss += (
            rollout[token[0]].exp()
            * policy_loss(logp[token], logp[token], one, cfg, Totals(1, 1, 0))[0]
        )
    true_kl = (logp.exp() * (logp - reference)).sum()
    torch.testing.assert_close(expected_loss, true_kl, atol=1e-12, rtol=0)
    found, wanted = (
        torch.autograd.grad(each, logits, retain_graph=True)[0] for each in (expected_loss, true_kl)
    )
    torch.testing.assert_close(found, wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        (None, [0.25, 4, 1, 16]),
        ("tis", [0.5, 2, 1, 2]),
        ("icepop", [0, 0, 1, 0]),
        ("seq-mask-tis", [0.25, 4, 0, 0]),
    ],
)
def test_importance_sampling(kind, weights):
    bounds = {
        f"truncated_importance_sampling_{k}": v
        for k, v in {"type": kind, "ratio": 2, "ratio_min": 0.5}.items()
    }
    drift = np.log([0.25, 4, 1, 16])
    _, gradient, metrics = loss_of(
        [1] * 4, -4, [2, 2], drift, use_importance_sampling_correction=True, **bounds
    )
    assert gradient == pytest.approx(weights)
    assert metrics["token_mult_prob_error"] == pytest.approx((4 + 4 + 1 + 16) / 4)


def test_gspo_clips_whole_sequences():
    loss, gradient, _ = loss_of(
        [2.42, 0.5, 3], 1, [2, 1], sequence_level_importance_ratios=True, token_level_loss=False
    )
    assert [loss, *gradient] == pytest.approx([-(1.1 + 1.2) / 2, -1.1 / 4, -1.1 / 4, 0])
