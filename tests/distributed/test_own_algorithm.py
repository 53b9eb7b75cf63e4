"""A loss and an estimator of the user's own, the entropy bonus, and callbacks."""

import copy
import json

import numpy as np
import pytest
import torch

from nemo_rl_moe import api
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import prepare
from tests.support.rig import ONE, train_group
from tests.support.runs import Run
from tests.support.scoring import listing

OFF_POLICY = "policy.train_global_batch_size=5"
NO_KL = "loss_fn.reference_policy_kl_penalty=0"


def loss(name):
    return f"loss_fn.custom=tests.support.losses:{name}"


def test_the_built_in_loss_written_as_a_custom_one_gives_its_numbers(rig):
    found = difference(rig.reference(OFF_POLICY), rig.trace(OFF_POLICY, loss("grpo_with_kl")))
    assert found.agrees, str(found)


@pytest.mark.rotating(core=["4 ranks (DP2 PP2 EP2)"])
@pytest.mark.parametrize("layout", [Layout(4, tp=2, cp=2), Layout(4, pp=2, ep=2)], ids=str)
def test_a_custom_loss_with_entropy_gives_one_ranks_numbers(rig, layout):
    stated = [OFF_POLICY, loss("by_sequence"), NO_KL, "loss_fn.entropy_coeff=0.1"]
    reference = rig.reference(*stated)
    assert "train/kl" not in reference.metrics[0]  # nothing reads the reference
    assert (found := difference(reference, rig.trace(*stated, layout=layout))).agrees, str(found)


@pytest.mark.rotating(core=["mixes_sequences-False"])
@pytest.mark.parametrize(("name", "passes"), [("by_sequence", True), ("mixes_sequences", False)])
def test_rehearse_shows_whether_a_loss_depends_on_the_layout(rig, caplog, name, passes):
    caplog.set_level("INFO")
    two_rewards = listing({"function": "exact_match"}, {"function": "position_match"})
    stated = [loss(name), "grpo.adv_estimator.name=gdpo", two_rewards]
    stated.append("policy.sequence_packing.enabled=false")
    resolved = ResolvedConfig.of(read_recipe("quickstart", stated))
    assert Rehearsal(resolved, rig.device, rig.cluster).run([Layout(2, ep=2)], False) == passes
    assert f"Every run uses loss_fn.custom = tests.support.losses:{name}" in caplog.text


def test_a_loss_of_the_wrong_shape_is_refused_before_any_worker_starts():
    with pytest.raises(RecipeError, match=r"returned the shape \[\] for 5 tokens"):
        prepare(read_recipe("quickstart", [loss("a_scalar")]))


@pytest.mark.parametrize("layout", [ONE, Layout(2, tp=2)], ids=str)
def test_the_entropy_bonus_agrees_with_transformers(rig, tiny, layout):
    model, prompt, completion = copy.deepcopy(tiny.model("llama")), [1, 2, 3], [4, 5, 6, 7]
    model.zero_grad()
    logits = model(torch.tensor([prompt + completion])).logits[0, 2:-1]
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    (-0.5 * entropy).backward()

    stated = [tiny.override("llama"), NO_KL, "loss_fn.entropy_coeff=0.5"]
    policy = rig.policy(*stated, "policy.logprob_chunk_size=3", layout=layout)
    metrics, gradients = policy.train([train_group(prompt, [completion], [0.0])])
    assert metrics["entropy"] == pytest.approx(entropy.item(), abs=1e-5)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-5, err_msg=name)


def test_an_own_estimator_shows_in_the_metrics_and_the_samples(rig, tmp_path):
    estimator = "grpo.adv_estimator.name=tests.support.losses:above_the_least"
    first = Run(rig, tmp_path, estimator, "grpo.max_num_steps=1").train().metrics()[0]
    rewards = np.array([scores for _, scores in rig.reference().samples[:3]])
    assert first["train/advantage_min"] == 0
    assert first["train/advantage_max"] == pytest.approx(np.ptp(rewards, axis=1).max())
    assert first["train/reward_std"] == pytest.approx(rewards.std())
    flat = (np.ptp(rewards, axis=1) == 0).mean()
    assert first["train/groups_without_signal"] == pytest.approx(flat)
    best, worst, *_ = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert best["advantage"] == pytest.approx(best["reward"] - worst["reward"])
    assert best["rewards"] == {"position_match": best["reward"]}


def test_callbacks_log_save_and_stop(rig, tmp_path, shared_cluster):
    def callback(step):
        step.log("mine/twice", 2 * step.metrics["train/reward"])
        if step.number == 1:
            step.save()
        if step.number == 3:
            step.stop()

    run = Run(rig, tmp_path, "checkpointing.save_period=100")
    api.train("quickstart", run.recipe().overrides, quiet=True, callbacks=[callback])
    assert [m["mine/twice"] for m in run.metrics()] == [
        2 * m["train/reward"] for m in run.metrics()
    ]
    assert (len(run.metrics()), run.saved()) == (3, ["step_1", "step_3"])


def test_callbacks_see_the_steps_episodes(rig, tmp_path, shared_cluster):
    steps, more = [], ["grpo.val_at_start=true", "grpo.val_period=2", "grpo.max_val_samples=4"]
    run = Run(rig, tmp_path, "grpo.max_num_steps=2", "checkpointing=null", *more)
    api.train("quickstart", run.recipe().overrides, quiet=True, callbacks=[steps.append])

    assert [len(step.validation_episodes) for step in steps] == [0, 4]
    validated = [each["reward"] for each in steps[1].validation_episodes]
    assert np.mean(validated) == pytest.approx(steps[1].metrics["validation/accuracy"])
    for step in steps:
        assert [each["group"] for each in step.episodes] == [0] * 5 + [1] * 5 + [2] * 5
        found = {
            "reward": np.mean([each["reward"] for each in step.episodes]),
            "advantage_max": max(each["advantage"] for each in step.episodes),
            "mean_gen_tokens_per_sample": np.mean([e["loss_mask"].sum() for e in step.episodes]),
        }
        assert found == pytest.approx({name: step.metrics[f"train/{name}"] for name in found})


def test_a_callback_that_fails_loses_no_step(rig, tmp_path, shared_cluster):
    run = Run(rig, tmp_path, "checkpointing.save_period=100")
    with pytest.raises(api.RunError, match="A callback failed after step 1: InputError: 'step' is"):
        api.train("quickstart", run.recipe().overrides, callbacks=[lambda s: s.log("step", 0)])
    assert run.saved() == ["step_1"]
    assert [step["step"] for step in run.train().metrics()] == [1, 2, 3, 4]
