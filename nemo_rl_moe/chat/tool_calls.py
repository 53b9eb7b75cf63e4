"""Find the tool calls in a turn.

Transformers' `parse_response` reads each call. It is given one call at a time, so that a malformed
call spoils no other, and so that a closing tag inside a string does not end the call.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import regex

from nemo_rl_moe.chat.call_formats import FORMATS, CallFormat, Syntax
from nemo_rl_moe.config.reasoning import KNOWN_TAGS, Tags
from nemo_rl_moe.errors import first_line

_MAX_ENDS = 16  # the most closing tags that are tried as the end of one call
_MAX_MALFORMED = 16  # parsing of a turn stops after this many malformed calls
_OBJECT_WITH_A_NAME = regex.compile(r'\{\s*"name"')


class ToolCall(NamedTuple):
    """A tool call parsed from a turn. A malformed one has a `fault`."""

    name: str
    arguments: Mapping[str, Any]
    fault: str = ""  # why it is malformed
    id: str = ""  # empty unless the model wrote one

    def as_recorded(self) -> dict[str, Any]:
        """The call as transcripts have it, and as rewards see it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def malformed(why: str) -> ToolCall:
    return ToolCall("", {}, f"the tool call is malformed: {why.rstrip('.'):.300}")


class _Reader:
    """Parses tool calls in one syntax."""

    def __init__(self, syntax: Syntax, is_built_in: bool) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        def loaded(field: Mapping[str, Any]) -> Any:
            fields = {"tool_calls": field}
            return load_response_template({"start_anchor_pattern": r"\Z", "fields": fields})

        field, self.is_built_in = dict(syntax.field), is_built_in
        compiled = loaded(field).fields["tool_calls"]
        self.open, self.close = compiled.open_re, compiled.close_re
        self.start = regex.compile(syntax.start or self.open.pattern, regex.DOTALL)
        self.tag = field.get("content_args", {}).get("tag_pattern")
        self.is_json = field.get("content") == "json"
        if self.close:  # only a closing tag at the very end closes the call that is being tried
            field.pop("close", None)
            field["close_pattern"] = rf"(?:{self.close.pattern})\Z"
        self.template = loaded(field)

    def read(
        self, text: str, start: int, limit: int, tools: Sequence[Any]
    ) -> tuple[list[ToolCall], int]:
        """Parse the calls at `start`, and return them and their end. Unclosed, that is `limit`."""
        closings = islice(self.close.finditer(text, start + 1), _MAX_ENDS) if self.close else ()
        ends, why = [found.end() for found in closings], []
        if self.tag:  # values are unquoted, so a call must be closed before the next one starts
            last = next((end for end in ends if self.start.match(text[end:].lstrip())), len(text))
            ends = [end for end in ends if end <= last]
        for end in ends if self.tag else [*ends, limit]:
            try:
                return self._parsed(text[start:end], tools), end
            except Exception as error:  # a model can write anything
                why.append(first_line(error))
        if self.is_json and (listed := list(self._listed(text[start:limit], tools))):
            return listed, limit
        return [malformed(why[0] if why else "it is not closed")], start

    def _parsed(self, call: str, tools: Sequence[Any]) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        if not (opening := self.open.search(call)) or (self.is_built_in and opening.start()):
            raise ValueError("it does not begin with a tool's name in the right form")
        if self.tag:
            body = self.template.fields["tool_calls"].close_re.sub("", call[opening.end() :])
            rest = regex.sub(r"</[\w:]+>", "", regex.sub(self.tag, "", body, flags=regex.DOTALL))
            if rest.strip() and (self.is_built_in or "<" in rest):
                raise ValueError(f"{rest.strip()!r:.60} is not an argument in the right form")
        found = parse_response(call, self.template, prefix="", tools=list(tools)).get("tool_calls")
        return [_call(each) for each in _flattened(found)] or [malformed("it has no name")]

    def _listed(self, text: str, tools: Sequence[Any]) -> Iterator[ToolCall]:
        """Parse the calls of a JSON list one by one, when the list is not valid as a whole."""
        opening = self.open.match(text)
        if not (opening and text[opening.end() :].lstrip().startswith("[")):
            return
        position = opening.end()
        while found := _OBJECT_WITH_A_NAME.search(text, position):
            try:
                _, position = json.JSONDecoder().raw_decode(text, found.start())
                yield from self._parsed(opening[0] + text[found.start() : position], tools)
            except (ValueError, RecursionError) as error:
                position = max(position, found.end())
                yield malformed(first_line(error))


