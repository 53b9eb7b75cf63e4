"""Render chats with a Jinja chat template, and find out how that template behaves.

Publishers' templates disagree on how a message must look and on how a turn ends. None of that is
listed by family here. It is found by rendering sample chats, so a new release of a template, or a
user's own, is treated like any other.

A mark is a random string that is put into a message and then looked for in the rendered text. A
stand-in is a placeholder assistant turn whose last text is a mark.
"""

import json
import random
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from nemo_rl_moe.chat import typescript
from nemo_rl_moe.config.reasoning import KNOWN_TAGS, Tags
from nemo_rl_moe.errors import InputError, first_line
from nemo_rl_moe.types import Message

REASONING = "reasoning_content"
_DATE = re.compile(r"""strftime_now\((['"])([^'"\\]*)\1\)""")
_WRAPPED_RESULT = re.compile(r"(?s)\s*<tool_response>\n?(.*?)\n?</tool_response>\s*")
# The role to use instead, for a template that does not know the message's own.
_USUAL_ROLES = {"developer": "system", "tool_response": "tool"}
_EMPTY_PATTERN = "(?!)"


def new_mark() -> str:
    """Make a random string to look for in a rendered chat, which no data or model can guess.

    It consists of digits, which no template escapes or changes in case. Only its first digit is a
    9, so that two occurrences of a mark cannot overlap.
    """
    return "9" + "".join(random.SystemRandom().choices("012345678", k=24))


MARK, NEXT = new_mark(), new_mark()  # NEXT is for a sample chat that needs a second mark
USER: Message = {"role": "user", "content": "A question."}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look a key up.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "The key."}},
            "required": ["key"],
        },
    },
}


def tool_call(name: str, arguments: Mapping[str, Any] | str, call_id: str) -> dict[str, Any]:
    """Build a tool call in the form that Transformers documents. OpenAI's arguments are a text."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_arguments(call: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in call["function"].items() if key != "arguments"}
    kept = {key: call[key] for key in ("id", "type") if key in call}
    return kept | {"function": function | {"arguments": arguments}}


def numbered_id(number: int) -> str:
    """Make an id for a call that has none. Mistral's templates demand nine letters and digits."""
    return f"call{number:05d}"


def new_call_id(name: str, number: int, form: str | None) -> str:
    """Make the id of a chat's call number `number`. `form` is its format's `call_id`."""
    return form.format(name=name, number=number) if form else numbered_id(number)


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _EMPTY_PATTERN)


@dataclass(frozen=True)
class Chat:
    """Everything that a chat template is given for one conversation."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()  # their JSON schemas
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # override the recipe's
    place: str = ""  # the row's file and line, for error messages
    has_prefill: bool = True  # whether the model continues a last message that is the assistant's

    def of(self, *messages: Message) -> "Chat":
        """Return a chat of `messages`, with the same tools and template variables."""
        return replace(self, messages=messages)


class JsonText(str):
    """A tool result that was an object in the data, serialised as JSON."""

    __slots__ = ()


class TemplateError(InputError):
    """A template raised an error, or would garble a chat. The caller adds the row to the text."""


class TurnEndTokens(NamedTuple):
    """The tokens with which a template ends an assistant's turn."""

    of_turns: frozenset[str]  # the model writes one of these to stop
    next_headers: frozenset[str]  # stop tokens that also open the next message, as GLM's do
    of_history: frozenset[str]  # these replace the stop token once a turn is no longer the last
    only_after_calls: frozenset[str]  # stop tokens that end only a turn with tool calls


