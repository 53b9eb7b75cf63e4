"""A sequence classifier as a reward: its scores are Transformers', wherever it runs."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl_moe import api
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.run import Rehearsal
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.launch import launch
from tests.support.chats import chat_tokenizer, on_rows
from tests.support.commands import run
from tests.support.rig import ONE, apart, findings
from tests.support.scoring import listing

AS_REWARD = ["data.default.env_name=reward_model", "grpo.max_num_steps=2"]
UNDER_TP = "env.reward_model.megatron_cfg.tensor_model_parallel_size=2"
AHEAD = ["grpo.async_grpo.enabled=true", "loss_fn.use_importance_sampling_correction=true"]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A classifier that Transformers wrote, with another vocabulary and a chat template."""
    folder, tokenizer = tmp_path_factory.mktemp("judge"), chat_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    # The template ends each chat with this token, so the score is read before it.
    padding = {"pad_token_id": tokenizer.encode("\n")[0]}
    config = AutoConfig.for_model(
        "qwen3", vocab_size=259, num_labels=1, **sizes, **heads, **padding
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def groups_of(rig, folder, *stated, layout=ONE):
    groups = []
    recipe = rig.recipe(*AS_REWARD, *stated, f"logger.log_dir={folder}", layout=layout)
    launch(recipe, rig.cluster, lambda _, rollout, __: groups.extend(rollout.groups), quiet=True)
    return groups


def assert_transformers_scores(folder, groups, tokens_of):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for group in groups:
        chats = (tokens_of(tokenizer, group.prompt.question, text) for text in group.texts)
        expected = [model(torch.tensor([tokens])).logits.item() for tokens in chats]
        np.testing.assert_allclose(group.rewards, expected, atol=2e-5)
    assert np.std([group.rewards for group in groups]) > 0.01


def as_a_chat(tokenizer, question, answer):
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return tokenizer.apply_chat_template(chat, return_dict=False)


def test_each_episode_gets_transformers_score(rig, judge, tmp_path):
    named = f"env.reward_model.model_name={judge}"
    groups = groups_of(rig, tmp_path, named, UNDER_TP, layout=Layout(2, ep=2))
    assert_transformers_scores(judge, groups, as_a_chat)


@pytest.mark.rotating
def test_on_a_rank_of_its_own_it_scores_while_the_policy_trains(rig, judge, tmp_path):
    own = f"env.reward_model={{model_name: {judge}, resources: {{gpus_per_node: 1}}}}"
    groups = groups_of(rig, tmp_path, own, *AHEAD, *apart(1), "cluster.gpus_per_node=3")
    assert_transformers_scores(judge, groups, as_a_chat)


@pytest.mark.rotating
def test_it_reads_every_turn_of_an_episode(rig, judge, tmp_path):
    stated = [
        f"env.reward_model={{model_name: {judge}, max_model_len: 256}}",
        "data.default.environment=nemo_rl_moe.rehearse.script:Environment",
        "grpo={max_rollout_turns: 2, max_num_steps: 1}",
    ]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(judge), chat_tokenizer()
    groups = groups_of(rig, tmp_path, *stated)
    assert any(each.turns == 2 for group in groups for each in group.transcripts)
    for group in groups:
        for transcript, parts in zip(group.transcripts, group.parts, strict=True):
            chat = [*group.prompt.messages, *transcript.messages]
            expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits
            assert parts["reward_model"] == pytest.approx(expected.item(), abs=2e-5)


@pytest.mark.rotating
def test_rows_need_no_answer_and_an_episode_that_is_too_long_is_unscored(rig, judge, tmp_path):
    rows = on_rows(tmp_path, [{"input": "12="}] * 6, env_name="reward_model")
    limit = len(as_a_chat(chat_tokenizer(), "12=", "1234567")) - 1
    stated = [f"env.reward_model={{model_name: {judge}, max_model_len: {limit}}}", *rows]
    groups = groups_of(rig, tmp_path, *stated)
    reasons = [reason for group in groups for reason in group.unscored.values()]
    assert reasons and all(f"past env.reward_model.max_model_len = {limit}" in r for r in reasons)
    for group in groups:
        assert list(group.is_scored) == [len(text) <= 7 for text in group.texts]


@pytest.mark.rotating
def test_a_checkpoint_of_rm_is_a_reward_in_training_and_in_eval(
    rig, tmp_path, shared_cluster, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    run("train", "quickstart-rm", "rm.max_num_steps=2", f"logger.log_dir={tmp_path / 'rm'}")
    run("export", tmp_path / "rm/checkpoints", tmp_path / "exported")
    stated = [
        f"env.reward_model.model_name={tmp_path / 'rm/checkpoints'}",
        "checkpointing.enabled=true",
        "grpo={val_at_end: true, max_val_samples: 8}",
    ]
    assert_transformers_scores(
        tmp_path / "exported",
        groups_of(rig, tmp_path, *stated),
        lambda tokenizer, question, answer: tokenizer.encode(question + answer),
    )
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    overrides = rig.recipe(*AS_REWARD, *stated).overrides
    found = api.evaluate("quickstart", overrides, checkpoint=tmp_path / "checkpoints")
    assert found.accuracy.value == pytest.approx(logged["validation/accuracy"], abs=1e-6)


@pytest.mark.rotating
def test_it_is_rehearsed_in_its_own_layout(rig, judge, caplog):
    caplog.set_level("INFO")
    stated = [f"env.reward_model.model_name={judge}", *AS_REWARD, UNDER_TP]
    rehearsal = Rehearsal(
        ResolvedConfig.of(read_recipe("quickstart", stated)), rig.device, rig.cluster
    )
    assert rehearsal.run([Layout(2, ep=2)], verbose=False), caplog.text
    assert "The reward model is a tiny qwen3, as 2 ranks (TP2 ETP2)" in caplog.text


@pytest.mark.rotating
def test_a_validation_does_not_call_a_score_outside_0_and_1_an_accuracy(tmp_path):
    stated = [
        listing({"function": "position_match", "weight": -1}),
        "grpo={max_num_steps: 1, max_val_samples: 32}",
        "cluster={gpus_per_node: 1, in_process: true}",
        "policy.megatron_cfg.expert_model_parallel_size=1",
        f"logger.log_dir={tmp_path}",
    ]
    assert "validation after step 1: reward -0." in run("train", "quickstart", *stated).output


def test_check_refuses_a_reward_model_that_cannot_serve(judge, tiny):
    def refusal(*stated):
        (finding,) = findings("quickstart", *stated)
        return finding.message

    named = f"env.reward_model.model_name={judge}"
    assert findings("quickstart", named, listing({"function": "reward_model", "weight": 0.5})) == []
    assert refusal(*AS_REWARD) == "env.reward_model.model_name is required."
    causal = f"env.reward_model.model_name={tiny.folder('llama')}"
    assert "is not a sequence classifier" in refusal(*AS_REWARD, causal)
    assert "GPUs of its own" in refusal(*AS_REWARD, named, *AHEAD, *apart(2, Layout(2)))
    notes = [each.message for each in findings("quickstart", named, level="note")]
    assert "env.reward_model has no effect: no source has the reward reward_model." in notes
