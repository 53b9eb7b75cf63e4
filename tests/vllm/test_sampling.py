"""What vLLM samples, against the built-in engine on the same weights."""

import numpy as np
import pytest

from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.trainer.engines import open_engine
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.types import SAMPLING_SET, TOP_IDS, TOP_LOGPROBS, Request, Sampling
from tests.distributed.test_engine_mismatch import truncated_by
from tests.distributed.test_layouts import QWEN3
from tests.support.rig import cfg
from tests.support.vllm import VLLM

PROMPTS = [np.arange(2, 2 + length, dtype=np.int32) % 13 for length in (1, 3, 4, 9, 20, 23)]
STOPS = ['policy.generation.stop_strings=["12", "7"]', "policy.generation.stop_token_ids=[5]"]


def requests_for(count):
    return [Request(prompt, (7, n), range(count)) for n, prompt in enumerate(PROMPTS)]


def tokens_of(groups):
    return [[episode.tokens.tolist() for episode in group] for group in groups]


def test_seeds_stops_lengths_and_greedy_tokens(rig):
    built_in = rig.policy(*VLLM, *QWEN3, *STOPS, "policy.generation.backend=megatron")
    expected = built_in.generate(PROMPTS, 1, Sampling(0))
    run = prepare(rig.recipe(*VLLM, *QWEN3, *STOPS))
    workers = WorkerGroup(rig.cluster.start(run.spec), run.spec)
    with open_engine(run, rig.cluster, workers, allow_restart=None) as engine:
        engine.update_weights(Policy(workers, version=3))
        greedy = engine.generate(requests_for(1), Sampling(0))
        groups = engine.generate(requests_for(16), Sampling())
        alone = engine.generate(requests_for(4)[2:3], Sampling())

    assert tokens_of(greedy) == tokens_of(expected)
    for (found,), (wanted,) in zip(greedy, expected, strict=True):
        np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-5)
    assert tokens_of(alone)[0] == tokens_of(groups)[2][:4]
    assert len(set(map(tuple, tokens_of(groups)[2]))) > 8

    def is_a_stop(tokens):
        text = run.spec.tokenizer.decode(tokens, skip_special_tokens=False)
        return tokens[-1] in run.spec.stop_tokens or "12" in text or "7" in text

    for prompt, group in zip(PROMPTS, groups, strict=True):
        for episode in group:
            tokens = episode.tokens.tolist()
            assert not any(is_a_stop(tokens[:end]) for end in range(1, len(tokens)))
            assert episode.truncated != is_a_stop(tokens)
            assert not episode.truncated or len(tokens) == min(7, 24 - len(prompt))
            assert set(episode.weight_versions) == {3}


def sampled_by_vllm(rig, stated, sampling):
    run = prepare(rig.recipe(*stated))
    workers = WorkerGroup(rig.cluster.start(run.spec), run.spec)
    with open_engine(run, rig.cluster, workers, allow_restart=None) as engine:
        engine.update_weights(Policy(workers))
        return [episode for (episode,) in engine.generate(requests_for(1), sampling)]


@pytest.mark.rotating
def test_its_sampling_sets_and_top_tokens_are_the_built_in_engines(rig):
    sampling = Sampling(top_k=6, top_p=0.7)
    stated = [*VLLM, *QWEN3, *truncated_by(sampling), "loss_fn.score_centering=true"]
    built_in = rig.policy(*stated, "policy.generation.backend=megatron")
    expected = built_in.generate(PROMPTS, 1, sampling)
    for found, (wanted,) in zip(sampled_by_vllm(rig, stated, sampling), expected, strict=True):
        for name in (SAMPLING_SET, TOP_LOGPROBS):  # the engines sample other tokens after the first
            np.testing.assert_allclose(found.columns[name][0], wanted.columns[name][0], atol=1e-5)
        is_sampled = found.columns[TOP_IDS] == found.tokens[:, None]
        np.testing.assert_array_equal(found.columns[TOP_LOGPROBS][is_sampled], found.logprobs)


@pytest.mark.rotating
@pytest.mark.parametrize("in_float32", [False, True])
def test_its_logits_are_rounded_unless_the_head_is_float32(rig, in_float32):
    head = "policy.precision=bfloat16", *cfg(fp32_lm_head=in_float32)
    episodes = sampled_by_vllm(
        rig, [*VLLM, *QWEN3, *head, "loss_fn.score_centering=true"], Sampling()
    )
    top = np.concatenate([each.columns[TOP_LOGPROBS] for each in episodes])
    # Two logits in bfloat16 that are not tiny differ by a multiple of 1/1024.
    steps = (top[:, 0] - top[:, 1]) * 1024
    assert (np.median(abs(steps - steps.round())) > 0.01) == in_float32
