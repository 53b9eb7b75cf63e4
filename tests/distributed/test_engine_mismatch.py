"""What removes or masks a difference between the sampler's probabilities and the trainer's."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_moe.algorithms.advantages import with_advantages
from nemo_rl_moe.algorithms.loss import filtered_logprobs
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.logprob_errors import mismatched
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import (
    SAMPLING_SET,
    TOP_IDS,
    TOP_LOGPROBS,
    Episode,
    Group,
    Sampling,
    TrainGroup,
)
from tests.distributed.test_layouts import CHUNKED, OFF_POLICY, TIED
from tests.distributed.test_turns import TURNS
from tests.support import probes
from tests.support.nemo_rl_source import definitions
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
    assert metrics["logprob_error_masked"] == pytest.approx(1 - len(kept) / 9)
    assert metrics["max_seq_mult_prob_error"] == pytest.approx(errors.max(), rel=1e-5)
    advantages = rewards - rewards.mean()  # masked episodes stay in the baseline
    sum(-advantages[n] * logp[pairs[n]].sum() / (2 * len(kept)) for n in kept).backward()
    np.testing.assert_allclose(
        *policy.each(probes.gradient_of_fixed_logits), logits.grad, atol=1e-5
    )


def test_the_error_threshold_masks_what_nemo_rl_masks(rig, outside_data):
    name = "compute_and_apply_seq_logprob_error_masking"
    their_masking = getattr(definitions(outside_data, ["grpo.py"], [name]), name)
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
    theirs = their_masking(data, torch.zeros(24), 1.2)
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


def truncated_by(sampling):
    stated = {"top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    return [f"policy.generation.{name}={value}" for name, value in stated.items()]


def sampling_set(logits, sampling):
    """The ids that Transformers keeps, with the likeliest first."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    kept = TopKLogitsWarper(sampling.top_k or len(logits))(None, logits[None])
    kept = TopPLogitsWarper(sampling.top_p)(None, kept)[0]
    return kept.argsort(descending=True)[: kept.isfinite().sum()].tolist()


@pytest.mark.rotating(core=["top-p", "too large"])
@pytest.mark.parametrize(
    ("sampling", "largest"),
    [(Sampling(top_k=4), 64), (Sampling(top_p=0.8), 64), (Sampling(top_p=0.8), 2)],
    ids=["top-k", "top-p", "too large"],
)
def test_the_samplers_set_is_replayed_on_weights_that_would_keep_another(rig, sampling, largest):
    stated = [*truncated_by(sampling), f"loss_fn.sampling_replay_max_tokens={largest}"]
    first, later = torch.randn(2, 13, generator=torch.Generator().manual_seed(0))
    sampler = rig.policy(*stated)
    sampler.each(probes.fix_logits, first.tolist())
    groups = sampler.rollout(PROMPTS, 4, sampling)
    recorded, own = sampling_set(first, sampling), sampling_set(later, sampling)
    assert len(recorded) > 3 and set(recorded[:3]) - set(own) and set(own) - set(recorded)

    policy = rig.policy(*stated, *ONE_STEP)
    policy.each(probes.fix_logits, later.tolist())
    scores = score(policy.workers, groups, filtered_logprobs, sampling)
    metrics, _ = policy.train(groups)
    assert metrics["sampling_set_replayed"] == pytest.approx(float(largest > 2))
    kept, loss = recorded if largest > 2 else recorded[:3] + own, 0
    count = sum(len(episode.tokens) for group in groups for episode in group.episodes)
    later.requires_grad_()
    for group, columns in zip(groups, scores, strict=True):
        for episode, advantage, found in zip(
            group.episodes, group.advantages, columns, strict=True
        ):
            tokens = episode.tokens.tolist()
            logp = torch.stack([later[t] - later[list({t, *kept})].logsumexp(0) for t in tokens])
            np.testing.assert_allclose(found, logp.detach(), atol=1e-5)
            loss -= advantage * logp.sum() / count
    loss.backward()
    np.testing.assert_allclose(*policy.each(probes.gradient_of_fixed_logits), later.grad, atol=1e-5)


@pytest.mark.rotating
def test_nothing_is_recorded_without_replay_or_without_a_cut(rig):
    sampling = Sampling(top_k=4)
    for stated in ([], [*truncated_by(sampling), "loss_fn.sampling_replay=false"]):
        ((episode,),) = rig.policy(*stated).generate(PROMPTS[:1], 1, sampling)
        assert not episode.columns


def test_score_centering_reads_the_samplers_top_tokens_and_the_policys_values_for_them(rig):
    """A group holds every first token as often as the sampler draws it, with one advantage."""
    stated = ["loss_fn.score_centering=true", "loss_fn.num_sampler_logprobs=3", *ONE_STEP]
    chances = torch.tensor([0.1, 0.2, 0.3, 0.4])
    sampler = rig.policy(*stated, "policy.generation.max_new_tokens=1")
    sampler.each(probes.fix_logits, [*chances.log().tolist(), *[-50.0] * 9])
    by_token = {each.tokens[0]: each for each in sampler.generate([[5]], 60)[0]}
    assert by_token[0].columns[TOP_IDS].tolist() == [[3, 2, 1]]
    np.testing.assert_allclose(np.exp(by_token[0].columns[TOP_LOGPROBS]), [[0.4, 0.3, 0.2]], 1e-6)
    assert SAMPLING_SET not in by_token[0].columns

    episodes = [by_token[token] for token in range(4) for _ in range(token + 1)]
    pulls = []
    for advantages in ([1.0] * 10, [1.0] * 6 + [0.0] * 4):
        policy = rig.policy(*stated)
        policy.each(probes.fix_logits, [*np.log([0.35, 0.05, 0.3, 0.3]).tolist(), *[-50.0] * 9])
        policy.train([TrainGroup(np.array([5], np.int32), episodes, advantages)])
        pulls += policy.each(probes.gradient_of_fixed_logits)
    logits = torch.tensor([0.35, 0.05, 0.3, 0.3]).log().requires_grad_()
    # Token 1's ratio of 0.25 is masked, and the mean advantage is 0.6.
    (-logits.softmax(0) @ torch.tensor([0.4, 0, 0.4, -0.6])).backward()
    np.testing.assert_allclose(pulls[0], 0, atol=1e-6)
    np.testing.assert_allclose(pulls[1][:4], logits.grad, atol=1e-6)


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("layout", "more"),
    [(Layout(4, tp=2, cp=2), []), (Layout(4, pp=2), TURNS)],
    ids=["tp-cp", "dp-pp-turns"],
)
def test_replay_centering_and_the_mask_give_one_ranks_numbers(rig, layout, more):
    run = [
        *OFF_POLICY,
        "loss_fn.score_centering=true",
        "loss_fn.num_sampler_logprobs=3",
        "loss_fn.off_policy_mask_threshold=0.01",
        "loss_fn.entropy_coeff=0.01",
        *more,
    ]
    reference, other = rig.reference(*run), rig.trace(*run, *CHUNKED, layout=layout)
    assert (found := difference(reference, other)).agrees, str(found)
    assert all(step["train/sampling_set_replayed"] == pytest.approx(1) for step in other.metrics)
    assert any(step["train/off_policy_masked"] > 0 for step in other.metrics)
