"""The loss's answers to stale samples: their exact expected gradients, and TRL's own losses."""

from itertools import product
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.algorithms.losses.policy_gradient import policy_loss
from nemo_rl_moe.config.keys import with_defaults
from nemo_rl_moe.types import TOP_LOGPROBS, Totals
from tests.support.rig import findings


def loss_cfg(**stated):
    return with_defaults({"loss_fn": stated})["loss_fn"]


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradient(loss, of):
    return torch.autograd.grad(loss, of, retain_graph=True)[0]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def stand_in_trainer(**attributes):
    """The `self` of a TRL trainer's loss: one process, and metrics that go nowhere."""
    accelerator = SimpleNamespace(num_processes=1, reduce=lambda x, **_: x, gather=lambda x: x)
    return MagicMock(accelerator=accelerator, aux_loss_enabled=False, **attributes)


@pytest.mark.parametrize("seed", range(5))
def test_the_sequence_mask_drops_drifted_failures_from_the_expected_gradient(seed):
    """Every sequence of two tokens from a vocabulary of three, weighted by its chance."""
    logits = normal(seed, 2, 3).requires_grad_()
    logp, rollout = logits.log_softmax(1), (logits.detach() + normal(9, 2, 3)).log_softmax(1)
    cfg = loss_cfg(off_policy_mask_threshold=0.1, use_importance_sampling_correction=True)
    found, wanted, dropped = 0, 0, 0
    for ids, advantage in zip(product(range(3), repeat=2), normal(1, 9).tolist(), strict=True):
        own, sampled = logp[[0, 1], ids], rollout[[0, 1], ids]
        advantages = torch.full_like(sampled, advantage)
        tokens = LossTokens(torch.zeros(2, dtype=int), torch.tensor([2]), advantages, sampled)
        found += sampled.sum().exp() * policy_loss(own, own, tokens, cfg, Totals(1, 2, 0))[0]
        if advantage < 0 and (sampled - own).mean() > 0.1:
            dropped += 1
        else:  # each token is drawn from the policy, and its neighbour from the sampler
            wanted -= advantage * (own + sampled.flip(0)).exp().mean()
    assert 0 < dropped < 9
    assert_equal(gradient(found, logits), gradient(wanted, logits))


@pytest.mark.parametrize("advantage_shape", [(8, 1), (8, 5)], ids=["by sequence", "by token"])
def test_the_sequence_mask_gives_trls_loss(advantage_shape):
    from trl import GRPOTrainer

    mask = torch.arange(5) < torch.tensor([5, 1, 3, 4, 2, 5, 5, 2])[:, None]
    logp = (normal(0, 8, 5) - 3).requires_grad_()
    old, rollout = (logp.detach() + 0.3 * normal(seed, 8, 5) for seed in (1, 2))
    advantages = normal(4, *advantage_shape) - 1
    trainer = stand_in_trainer(
        _get_per_token_logps_and_entropies=lambda *_, **__: (logp, logp.detach(), None),
        get_off_policy_mask=GRPOTrainer.get_off_policy_mask,
        off_policy_mask_threshold=0.02,
        args=SimpleNamespace(delta=None, use_bias_correction_kl=True),
        loss_type="bnpo",
        importance_sampling_level="token",
        epsilon_low=0.2,
        epsilon_high=0.2,
        beta=0.0,
        top_entropy_quantile=1.0,
        use_vllm=False,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=1,
    )
    inputs = dict.fromkeys(
        ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long()
    )
    inputs |= {
        "advantages": advantages,
        "old_per_token_logps": old,
        "sampling_per_token_logps": rollout,
    }
    expected = GRPOTrainer._compute_loss(trainer, None, inputs)

    columns = (each.expand(8, 5)[mask] for each in (advantages, rollout, old))
    tokens = LossTokens(mask.nonzero()[:, 0], mask.sum(1), *columns)
    cfg, totals = loss_cfg(off_policy_mask_threshold=0.02), Totals(8, int(mask.sum()), 0)
    found, metrics = policy_loss(logp[mask], logp[mask], tokens, cfg, totals)
    assert 0 < metrics["off_policy_masked"] < (tokens.advantages < 0).double().mean()
    assert_equal(found, expected)
    assert_equal(gradient(found, logp), gradient(expected, logp))


def centered_loss(logp, sampler, sampled, advantages, count):
    """The mean loss of tokens `sampled` from the rows of `sampler`, and the sampler's top ids."""
    top, ids = sampler.topk(count, dim=1)
    own, rollout = (x.gather(1, sampled[:, None])[:, 0] for x in (logp, sampler))
    sequence, lengths = torch.zeros_like(sampled), torch.tensor([len(sampled)])
    tokens = LossTokens(sequence, lengths, advantages, rollout, columns={TOP_LOGPROBS: top})
    cfg, totals = loss_cfg(score_centering=True), Totals(1, len(sampled), 0)
    return policy_loss(own, own, tokens, cfg, totals, top=logp.gather(1, ids))[0], ids


