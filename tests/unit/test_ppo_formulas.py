"""PPO's advantages, returns and value loss, against their definitions and NeMo RL's code."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.algorithms.gae import explained_variance, gae, raw_reward, trajectories
from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.algorithms.losses.value import OLD_VALUES, RETURNS, value_loss
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.types import Branch, Episode, Totals
from tests.support.nemo_rl_source import definitions
from tests.support.rig import findings

SHARE = st.floats(0, 1)
VARIANTS = [
    {},
    {"gae_gamma": 0.9, "normalize_advantages": False},
    {"gae_lambda_value": 1.0, "gae_lambda_policy": 0.5},
    {"gae_lambda_value": 1.0, "length_adaptive_alpha": 0.4},
]


def estimator(**stated):
    return with_defaults({"ppo": {"adv_estimator": stated}})["ppo"]["adv_estimator"]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), SHARE, SHARE, SHARE)
def test_gae_is_the_discounted_sum_of_temporal_differences(lengths, gamma, of_policy, of_value):
    random = np.random.default_rng(sum(lengths))
    rewards, (values, penalties) = (
        random.normal(size=len(lengths)),
        random.normal(size=(2, sum(lengths))),
    )
    cfg = estimator(
        gae_gamma=gamma, gae_lambda=of_policy, gae_lambda_value=of_value, normalize_advantages=False
    )
    estimate = gae(rewards, values, np.array(lengths), cfg, penalties)
    parts = (np.split(each, np.cumsum(lengths)[:-1]) for each in (-penalties, values, *estimate))
    for reward, r, v, advantages, returns in zip(rewards, *parts, strict=True):
        r[-1:] += reward
        errors = r + gamma * np.append(v, 0)[1:] - v
        for decay, found in ((of_policy, advantages), (of_value, returns - v)):
            expected = [
                sum((gamma * decay) ** k * error for k, error in enumerate(errors[t:]))
                for t in range(len(r))
            ]
            np.testing.assert_allclose(found, expected, atol=1e-12)


def batch():
    """Padded rows with observations between their sampled tokens, and one row without any."""
    generator = torch.Generator().manual_seed(0)
    mask = (torch.rand(6, 12, generator=generator) < 0.6).double()
    mask[3] = 0
    rewards, values = (
        torch.randn(shape, dtype=torch.float64, generator=generator) for shape in (6, (6, 12))
    )
    return mask, rewards, values


def test_each_branch_of_an_episode_ends_in_its_reward():
    plain = Episode.given(np.arange(3), np.array([True, False, True]))
    tree = Episode.given(np.arange(7), np.array([0, 1, 1, 1, 0, 0, 1], bool))
    tree = replace(tree, branches=(Branch(0, None), Branch(3, 0), Branch(4, None)))
    rewards, lengths = trajectories([plain, tree], np.array([1.0, 5.0]))
    assert (rewards.tolist(), lengths.tolist()) == ([1, 5, 5, 5], [2, 2, 1, 1])


@pytest.fixture
def nemo_rl(outside_data):
    files = ["utils.py", "advantage_estimator.py", "loss/loss_functions.py"]
    names = ["GeneralizedAdvantageEstimator", "RawRewardAdvantageEstimator", "MseValueLossFn"]
    return definitions(outside_data, files, [*names, "masked_mean", "masked_var"])


@pytest.mark.parametrize("stated", VARIANTS)
def test_gae_is_nemo_rls(nemo_rl, stated):
    (mask, rewards, values), cfg = batch(), estimator(**stated)
    no_kl = SimpleNamespace(
        use_kl_in_reward=False, reference_policy_kl_penalty=0, reference_policy_kl_type="k3"
    )
    theirs = nemo_rl.GeneralizedAdvantageEstimator(cfg, no_kl)
    found = gae(rewards.numpy(), values[mask > 0].numpy(), mask.sum(1).long().numpy(), cfg)
    for own, expected in zip(
        found, theirs.compute_advantage(0, rewards, mask, values), strict=True
    ):
        # It adds 1e-8 to a count of tokens, and computes an adaptive lambda in float32.
        limit = 2e-7 if "length_adaptive_alpha" in stated else 1e-8
        np.testing.assert_allclose(own, expected[mask > 0], atol=limit, rtol=0)


@pytest.mark.parametrize("normalised", [True, False])
def test_the_raw_reward_is_nemo_rls(nemo_rl, normalised):
    (mask, rewards, _), cfg = batch(), estimator(normalize_advantages=normalised)
    expected, _ = nemo_rl.RawRewardAdvantageEstimator(cfg, None).compute_advantage(0, rewards, mask)
    found = raw_reward(rewards.numpy(), mask.sum(1).long().numpy(), cfg)
    np.testing.assert_allclose(found, expected[mask > 0], atol=1e-12)


@pytest.mark.parametrize("cliprange", [None, 0.3])
def test_the_value_loss_and_its_gradient_are_nemo_rls(nemo_rl, cliprange):
    (mask, _, old), cfg = batch(), {"scale": 0.4, "cliprange": cliprange}
    returns, values = old.flip(0), (old + old.flip(1) / 2).requires_grad_()
    data = {"token_mask": mask, "sample_mask": torch.ones(6), "returns": returns, "values": old}
    expected, theirs = nemo_rl.MseValueLossFn(SimpleNamespace(**cfg))(values, data, 6, mask.sum())

    has_loss = mask > 0
    columns = {RETURNS: returns[has_loss], OLD_VALUES: old[has_loss]}
    tokens = LossTokens(None, None, None, None, columns=columns)
    loss, ours = value_loss(values[has_loss], tokens, cfg, Totals(6, int(mask.sum()), 0))
    torch.testing.assert_close(loss, expected, atol=1e-9, rtol=0)
    gradients = (torch.autograd.grad(each, values)[0] for each in (loss, expected))
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=0)
    assert ours["vf_clipfrac"] == pytest.approx(theirs["vf_clipfrac"])
    assert bool(ours["vf_clipfrac"]) == bool(cliprange)


def test_explained_variance_ignores_a_constant_error():
    returns = np.array([0.0, 1, 0, 1])
    assert explained_variance(returns, returns + 3) == 1
    assert explained_variance(returns, returns / 2) == 0.75


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("quickstart", "loss_fn.use_kl_in_reward=true", "only for PPO with GAE"),
        ("quickstart-ppo", "loss_fn.force_on_policy_ratio=true", "ppo.ppo_epochs = 2"),
        ("quickstart-ppo", "ppo.use_dynamic_sampling=true", "would drop every prompt"),
        ("quickstart-ppo", "ppo.adv_estimator.name=raw_reward", "raw_reward has no critic"),
        ("quickstart-ppo", "ppo.max_num_epochs=0", "-1 for no limit"),
        ("quickstart-ppo", "ppo.ppo_epochs=1000000", "past the limit"),
        ("quickstart-ppo", "value.train_global_batch_size=100", "value.train_global_batch_size"),
        (
            "quickstart-ppo",
            "value.megatron_cfg.optimizer.lr=null",
            "value.megatron_cfg.optimizer.lr",
        ),
        ("quickstart-ppo", "value=null", "value.model_name"),
    ],
)
def test_check_refuses_what_cannot_train(recipe, override, message):
    assert any(message in str(finding) for finding in findings(recipe, override))
