"""Split a sampled turn into what OpenAI's API keeps apart: reasoning, text and tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_rl_moe.chat.episodes import Dialogue
from nemo_rl_moe.chat.template import any_of
from nemo_rl_moe.chat.tool_calls import ToolCall, malformed
from nemo_rl_moe.config.limits import TOO_DEEP, is_too_deep
from nemo_rl_moe.config.reasoning import KNOWN_TAGS
from nemo_rl_moe.types import Tokens


class TurnParts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]  # with the malformed ones


def read_turn(dialogue: Dialogue, turn: Tokens, stop_strings: Sequence[str] = ()) -> TurnParts:
    """Read the turn that follows `dialogue`. Its text ends before the first of `stop_strings`.

    If no call is well formed, the content keeps what the model wrote in their place.
    """
    calls = [
        malformed(f"it {TOO_DEEP}") if is_too_deep(call.arguments) else call
        for call in dialogue.calls_in(turn)
    ]
    text = any_of(stop_strings).split(dialogue.text_of(turn), maxsplit=1)[0]
    reasoning, content = _split_off_reasoning(text, dialogue.before)

    def before_any_markup(text: str) -> str:
        return dialogue.encoder.protected_token.split(text, maxsplit=1)[0].strip()

    if dialogue.parser and not all(call.fault for call in calls):
        if content:
            content = before_any_markup(dialogue.parser.text_before_calls(content))
        else:  # the model may go from its reasoning straight to a call
            reasoning = dialogue.parser.text_before_calls(reasoning)
    return TurnParts(before_any_markup(reasoning), content, calls)


def _split_off_reasoning(text: str, before: str) -> tuple[str, str]:
    """Return a turn's reasoning and its answer. The text `before` it may have opened the first."""
    for tags in KNOWN_TAGS:
        if before.rstrip().endswith(tags.opening) or text.lstrip().startswith(tags):
            reasoning, _, answer = text.lstrip().removeprefix(tags.opening).partition(tags.closing)
            return reasoning, answer.lstrip()
    return "", text