class ToolCallParser:
    """Finds and parses the tool calls of one format, outside the turn's reasoning."""

    def __init__(
        self,
        call_format: CallFormat,
        is_built_in: bool = True,
        reasoning: Sequence[Tags] = KNOWN_TAGS,
    ) -> None:
        self.format, self.reasoning = call_format, reasoning
        self.readers = [_Reader(syntax, is_built_in) for syntax in call_format.syntaxes]

    @classmethod
    def of_response_template(cls, spec: Mapping[str, Any], chat_template: str) -> "ToolCallParser":
        """Build a parser from a Transformers response template. Raises ValueError if invalid."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        fields = load_response_template(spec).fields
        if "tool_calls" not in fields or fields["tool_calls"].open_re is None:
            raise ValueError("it has no tool_calls field with an `open` or an `open_pattern`")
        # A call that begins as the chat template's do is a call, even if `open` does not match it.
        starts = [fields["tool_calls"].open_re.pattern]
        starts += [
            regex.escape(found[0])
            for each in FORMATS.values()
            for syntax in each.syntaxes
            if (found := regex.search(syntax.start, chat_template)) and found[0].startswith("<")
        ]
        start = "|".join(f"(?:{pattern})" for pattern in starts)
        own_tags = [
            Tags(field.open_literals[0], field.close_literals[0])
            for name, field in fields.items()
            if name.startswith(("reasoning", "thinking"))
            and field.open_literals
            and field.close_literals
        ]
        call_format = CallFormat([Syntax(start, spec["fields"]["tool_calls"])], markup=[])
        return cls(call_format, is_built_in=False, reasoning=[*KNOWN_TAGS, *own_tags])

    def parse(
        self, text: str, before: str, tools: Sequence[Any], closer: str | None = ""
    ) -> list[ToolCall]:
        """Parse the tool calls in a turn's `text`, which is given without its stop token.

        `before` is the text that the turn follows, which may have opened its reasoning. `closer` is
        the token with which the chat template ends such a turn, as a response template may need it.
        It is None for a truncated turn.
        """
        text = self._after_the_reasoning(text, before, is_cut=closer is None)
        calls: list[ToolCall] = []
        position = 0
        while sum(bool(call.fault) for call in calls) < _MAX_MALFORMED:
            if not (found := self._next_start(text, position)):
                break
            reader, start = found
            following = self._next_start(text, max(start.end(), start.start() + 1))
            limit = following[1].start() if following and reader.close else len(text)
            read, end = reader.read(text + (closer or ""), start.start(), limit, tools)
            calls += read
            position = max(end, start.end(), start.start() + 1)
        if not calls and (markup := next((m for m in self.format.markup if m in text), None)):
            return [malformed(f"it has {markup} but no call in the right form")]
        return calls

    def text_before_calls(self, text: str) -> str:
        first = self._next_start(text, 0)
        starts = [text.index(markup) for markup in self.format.markup if markup in text]
        return text[: min([*starts, first[1].start() if first else len(text)])]

    def _next_start(self, text: str, position: int) -> tuple[_Reader, Any] | None:
        if position > len(text):
            return None
        found = [(reader, reader.start.search(text, position)) for reader in self.readers]
        return min(((r, at) for r, at in found if at), key=lambda f: f[1].start(), default=None)

    def _after_the_reasoning(self, text: str, before: str, is_cut: bool) -> str:
        """Drop the turn's reasoning, so that a call which the model only considers is not run.

        A turn that was not truncated has ended its reasoning, with or without the closing tag.
        """
        for tags in self.reasoning:
            first_call = self._next_start(text, 0)
            head = text[: first_call[1].start()] if first_call else text
            if before.rstrip().endswith(tags.opening) or tags.opening in head:
                _, is_closed, answer = text.partition(tags.closing)
                if is_closed or is_cut:
                    return self._after_the_reasoning(answer, "", is_cut) if answer else ""
        return text


def _flattened(found: Any) -> list[Any]:
    if isinstance(found, list):
        return [each for item in found for each in _flattened(item)]
    return [] if found is None else [found]


def _call(parsed: Any) -> ToolCall:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return malformed("it has no name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):  # OpenAI's form, which a model may have been trained on
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return malformed(f"its arguments are not an object, but {arguments!r:.80}")
    if not isinstance(arguments, dict):
        return malformed(f"its arguments are not an object, but {json.dumps(arguments):.80}")
    call_id = parsed.get("id")
    return ToolCall(function["name"], arguments, id=call_id if isinstance(call_id, str) else "")
