"""Episodes that the user's agent plays: their tokens, their rewards, and what may go wrong."""

import json
import time

import httpx
import numpy as np
import pytest

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.metrics.summary import turn_metrics
from tests.support import commands
from tests.support.chats import ScriptedEngine, call, chat_tokenizer, on_rows, play
from tests.support.published_templates import PUBLISHED
from tests.support.rig import findings

AGENTS = "tests.support.endpoint_agents"
HF, QWEN = chat_tokenizer(), PUBLISHED["qwen3"]
LONG = "policy.max_total_sequence_length=2048"


def agent(name, **more):
    return {"agent": f"{AGENTS}:{name}", "num_workers": 1, **more}


def reasons(group):
    return [each.stop_reason for each in group.transcripts]


def ended(hf, text):
    return hf.encode(text + hf.eos_token)


def test_a_plain_client_gives_the_tokens_and_seeds_of_our_own_tool_loop(tmp_path):
    hf, one, other = QWEN.tokenizer(), call("add", a=3, b=4), call("add", a=1, b=1)
    texts = [[f"<think>\nHm.\n</think>\n\n{one}\n{other}", one, "7"], ["8"], [one] * 3]
    scripts = [[ended(hf, text) for text in script] for script in texts]
    shared = {"published": QWEN, "env_name": "exact_match"}
    limits = LONG, "grpo.max_rollout_turns=3"
    ours, our_engine = play(
        tmp_path, scripts, *limits, tools=["tests.support.agents:add"], **shared
    )
    theirs, engine = play(tmp_path, scripts, *limits, **agent("tool_loop"), **shared)

    for own, other in zip(ours.episodes, theirs.episodes, strict=True):
        assert other.tokens.tolist() == [*ours.prompt.tokens, *own.tokens]
        assert other.loss_mask.tolist() == [False] * len(ours.prompt.tokens) + [*own.loss_mask]
    asked = [
        sorted((r.samples[0], r.stream, text) for r, text in each.requests)
        for each in (engine, our_engine)
    ]
    assert asked[0] == asked[1]
    assert theirs.rewards.tolist() == ours.rewards.tolist() == [1, 0, 0]
    assert reasons(theirs) == reasons(ours) == ["stop", "stop", "max_rollout_turns"]
    assert [each.turns for each in theirs.transcripts] == [3, 1, 3]


@pytest.mark.rotating(core=["responses"])
@pytest.mark.parametrize(
    "how",
    [{}, {"stream": True}, {"responses": False}, {"responses": False, "stream": True}],
    ids=["responses", "streamed-responses", "chat", "streamed-chat"],
)
def test_a_handoff_of_openai_agents_is_a_branch(tmp_path, how):
    hf, thought = QWEN.tokenizer(), "<think>\nHm.\n</think>\n\n"
    texts = [thought + call("transfer_to_adder"), f"{thought}So.\n{call('add', a=3, b=4)}", "7"]
    scripts = [[ended(hf, text) for text in texts], [hf.encode("7, cut")]]
    source = {"agent": "tests.support.handoff_agent:solve", "num_workers": 1}
    row = {"input": "Hi", "output": "7", **how}
    group, engine = play(tmp_path, scripts, LONG, published=QWEN, row=row, **source)

    assert group.rewards.tolist() == [1.5, 0.5]
    episode = group.episodes[0]
    assert episode.tokens[episode.loss_mask].tolist() == np.concatenate(scripts[0]).tolist()
    assert len(episode.branches) == 2
    first, second, third = (text for r, text in engine.requests if r.samples[0] == 0)
    assert "You hand off." in first and "You add." in second and "hand off." not in second
    assert third.startswith(f"{second}{texts[1]}<|im_end|>") and "<tool_response>\n7\n" in third


def test_an_agents_result_is_the_reward_and_a_failure_leaves_it_unscored(tmp_path, caplog):
    orders = {
        "return 2": 2,
        'return {"score":3,"steps":4}': 3,
        "return null": 1,  # which is the row's answer
        "overflow": 0,  # cut off by us, and so judged by the source
        "recover": 0.5,
        'return "two"': "returned 'two', which is not a number",
        "return NaN": "not a finite number",
        "raise": "the agent failed: ValueError: the planted fault",
    }
    source, row = (
        agent("obedient", env_name="exact_match"),
        {"input": "Hi", "output": "return null"},
    )
    group, _ = play(tmp_path, [[order, "Yes."] for order in orders], row=row, **source)

    for sample, expected in enumerate(orders.values()):
        if isinstance(expected, str):
            assert expected in group.unscored[sample]
        else:
            assert group.rewards[sample] == expected
    assert group.parts[1:3] == [{"agent": 3, "agent/steps": 4}, {"exact_match": 1}]
    assert reasons(group)[2:6] == ["stop", "max_total_sequence_length", "stop", "error"]
    found = turn_metrics([group])
    assert (found["agent_errors"], found["refused_requests"], found["out_of_tokens"]) == (3, 2, 1)
    assert sum("train/agent_errors" in line for line in caplog.messages) == 1


