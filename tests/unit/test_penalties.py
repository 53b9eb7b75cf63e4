"""Penalties for invalid calls and malformed reasoning. NeMo RL's functions are the oracle."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.template import SAMPLE_TOOL
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.config.schema.algorithm import REWARD_PENALTIES
from nemo_rl_moe.rewards.penalties import Penalties
from nemo_rl_moe.rollout.branching import EpisodeBuilder
from nemo_rl_moe.types import Episode, Group, Prompt, TrainGroup
from tests.support.chats import call, play
from tests.support.nemo_rl_source import definitions
from tests.support.published_templates import PUBLISHED
from tests.support.rig import findings

QWEN3, END = PUBLISHED["qwen3"], "<|im_end|>"
HF = QWEN3.tokenizer()
UNWANTED = HF.encode("~")
THINKING, NOT_THINKING, LEFT_TO_IT = (
    "assistant\n<think>\n",
    "<think>\n\n</think>\n\n",
    "assistant\n",
)
CALL = call("look_up", key="a")
ADVANTAGES = ["grpo.invalid_tool_call_advantage=-5", "grpo.malformed_thinking_advantage=-3"]


def penalties(folder, *overrides):
    every = [f"reward_penalties.{key}=true" for key in REWARD_PENALTIES]
    stated = [*every, f"reward_penalties.token_ids.unwanted={UNWANTED}", *ADVANTAGES, *overrides]
    chat_format = ChatFormat(read_recipe("quickstart", [*QWEN3.save(folder), *stated]), None)
    return Penalties(chat_format, HF.encode(END))


def tokens(text):
    return np.array(HF.encode(text), np.int32)


def sampled(text):
    return Episode.sampled(tokens(text), np.zeros(len(tokens(text)), np.float32), False)


def group_of(turns, reward=1.0):
    """One episode, from each turn's context and text."""
    parts = [
        part
        for before, text in turns
        for part in (Episode.given(tokens(before), False), sampled(text + END))
    ]
    prompt = Prompt(parts[0].tokens, "", "", (), "", "", {}, tools=[SAMPLE_TOOL])
    return Group(prompt, [Episode.joined(parts[1:], False)], [""], np.array([reward]), [{}])


def advantages(penalties, group):
    trained = TrainGroup(group.prompt.tokens, group.episodes, [0.5])
    (found,), metrics = penalties.on_advantages([group], [trained])
    return np.broadcast_to(found.advantages[0], len(group.episodes[0].tokens)), metrics


def as_gym_has_it(before, text):
    """A turn's output items, as a server's parsers of reasoning and of calls would split it."""
    reasoning, _, answer = text.partition("</think>") if before == THINKING else ("", "", text)
    items = [{"type": "reasoning", "summary": [{"text": reasoning}]}] if reasoning else []
    if answer.endswith(CALL):
        items.append({"type": "function_call"})
    elif answer or not items:
        items.append({"type": "message", "content": [{"text": answer}]})
    items[-1]["generation_str"] = text
    return items


@pytest.fixture(scope="module")
def nemo(outside_data):
    files = ["grpo.py", "../environments/nemo_gym.py", "../experience/rollouts.py"]
    helpers = ("config_value", "token_id", "token_ids")
    names = [
        "_apply_message_level_advantage_penalties",
        "_detect_invalid_tool_call_and_malformed_thinking",
        "apply_reward_penalties",
        "_get_required_reward_penalty_token_ids",
        *(f"_get_reward_penalty_{name}" for name in helpers),
    ]
    found = definitions(
        outside_data,
        files,
        names,
        cast=lambda _, value: value,
        DEFAULT_THINKING_TAGS=["<think>", "</think>"],
        DEFAULT_INVALID_TOOL_CALL_PATTERNS=["<tool_call>", "</tool_call>", "<function_call>"],
    )
    overwrite, detect, zero = (getattr(found, name) for name in names[:3])
    return SimpleNamespace(overwrite=overwrite, detect=detect, zero=zero)


