"""Every published chat template of our families, in `sft` and in episodes.

The oracles are Transformers' rendering of the whole chat and TRL's response templates. A template
either passes, or is listed here with the reason for which it is refused.
"""

import copy
import fnmatch
import functools
import json
import random
import re

import numpy as np
import pytest
from trl.chat_template_utils import add_response_schema

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.replies import read_turn
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.chat.tool_calls import ToolCall
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.messages import as_messages
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.usercode.roles import tool_schema
from tests.support.agents import add
from tests.support.chats import PLAIN, play, with_chat_tokenizer
from tests.support.published_templates import LLAMA_CPP, PUBLISHED, Family, Published

TOOLS = [tool_schema(add)]
NO_FORMAT = "has no format for them|Assistant message content must be non-empty"
WITHOUT_TOOLS = {
    "Kimi-K2-*": "attribute 'append' of 'list' object is unsafe",  # llama.cpp's edits
    "gemma4_v[26]": "fails to read `tool` messages as results",
    **dict.fromkeys(["llama3", "llama3_training", "llama3_1_v2*", "mistral*"], NO_FORMAT),
    **dict.fromkeys(["qwen2", "qwen2_training", "qwen2_base*", "smollm2*"], NO_FORMAT),
}
ONE_CALL_A_TURN = ("*gpt*oss*", "llama3*")
WITHOUT_REASONING = (
    *("deepseekv3_v[34]*", "*Kimi-K2", "Kimi-K2-Instruct", "llama3*", "mistral*", "qwen2*"),
    *("qwen3_coder*", "qwen3_instruct_2507", "qwen3_instruct_2507_training", "smollm2*"),
    "ibm-granite-granite-4*",
)
# Transformers' rendering is no oracle where these leave a call out, or garble it.
WRITES_NO_WHOLE_CALL = ("deepseekv3_v3*", "deepseek_r1*", "ibm-granite*3.3*")

EMPTY_THOUGHT = "<|channel>thought\n<channel|>"

CORE = "qwen3", "qwen3_5_think", "gptoss", "deepseekv3", "gemma4"
every_template = pytest.mark.parametrize(
    "name",
    [
        name if name in CORE else pytest.param(name, marks=pytest.mark.rotating)
        for name in PUBLISHED
    ],
)


def among(name, patterns):
    return next((each for each in patterns if fnmatch.fnmatchcase(name, each)), None)


