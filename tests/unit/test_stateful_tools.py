"""Environments whose methods are tools. TRL's trainer is the oracle for what they mean."""

import copy
import json

import numpy as np
import pytest

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.metrics.summary import turn_metrics
from tests.support import stateful
from tests.support.chats import call, play
from tests.support.commands import document
from tests.support.published_templates import PUBLISHED
from tests.unit.test_conversations import HF, observations, reasons

ROW = {"input": "Hi", "output": "7", "opening": 2}
MODULE = "tests.support.stateful"
LEDGER = {"environment": f"{MODULE}:Ledger", "row": ROW, "num_workers": 1}


def own(*names):
    return [{"function": f"{MODULE}:{name}", "num_workers": 1} for name in names]


def test_each_episode_has_its_own_state_which_its_rewards_can_read(tmp_path):
    scripts = [
        [call("step", amount=4) + call("step", amount=1), "Done"],
        [call("step", amount=9), call("audit", how="raise"), call("audit", how="fine"), "Done"],
        [call("step", sum=1), call("reset"), call("get_reward"), call("add", a=1, b=2), "Done"],
        [call("audit", how="die")],
    ]
    more = {"tools": ["tests.support.agents:add"], "rewards": own("entries")}
    room = "policy.max_total_sequence_length=1024"
    group, engine = play(tmp_path, scripts, room, **LEDGER, **more)

    assert engine.requests[0][1].startswith("<s>system\nadd audit step ")
    assert engine.requests[0][1].endswith("Hi Keep the ledger.</s>\n<s>assistant\n")
    assert observations(group, 0)[1:] == ["6", "7"]
    assert observations(group, 1)[1:] == ["11", "Error: ValueError: the planted fault", "fine!"]
    wrong, *hidden, added = observations(group, 2)[1:]
    assert wrong.startswith("Error: TypeError") and added == "3"
    assert all(each.endswith("only add, audit, step") for each in hidden)
    assert [name for name, _ in group.transcripts[2].tool_runs] == ["add"]

    assert reasons(group) == ["stop", "stop", "stop", "error"]
    assert [(p["environment"], p["entries"]) for p in group.parts[:3]] == [(1, 3), (0, 2), (0, 1)]
    assert group.rewards[:3].tolist() == [4, 2, 1] and "its process died" in group.unscored[3]
    found = turn_metrics([group])
    assert (found["tool_errors"], found["environment_errors"]) == (4, 1)


@pytest.mark.rotating
def test_a_factorys_instance_is_reset_for_the_next_episode(tmp_path):
    source = LEDGER | {"environment": f"{MODULE}:curt_ledger", "rewards": own("resets")}
    script = [call("step", amount=5), call("audit", how="raise"), "."]
    group, _ = play(tmp_path, [script] * 3, max_concurrency=1, **source)
    assert [(p["environment"], p["resets"]) for p in group.parts] == [(1, 1), (1, 2), (1, 3)]
    assert HF.decode(group.episodes[0].tokens).startswith("</s>\n<s>assistant")


@pytest.mark.rotating
def test_a_reward_that_does_not_name_the_environments_is_not_given_none(tmp_path):
    group, _ = play(tmp_path, [["."]] * 2, **LEDGER, rewards=own("unnamed"))
    assert all("Name it as a parameter" in group.unscored[index] for index in (0, 1))


RESET = "class Mine:\n  def reset(self, **row): ...\n"


@pytest.mark.rotating(core=["no-reward"])
@pytest.mark.parametrize(
    ("source", "level", "message"),
    [
        (RESET, "error", "has no get_reward()"),
        (RESET + "  def close(self): ...", "error", "If it is no tool, call it _close"),
        (RESET + "  def __init__(self): raise OSError('no server')", "warning", "no server"),
    ],
    ids=["no-reward", "no-schema", "no-server"],
)
def test_check_and_a_run_say_what_is_wrong_with_the_class(tmp_path, write, source, level, message):
    named = f"{write('mine.py', source)}:Mine"
    stated = [f"data.train.environment={named}", "data.default.env_name=null"]
    found = document("check", "quickstart", *stated, status=2 * (level == "error"))["findings"]
    assert [each["level"] for each in found if message in each["message"]] == [level], found
    with pytest.raises(InputError) as raised:
        play(tmp_path, [["."]] * 2, environment=named)
    assert message in str(raised.value)