def test_random_episodes_get_nemo_rls_penalties(nemo, tmp_path):
    ours, rng, seen = penalties(tmp_path), random.Random(0), set()
    answers = ["7", "7", "7", "Hm", "", "7~", "7</think>", "7<think>", "<tool_call>{", CALL]
    answers += ["<function_call>", "7</think></tool_call>"]
    thoughts = ["Hm</think>"] * 4 + ["a<think></think>", "a<think><think></think>", "</think>"]
    ids = dict(zip(("think_open", "think_close"), HF.encode("<think></think>"), strict=True))
    cfg = dict.fromkeys(REWARD_PENALTIES, True) | {"token_ids": {"unwanted": UNWANTED, **ids}}
    for _ in range(300):
        turns = [
            (before, (rng.choice(thoughts) if before == THINKING else "") + rng.choice(answers))
            for before in rng.choices([THINKING, NOT_THINKING], k=rng.randint(1, 3))
        ]
        log, output = [], []
        for before, text in turns:
            output += [{"type": "function_call_output"}, *as_gym_has_it(before, text)]
            flags = zip(
                ("is_invalid_tool_call", "has_malformed_thinking"),
                nemo.detect(output[-1]),
                strict=True,
            )
            turn = {"token_ids": torch.tensor(tokens(text + END)), "generation_logprobs": None}
            log.append({"role": "user", "token_ids": torch.tensor(tokens(before))})
            log.append({"role": "assistant", **turn, **dict(flags)})
        group, length = group_of(turns), sum(len(each["token_ids"]) for each in log)

        batch = {"advantages": torch.full((1, length), 0.5)}
        expected = nemo.overwrite(batch, [log], -5.0, -3.0)
        found, metrics = advantages(ours, group)
        assert found.tolist() == batch["advantages"][0, len(group.prompt.tokens) :].tolist(), turns
        assert metrics.items() <= expected.items()

        if len(turns) > 1 and output[-1]["type"] == "reasoning":
            continue  # NeMo RL would take an earlier turn's text for the answer
        result = {"reward": 1.0, "response": {"output": output}}
        counts = nemo.zero([{"message_log": log, "full_result": result}], cfg)
        penalised = ours.on_rewards(group)
        assert list(penalised.parts[0].values()) == list(counts.values()), turns
        assert penalised.rewards[0] == result["reward"]
        seen |= {name for name, count in counts.items() if count} | {*found, result["reward"]}
    assert seen == {*counts, -5, -3, 0.5, 0, 1}


@pytest.mark.parametrize(
    ("turn", "reward", "expected"),
    [
        ((LEFT_TO_IT, "<think>Hm</think>7"), 1, 1),
        ((LEFT_TO_IT, "<think>Hm"), 1, 0),
        ((NOT_THINKING, "<think>Hm</think>7"), 1, 0),
        ((f"What is <think>? {THINKING}", "Hm</think>7"), 1, 1),
        ((THINKING, "7</think>7"), -2, -2),
        ((THINKING, "7</think>7"), np.nan, np.nan),
    ],
)
def test_no_penalty_is_a_gain_or_punishes_what_the_template_asks(tmp_path, turn, reward, expected):
    group = penalties(tmp_path).on_rewards(group_of([turn], reward))
    np.testing.assert_equal(group.rewards, [expected])


def test_a_retried_turn_is_judged_alone_and_its_advantage_is_clipped(tmp_path):
    builder, texts = EpisodeBuilder(), [f"a</think><tool_call>{{{END}", f"b</think>{CALL}{END}"]
    for text in texts:
        builder.add(tokens(THINKING), sampled(text))
    episode = builder.episode(False)
    group = replace(group_of([("x", "y")]), episodes=[episode])
    found, metrics = advantages(penalties(tmp_path, "grpo.advantage_clip_low=-4"), group)
    assert HF.decode(episode.tokens[found == -4]) == texts[0]
    assert set(found) == {-4, 0.5}
    assert metrics == {"invalid_tool_call_rate": 0.5, "malformed_thinking_rate": 0}


def test_the_collector_penalises_rewards(tmp_path):
    source = {"environment": "tests.support.agents:Guess", "num_workers": 1}
    unwanted = [
        "reward_penalties.penalize_unwanted_tokens=true",
        f"reward_penalties.token_ids.unwanted={UNWANTED}",
    ]
    group, _ = play(tmp_path, [["~", "7"], ["1", "7"]], *unwanted, **source)
    assert group.rewards.tolist() == [0, 0.75]
    assert group.parts[0] == {"environment": 0.75, "unwanted_token_rate": 1}


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (["penalize_unwanted_tokens=true"], "needs their ids"),
        (["token_ids.think_open=99999"], "is past the model's"),
    ],
)
def test_penalties_that_could_not_act_are_refused(overrides, text):
    (refusal,) = findings("quickstart", *(f"reward_penalties.{each}" for each in overrides))
    assert text in refusal.message