@pytest.fixture(scope="module")
def chat_format(tmp_path_factory):
    @functools.cache
    def of(name):
        overrides = PUBLISHED[name].save(tmp_path_factory.mktemp("published"))
        return ChatFormat(read_recipe("quickstart-sft", overrides), None)

    return of


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", *arguments, **more):
    """In OpenAI's form, with the arguments as JSON text."""
    calls = [
        {
            "id": f"functions.add:{n}",
            "type": "function",
            "function": {"name": "add", "arguments": json.dumps(each)},
        }
        for n, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": text, **more} | ({"tool_calls": calls} if calls else {})


def results(count):
    return [
        {"role": "tool", "name": "add", "content": f"Sum{n}", "tool_call_id": f"functions.add:{n}"}
        for n in range(count)
    ]


def transformers(name, messages, tools=None, **how):
    """Only DeepSeek's own templates take a call's arguments as text."""
    messages = copy.deepcopy(messages)
    if not (name.startswith("deepseekv3") and "training" not in name):
        for call in (call for each in messages for call in each.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    hf = PUBLISHED[name].tokenizer()
    return hf.apply_chat_template(messages, tools=tools, tokenize=False, **how)


def trl_reads(name, before, turn):
    """The message that TRL's response template reads, or None where TRL has none."""
    hf = _with_trls_response_template(name)
    if among(name, ["deepseekv3_v[56]*"]) and turn.startswith("<think>"):  # TRL's is in the prompt
        before, turn = before + "<think>", turn.removeprefix("<think>")
    return hf and hf.parse_response(turn, prefix=before, tools=TOOLS)


@functools.cache
def _with_trls_response_template(name):
    try:
        return add_response_schema(copy.deepcopy(PUBLISHED[name].tokenizer()))
    except ValueError:
        return None


def bare(text):
    """Without empty reasoning, which templates drop from earlier turns, and GPT-OSS's two ends."""
    text = text.replace(EMPTY_THOUGHT, "")
    text = re.sub(r"\s*(?:<think>\s*)?</think>\s*|\s*<think>\s*", "", text)
    return re.sub(r"\s+", "", text.replace("<|return|>", "<|end|>"))


def supervised(chat_format, messages, tools=()):
    """A chat's text, and each run of tokens with loss, with the text before it."""
    chat = Chat(as_messages(messages), tools, place="rows:1")
    turns = sum(each["role"] == "assistant" for each in messages)
    text, tokens, mask = chat_format.encode_supervised(chat, [True] * turns)
    assert chat_format.hf.decode(tokens.tolist()) == text
    edges = np.flatnonzero(np.diff(mask, append=False)) + 1
    decode = chat_format.hf.decode
    runs = zip(edges[::2], edges[1::2], strict=True)
    return text, [(decode(tokens[:a].tolist()), decode(tokens[a:b].tolist())) for a, b in runs]


def stops_in(name, text):
    return re.findall("|".join(map(re.escape, PUBLISHED[name].family.stops)), text)


def assert_ends_once(name, turn):
    if name == "gptoss_training":  # its generation tags choose the history's closing token
        turn = re.sub(r"<\|end\|>\Z", "<|return|>", turn)
    (stop,) = stops_in(name, turn)
    assert turn.rstrip().endswith(stop)


def up_to_the_stop(name, text, header="<|user|>"):
    """GLM's templates end a chat before the model's stop token, and one of Llama's after it."""
    if name == "llama3_1_v2":
        text = text.removesuffix("<|start_header_id|>assistant<|end_header_id|>\n\n")
    return text + header if "glm" in name.lower() and not text.endswith(header) else text


def test_both_collections_are_there():
    assert {"qwen3", "gptoss", "glm4_7", "moonshotai-Kimi-K2", "MiniMax-M2"} <= set(PUBLISHED)


@every_template
def test_sft_on_a_plain_chat(chat_format, name):
    messages = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    text, turns = supervised(chat_format(name), messages)
    assert bare(text) == bare(up_to_the_stop(name, transformers(name, messages)))
    assert [re.findall("[QA][12]", turn) for _, turn in turns] == [["A1"], ["A2"]]
    for (before, turn), answer in zip(turns, ["A1", "A2"], strict=True):
        assert_ends_once(name, turn)
        if (read := trl_reads(name, before, turn)) and "distill" not in name:  # it needs reasoning
            assert read["content"].strip().removesuffix("<|end|>") == answer

    one_turn, _ = supervised(chat_format(name), messages[:2])
    if name != "NVIDIA-Nemotron-Nano-v2":  # which would leave the answer inside open reasoning
        expected = up_to_the_stop(name, transformers(name, messages[:2]))
        prompt = transformers(name, messages[:1], add_generation_prompt=True)
        if prompt.endswith(EMPTY_THOUGHT):  # which the template leaves out of a finished turn
            expected = f"{prompt}A1<turn|>\n"
        elif name == "Qwen-QwQ-32B":  # as does llama.cpp's copy of this one
            expected = f"{prompt}A1<|im_end|>\n"
        assert one_turn == expected


@every_template
@pytest.mark.parametrize("form", ["reasoning_content", "thinking", "inline"])
def test_sft_trains_on_the_reasoning_of_every_turn(chat_format, name, form):
    def answer(n):
        if form == "inline":
            return assistant(f"<think>\nR{n}\n</think>\n\nA{n}")
        return assistant(f"A{n}", **{form: f"R{n}"})

    messages = [user("Q1"), answer(1), user("Q2"), answer(2)]
    if form != "inline" and among(name, WITHOUT_REASONING):
        with pytest.raises(
            InputError, match=r"rows:1: at or before message 2, .* leaves out its reasoning"
        ):
            supervised(chat_format(name), messages)
        return
    _, turns = supervised(chat_format(name), messages)
    assert [re.findall("[QRA][12]", turn) for _, turn in turns] == [["R1", "A1"], ["R2", "A2"]]
    for n, (before, turn) in enumerate(turns, 1):
        assert_ends_once(name, turn)
        assert turn.count("</think>") <= 1
        is_only_text = form == "inline" and among(name, WITHOUT_REASONING)
        if not is_only_text and (read := trl_reads(name, before, turn)):
            reasoning = read.get("reasoning_content") or read["thinking"]
            assert (reasoning.strip(), read["content"].strip()) == (f"R{n}", f"A{n}")


@every_template
@pytest.mark.parametrize("count", [1, 2])
def test_sft_on_tool_calls(chat_format, name, count):
    arguments = [{"a": 3, "b": 4}, {"a": 5, "b": 6}][:count]
    messages = [user("Q1"), assistant("", *arguments), *results(count), assistant("A2")]
    if among(name, WITHOUT_TOOLS) or (count > 1 and among(name, ONE_CALL_A_TURN)):
        with pytest.raises(InputError, match=r"rows:1: .*the chat template (fails|leaves out)"):
            supervised(chat_format(name), messages, TOOLS)
        return
    text, ((before, turn), (_, answer)) = supervised(chat_format(name), messages, TOOLS)
    assert "Sum" not in turn + answer and "A2" in answer and f"Sum{count - 1}" in text
    assert_ends_once(name, turn)
    if not among(name, WRITES_NO_WHOLE_CALL):
        assert bare(text) == bare(up_to_the_stop(name, transformers(name, messages, TOOLS)))
    if (read := trl_reads(name, before, turn)) and "distill" not in name:
        assert [call["function"]["arguments"] for call in read["tool_calls"]] == arguments


def sampled(chat_format, name, messages, tools=()):
    """The tokens of the last message as `sft` teaches it, after the prompt's own header."""
    _, turns = supervised(chat_format, messages, tools)
    _, turn = turns[-1]
    if (
        chat_format.template.prompt(Chat(as_messages(messages[:-1]), tools))
        .rstrip()
        .endswith("<think>")
    ):
        turn = turn if "</think>" in turn else f"</think>{turn}"
    return np.array(chat_format.hf.encode(turn.rstrip()), np.int32)


@every_template
@pytest.mark.parametrize("count", [1, 2])
def test_an_episode_with_two_turns_of_calls(chat_format, name, count):
    ours = chat_format(name)
    if pattern := among(name, WITHOUT_TOOLS):
        with pytest.raises(InputError, match=WITHOUT_TOOLS[pattern]):
            ours.prove(has_tools=True)
        return
    ours.prove(has_tools=True)
    count = 1 if among(name, ONE_CALL_A_TURN) else count
    arguments = [{"a": 3, "b": 4}, {"a": 5, "b": 6}][:count]
    messages = [user("Q1")]
    text, _ = ours.encode_prompt(Chat(messages, TOOLS))
    assert text == transformers(name, messages, TOOLS, add_generation_prompt=True)
    dialogue = ours.dialogue(Chat(messages, TOOLS), text)
    for number in range(2):
        turn = sampled(ours, name, [user("Q1"), assistant("", *arguments)], TOOLS)
        calls = dialogue.calls_in(turn)
        assert [call[:3] for call in calls] == [ToolCall("add", each)[:3] for each in arguments]
        given = [{"role": "tool", "content": each["content"]} for each in results(count)]
        text += ours.hf.decode([*turn, *dialogue.observe(turn, calls, given)])
        messages = [*messages, assistant("", *arguments), *results(count)]
        whole = transformers(name, messages, TOOLS, add_generation_prompt=True)
        assert text.endswith(whole[whole.rindex("Sum0") :])
        if not (
            among(name, WRITES_NO_WHOLE_CALL)
            or (number and among(name, ["deepseekv3", "deepseekv3_training"]))
        ):
            assert bare(text) == bare(whole)


@every_template
def test_an_episode_with_an_environment_after_each_stop_token(chat_format, name):
    ours, stops = chat_format(name), PUBLISHED[name].family.stops
    ours.prove(has_an_environment=True)
    assert ours.stop_tokens(has_turns=True) == set(ours.hf.convert_tokens_to_ids(list(stops)))
    messages = [user("Q1\n\nO1"), assistant("A1"), user("O2")]
    whole = transformers(name, messages, add_generation_prompt=True)
    body = sampled(ours, name, messages[:2])[:-1]
    for stop in [*stops, None]:
        prompt, tokens = ours.encode_prompt(Chat([user("Q1")]), is_left_open=True)
        dialogue = ours.dialogue(Chat([user("Q1")]), prompt)
        opening = ours.hf.decode([*tokens, *dialogue.open("O1")])
        assert opening == transformers(name, messages[:1], add_generation_prompt=True)

        turn = np.array([*body, *ours.hf.encode(stop or "")], np.int32)
        following = ours.hf.decode(dialogue.observe(turn, [], [user("O2")]).tolist())
        expected = whole.partition("A1")[2]
        is_a_header = "glm" in name.lower() and "training" not in name and stop != "<|user|>"
        if stop and not is_a_header:  # the model has closed the turn
            expected = re.sub(r"\A\s*(<[^<>]+>|\[e~\[)", "", expected)
        assert following == expected


@pytest.mark.rotating(core=["qwen3", "qwen3_5_think", "gptoss"])
@every_template
def test_an_agent_gets_reasoning_text_and_calls_apart(chat_format, name):
    ours, tools = chat_format(name), () if among(name, WITHOUT_TOOLS) else TOOLS
    reasoning = "" if among(name, [*WITHOUT_REASONING, "*nothink*"]) else "R1"
    chat = Chat([user("Q1")], tools, has_prefill=False)
    dialogue, tokens = ours.agents_dialogue(chat, ours.stop_tokens(has_turns=True), 4096)
    assert tokens.tolist() == ours.encode_prompt(ours.with_tools_described(chat))[1].tolist()
    for text, *arguments in [["A1"], ["", {"a": 3, "b": 4}]][: 1 + bool(tools)]:
        message = assistant(text, *arguments, reasoning_content=reasoning)
        parts = read_turn(dialogue, sampled(ours, name, [user("Q1"), message], tools))
        assert (parts.reasoning, parts.content.strip()) == (reasoning, text)
        assert [call.arguments for call in parts.calls] == arguments


THINKING = ["gemma4_v5", "gemma4_v10", "glm5", "glm5_2", "qwen3_8", "deepseekv4_1_flash"]
THINKING += [f"deepseek-ai-DeepSeek-{version}" for version in ("V3.2", "V4")]


@pytest.mark.parametrize("name", THINKING)
def test_with_thinking_on_an_episode_and_sft_give_the_templates_own_text(chat_format, name):
    ours, on = chat_format(name), {"enable_thinking": True}
    turns = [assistant("", {"a": n, "b": 4}, reasoning_content=f"R{n}") for n in range(2)]
    messages = [user("Q1"), turns[0], *results(1), turns[1], *results(1)]
    messages.append(assistant("A", reasoning_content="R2"))
    whole = up_to_the_stop(name, transformers(name, messages, TOOLS, **on))
    chat = Chat(as_messages(messages), TOOLS, on)
    text, tokens, mask = ours.encode_supervised(chat, [True] * 3)
    assert text == whole

    prompt = chat.of(user("Q1"))
    text, _ = ours.encode_prompt(prompt)
    dialogue, edges = ours.dialogue(prompt, text), np.flatnonzero(np.diff(mask)) + 1
    for n, with_loss in enumerate(np.split(tokens, edges)[1:4:2]):
        turn = np.array(ours.hf.encode(ours.hf.decode(with_loss.tolist()).rstrip()))
        parts = read_turn(dialogue, turn)
        assert parts.reasoning == f"R{n}"
        assert [call.arguments for call in parts.calls] == [{"a": n, "b": 4}]
        text += ours.hf.decode([*turn, *dialogue.observe(turn, parts.calls, results(1))])
    assert text == transformers(name, messages[:-1], TOOLS, add_generation_prompt=True, **on)


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4", "gemma4_v10"])
def test_gemmas_reasoning_is_written_as_its_newest_template_writes_it(chat_format, name):
    messages = [user("Q1"), assistant("A1", reasoning_content="R1")]
    assert supervised(chat_format(name), messages)[0] == transformers("gemma4_v5", messages)


@pytest.mark.parametrize("stop", PUBLISHED["gemma4"].family.stops)
def test_gemmas_result_is_opened_once_whichever_token_ended_the_call(chat_format, stop):
    ours, chat = chat_format("gemma4_v5"), Chat([user("Q1")], TOOLS)
    dialogue = ours.dialogue(chat, ours.encode_prompt(chat)[0])
    turn = np.array(ours.hf.encode(f"<|tool_call>call:add{{a:3,b:4}}<tool_call|>{stop}"))
    text = ours.hf.decode([*turn, *dialogue.observe(turn, dialogue.calls_in(turn), results(1))])
    assert text.count("<|tool_response>") == text.count("<|tool_response>response:add{") == 1


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("deepseek_v32", "deepseek-ai-DeepSeek-V3.2"),
        ("deepseek_v4", "deepseek-ai-DeepSeek-V4"),
        ("qwen4_moe", "qwen3_8"),
    ],
)
def test_a_chat_model_that_comes_without_a_template_needs_one_named(tmp_path, kind, name):
    stated, key = PUBLISHED[name].save(tmp_path), "policy.tokenizer.chat_template"
    (tmp_path / "tokenizer/chat_template.jinja").unlink()

    def source(*more, kind=kind):
        recipe = read_recipe("quickstart", [*stated, *more])
        return ChatFormat(recipe, None, [{"model_type": kind}]).source

    with pytest.raises(InputError, match="Qwen3.8" if "qwen" in name else f"{name}.jinja"):
        source(f"{key}=default")
    assert source(f"{key}={PUBLISHED[name].path}") == PUBLISHED[name].source
    assert source(f"{key}=null") is source(f"{key}=default", kind="llama") is None


