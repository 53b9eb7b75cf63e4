"""The shipped response templates, and the example tools."""

import json
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.catalog import SHIPPED
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.envs.response_templates import TEMPLATES
from nemo_rl_moe.envs.tool_calls import KEY, ToolCall, ToolCallParser
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.usercode.roles import tool_schema
from tests.support.agents import add
from tests.support.chats import chat_tokenizer

HF, SCHEMAS = chat_tokenizer(), [tool_schema(add)]
ARGUMENTS = '{"a": 3, "b": 4}'
CALL = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
BAR = "\N{FULLWIDTH VERTICAL LINE}"
CALLS = {
    "deepseek_v3": (
        f"<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>add\n```json\n{ARGUMENTS}\n"
        "```<|tool▁call▁end|><|tool▁calls▁end|>"
    ).replace("|", BAR),
    "granite": f"<|tool_call|>[{CALL}]",
    "hermes": f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>",
    "llama3": f'<|python_tag|>{{"name": "add", "parameters": {ARGUMENTS}}}',
    "qwen3_coder": (
        "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n<parameter=b>\n4\n"
        "</parameter>\n</function>\n</tool_call>"
    ),
}
ADD = ToolCall("add", {"a": 3, "b": 4})


def parser(name, chat_template=None):
    return ToolCallParser(read_recipe("quickstart", [f"{KEY}={name}"]), HF, chat_template)


PARSERS = {name: parser(name) for name in TEMPLATES}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_format_is_parsed_and_is_found_from_a_chat_template_that_shows_it(name):
    parse = PARSERS[name].parse
    assert parse(CALLS[name], "<s>assistant\n", SCHEMAS) == [ADD]
    assert parse("It is 7.", f"For example {CALLS[name]}<s>assistant\n", SCHEMAS) == []
    assert parse(f"Perhaps {CALLS[name]}</think>It is 7.", "<think>\n", SCHEMAS) == []
    assert parser("null", CALLS[name]).template is TEMPLATES[name]


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.data())
def test_any_damage_gives_a_call_or_a_fault(name, data):
    whole = CALLS[name]
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(whole))] * 2)))
    damaged = whole[:start] + data.draw(st.text('{}[]",:0a', max_size=3)) + whole[stop:]
    for found in PARSERS[name].parse(damaged, "", SCHEMAS):
        assert found.fault or isinstance(found.name, str)
        json.dumps(dict(found.arguments))


@pytest.mark.parametrize(
    ("stated", "content", "message"),
    [
        ("null", "", "its format is not a known one"),
        ("mine.json", '{"fields": 3}', "Tool calls cannot be parsed"),
        ("mine.json", "{", r"mine\.json"),
    ],
)
def test_no_usable_template_is_refused(write, stated, content, message):
    with pytest.raises(InputError, match=message):
        parser(write(stated, content) if content else stated, "{{ messages }}")


def test_the_example_calculator_does_arithmetic_and_nothing_else():
    calculate = runpy.run_path(SHIPPED / "examples/calculator.py")["calculate"]
    assert calculate(" -2 * (3 + 4) / 8 - 1") == -2.75
    for expression in ("__import__('os')", "9 ** 9 ** 9", "'a' * 9"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(expression)
