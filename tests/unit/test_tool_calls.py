"""Reading tool calls: each format, stated response templates, and damaged calls."""

import json
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl import chat_template_utils as trl

from nemo_rl_moe.chat.call_formats import FORMATS
from nemo_rl_moe.chat.tool_calls import ToolCallParser
from nemo_rl_moe.checks import code_rules
from nemo_rl_moe.config.catalog import SHIPPED
from nemo_rl_moe.usercode.roles import tool_schema
from tests.support.chats import on_rows, play, with_chat_tokenizer
from tests.support.commands import run
from tests.support.published_templates import BAR, PUBLISHED


def note(text: str, count: int = 0) -> str:
    """Take a note.

    Args:
        text: What to note.
        count: How often.
    """
    return text


def deepseek(text):
    return text.replace("|", BAR)


def as_json(text):
    return json.dumps({"text": text, "count": 3})


def named(text):
    return f'{{"name": "note", "arguments": {as_json(text)}}}'


# How each format writes one call, what joins two, and what stands around them.
WRITTEN = {
    "hermes": (lambda t: f"<tool_call>\n{named(t)}\n</tool_call>", "\n", "Let me see.\n{}"),
    "qwen3_coder": (
        lambda t: (
            f"<tool_call>\n<function=note>\n<parameter=text>\n{t}\n</parameter>\n"
            "<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>"
        ),
        "\n",
        "{}",
    ),
    "glm45": (
        lambda t: (
            f"<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>{t}</arg_value>\n"
            "<arg_key>count</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
        ),
        "\n",
        "{}",
    ),
    "minimax_m2": (
        lambda t: (
            f'<invoke name="note">\n<parameter name="text">{t}</parameter>\n'
            '<parameter name="count">3</parameter>\n</invoke>'
        ),
        "\n",
        "<minimax:tool_call>\n{}\n</minimax:tool_call>",
    ),
    "deepseek_v3": (
        lambda t: (
            deepseek("<|tool▁call▁begin|>function<|tool▁sep|>note\n```json\n")
            + as_json(t)
            + deepseek("\n```<|tool▁call▁end|>")
        ),
        "\n",
        deepseek("<|tool▁calls▁begin|>{}<|tool▁calls▁end|>"),
    ),
    "deepseek_v31": (
        lambda t: (
            deepseek("<|tool▁call▁begin|>note<|tool▁sep|>")
            + as_json(t)
            + deepseek("<|tool▁call▁end|>")
        ),
        "",
        deepseek("<|tool▁calls▁begin|>{}<|tool▁calls▁end|>"),
    ),
    "deepseek_dsml": (
        lambda t: (
            deepseek('<|DSML|invoke name="note">\n<|DSML|parameter name="text" string="true">')
            + t
            + deepseek('</|DSML|parameter>\n<|DSML|parameter name="count" string="false">3')
            + deepseek("</|DSML|parameter>\n</|DSML|invoke>")
        ),
        "\n",
        deepseek("\n\n<|DSML|tool_calls>\n{}\n</|DSML|tool_calls>"),
    ),
    "gemma4": (
        lambda t: f'<|tool_call>call:note{{text:<|"|>{t}<|"|>,count:3}}<tool_call|>',
        "",
        "{}",
    ),
    "kimi_k2": (
        lambda t: (
            f"<|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>{as_json(t)}"
            "<|tool_call_end|>"
        ),
        "",
        "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "gpt_oss": (
        lambda t: (
            f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{as_json(t)}"
        ),
        "<|call|><|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{}",
    ),
    "llama3": (
        lambda t: f'{{"name": "note", "parameters": {as_json(t)}}}',
        "; ",
        "<|python_tag|>{}",
    ),
    "nemotron": (named, ", ", "<TOOLCALL>[{}]</TOOLCALL>"),
    "mistral": (named, ", ", "[TOOL_CALLS] [{}]"),
    "granite": (named, ", ", "<|tool_call|>[{}]"),
}
CLOSING_TAGS = (
    *("</tool_call>", "</function>", "</parameter>", "</arg_value>", "</invoke>", "</TOOLCALL>"),
    *("</think>", "<think>", "<tool_call>", "```", "}", "<|tool_call_end|>", "<|end|>"),
    *("<tool_call|>", deepseek("</|DSML|parameter>"), deepseek("</|DSML|invoke>")),
)
SCHEMAS = [tool_schema(note)]
PARSERS = {name: ToolCallParser(each) for name, each in FORMATS.items()}
every_format = pytest.mark.parametrize("name", FORMATS)


