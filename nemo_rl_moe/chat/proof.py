"""Test a chat format on sample episodes before a run starts.

The template renders a sample tool call, the parser reads it back, and the result is added as in a
real episode. The text must then equal the template's rendering of the whole conversation.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nemo_rl_moe.chat.episodes import Dialogue, ObservationEncoder
from nemo_rl_moe.chat.supervised import Piece, Turn, render_turn
from nemo_rl_moe.chat.template import (
    USER,
    Chat,
    Template,
    TemplateError,
    any_of,
    new_call_id,
    numbered_id,
    stand_in,
    tool_call,
)
from nemo_rl_moe.chat.tool_calls import ToolCall, ToolCallParser
from nemo_rl_moe.types import Message, Tokens
from nemo_rl_moe.usercode.environments import EnvironmentInterface

_ARGUMENTS = {
    "text": ("string", 'Two "lines",\nwith {braces} and \N{GREEK SMALL LETTER PI}'),
    "code": ("string", "75001"),
    "count": ("integer", 3),
    "exact": ("boolean", True),
    "limits": ("array", [0.5, 2]),
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look a text up.",
        "parameters": {
            "type": "object",
            "properties": {
                name: {"type": kind, "description": f"The {name}."}
                for name, (kind, _) in _ARGUMENTS.items()
            },
            "required": ["count"],
        },
    },
}
_WITH_TOOLS = Chat([USER], [_TOOL], place="a sample chat")
_CALLS = [
    ToolCall("look_up", {name: value for name, (_, value) in _ARGUMENTS.items()}),
    ToolCall("look_up", {"count": 4}),
]


def _message_with_calls(
    template: Template, calls: Sequence[ToolCall], id_form: str | None = None
) -> Message:
    """Build the assistant message that makes `calls`, or plain text if the template has none."""
    if not template.writes_calls:
        return {"role": "assistant", "content": f"(a call of {calls[0].name})"}
    written = [
        tool_call(call.name, call.arguments, call.id or new_call_id(call.name, number, id_form))
        for number, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


def _sample_calls(template: Template) -> list[Sequence[ToolCall]]:
    return [_CALLS[:1], _CALLS] if template.writes_parallel_calls else [_CALLS[:1]]


def require_calls_render(template: Template) -> None:
    """Raise the template's error if it fails on tools, or on tool calls that it should support."""
    template.prompt(_WITH_TOOLS)
    if not template.writes_calls and "tool_calls" in (template.source_for_tools or ""):
        template.render(_WITH_TOOLS.of(USER, stand_in(calls=1)))


def why_calls_are_misread(template: Template, parser: ToolCallParser) -> str:
    """Describe how `parser` misreads the template's tool calls, or return "" if it does not."""
    for calls in _sample_calls(template) if template.defines_calls else ():
        turn = _turn(
            template, _WITH_TOOLS, _message_with_calls(template, calls, parser.format.call_id)
        )
        found = _read(template, parser, turn)
        if [call[:3] for call in found] != [call[:3] for call in calls]:
            fault = next((call.fault for call in found if call.fault), "")
            outcome = fault or ("its arguments are misread" if found else "no call is found")
            return f"the chat template writes a call as {turn.text!r:.100}..., and {outcome}"
    return ""


def _read(template: Template, parser: ToolCallParser, turn: Turn) -> list[ToolCall]:
    closer = template.stop_token.search(turn.text)
    text = turn.text[: closer.start()] if closer else turn.text
    return parser.parse(text, turn.lead, _WITH_TOOLS.tools, closer[0] if closer else "")


def tool_episode(template: Template, encoder: ObservationEncoder, parser: ToolCallParser) -> None:
    for calls in _sample_calls(template):
        message = _message_with_calls(template, calls, parser.format.call_id)
        if template.defines_calls:  # with the ids that the model would write
            calls = _read(template, parser, _turn(template, _WITH_TOOLS, message))
            message = _message_with_calls(template, calls, parser.format.call_id)
        ids = [call["id"] for call in message.get("tool_calls", ())] or [numbered_id(0)]
        results = [
            {"role": "tool", "name": "look_up", "content": f"Result {n}.", "tool_call_id": id}
            for n, id in enumerate(ids)
        ]
        _compare(Dialogue(template, encoder, parser, _WITH_TOOLS, ""), message, calls, results)


