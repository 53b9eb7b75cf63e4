"""How each family's models write a tool call, as fields of Transformers' response templates."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Calls = Sequence[Mapping[str, Any]]


class Syntax(NamedTuple):
    """One syntax for a tool call: how to find its start, and how to parse it."""

    start: str  # a pattern for where a call begins, even a malformed one
    field: dict[str, Any]  # the `tool_calls` field of a response template


class CallFormat(NamedTuple):
    """A model family's tool-call format."""

    syntaxes: Sequence[Syntax]
    markup: Sequence[str]  # a turn with one of these strings tried to call a tool
    write: Callable[[Calls], str] | None = None  # renders calls, if the chat template does not
    call_id: str | None = None  # the format string of a call's id, if the model writes ids


_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WITH_ID = {"id": "{id}", **_CALL}


def _json(start: str, open_pattern: str, close_pattern: str, **more: Any) -> Syntax:
    field = {"open_pattern": open_pattern, "close_pattern": close_pattern, "content": "json"}
    return Syntax(start, field | more)


def _tags(
    start: str, open_pattern: str, close_pattern: str, key: str, value_end: str, **more: Any
) -> Syntax:
    """Build a syntax whose arguments are XML-like tags.

    A value may contain its own closing tag, unless the next argument's tag follows that.
    """
    next_tag = key.partition("(")[0]
    tag = rf"{key}(?P<value>(?:(?!\n{next_tag}).)*?){value_end}(?=\s*(?:{next_tag}|\Z))"
    field = {"open_pattern": open_pattern, "close_pattern": close_pattern, "transform": _CALL}
    arguments = {"tag_pattern": tag, **more}
    return Syntax(start, field | {"content": "xml-inline", "content_args": arguments})


