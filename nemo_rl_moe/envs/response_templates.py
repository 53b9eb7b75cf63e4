"""Response templates, in Transformers' format, for tokenizers that have none of their own."""

from typing import Any

# Only an open <think> at the prompt's end is a part of the answer.
_START = r"(?=<think>\s*\Z)|\Z(?<!<think>\s*)"
_NAME_AND_CONTENT = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _template(**tool_calls: Any) -> dict[str, Any]:
    return {
        "start_anchor_pattern": _START,
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": tool_calls,
            "content": {},
        },
    }


def _tagged(pattern: str) -> dict[str, Any]:
    """Arguments as tags, each of which `pattern` splits into a key and a value."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


TEMPLATES = {
    "deepseek_v3": _template(
        open_pattern=r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json",  # noqa: RUF001
        close_pattern=r"```\s*<｜tool▁call▁end｜>",  # noqa: RUF001
        content="json",
        repeats=True,
        transform=_NAME_AND_CONTENT,
    ),
    "granite": _template(open=["<|tool_call|>", "<tool_call>"], content="json"),
    "hermes": _template(open="<tool_call>", close="</tool_call>", content="json", repeats=True),
    "llama3": _template(
        open_pattern=r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type": "function",\s*)?'
        r'"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        close_pattern=r"\}\s*\Z",
        content="json",
        transform=_NAME_AND_CONTENT,
    ),
    "qwen3_coder": _template(
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        close="</tool_call>",
        **_tagged(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
        repeats=True,
        transform=_NAME_AND_CONTENT,
    ),
}
# A text by which a chat template shows each format. The first that it has decides.
SIGNS = {
    "<function=": "qwen3_coder",
    "<|tool_call|>": "granite",
    "</tool_call>": "hermes",
    "tool▁call▁begin": "deepseek_v3",
    "<|python_tag|>": "llama3",
}