class Template:
    """A chat template. It adapts each message to the form that the template needs, and renders."""

    def __init__(
        self,
        hf: Any,
        source: str | None,
        source_for_tools: str | None,
        variables: Mapping[str, Any],
        end_tokens: Collection[str],
        write_calls: Callable[[Sequence[Mapping[str, Any]]], str] | None = None,
    ) -> None:
        """Wrap the Jinja `source`. With None, a chat renders as its messages' texts, joined.

        `end_tokens` are the EOS tokens that the model's files name. `write_calls` gives the text of
        a turn's tool calls, for a template that leaves them out, as Granite 3's does.
        """
        self.hf, self.variables, self._write_calls = hf, variables, write_calls
        self.source = source and _with_todays_date(source)
        self.source_for_tools = source_for_tools and _with_todays_date(source_for_tools)
        self.end_tokens = frozenset(end_tokens)
        added = hf.backend_tokenizer.get_added_tokens_decoder().values()
        self.added_token = any_of([token.content for token in added if token.content.strip()])
        self.special_tokens = {token.content for token in added if token.special} | self.end_tokens
        self._special_token = any_of(self.special_tokens)

    def prompt(self, chat: Chat) -> str:
        """Render a generation prompt. A final assistant message is continued as a prefill."""
        is_begun = chat.has_prefill and chat.messages[-1]["role"] == "assistant"
        return self.render(
            chat, add_generation_prompt=not is_begun, continue_final_message=is_begun
        )

    def render(self, chat: Chat, **how: bool) -> str:
        """Render a chat as text. `how` goes to Transformers' `apply_chat_template`."""
        return self.apply(chat, tokenize=False, **how)

    def apply(self, chat: Chat, **how: bool) -> Any:
        """Call `apply_chat_template` with the messages and tools in this template's form."""
        messages = list(map(self._adapted, chat.messages))
        tools = [tool if "function" in tool else self._adapted_tool(tool) for tool in chat.tools]
        return self._apply(replace(chat, messages=messages, tools=tools), **how)

    def _apply(self, chat: Chat, **how: bool) -> Any:
        if self.source is None:
            return "".join(message["content"] for message in chat.messages)
        variables = {**self.variables, **chat.template_kwargs}
        if chat.tools and typescript.VARIABLE in (self.source_for_tools or ""):
            variables.setdefault(typescript.VARIABLE, typescript.declarations(chat.tools))
        try:
            return self.hf.apply_chat_template(
                list(chat.messages),
                chat_template=self.source_for_tools if chat.tools else self.source,
                **({"tools": list(chat.tools)} if chat.tools else {}),
                **variables,
                **how,
            )
        except Exception as error:  # a template can raise anything
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            reason = f"{first_line(error):.300}".rstrip(".!")
            raise TemplateError(f"the chat template fails{line}: {reason}") from None

    def require_valid_jinja(self) -> None:
        """Raise if the template has a syntax error. Other errors may be the sample chat's fault."""
        for tools in ([], [SAMPLE_TOOL]):
            try:
                self.render(Chat([USER], tools))
            except TemplateError as error:
                if isinstance(error.__context__, jinja2.TemplateSyntaxError):
                    raise

    def _adapted(self, message: Message) -> Message:
        adapted, source = dict(message), self.source_for_tools or ""
        if (usual := _USUAL_ROLES.get(message["role"])) and not self.names(message["role"]):
            adapted["role"] = usual if self.names(usual) else message["role"]
        if adapted["role"] == "tool":
            if self.names("tool_responses") and "tool_call_id" not in source:
                raise TemplateError(
                    "the chat template fails to read `tool` messages as results. Gemma 4's first "
                    "release does so, and its later revisions read them"
                )
            adapted["content"] = self._result(message["content"])
        if REASONING in message:  # GPT-OSS's template has another name for it
            adapted["thinking"] = message[REASONING]
        if message.get("function_calls") and "function_calls" not in source:
            raise TemplateError("the chat template does not read function_calls; use tool_calls")
        if "tool_calls" not in message:
            return adapted
        if self.prints_whole_calls:
            return adapted | {"tool_calls": list(map(_as_the_data_has_it, message["tool_calls"]))}
        if not all(isinstance(call["function"].get("name"), str) for call in message["tool_calls"]):
            raise TemplateError("a tool call has no name")
        if self._write_calls and not self._writes_calls_itself:
            adapted["content"] += self._write_calls(adapted.pop("tool_calls"))
            return adapted
        return (self._call_form or _with_flat_calls)(adapted)

    def names(self, word: str) -> bool:
        """Whether `word` is a string literal in the template, a sign that it knows such a role."""
        return any(f"{quote}{word}{quote}" in (self.source_for_tools or "") for quote in "'\"")

    def _result(self, content: str) -> Any:
        """Adapt a tool result so that the template neither quotes its JSON nor wraps it twice."""
        if isinstance(content, JsonText) and self._quotes_results:
            return json.loads(content)
        wrapped = _WRAPPED_RESULT.fullmatch(content)
        return (
            wrapped[1]
            if wrapped and "<tool_response>" in (self.source_for_tools or "")
            else content
        )

    @cached_property
    def _quotes_results(self) -> bool:
        return f'"{NEXT}"' in self._try_render(USER, stand_in(1), _sample_result(NEXT), tools=True)

    def _adapted_tool(self, bare: Mapping[str, Any]) -> Mapping[str, Any]:
        """Put a bare function schema in OpenAI's wrapper, unless the template takes it bare."""
        return bare if self._takes_bare_schemas else {"type": "function", "function": bare}

    @cached_property
    def _takes_bare_schemas(self) -> bool:
        try:
            return "look_up" in self._apply(Chat([USER], [SAMPLE_TOOL["function"]]), tokenize=False)  # type: ignore[list-item]
        except TemplateError:
            return False

    def _try_render(self, *messages: Message, tools: bool = False, **how: bool) -> str:
        """Render a sample chat, or return "" if the template raises."""
        try:
            return self.render(Chat(messages, [SAMPLE_TOOL] * tools), **how)
        except TemplateError:  # a template for tools may fail without any
            return "" if tools else self._try_render(*messages, tools=True, **how)

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template tells the model of the tools that it is given."""
        return "look_up" in self._try_render(USER, tools=True, add_generation_prompt=True)

    @cached_property
    def _call_form(self) -> Callable[[Message], Message] | None:
        """The conversion under which the template renders a turn's tool calls, if any works."""
        forms: list[Callable[[Message], Message]] = [_with_flat_calls, _with_json_arguments]
        for form in forms:
            text = self._sample(form(stand_in(1)))
            if MARK in text and "{'key':" not in text:  # that would be Python's repr, not JSON
                return form
        return None

    @cached_property
    def prints_whole_calls(self) -> bool:
        """Whether the template prints every key of a tool call, as JSON.

        If it does, we must not add a key such as an id, which would appear in the text.
        """
        (call,) = stand_in(1)["tool_calls"]
        return NEXT in self._sample(stand_in(1) | {"tool_calls": [{"other": NEXT, **call}]})

    def _sample(self, *turns: Message) -> str:
        """Render already adapted turns in a chat with tools, or return "" on an error."""
        try:
            return self._apply(Chat([USER, *turns], [SAMPLE_TOOL]), tokenize=False)
        except TemplateError:
            return ""

    @cached_property
    def _writes_calls_itself(self) -> bool:
        """Whether the template renders tool calls correctly, so that we need not write them.

        DeepSeek-V3's template omits the closing tokens of a turn that has only one call. R1's omits
        the token that opens the calls in a chat's second turn of calls. For such a template, if the
        format is a known one, we write the calls into the turn's content ourselves.
        """
        if not (self._call_form and self._write_calls):
            return bool(self._call_form)
        first, second = (self._call_form(stand_in(1, mark)) for mark in (MARK, NEXT))
        closing = self._sample(first).partition(MARK)[2]
        later = (
            self._sample(first, _sample_result("a"), second).partition(MARK)[2].partition(NEXT)[0]
        )
        markup = self.added_token.findall(self._write_calls(first["tool_calls"]))[:1]
        is_closed = any(token in closing for token in self._plain_closing)
        return (is_closed or not self._plain_closing) and all(token in later for token in markup)

    @cached_property
    def _plain_closing(self) -> list[str]:
        """The special tokens after the text of a last turn without calls."""
        return self._special_token.findall(self.ending())

    @property
    def writes_calls(self) -> bool:
        return bool(self._call_form or self._write_calls)

    @property
    def defines_calls(self) -> bool:
        """Whether the template has a format for calls of its own, which the model will follow."""
        return self.writes_calls and "tool_calls" in (self.source_for_tools or "")

    @cached_property
    def writes_parallel_calls(self) -> bool:
        return MARK in self._try_render(USER, stand_in(2), tools=True)

    @cached_property
    def counts_turns(self) -> bool:
        """Whether the text after a turn depends on how many like it came before.

        It does where a template numbers its rounds, or its tool calls as some of Kimi's do.
        """

        def after_the_last(turns: int, calls: int) -> str:
            reply = _sample_result("a") if calls else USER
            messages = [USER, *[stand_in(calls, "a"), reply] * turns, stand_in(calls), reply]
            text = self._try_render(*messages, tools=bool(calls), add_generation_prompt=True)
            return text.partition(MARK)[2]

        return any(len({after_the_last(n, calls) for n in (1, 2, 40)}) > 1 for calls in (0, 1))

    @cached_property
    def reasoning_tags(self) -> Tags | None:
        """The tags around reasoning that the template knows."""
        source = self.source or ""
        return next((tags for tags in KNOWN_TAGS if tags.closing in source), None)

    @cached_property
    def last_turn_opens_reasoning(self) -> bool:
        """Whether the template renders a final assistant message as unfinished reasoning.

        Nemotron Nano 2's template does that. To get a finished turn from it, we must render the
        turn with another message after it.
        """
        header = self._try_render(USER, stand_in()).partition(MARK)[0].rstrip()
        return bool(self.reasoning_tags and header.endswith(self.reasoning_tags.opening))

    def ending(self, calls: int = 0) -> str:
        """Return what the template writes after the mark of a final `stand_in(calls)`."""
        return self._call_ending if calls else self._plain_ending

    @cached_property
    def _plain_ending(self) -> str:
        return self._try_render(USER, stand_in()).partition(MARK)[2]

    @cached_property
    def _call_ending(self) -> str:
        return self._try_render(USER, stand_in(1), tools=True).partition(MARK)[2]

    @cached_property
    def closers(self) -> TurnEndTokens:
        """The tokens that end an assistant's turn, found from what follows a stand-in's mark."""

        def leading_token(text: str) -> set[str]:
            found = self._special_token.match(text.lstrip())
            return {found[0]} if found else set()

        history = self._try_render(USER, stand_in(), {"role": "user", "content": NEXT})
        after_the_turn, _, after_the_user = history.partition(MARK)[2].partition(NEXT)
        if self.ending().strip():
            plain, headers = set(self._plain_closing[:1]), set()
            last = self._special_token.findall(self.ending(1))[-1:]
            of_calls = {token for token in last if self.ending(1).rstrip().endswith(token)}
            of_history = leading_token(after_the_turn) & leading_token(after_the_user)
        else:
            answered = self._try_render(
                USER, stand_in(1), _sample_result(NEXT), tools=True
            ).partition(MARK)[2]
            plain = leading_token(after_the_turn)
            of_calls = leading_token(answered.removeprefix(self.ending(1)))
            headers, of_history = plain | of_calls, set()
        sets = (plain | of_calls, headers, of_history, of_calls - plain - set(self._plain_closing))
        return TurnEndTokens(*map(frozenset, sets))

    @cached_property
    def result_headers(self) -> frozenset[str]:
        """The stop tokens that end a turn of calls and also open each result, as Gemma 4's does."""
        results = _sample_result(NEXT), _sample_result("a") | {"tool_call_id": numbered_id(1)}
        between = self._try_render(USER, stand_in(2), *results, tools=True).partition(NEXT)[2]
        return frozenset(token for token in self.closers.only_after_calls if token in between)

    def closing_header(self, after_calls: bool) -> str:
        """Return the next message's header if the model ends a turn with it, or else ""."""
        headers, of_calls = self.closers.next_headers, self.closers.only_after_calls
        return min((headers & of_calls if after_calls else None) or headers - of_calls, default="")

    @cached_property
    def stops(self) -> frozenset[str]:
        """Every token that ends a turn: those that the model's files name, and the template's."""
        return self.end_tokens | self.closers.of_turns

    @cached_property
    def final_tokens(self) -> frozenset[str]:
        """The tokens after which a chat needs no EOS.

        These are the model's EOS tokens. If the format ends a turn of tool calls with a separate
        token, as GLM's does, every token that ends a turn counts too.
        """
        return self.stops if self.closers.only_after_calls else self.end_tokens

    @cached_property
    def stop_token(self) -> re.Pattern[str]:
        return any_of(self.stops)

    @cached_property
    def role_tokens(self) -> frozenset[str]:
        """The special tokens, and the added ones that say whose turn it is, as DeepSeek's do."""
        text = self._try_render(USER, stand_in(), USER, add_generation_prompt=True)
        reasoning = {tag for tags in KNOWN_TAGS for tag in tags}
        return frozenset(set(self.added_token.findall(text)) - reasoning | self.special_tokens)

    def after_the_turn(self, text: str, calls: int, closed_by: str | None) -> str:
        """Return the part of `text` that follows a turn which the model has already written.

        `text` is what the template writes after the mark of `stand_in(calls)`. `closed_by` is the
        token that ended the turn, and the turn is not closed a second time.
        """
        ending = self.stop_token.split(self.ending(calls), maxsplit=1)[0]
        with_any_id = re.escape(ending).replace(
            numbered_id(0), ".*?"
        )  # Mistral's calls end with their id
        if calls or closed_by:
            written = re.match(with_any_id, text)
            text = text[written.end() :] if written else _without_overlap(ending, text)
        closer = any_of(self.stops | self.closers.of_history).match(text.lstrip())
        if not (closed_by and closer):
            return text
        if closer[0] != closed_by and closer[0] in self.closers.next_headers | self.result_headers:
            return text
        return text.lstrip().removeprefix(closer[0])