def _deepseek(text: str) -> str:
    """Spell a DeepSeek token: `!` becomes its full-width bar, and `~` its low block."""
    return text.replace("!", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\u2581")


def _objects(calls: Calls) -> list[dict[str, Any]]:
    return [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]


def _write_granite(calls: Calls) -> str:
    return "<|tool_call|>" + json.dumps(_objects(calls), ensure_ascii=False)


def _write_hermes(calls: Calls) -> str:
    texts = (json.dumps(call, ensure_ascii=False) for call in _objects(calls))
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def _write_deepseek_v3(calls: Calls) -> str:
    texts = (
        f"{_DEEPSEEK_START}function{_DEEPSEEK_SEPARATOR}{call['name']}\n```json\n"
        f"{json.dumps(call['arguments'], ensure_ascii=False)}\n```{_DEEPSEEK_END}"
        for call in _objects(calls)
    )
    return _deepseek("<!tool~calls~begin!>{}<!tool~calls~end!>").format("\n".join(texts))


_DEEPSEEK_START, _DEEPSEEK_END = _deepseek("<!tool~call~begin!>"), _deepseek("<!tool~call~end!>")
_DEEPSEEK_SEPARATOR = _deepseek("<!tool~sep!>")
_DEEPSEEK_MARKUP = (_deepseek("<!tool~call"), _DEEPSEEK_SEPARATOR)
_DSML = _deepseek("!DSML!")  # V4.1 writes a space between this token and a tag's name
_JSON_OR_TEXT = {"name": "json", "args": {"allow_non_json": True}}
_GEMMA_START = r"<\|tool_call>"
_GRANITE_START = r"<\|tool_call\|>|<tool_call>"
# Harmony names the recipient before or after the channel, and may add the arguments' type.
_HARMONY_HEADER = r"(?:\s|json|code|<\|constrain\|>|<\|channel\|>\w+)*<\|message\|>"
_KIMI_START = r"<\|tool_call_begin\|>"
_LLAMA_NAME = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*'
_LLAMA_CALL = rf'{_LLAMA_NAME}"(?:parameters|arguments)":'
_PYTHON_LIST = r"\A\s*(?:<\|python_tag\|>\s*)?(?=\[[\w.]+\((?:\w+=|\)))"

FORMATS = {
    "hermes": CallFormat(
        [_json("<tool_call>", "<tool_call>", "</tool_call>")], ["</tool_call>"], _write_hermes
    ),
    "qwen3_coder": CallFormat(
        [
            _tags(
                r"<tool_call>\s*(?:<function=)?|<function=",
                r"(?:<tool_call>\s*)?<function=(?P<name>[^>\s]+)>",
                r"</function>\s*</tool_call>|</tool_call>|</function>",
                key=r"<parameter=(?P<key>[^>\n]+)>\n?",
                value_end=r"\n?</parameter>",
            )
        ],
        ["</tool_call>", "<parameter="],
    ),
    "glm45": CallFormat(
        [
            _tags(
                "<tool_call>",
                r"<tool_call>\s*(?P<name>[\w.-]+)",
                "</tool_call>",
                key=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
                value_end="</arg_value>",
            )
        ],
        ["</tool_call>", "<arg_key>"],
    ),
    "minimax_m2": CallFormat(
        [
            _tags(
                r"<invoke\b",
                r"""<invoke name=["']?(?P<name>[^"'>]+)["']?>""",
                "</invoke>",
                key=r"""<parameter name=(?:["']?)(?P<key>[^"'>]+)["']?>""",
                value_end="</parameter>",
            )
        ],
        ["<minimax:tool_call>", "</minimax:tool_call>", "</invoke>"],
    ),
    "deepseek_v3": CallFormat(
        [
            _json(
                _DEEPSEEK_START,
                rf"{_DEEPSEEK_START}function{_DEEPSEEK_SEPARATOR}(?P<name>[^\n]+)\n```json",
                rf"```\s*{_DEEPSEEK_END}",
                transform=_CALL,
            )
        ],
        _DEEPSEEK_MARKUP,
        _write_deepseek_v3,
    ),
    "deepseek_v31": CallFormat(
        [
            _json(
                _DEEPSEEK_START,
                rf"{_DEEPSEEK_START}(?P<name>[^<\n]+){_DEEPSEEK_SEPARATOR}",
                _DEEPSEEK_END,
                transform=_CALL,
            )
        ],
        _DEEPSEEK_MARKUP,
    ),
    "deepseek_dsml": CallFormat(
        [
            _tags(
                rf"<{_DSML} ?invoke\b",
                rf'<{_DSML} ?invoke name="(?P<name>[^"]+)">',
                f"</{_DSML} ?invoke>",
                key=rf'<{_DSML} ?parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">',
                value_end=f"</{_DSML} ?parameter>",
                value_parser_by={"group": "string", "parsers": {"false": _JSON_OR_TEXT}},
            )
        ],
        [f"<{_DSML}", _DSML],
    ),
    "gemma4": CallFormat(
        [
            _json(
                _GEMMA_START,
                rf"{_GEMMA_START}call:(?P<name>[^\s{{<]+)",
                r"<tool_call\|>",
                content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
                transform=_CALL,
            )
        ],
        ["<tool_call|>"],
    ),
    "kimi_k2": CallFormat(
        [
            _json(
                _KIMI_START,
                rf"{_KIMI_START}\s*(?P<id>(?:functions\.)?(?P<name>[^<\s:]+):\d+)\s*"
                r"<\|tool_call_argument_begin\|>",
                r"<\|tool_call_end\|>",
                transform=_WITH_ID,
            )
        ],
        ["<|tool_call"],
        call_id="functions.{name}:{number}",
    ),
    "gpt_oss": CallFormat(
        [
            _json(
                rf"\bto=[^\s<]+{_HARMONY_HEADER}",
                rf"to=(?:functions\.)?(?P<name>[^\s<]+){_HARMONY_HEADER}",
                r"<\|call\|>|<\|end\|>",
                transform=_CALL,
            )
        ],
        ["<|call|>", "<|channel|>commentary to=", "<|constrain|>"],
    ),
    "llama3": CallFormat(
        [
            _json(
                _LLAMA_CALL,
                _LLAMA_CALL,
                r'\}(?=[\s;,]*(?:\{\s*"(?:name|type)"|<\||\Z))',
                transform=_CALL,
            ),
            Syntax(_PYTHON_LIST, {"open_pattern": _PYTHON_LIST, "content": "python-call-list"}),
        ],
        ["<|python_tag|>", '"parameters":', "<function="],
    ),
    "nemotron": CallFormat([_json("<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>")], ["</TOOLCALL>"]),
    "mistral": CallFormat(
        [Syntax(r"\[TOOL_CALLS\]", {"open": "[TOOL_CALLS]", "content": "json"})], []
    ),
    "granite": CallFormat(
        [Syntax(_GRANITE_START, {"open_pattern": _GRANITE_START, "content": "json"})],
        [],
        _write_granite,
    ),
}

# Strings that reveal the format in a chat template that only describes calls to the model. The
# first match wins.
FORMAT_HINTS = {
    "<function=": "qwen3_coder",
    "<|tool_call|>": "granite",
    "<arg_key>": "glm45",
    "</tool_call>": "hermes",
    "<TOOLCALL>": "nemotron",
    _DEEPSEEK_START: "deepseek_v3",
    "<|python_tag|>": "llama3",
}