def environment_episode(template: Template, encoder: ObservationEncoder) -> None:
    dialogue = Dialogue(template, encoder, None, Chat([USER], place="a sample chat"), "")
    answer = {"role": "assistant", "content": "An action."}
    _compare(dialogue, answer, [], [{"role": "user", "content": "An observation."}])


def _turn(template: Template, prompt: Chat, message: Message) -> Turn:
    return render_turn(template, prompt, message, after_mark=False)


def _as_sampled(dialogue: Dialogue, message: Message) -> tuple[str, Tokens]:
    """The text and the tokens that a model would sample for `message`, up to its stop token."""
    template = dialogue.template
    before = list(dialogue.chat.messages)
    if before[-1]["role"] == "assistant":  # a prefill, which the turn continues
        before.pop()
    text = _turn(template, dialogue.chat.of(*before), message).text
    if closer := template.stop_token.search(text):
        text = text[: closer.end()]
    else:
        text += template.closing_header("tool_calls" in message)
    return text, dialogue.encoder.encode(text)[1]


def example_episode(dialogue: Dialogue, environment: EnvironmentInterface | None) -> list[Piece]:
    """Assemble an example episode from a real prompt and placeholder turns. No tool is run."""
    template, tools, opening = dialogue.template, dialogue.chat.tools, dialogue.before
    if environment:
        dialogue.open("(the first observation)", environment.separator)
        opening = template.prompt(dialogue.chat)
    turns: list[tuple[Message, list[ToolCall], Message | None]] = []
    if tools and dialogue.parser:
        function = tools[0]["function"]
        arguments = dict.fromkeys(function["parameters"].get("required", ()), "...")
        calls = [ToolCall(function["name"], arguments)]
        message = _message_with_calls(template, calls, dialogue.parser.format.call_id)
        turns.append((message, calls, {"role": "tool", "content": "(the tool's result)"}))
    if environment and environment.takes_steps:
        observation = {"role": "user", "content": "(the next observation)"}
        turns.append(({"role": "assistant", "content": "(an action)"}, [], observation))
    turns.append(({"role": "assistant", "content": "(the answer)"}, [], None))

    pieces = [Piece(opening, has_loss=False)]
    for message, calls, following in turns:
        text, tokens = _as_sampled(dialogue, message)
        if (tags := template.reasoning_tags) and dialogue.before.rstrip().endswith(tags.opening):
            text = f"(reasoning){tags.closing}{text.rpartition(tags.closing)[2]}"
        pieces.append(Piece(text, has_loss=True))
        if following:
            dialogue.observe(tokens, calls, [following])
            pieces.append(Piece(dialogue.before, has_loss=False))
    return pieces


def _compare(
    dialogue: Dialogue,
    message: Message,
    calls: Sequence[ToolCall],
    observations: Sequence[Mapping[str, Any]],
) -> None:
    template, prompt = dialogue.template, dialogue.chat
    whole = template.prompt(prompt.of(*prompt.messages, message, *map(dict, observations)))
    if not all(each["content"] in whole for each in observations):
        role = observations[0]["role"]
        raise TemplateError(
            f"the chat template leaves out a `{role}` message after the assistant's"
        )
    text, tokens = _as_sampled(dialogue, message)
    dialogue.observe(tokens, calls, list(map(dict, observations)))
    played = text + dialogue.before
    if not _normalised(template, whole).endswith(_normalised(template, played)):
        raise TemplateError(
            f"the chat template ends a conversation with {whole[-len(played) :]!r:.300}, and its "
            f"turns one by one give {played!r:.300}"
        )


def _normalised(template: Template, text: str) -> str:
    """Strip whitespace, stop tokens and reasoning tags, which a template may change in history."""
    changeable = {*template.stops, *template.closers.of_history, *(template.reasoning_tags or ())}
    changeable -= template.closers.next_headers
    return re.sub(r"\s", "", any_of(changeable).sub("", text))