def played_by_trl(folder, hf, turns, **arguments):
    """The tokens and the mask of one episode in TRL's trainer, and its mean reward."""
    from datasets import Dataset
    from transformers import Qwen3Config, Qwen3ForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=320, **sizes))
    row = {"prompt": [{"role": "user", "content": ROW["input"]}], **ROW}
    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=2,
        num_generations=2,
        use_cpu=True,
        report_to="none",
    )
    hf.pad_token, script = hf.eos_token, iter(turns)
    trainer = GRPOTrainer(
        model, args=config, train_dataset=Dataset.from_list([row]), processing_class=hf, **arguments
    )
    trainer._generate_single_turn = lambda *_, **__: (
        [[*turn] for turn in [next(script)] * 2],
        None,
        None,
    )
    trainer.model.train()
    found = trainer._generate_and_score_completions([row, row])
    tokens = found["prompt_ids"][0].tolist() + found["completion_ids"][0].tolist()
    return tokens, found["tool_mask"][0].bool().tolist(), trainer._metrics["train"]["reward"][0]


@pytest.mark.slow
def test_trls_trainer_gives_the_same_tokens_mask_and_reward(tmp_path):
    published = PUBLISHED["qwen3_instruct_2507"]
    hf = copy.deepcopy(published.tokenizer())
    calls = [json.dumps({"name": "step", "arguments": {"amount": n}}) for n in (4, 1)]
    texts = [*(f"<tool_call>\n{each}\n</tool_call>" for each in calls), "Done"]
    turns = [hf.encode(f"{text}<|im_end|>") for text in texts]
    tokens, mask, reward = played_by_trl(
        tmp_path, hf, turns, environment_factory=stateful.Ledger, reward_funcs=stateful.entries
    )

    room = "policy.max_total_sequence_length=2048"
    source = LEDGER | {"rewards": own("entries")}
    group, _ = play(tmp_path, [turns] * 2, room, published=published, **source)
    episode = group.episodes[0]
    assert hf.decode([*group.prompt.tokens, *episode.tokens]) == hf.decode(tokens)
    assert episode.loss_mask[np.argmax(episode.loss_mask) :].tolist() == mask
    assert group.rewards.tolist() == [reward] * 2 == [4, 4]


OPENREWARD = """
import contextlib, functools
from types import SimpleNamespace as Object
from trl.experimental.openreward._spec import _outcome_only_reward_func as outcome
from trl.experimental.openreward.environment import _RolloutEnvironment

class Server:
    def list_tools(self):
        schema = {"properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
        return [{"name": "submit", "description": "Answer.", "input_schema": schema}]

    def session(self, index, **_):
        def call_tool(name, arguments):
            blocks, reward = [{"type": "text", "text": "Taken."}], arguments["answer"] == index
            return Object(blocks=blocks, reward=reward, metadata=None, finished=True)

        prompt = [{"type": "text", "text": f" Say {index}."}]
        return contextlib.nullcontext(Object(get_prompt=lambda: prompt, call_tool=call_tool))

factory = functools.partial(_RolloutEnvironment, name="a/b", _client=object(), _env=Server())
"""


@pytest.mark.slow
def test_trls_own_class_and_reward_run_unchanged(tmp_path, write):
    """It binds its tools as it is constructed. Only the server that it talks to is ours."""
    file, row = write("theirs.py", OPENREWARD), {"input": "Hi", "task_index": 5}
    scripts = [[call("submit", answer=5), "."], [call("submit", answer=4), "."], ["."]]
    rewards = [{"function": f"{file}:outcome", "num_workers": 1}]
    source = {"environment": f"{file}:factory", "rewards": rewards, "max_concurrency": 1}
    group, _ = play(tmp_path, scripts, row=row, **source)
    assert observations(group, 0) == [" Say 5.", "Taken."]
    np.testing.assert_equal(group.rewards, [1, 0, np.nan])
