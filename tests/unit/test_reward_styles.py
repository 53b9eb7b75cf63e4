"""Rewards written for TRL and verl, `async def` ones, and what `check` and `data` say of them."""

import json

import pytest

from tests.support.chats import on_rows, play, with_chat_tokenizer
from tests.support.commands import document, run
from tests.support.scoring import listing, scoring

ANY_TURNS = {"environment": "tests.support.agents:Guess", "num_workers": 1}
ONE_TURN = "grpo.max_rollout_turns=1"
OF_OTHER_TRAINERS = """
def rank(prompts, completions, level, **kwargs):
    assert prompts == ["Hi"] * 3 and level == [2] * 3 and kwargs["trainer_state"].global_step == 0
    assert [len(ids) for ids in kwargs["completion_ids"]] > [0] * 3
    return [sorted(completions).index(each) for each in completions]

async def only_sevens(completions, **kwargs):
    return [0.5 if each == "7" else None for each in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info) == ("quiz", {"index": 4})
    return {"score": solution_str == ground_truth, "length": len(solution_str), "pred": "text"}

def released(completions, solution_str, row, step=5):
    return step

def without_kwargs(completions, output):
    return [a == b for a, b in zip(completions, output)]
"""


def test_each_style_gets_its_own_arguments(tmp_path, write):
    file = write("mine.py", OF_OTHER_TRAINERS)
    names = ("rank", "only_sevens", "compute_score", "released", "without_kwargs")
    rewards = [{"function": f"{file}:{name}", "num_workers": 1} for name in names]
    rewards[-1]["style"] = "trl"
    row = {"input": "Hi", "output": "7", "level": 2, "data_source": "quiz"}
    row["extra_info"] = {"index": 4}
    scripts = [["7"], ["88"], ["1"]]
    group, _ = play(tmp_path, scripts, ONE_TURN, row=row, rewards=rewards, **ANY_TURNS)
    assert group.parts[0] == {
        "rank": 1,
        "only_sevens": 0.5,
        "compute_score": 1,
        "compute_score/length": 1,
        "released": 5,
        "without_kwargs": 1,
        "environment": 1,
    }
    assert "only_sevens" not in group.parts[1]
    assert group.rewards.tolist() == [9.5, 6.75, 4.75]


def test_trls_own_rewards_get_chats_as_messages(tmp_path):
    pytest.importorskip("trl")
    row = {"input": [{"role": "user", "content": "Hi"}], "output": "7"}
    rewards = [{"function": "trl.rewards:think_format_reward", "num_workers": 1}]
    scripts = [["<think>So.</think>7"], ["7"]]
    source = {"tools": ["tests.support.agents:add"], "num_workers": 1}
    group, _ = play(tmp_path, scripts, row=row, rewards=rewards, **source)
    assert group.rewards.tolist() == [1, 0]


def test_trls_factories_take_kwargs_and_need_no_wrapper(tmp_path):
    trl = pytest.importorskip("trl.rewards")
    stated = {
        "get_soft_overlong_punishment": {"max_completion_len": 8, "soft_punish_cache": 4},
        "get_repetition_penalty_reward": {"ngram_size": 2},
    }
    rewards = [
        {"function": f"trl.rewards:{name}", "kwargs": kwargs, "num_workers": 1}
        for name, kwargs in stated.items()
    ]
    source = {"tools": ["tests.support.agents:add"], "num_workers": 1}
    group, _ = play(tmp_path, [["7"], ["121212"], ["1234567890"]], rewards=rewards, **source)
    ids = [episode.tokens.tolist() for episode in group.episodes]
    for name, kwargs in stated.items():
        expected = getattr(trl, name)(**kwargs)(completion_ids=ids)
        assert [parts[name] for parts in group.parts] == expected and any(expected)


def test_one_factory_makes_a_reward_for_each_set_of_kwargs(write):
    file = write("mine.py", "def worth(points): return lambda prompt, text, row: points")
    rewards = [
        {"function": f"{file}:worth", "name": name, "kwargs": {"points": points}, "num_workers": 1}
        for name, points in (("one", 1), ("ten", 10))
    ]
    with scoring(listing(*rewards)) as (score, _):
        assert score([("", "")]) == [11]


def test_an_argument_whose_default_is_a_placeholder_gets_our_value(write):
    file = write("mine.py", "def f(a, b, c, tokens=None, step=5): return len(tokens) + step")
    with scoring(listing({"function": f"{file}:f", "num_workers": 1})) as (score, _):
        assert score([("", "")]) == [6]


