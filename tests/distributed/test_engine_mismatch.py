"""What removes or masks a difference between the sampler's probabilities and the trainer's."""

import ast
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.types import Episode, Group
from tests.distributed.test_layouts import TIED
from tests.support import probes
from tests.support.rig import ONE, cfg, train_group

PROMPTS = [[5, 6, 7], [8, 9], [4, 3, 2, 7, 5]]
ONE_STEP = ["policy.train_global_batch_size=null", "loss_fn.reference_policy_kl_penalty=0"]


def scored(prompt, episodes, rewards):
    tokens = np.array(prompt, np.int32)
    return Group(SimpleNamespace(tokens=tokens), episodes, [], np.array(rewards, float))


def test_episodes_above_the_error_threshold_leave_the_exact_gradient_of_the_rest(rig):
    """Every completion of two tokens from three, with logits that the test knows."""
    policy = rig.policy(*ONE_STEP, "grpo.normalize_rewards=false")
    logits = torch.full((policy.spec.model.vocab_size,), -30.0)
    logits[:3] = torch.tensor([0.5, -0.3, 0.1])
    sampler = (logits[:3] + torch.tensor([0.0, 0.9, -0.2])).log_softmax(0).numpy()
    pairs = [np.array(each, np.int32) for each in product(range(3), repeat=2)]
    rewards = np.arange(9.0) ** 2
    group = scored([5], [Episode.sampled(ids, sampler[ids], False) for ids in pairs], rewards)
    policy.each(probes.fix_logits, logits.tolist())

    masked, metrics = mismatched(policy.workers, [group], 1.6)
    batch = with_advantages(
        SimpleNamespace(groups=[group]), policy.spec.settings["grpo"], 7, None, masked
    )
    policy.train(batch.groups)

    logp = logits.requires_grad_().log_softmax(0)
    errors = np.array(
        [np.exp(abs(logp.detach().numpy()[ids] - sampler[ids])).mean() for ids in pairs]
    )
    kept = np.flatnonzero(errors <= 1.6)
    assert 0 < len(kept) == 9 - metrics["num_masked_seqs_by_logprob_error"] < 9
    assert metrics["max_seq_mult_prob_error"] == pytest.approx(errors.max(), rel=1e-5)
    advantages = rewards - rewards.mean()  # masked episodes stay in the baseline
    sum(-advantages[n] * logp[pairs[n]].sum() / (2 * len(kept)) for n in kept).backward()
    np.testing.assert_allclose(
        *policy.each(probes.gradient_of_fixed_logits), logits.grad, atol=1e-5
    )


def test_the_error_threshold_masks_what_nemo_rl_masks(rig, outside_data):
    name = "compute_and_apply_seq_logprob_error_masking"
    source = ast.parse((outside_data / "nemo-rl-source/algorithms/grpo.py").read_text())
    source.body = [each for each in source.body if getattr(each, "name", "") == name]
    exec("from __future__ import annotations\n" + ast.unparse(source), scope := {"torch": torch})

    policy, random = rig.policy("grpo.overlong_filtering=true"), np.random.default_rng(0)
    exact = policy.generate(PROMPTS, 8)
    noisy = [
        [replace(e, logprobs=e.logprobs + random.normal(0, 0.3, len(e.tokens))) for e in group]
        for group in exact
    ]
    groups = [scored(prompt, group, [0] * 8) for prompt, group in zip(PROMPTS, noisy, strict=True)]
    masked, metrics = mismatched(policy.workers, groups, 1.2)

    def padded(episodes, field):
        rows = [getattr(each, field) for group in episodes for each in group]
        return torch.tensor(np.array([np.pad(row, (1, 7 - len(row))) for row in rows])).float()

    counted = torch.tensor([not each.truncated for group in exact for each in group]).float()
    data = {
        "token_mask": padded(exact, "loss_mask"),
        "sample_mask": counted,
        "prev_logprobs": padded(exact, "logprobs"),
        "generation_logprobs": padded(noisy, "logprobs"),
    }
    theirs = scope[name](data, torch.zeros(24), 1.2)
    assert masked.ravel().tolist() == (counted > data["sample_mask"]).tolist()
    assert 0 < theirs["num_masked_seqs"] < counted.sum()
    assert metrics["max_seq_mult_prob_error"] == pytest.approx(
        theirs["max_seq_mult_prob_error"], rel=1e-4
    )


@pytest.mark.rotating
def test_a_run_masks_nothing_within_rounding_and_something_at_a_threshold_of_1(rig):
    stated = "grpo.max_num_steps=1", "grpo.seq_logprob_error_threshold=1.001"
    (step,) = rig.reference(*stated).metrics
    assert step["train/num_masked_seqs_by_logprob_error"] == 0 < step["train/grad_norm"]
    stated = "grpo.max_num_steps=1", "grpo.seq_logprob_error_threshold=1.0"
    (step,) = rig.reference(*stated).metrics
    assert step["train/num_masked_seqs_by_logprob_error"] > 0


@pytest.mark.rotating(core=["tp"])
@pytest.mark.parametrize("layout", [ONE, Layout(2, tp=2)], ids=["one", "tp"])
def test_the_float32_head_does_not_round_its_logits(rig, layout):
    gradients, errors = [], []
    for in_float32 in (False, True):
        stated = "policy.precision=bfloat16", *cfg(fp32_lm_head=in_float32)
        policy = rig.policy(*TIED, *ONE_STEP, *stated, layout=layout)
        errors.append(np.array(policy.each(probes.error_of_the_head)))
        gradients.append(policy.train([train_group([5, 6], [[1, 2, 3], [4, 7]], [1.0, -0.5])])[1])
    assert errors[0].min() > 1e-3 and errors[1].max() < 1e-5
    for name, rounded in gradients[0].items():
        assert np.linalg.norm(gradients[1][name] - rounded) <= 0.03 * np.linalg.norm(rounded), name