def turn(name, *calls):
    _, between, around = WRITTEN[name]
    return around.format(between.join(calls))


def read(name, text, before="", parser=None, closer=""):
    found = (parser or PARSERS[name]).parse(text, before, SCHEMAS, closer)
    return ["malformed" if call.fault else (call.name, call.arguments) for call in found]


def noted(text):
    return "note", {"text": text, "count": 3}


@every_format
def test_calls_are_read_and_a_call_in_the_reasoning_is_not(name):
    write = WRITTEN[name][0]
    one = turn(name, write("007"))
    assert read(name, one) == [noted("007")]
    assert read(name, turn(name, write("a"), write("b"))) == [noted("a"), noted("b")]
    assert read(name, "It is 7.", before=f"For example {one}<s>assistant\n") == []
    assert read(name, f"Perhaps {one}</think>It is 7.", before="<think>\n") == []
    assert read(name, f"<think>Perhaps {one}", closer=None) == []
    assert read(name, f"Hm.</think>{one}", before="<think>\n") == [noted("007")]


@every_format
@pytest.mark.parametrize("tag", CLOSING_TAGS)
def test_a_tag_inside_a_string_is_text(name, tag):
    write, text = WRITTEN[name][0], f"print('{tag}') twice"
    assert read(name, turn(name, write(text), write("b"))) == [noted(text), noted("b")]


@every_format
def test_a_malformed_call_spoils_no_other(name):
    good = WRITTEN[name][0]("a")
    bad = good.replace('"count":', "count").replace("</parameter>", "", 1)
    bad = bad.replace("</arg_key>", "", 1).replace(",count:", ",count")
    bad = bad.replace(deepseek("</|DSML|parameter>"), "", 1)
    assert read(name, turn(name, bad, good)) == ["malformed", noted("a")]
    assert read(name, turn(name, good, bad)) == [noted("a"), "malformed"]


@every_format
@given(st.data())
def test_a_damaged_call_is_never_a_plain_answer(name, data):
    whole = turn(name, WRITTEN[name][0]("a"))
    start = data.draw(st.integers(whole.index("text"), len(whole)))
    stop = data.draw(st.integers(start, len(whole)))
    damaged = whole[:start] + data.draw(st.text('{}[]",:0a<>', max_size=3)) + whole[stop:]
    found = PARSERS[name].parse(damaged, "", SCHEMAS)
    assert found
    for call in found:
        assert call.fault or isinstance(call.name, str)
        json.dumps(dict(call.arguments))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama3", '[note(text="a", count=3), note(text="b", count=3)]', [noted("a"), noted("b")]),
        ("llama3", '{"name": "Ada", "born": 1815}', []),
        ("llama3", '<|python_tag|>brave_search.call(query="a")', ["malformed"]),
        ("qwen3_coder", f"<tool_call>{named('a')}</tool_call>", ["malformed"]),
        ("hermes", f"{named('a')}</tool_call>", ["malformed"]),
        ("hermes", "<tool_call>" * 5000, ["malformed"] * 16),
        ("glm45", "<tool_call>note</tool_call>", [("note", {})]),
        ("gpt_oss", "<|channel|>final<|message|>Set to=5.", []),
    ],
    ids=lambda value: str(value)[:24],
)
def test_other_things_that_models_write(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "template", "closer"),
    [
        ("hermes", trl.qwen3_template, "<|im_end|>"),
        ("qwen3_coder", trl.qwen3_5_template, "<|im_end|>"),
        ("glm45", trl.glm4moe_template, ""),
        ("deepseek_v31", trl.deepseekv3_v5_template, ""),
    ],
    ids=["qwen3", "qwen3_5", "glm", "deepseek"],
)
def test_trls_response_templates_also_read_each_call_by_itself(name, template, closer):
    parser, write = ToolCallParser.of_response_template(template, ""), WRITTEN[name][0]
    bad = write("a").replace('"count":', "count").replace("</arg_key>", "", 1)
    bad = bad.replace("<parameter=count>\n3\n</parameter>", "<parameter=count>\n3\n")
    text = turn(name, bad, write("</tool_call>"))
    assert read(name, text, parser=parser, closer=closer) == ["malformed", noted("</tool_call>")]