def test_a_tiktoken_vocabulary_is_not_converted_with_another_models_pattern(tmp_path):
    (tmp_path / "tiktoken.model").write_text("IQ== 0\n")
    with pytest.raises(InputError, match=r"(?s)a tiktoken\.model and no .* convert it once"):
        ChatFormat(read_recipe("quickstart", [f"policy.tokenizer.name={tmp_path}"]), None)


def test_a_template_that_asks_for_typescript_gets_its_tools_so(tmp_path):
    asking = "{{ tools_ts_str or tools | tojson }}" + PLAIN
    ours = ChatFormat(read_recipe("quickstart", with_chat_tokenizer(tmp_path, asking)), None)
    properties = {
        "units": {"enum": ["C", "F"], "default": "C"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "place": {"type": "string", "description": "A town."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["place"]}
    function = {"name": "weather", "description": "Forecast.", "parameters": parameters}
    chat = Chat([user("Q1")], [{"type": "function", "function": function}])
    assert ours.template.prompt(chat).startswith(
        "# Tools\n\n## functions\nnamespace functions {\n// Forecast.\ntype weather = (_: {\n"
        "  // A town.\n  place: string,\n  days?: Array<\n    // minimum: 0\n    number\n  >,\n"
        '  // Default: "C"\n  units?: "C" | "F"\n}) => any;\n}\n'
    )
    properties["other"] = {"oneOf": []}
    assert ours.template.prompt(chat).startswith(json.dumps(chat.tools))


def between_random_turns(ours, has_tools):
    """The text after each of 15 turns of every kind, and the most messages that were rendered."""
    chat, rng = Chat([user("Q1")], TOOLS if has_tools else ()), random.Random(0)
    dialogue = ours.dialogue(chat, ours.encode_prompt(chat)[0])
    turn, texts, most = np.array([ours.hf.eos_token_id]), [], 0
    for count in [0, 0, 0, *rng.choices([0, 1, 1, 2] if has_tools else [0], k=12)]:
        dialogue.observe(turn, [ToolCall("add", {})] * count, results(count) or [user("O")])
        texts.append(dialogue.before)
        most = max(most, len(dialogue.chat.messages))
    return texts, most


@pytest.mark.rotating(core=["qwen3", "deepseekv3"])
@every_template
def test_leaving_out_earlier_turns_changes_no_text(chat_format, name, monkeypatch):
    ours, has_tools = chat_format(name), not among(name, WITHOUT_TOOLS)
    texts, rendered = between_random_turns(ours, has_tools)
    assert not ours.template.counts_turns
    monkeypatch.setattr(ours.template, "counts_turns", True)
    expected, whole = between_random_turns(ours, has_tools)
    assert texts == expected and rendered < whole * 2 / 3


def test_a_template_that_numbers_its_turns_is_given_them_all(tmp_path):
    numbering = PLAIN.replace("<s>{{ m.role }}", "<s>{{ loop.index }} {{ m.role }}")
    ours = ChatFormat(read_recipe("quickstart", with_chat_tokenizer(tmp_path, numbering)), None)
    assert "<s>31 user" in between_random_turns(ours, has_tools=False)[0][-1]


ONE_OF_EACH_FORMAT = (
    *("qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gptoss", "llama3_2", "deepseekv3"),
    *("deepseekv3_v5", "moonshotai-Kimi-K2", "MiniMax-M2", "NVIDIA-Nemotron-Nano-v2"),
    *("deepseek-ai-DeepSeek-V4", "gemma4_v10"),
)


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
def test_the_tool_runs_with_nothing_stated(tmp_path, chat_format, name):
    ours = chat_format(name)
    call = sampled(ours, name, [user("Q1"), assistant("", {"a": 3, "b": 4})], TOOLS).tolist()
    answer = sampled(ours, name, [user("Q1"), assistant("7")]).tolist()
    group, engine = play(
        tmp_path,
        [[call, answer], [answer]],
        "policy.max_total_sequence_length=2048",
        published=PUBLISHED[name],
        tools=["tests.support.agents:add"],
        env_name="last_number",
    )
    transcript, episode = group.transcripts[0], group.episodes[0]
    assert (transcript.stop_reason, transcript.counts) == ("stop", {"tool_calls": 1})
    assert transcript.messages[1]["content"] == "7" and group.rewards.tolist() == [1, 1]
    assert episode.tokens[episode.loss_mask].tolist() == call + answer
    assert "Add two numbers." in engine.requests[0][1]


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<|im_end|>"),
    ],
)
def test_templates_of_other_publishers(tmp_path, name, stop):
    published = Published(name, Family((), (stop,), "<s>"), LLAMA_CPP / f"{name}.jinja")
    ours = ChatFormat(read_recipe("quickstart-sft", published.save(tmp_path)), None)
    ours.prove(has_tools=True)
    messages = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    text, turns = supervised(ours, messages, TOOLS)
    assert [turn.strip() for _, turn in turns] == [f"A1{stop}", f"A2{stop}"]
    assert not re.search(rf"{re.escape(stop)}\s*{re.escape(stop)}", text)