def test_a_wrapped_refusal_is_no_failure_and_a_failure_names_the_agents_line(tmp_path):
    orders = ["wrap cause", "wrap group", "wrap badly", "mistype", 'return {"reward":1}']
    source, row = agent("in_another_order", env_name="exact_match"), {"input": "Hi", "output": "7"}
    group, _ = play(tmp_path, [[order] for order in orders], row=row, **source)

    np.testing.assert_equal(group.rewards, [0, 0, np.nan, np.nan, np.nan])
    assert "KeyError: 'a fault in the handler'" in group.unscored[2]
    assert "AuthenticationError" in group.unscored[3] and "endpoint_agents.py:" in group.unscored[3]
    assert "has no key `score`" in group.unscored[4]


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("name", "order"), [("with_keywords", "return 0.5"), ("in_another_order", "alarm")]
)
def test_an_agent_gets_its_arguments_by_their_names(tmp_path, name, order):
    group, _ = play(tmp_path, [[order] * 2] * 2, **agent(name))
    assert group.rewards.tolist() == [0.5, 0.5]


@pytest.mark.rotating
def test_the_timeout_counts_only_the_agents_own_time_since_a_reply(tmp_path, monkeypatch):
    send = ScriptedEngine.send

    def slow_at_first(engine, *arguments):
        time.sleep(0 if engine.requests else 2)
        return send(engine, *arguments)

    monkeypatch.setattr(ScriptedEngine, "send", slow_at_first)
    source = agent("obedient", timeout_seconds=1.2, failure_score=-1)
    group, _ = play(tmp_path, [["work", *"123"], ["hang"]], **source)
    assert group.rewards.tolist() == [0.5, -1]


@pytest.mark.rotating
@pytest.mark.parametrize("order", ["die", "alarm", "move"])
def test_an_episode_that_cannot_share_its_process_is_played_again_alone(tmp_path, caplog, order):
    caplog.set_level("INFO")
    scripts = [[order, order], ["work"] * 8]  # the bystander's first attempt ends at any point
    group, _ = play(tmp_path, scripts, **agent("obedient"))
    np.testing.assert_equal(group.rewards, [np.nan if order == "die" else 0.5, 0.5])
    assert [each.turns for each in group.transcripts] == [1, 4]
    assert ("its process died" if order == "die" else "gets a process for each") in caplog.text


def test_a_key_in_a_global_variable_does_not_mix_episodes_up(tmp_path, caplog):
    caplog.set_level("INFO")
    group, _ = play(tmp_path, [[digit] * 4 for digit in "123"], **agent("with_a_global_key"))
    assert group.rewards.tolist() == [1, 2, 3]
    assert [each.turns for each in group.transcripts] == [1, 1, 1]
    assert "keeps its key in OPENAI_API_KEY of os.environ" in caplog.text


def test_an_agent_bypasses_a_proxy_and_its_endpoint_ends_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.org")
    kept = tmp_path / "kept"
    play(tmp_path, [[f"keep {kept}"], ["return 1"]], **agent("obedient"))
    base_url, _, variables = json.loads(kept.read_text())
    assert base_url.startswith("http://127.0.0.1:")
    assert variables["no_proxy"] == variables["NO_PROXY"] == "example.org,127.0.0.1"
    assert variables["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{base_url}/models", trust_env=False)


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("name", "why"), [("silent", "got no reply from the model"), ("tool_loop", "returned None")]
)
def test_an_agent_that_fails_in_every_episode_stops_the_run(tmp_path, name, why):
    with pytest.raises(RunError, match=f"The agent failed in all 4 episodes.*{why}"):
        play(tmp_path, [["7"]] * 4, **agent(name))


def test_check_loads_the_agent_and_refuses_what_it_would_ignore(write):
    wrong = write("wrong.py", "def play(row, client): ...") + ":play"
    said = commands.run("check", "quickstart", f"data.train.agent={wrong}", status=2).output
    assert "it takes (row, client), and is called with (row, base_url, api_key)" in said
    (both,) = findings("quickstart-agent", "data.train.tools=[tests.support.agents:add]")
    assert "cannot be used with data.train.agent" in both.message
    prompt = f"data.default.prompt_file={write('prompt.txt', '{}')}"
    (idle,) = findings("quickstart-agent", prompt, level="warning")
    assert "never reaches the model" in idle.message


def test_data_shows_the_row_that_the_agent_gets(tmp_path):
    rows = [{"input": "12=", "database": "a.db"}]
    stated = on_rows(tmp_path, rows, **agent("silent"))
    (sample,) = commands.document("data", "quickstart", *stated)["samples"]
    assert sample["row"] == rows[0] and "conversation" not in sample