MEETING = """
import asyncio
barrier, under_way = asyncio.Barrier(64), 0
async def score(prompt, text, row):
    global under_way
    under_way += 1
    most = under_way
    await barrier.wait()
    under_way -= 1
    return most
"""


def test_async_calls_overlap_up_to_max_concurrency_whatever_the_cores(write):
    """None returns until 64 are under way."""
    reward = {"function": f"{write('mine.py', MEETING)}:score", "num_workers": 1}
    with scoring(listing(reward | {"max_concurrency": 64})) as (score, scorer):
        assert max(score([("", "")] * 256)) == 64
        assert not scorer.failures


COUNTING = """
import asyncio, time
def note(text):
    with open(__file__ + ".calls", "a") as file:
        print(text, file=file)
    return 600 * (text == "hang")
def plain(prompt, text, row):
    time.sleep(note(text))
    return 1
async def waits(prompt, text, row):
    await asyncio.sleep(note(text))
    return 1
"""


@pytest.mark.parametrize("name", ["plain", "waits"])
def test_each_completion_is_scored_once_though_a_neighbour_overruns(write, tmp_path, name):
    reward = {"function": f"{write('mine.py', COUNTING)}:{name}", "timeout_seconds": 1}
    texts = list(map(str, range(300)))
    texts[250] = "hang"
    with scoring(listing(reward)) as (score, scorer):
        assert score([("", text) for text in texts]) == [1] * 250 + [None] + [1] * 49
        assert scorer.failures == {"timeout": 1}
    assert sorted((tmp_path / "mine.py.calls").read_text().split()) == sorted(texts)


REWARD, TOOL = "data.default.env_name={}", "data.train.tools=['{}']"
ENVIRONMENT, LOSS = "data.train.environment={}", "loss_fn.custom={}"


@pytest.mark.parametrize(
    ("override", "source", "level", "message"),
    [
        (REWARD, "def f(text): ...", "error", "it takes (text), and must take (prompt, compl"),
        (REWARD, "def f(a, b, c, judge): ...", "error", "any of messages, tokens"),
        (REWARD, "def f(solution_str, ground_truth, x): ...", "error", "(data_source, solution"),
        (REWARD, "def f(:", "error", "SyntaxError"),
        (REWARD, "import only_on_the_cluster", "warning", "does not load on this machine"),
        (REWARD, "def f(a, b, c, step=5): ...", "warning", "keeps its own default for step"),
        (REWARD, "class f: ...", "error", "state the reward's `kwargs`"),
        (TOOL, "def f(x): ...", "error", "A tool needs an annotation on each argument"),
        (ENVIRONMENT, "class f:\n  def reset(self): ...\n  step = reset", "error", "its reset"),
        (ENVIRONMENT, "def f(): ...", "error", "a class with the methods reset(row) and step"),
        (LOSS, "def f(logprobs, advantages): ...", "error", "is called with (inputs)"),
        ("grpo.adv_estimator.name={}", "def g(r): ...", "error", "it has no f, only g"),
    ],
)
def test_check_looks_at_the_users_code(write, override, source, level, message):
    stated = override.format(f"{write('mine.py', source)}:f")
    found = document("check", "quickstart", stated, status=2 * (level == "error"))["findings"]
    assert [each["level"] for each in found if message in each["message"]] == [level], found


def test_data_shows_what_each_reward_gives_an_answer(tmp_path, write):
    file = write("mine.py", OF_OTHER_TRAINERS)
    names = ("only_sevens", "compute_score")
    rewards = [{"function": f"{file}:{name}", "num_workers": 1} for name in names]
    rewards.append({"function": "position_match", "weight": 3})
    stated = on_rows(tmp_path, [{"input": "Hi", "output": "81"}], rewards=rewards)
    arguments = ["data", "quickstart", *stated, *with_chat_tokenizer(tmp_path), "--score", "80"]
    said = run(*arguments).stdout
    assert "reward only_sevens: does not apply" in said
    assert "compute_score failed: AssertionError" in said
    assert "reward position_match: 0.5\n" in said and "--- unscored\n" in said
    punished = run(*arguments, "data.train.rewards.1.failure_score=-1", "--json").stdout
    assert json.loads(punished)["samples"][0]["reward"] == 0.5
