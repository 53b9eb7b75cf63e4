"""An episode's loss mask and weight versions, from the engine to the loss."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_moe.rollout.engine import SyncEngine
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.types import Request, Sampling
from tests.support.rig import ONE, shared_engine, train_group
from tests.support.runs import Run
from tests.support.tiny_models import hf_logprobs

NO_KL = "loss_fn.reference_policy_kl_penalty=0"
PROMPT = [1, 2, 3]
TOKENS = [[4, 5, 6, 7, 8], [9, 3, 2], [5, 5, 1, 6]]
MASKS = [[1, 0, 0, 1, 1], [0, 1, 0], [1, 1, 1, 1]]
VERSIONS = [[3, 0, 0, 4, 5], [0, 4, 0], [5, 5, 5, 6]]
ADVANTAGES = [1.0, -2.0, 0.5]


def with_observations():
    group = train_group(PROMPT, TOKENS, ADVANTAGES)
    episodes = [
        replace(episode, loss_mask=np.array(mask, bool), weight_versions=np.array(v, np.int32))
        for episode, mask, v in zip(group.episodes, MASKS, VERSIONS, strict=True)
    ]
    return replace(group, episodes=episodes)


@pytest.mark.parametrize("layout", [ONE, Layout(2, cp=2)], ids=str)
@pytest.mark.parametrize("token_level", [True, False])
def test_tokens_outside_the_mask_are_context_and_not_targets(rig, tiny, layout, token_level):
    model = copy.deepcopy(tiny.model("llama"))
    losses = [
        -advantage * hf_logprobs(model, PROMPT, tokens)[torch.tensor(mask, dtype=torch.bool)]
        for tokens, mask, advantage in zip(TOKENS, MASKS, ADVANTAGES, strict=True)
    ]
    terms = torch.cat(losses) if token_level else torch.stack([loss.mean() for loss in losses])
    terms.mean().backward()

    level = f"loss_fn.token_level_loss={token_level}"
    policy = rig.policy(tiny.override("llama"), NO_KL, level, layout=layout)
    _, gradients = policy.train([with_observations()])
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-5, err_msg=name)


def test_sampled_tokens_carry_the_version_that_the_engine_was_last_given(rig):
    workers = rig.policy().workers
    policy, engine = Policy(workers), shared_engine(workers)
    for version in (0, 1):
        engine.update_weights(policy)
        request = Request(np.array(PROMPT, np.int32), (0,), range(1))
        ((episode,),) = engine.generate([request], Sampling())
        assert episode.weight_versions.tolist() == [version] * len(episode.tokens)
        assert episode.loss_mask.all()
        policy.train([train_group(PROMPT, TOKENS, ADVANTAGES)])


def test_a_resumed_run_goes_on_counting_versions(rig, tmp_path, monkeypatch):
    given, real = [], SyncEngine.update_weights

    def update_weights(engine, policy):
        given.append(policy.version)
        real(engine, policy)

    monkeypatch.setattr(SyncEngine, "update_weights", update_weights)
    run = Run(rig, tmp_path)
    run.train("grpo.max_num_steps=2")
    run.train()
    assert given == [0, 1, 2, 2, 3, 4]