def expected_centered_gradient(logits, sampler, advantages, count):
    logp, total = logits.log_softmax(0), 0
    for token in torch.arange(len(logits))[:, None]:
        loss, _ = centered_loss(logp[None], sampler[None], token, advantages[token], count)
        total += sampler[token[0]].exp() * loss
    return gradient(total, logits)


@pytest.mark.parametrize("count", [5, 6], ids=["all but one", "all"])
@pytest.mark.parametrize("seed", range(5))
def test_the_expected_centered_gradient_is_the_covariance_of_advantage_and_score(seed, count):
    """So a constant advantage moves nothing. The vocabulary has six tokens."""
    logits, advantages = normal(seed, 6).requires_grad_(), normal(seed + 10, 6)
    policy, sampler = logits.softmax(0), (logits.detach() + 1.5 * normal(20, 6)).log_softmax(0)
    ratio = policy.detach() / sampler.exp()
    is_kept = (ratio >= 0.5) & (ratio <= 5)
    assert 0 < is_kept.sum() < 6
    centered = advantages - sampler.exp() @ advantages
    wanted = gradient(-(policy * is_kept) @ centered, logits)
    assert_equal(expected_centered_gradient(logits, sampler, advantages, count), wanted)
    assert_equal(expected_centered_gradient(logits, sampler, advantages + 7, count), wanted)


def test_score_centering_gives_trls_loss():
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

    logits = (2 * normal(0, 40, 9)).requires_grad_()
    logp, sampler = logits.log_softmax(1), logits.detach() + normal(1, 40, 9)
    sampler[::2] = sampler[::2].masked_fill(
        sampler[::2] < sampler[::2].topk(3).values[:, 2:], -torch.inf
    )
    sampler, advantages = sampler.log_softmax(1), normal(2, 40)
    sampled = sampler.exp().multinomial(1, generator=torch.Generator().manual_seed(0))
    found, ids = centered_loss(logp, sampler, sampled[:, 0], advantages, 4)

    def model(**_):
        own = logp.gather(1, sampled)
        return SimpleNamespace(
            log_probs=own, entropy=own, score_log_probs=logp.gather(1, ids)[None]
        )

    bounds = {"vllm_importance_sampling_clip_min": 0.5, "vllm_importance_sampling_clip_max": 5.0}
    trainer = stand_in_trainer(
        args=SimpleNamespace(score_centering=True, **bounds), epsilon_low=0.2, epsilon_high=0.2
    )
    zeros, counts = torch.zeros(1, 40, dtype=int), torch.tensor([40.0])
    inputs = {
        **dict.fromkeys(("input_ids", "position_ids", "shift_labels", "segment_id"), zeros),
        **dict.fromkeys(("global_n_tokens", "global_n_forward_tokens", "mean_seq_len"), counts),
        "sampling_mask_counts": zeros,
        "attention_mask": zeros + 1,
        "token_index": torch.arange(40)[None],
        "old_log_probs": sampler.gather(1, sampled).T,
        "advantages": advantages[None],
        "sampler_ids": ids[None],
        "sampler_log_probs": sampler.gather(1, ids)[None],
    }
    with patch("trl.trainer.async_grpo_trainer.unpad_tree", return_value={}):
        expected = AsyncGRPOTrainer.compute_loss(trainer, model, inputs)
    assert_equal(found, expected)
    assert_equal(gradient(found, logits), gradient(expected, logits))


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        (["grpo.seq_logprob_error_threshold=0.5"], "would mask every episode"),
        (["loss_fn.off_policy_mask_threshold=0", "loss_fn.custom=a.py:f"], "conflicts with"),
        (["loss_fn.score_centering=true", "loss_fn.use_cispo=true"], "conflicts with"),
        (["loss_fn.score_centering_ratio_min=5"], "must be below"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(stated, said):
    assert any(said in finding.message for finding in findings("quickstart", *stated))


@pytest.mark.parametrize(
    ("stated", "unread_if"),
    [
        ("ratio_clip_max=0.28", True),
        ("use_importance_sampling_correction=true", True),
        ("num_sampler_logprobs=4", False),
        ("score_centering_ratio_max=3", False),
    ],
)
@pytest.mark.parametrize("centers", [False, True])
def test_a_key_that_the_loss_does_not_read_is_reported(stated, unread_if, centers):
    overrides = f"loss_fn.{stated}", f"loss_fn.score_centering={centers}"
    keys = {finding.key for finding in findings("quickstart", *overrides, level="note")}
    assert (f"loss_fn.{stated.partition('=')[0]}" in keys) == (centers == unread_if)