@pytest.mark.parametrize("stop", ["<|eot_id|>", "<|eom_id|>"])
def test_a_response_template_that_needs_the_stop_token_gets_it(tmp_path, write, stop):
    published, stated = PUBLISHED["llama3_1"], write("llama.json", json.dumps(trl.llama3_template))
    call = published.tokenizer().encode(
        f'{{"name": "add", "parameters": {{"a": 3, "b": 4}}}}{stop}'
    )
    answer = published.tokenizer().encode("7<|eot_id|>")
    group, _ = play(
        tmp_path,
        [[call, answer], [answer]],
        f"policy.tokenizer.response_template={stated}",
        "policy.max_total_sequence_length=2048",
        published=published,
        tools=["tests.support.agents:add"],
        env_name="last_number",
    )
    assert group.transcripts[0].messages[1]["content"] == "7"


@pytest.mark.parametrize(
    ("template", "stated", "message"),
    [
        ("smollm2", "null", "has no format for them"),
        ("smollm2", "hermes", "would never learn of its tools"),
        ("glm4moe", "glm4", "glm4 is neither a known format nor a file"),
        ("glm4moe", "hermes", "the chat template writes calls as glm45 does"),
        ("deepseekv3", "hermes", "the chat template writes calls as deepseek_v3 does"),
        ("qwen3", '{"fields": 3}', "Tool calls cannot be parsed"),
        ("qwen3", '{"start_anchor": "a", "fields": {"content": {}}}', "no tool_calls field"),
        ("qwen3", "{", "mine.json"),
    ],
)
def test_check_refuses_what_train_refuses(tmp_path, write, monkeypatch, template, stated, message):
    monkeypatch.setattr(code_rules, "loaded", lambda resolved: ())  # which starts a process
    stated = write("mine.json", stated) if stated.startswith("{") else stated
    overrides = [
        *PUBLISHED[template].save(tmp_path),
        *on_rows(tmp_path, [{"input": "Hi", "output": "7"}], tools=["tests.support.agents:add"]),
        "data.train.env_name=exact_match",
        "grpo.val_period=0",
        "grpo.val_at_end=false",
        f"policy.tokenizer.response_template={stated}",
    ]
    for command in ("check", "train"):
        assert message in run(command, "quickstart", *overrides, status=2).output


@pytest.mark.parametrize("command", ["check", "data"])
def test_a_template_with_a_syntax_error_is_refused_with_its_line(tmp_path, write, command):
    stated = "policy.tokenizer.chat_template=" + str(write("mine.jinja", "a\n{% for %}"))
    said = run(command, "quickstart", *with_chat_tokenizer(tmp_path), stated, status=2).output
    assert "the chat template fails at its line 2" in said


def test_the_example_calculator_does_arithmetic_and_nothing_else():
    calculate = runpy.run_path(SHIPPED / "examples/calculator.py")["calculate"]
    assert calculate(" -2 * (3 + 4) / 8 - 1") == -2.75
    for expression in ("__import__('os')", "9 ** 9 ** 9", "'a' * 9"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(expression)