def stand_in(calls: int = 0, mark: str = MARK) -> Message:
    """Build a placeholder assistant turn with `calls` tool calls, whose last text is `mark`."""
    if not calls:
        return {"role": "assistant", "content": mark}
    sample = [tool_call("look_up", {"key": "a"}, numbered_id(n)) for n in range(calls)]
    return stand_in_for(sample, mark)


def stand_in_for(calls: Sequence[Mapping[str, Any]], mark: str = MARK) -> Message:
    """Build a placeholder turn with the calls' names and ids, which their results refer to."""
    if not calls:
        return stand_in(0, mark)
    values = ["a"] * (len(calls) - 1) + [mark]
    short = [
        with_arguments(call, {"key": value}) for call, value in zip(calls, values, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": short}


def _sample_result(content: str) -> Message:
    """Build the tool message that answers `stand_in(1)`."""
    return {"role": "tool", "content": content, "tool_call_id": numbered_id(0)}


def _as_the_data_has_it(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return call["function"] if "name" in call and "arguments" in call else call


def _with_flat_calls(message: Message) -> Message:
    """Put each call's name and arguments both in and beside `function`, as templates differ."""
    calls = [{"type": "function", **call, **call["function"]} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _with_json_arguments(message: Message) -> Message:
    """Serialise each call's arguments as a JSON string, as DeepSeek's templates need."""

    def as_json(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": as_json(call["function"])} for call in message["tool_calls"]]
    return _with_flat_calls({**message, "tool_calls": calls})


def _with_todays_date(source: str) -> str:
    """Freeze the date that a template writes, so that two renderings of a chat can be compared."""
    return _DATE.sub(lambda found: json.dumps(datetime.now().strftime(found[2])), source)


def _without_overlap(written: str, text: str) -> str:
    """Remove the longest prefix of `text` that is also a suffix of `written`."""
    ends = (written[start:] for start in range(len(written) + 1))
    return text.removeprefix(next(end for end in ends if text.startswith(end)))
