"""An indexer's choice: shared between layers and stages, measured, and replayed in a rehearsal."""

import numpy as np
import pytest
import torch

from nemo_rl_moe.rehearse.compare import trace
from nemo_rl_moe.rehearse.lockstep import compare, record
from nemo_rl_moe.spec.layout import Layout
from tests.distributed import test_mismatch, test_rehearse
from tests.distributed.test_every_family import assert_one_ranks_numbers
from tests.distributed.test_layouts import FULL
from tests.distributed.test_turns import TURNS
from tests.support import probes
from tests.support.families import family
from tests.support.rig import ONE, cfg

pytestmark = pytest.mark.rotating
GLM, ONE_STEP = family("glm_moe_dsa"), "grpo.max_num_steps=1"
ENGINE = "policy.generation.mcore_generation_config"


def test_a_choice_crosses_stages_under_tp_and_recomputation(rig):
    assert_one_ranks_numbers(rig, [*GLM, ONE_STEP], Layout(4, tp=2, pp=2, ep=2), FULL)


def test_a_choice_crosses_stages_in_bfloat16_bit_for_bit(rig):
    prompt, found = list(range(1, 10)), []
    for layout in (ONE, Layout(2, pp=2)):
        policy = rig.policy(*GLM, "policy.precision=bfloat16", layout=layout)
        found.append([each.logprobs.tolist() for each in policy.generate([prompt], 2)[0]])
    assert found[0] == found[1]


def test_an_indexer_s_cache_lasts_through_turns_drafts_and_pre_emption(rig):
    run = [*GLM, *TURNS, ONE_STEP]
    per_token = rig.policy(*run).spec.cache_size.per_token
    cramped = f"{ENGINE}.buffer_size_gb={48 * per_token / 2**30:.9f}"
    assert_one_ranks_numbers(rig, run, ONE, [cramped, f"{ENGINE}.draft_tokens=2"])


def test_weight_decay_leaves_an_indexer_as_it_is(rig):
    policy = rig.policy(*GLM, *cfg(optimizer__weight_decay=0.5, optimizer__lr=0.01))
    before = {name: each.copy() for name, each in policy.each(probes.weights)[0].items()}
    policy.train(policy.rollout([[1, 2, 3, 4, 5]], 2))
    after = policy.each(probes.weights)[0]
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    indexers = {name for name in before if ".indexer." in name}
    assert len(indexers) == 2 * 5 and indexers <= unchanged
    assert not any("self_attn" in name for name in unchanged - indexers)


def disturb_the_engine_s_indexers(worker, size):
    """Add noise to the scores while the engine generates, and keep every choice."""
    choices = vars(worker)["choices"] = {True: [], False: []}
    generator = torch.Generator().manual_seed(0)
    for indexer in worker.model.indexers:

        def is_generating(slot=indexer.slot):
            return slot.current.chosen is not None

        def disturbed(scores):
            noise = torch.randn(scores.shape, generator=generator).to(scores.device)
            return scores + size * noise * is_generating()

        indexer.scores_for_choice = disturbed
        indexer.register_forward_hook(lambda *call: choices[is_generating()].append(call[2].cpu()))


def test_the_metric_estimates_the_share_of_keys_that_differ(rig):
    stated = "policy.max_total_sequence_length=512", "policy.sequence_packing.train_mb_tokens=512"
    model = family("deepseek_v32", index_topk=32, num_hidden_layers=4)
    policy = rig.policy(*model, *stated, "loss_fn.reference_policy_kl_penalty=0")
    prompt = np.random.default_rng(0).integers(10, size=500).tolist()
    assert policy.train(policy.rollout([prompt], 1))[0]["indexer_disagreement"] == 0
    policy.each(disturb_the_engine_s_indexers, 2.0)
    metrics, _ = policy.train(policy.rollout([prompt], 1))
    (choices,) = policy.each(lambda worker: vars(worker)["choices"])
    shares = [
        len({*sampled} - {*trained}) / 32
        for layer in zip(choices[True][:4], choices[False], strict=True)
        for sampled, trained in zip(*(each[32:500].tolist() for each in layer), strict=True)
    ]
    assert 0.05 < np.mean(shares) == pytest.approx(metrics["indexer_disagreement"], rel=0.12)


def tie_keys(worker, seed):
    """Give all keys equal scores, but for noise as small as rounding."""
    generator = torch.Generator().manual_seed(seed)
    for indexer in worker.model.indexers:

        def choose(contexts, query, keys, weights, plain=indexer.choose):
            keys = 1 + 1e-6 * torch.randn(keys.shape, generator=generator)
            return plain(contexts, query.abs(), keys.to(query.device), weights.abs())

        indexer.choose = choose


def test_a_tie_between_keys_cannot_fail_a_rehearsal(rig):
    one, other = (test_rehearse.Planting(rig.cluster, tie_keys, n, least_ranks=1) for n in (1, 2))
    recipe = test_rehearse.one_step(ONE, *GLM)
    reference = record(recipe, one)
    found = compare(reference, record(recipe, other, reference))
    assert found.agrees, str(found)
    assert trace(recipe, other).expert_loads != reference.trace.expert_loads


def test_the_diagnosis_blames_flipped_keys_on_the_indexer(rig):
    stated = *GLM, "policy.generation.ignore_eos=true", "policy.generation.max_new_tokens=18"
    exact = test_mismatch.diagnose(rig, *stated)
    assert exact.indexer_disagreement == 0 and max(exact.causes.values()) < test_mismatch.ROUNDING
    found = test_mismatch.diagnose(
        rig, *stated, "policy.precision=bfloat16", "policy.router_replay.enabled=true"
    )
    assert 0 < found.indexer_disagreement < 0.1
    assert found.causes["indexer"] > 0 == found.causes["weights"]
