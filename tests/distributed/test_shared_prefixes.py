"""Episodes that branch give the gradient of separate rows, though each prefix is computed once."""

import zlib

import numpy as np
import pytest
import torch

from nemo_rl_moe.algorithms.loss import filtered_logprobs
from nemo_rl_moe.rehearse.compare import assemble
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Sampling
from tests.distributed.test_layouts import (
    ALLGATHER,
    CHUNKED,
    DEEPSEEK,
    FULL,
    REPLAY,
    UNPACKED,
    UNSHARED,
    balancing,
)
from tests.distributed.test_parity import read_gradients
from tests.support import probes
from tests.support.families import family
from tests.support.rig import ONE, cfg
from tests.support.tiny_models import hf_logprobs
from tests.support.trees import paths, random_groups, separate_rows

ONE_STEP = ["policy.train_global_batch_size=null"]
ROOMY = ["policy.sequence_packing.train_mb_tokens=256"]  # the rig's 25 cut most trees into parts
GSPO = ["loss_fn.sequence_level_importance_ratios=true", "loss_fn.token_level_loss=false"]
CORRECTED = ["loss_fn.use_importance_sampling_correction=true"]
MASKED_BY_SEQUENCE = [
    f"loss_fn.truncated_importance_sampling_{each}"
    for each in ("type=seq-mask-tis", "ratio_min=0.5", "ratio=1.5")
]
NO_KL = ["loss_fn.reference_policy_kl_penalty=0"]


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    assert max(abs(each).max() for each in expected.values()) > 1e-2
    for name, gradient in expected.items():
        atol = 1e-6 + 5e-5 * float(abs(gradient).max())
        np.testing.assert_allclose(found[name], gradient, atol=atol, rtol=0, err_msg=name)


def has_parts(groups, spec):
    return any(each.part for share in share_step(groups, spec) for each in share.trained)


def arbitrary_routes(spec):
    """Routes that depend on a token's whole path, and that no router would choose."""
    fields = spec.fields

    def routes(tokens):
        seeds = [zlib.crc32(bytes(tokens[: n + 1])) for n in range(len(tokens))]
        shape = fields.num_layers, fields.num_moe_experts
        orders = np.array([np.random.default_rng(seed).random(shape).argsort() for seed in seeds])
        return orders[..., : fields.moe_router_topk].astype(np.int16)

    return routes


# name: what defines the run, its layout, and switches that must not change the numbers
CASES = {
    "delta-net-tp-cp": (family("qwen3_next"), Layout(4, tp=2, cp=2, ep=2), ROOMY),
    "delta-net-parts": (family("qwen3_5_moe"), Layout(2, ep=2), FULL),
    "ngrams-tp-cp": (family("qwen4_moe"), Layout(4, tp=2, cp=2, ep=2), ROOMY),
    "mamba-pp": (family("nemotron_h"), Layout(2, pp=2), ROOMY),
    "windows-sinks-cp": (family("gpt_oss"), Layout(2, cp=2), ROOMY),
    "latent-tp": ([*DEEPSEEK, *cfg(moe_router_bias_update_rate=0.02)], Layout(2, tp=2), ROOMY),
    "aux-loss-parts": (balancing("aux_loss"), Layout(2, ep=2), ALLGATHER),
    "seq-aux-loss": (balancing("seq_aux_loss"), Layout(2, cp=2), []),
    "unshared-unpacked": ([], ONE, [*UNSHARED, *UNPACKED, "policy.train_micro_batch_size=1"]),
}


@pytest.mark.rotating(core=["delta-net-tp-cp", "aux-loss-parts"])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_separate_rows(rig, name):
    run, layout, switches = CASES[name]
    run = [*run, *REPLAY, *ONE_STEP, *CORRECTED]
    separate = rig.policy(*run)
    routes = arbitrary_routes(separate.spec)
    groups = random_groups(1, routes=routes)
    metrics, expected = separate.train(separate_rows(groups, routes))

    policy = rig.policy(*run, *switches, layout=layout)
    assert has_parts(groups, policy.spec) == (switches is not ROOMY)
    own_metrics, found = policy.train(groups)
    assert_same_gradients(found, expected)
    assert own_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-6)


@pytest.mark.rotating(core=["qwen3_next"])
@pytest.mark.parametrize(
    "name", ["qwen3_next", "nemotron_h", "gpt_oss", "deepseek_v3", "deepseek_v4"]
)
def test_scores_and_a_whole_episodes_loss_agree_with_transformers(rig, tiny, tmp_path, name):
    """The importance weight is of a whole episode, also of one that takes several microbatches."""
    policy = rig.policy(tiny.override(name), *ONE_STEP, *GSPO, *CORRECTED, *NO_KL)
    model, groups = tiny.model(name), random_groups(1)
    assert has_parts(groups, policy.spec)
    scores = score(policy.workers, groups, filtered_logprobs, Sampling())
    model.zero_grad()
    for group, columns in zip(groups, scores, strict=True):
        for episode, advantage, column in zip(
            group.episodes, group.advantages, columns, strict=True
        ):
            rows = [(episode.tokens[path].tolist(), mask) for path, mask in paths(episode)]
            logp = torch.cat([hf_logprobs(model, t[:1], t[1:])[mask[1:]] for t, mask in rows])
            np.testing.assert_allclose(column[episode.loss_mask], logp.detach(), atol=1e-4)
            episode.logprobs[episode.loss_mask] = logp.detach().numpy() - 0.05
            (-advantage * np.exp(0.05 * len(logp)) * logp.mean() / 6).backward()
    expected = read_gradients(model, policy.spec, tmp_path)
    assert_same_gradients(policy.train(groups)[1], expected)


@pytest.mark.rotating(core=["dp-pp"])
@pytest.mark.parametrize(
    ("layout", "loss"),
    [
        (Layout(4, pp=2, ep=2), GSPO),
        (Layout(4, tp=2, cp=2), GSPO),
        (ONE, ["loss_fn.off_policy_mask_threshold=0"]),
        (ONE, MASKED_BY_SEQUENCE),
        (ONE, ["loss_fn.token_level_loss=false"]),  # which needs no extra forward pass
    ],
    ids=["dp-pp", "tp-cp", "off-policy-mask", "seq-mask-tis", "mean-by-sequence"],
)
def test_a_tree_in_parts_gives_the_whole_trees_numbers_in_later_optimizer_steps(rig, layout, loss):
    run = [*loss, *CORRECTED, "policy.train_global_batch_size=3"]
    groups = random_groups(1, count=3)
    whole = Policy(rig.policy(*run, *ROOMY).workers, keep_gradients=True).train(groups)
    policy = rig.policy(*run, *CHUNKED, layout=layout)
    assert has_parts(groups[1:], policy.spec)
    in_parts = Policy(policy.workers, keep_gradients=True).train(groups)
    assert whole.metrics["kl"] > 1e-4
    assert in_parts.metrics == pytest.approx(whole.metrics, rel=1e-3, abs=1e-6)
    for found, expected in zip(in_parts.gradients, whole.gradients, strict=True):
        assert_same_gradients(assemble(found), assemble(expected))


def test_the_model_sees_a_shared_token_once(rig):
    policy, (group,) = rig.policy(*ONE_STEP, *ROOMY, *NO_KL), random_groups(1, count=1)
    prefixes = {
        tuple((n, i) if episode.loss_mask[i] else episode.tokens[i] for i in path[:length])
        for n, episode in enumerate(group.episodes)
        for path, _ in paths(episode)
        for length in range(1, len(path))
    }
    policy.each(probes.count_embedded_tokens)
    work = Policy(policy.workers).train([group]).work
    assert policy.each(probes.embedded_tokens) == [len(prefixes)]
    assert work[:2] == (3 * len(prefixes), 3 * sum(map(len, prefixes)))
