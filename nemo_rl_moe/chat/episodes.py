"""Build the tokens between an episode's turns, without tokenising sampled text again.

The chat template is given a stand-in for each sampled turn: a placeholder message with the names
and ids of its tool calls. What the template writes after the last stand-in is the turn's end, the
observations and the next header. Of the earlier turns it is given only a few, so that a turn costs
the same however long its episode is.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from nemo_rl_moe.chat.template import (
    MARK,
    Chat,
    Template,
    TemplateError,
    any_of,
    new_call_id,
    new_mark,
    stand_in_for,
    tool_call,
)
from nemo_rl_moe.chat.tool_calls import ToolCall, ToolCallParser, malformed
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message, Tokens

_NEVER_CUT = 4096  # an observation of up to this many characters is not cut before tokenising
_ESCAPE = new_mark()


def with_text_appended(messages: Sequence[Message], text: str) -> list[Message]:
    """Append `text` to the last user message, or else to the last message."""
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    changed, at = list(messages), users[-1] if users else -1
    changed[at] = {**changed[at], "content": changed[at]["content"] + text}
    return changed


class ObservationEncoder:
    """Tokenises rendered text, so that a special token spelled in an observation stays text."""

    def __init__(self, template: Template) -> None:
        self.backend = Tokenizer.from_str(template.hf.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.protected = sorted(template.role_tokens)
        self.protected_token = any_of(self.protected)
        self.literal = Tokenizer.from_str(self.backend.to_str())
        self.literal.add_special_tokens([AddedToken(each, special=True) for each in self.protected])
        self.literal.encode_special_tokens = True
        # SentencePiece puts a space before a text's first word, but not after a special token.
        added = self.backend.get_added_tokens_decoder().values()
        plain = (each for each in added if each.special and not (each.rstrip or each.normalized))
        self.anchor = next((each.content for each in plain), "")

    def escaped(self, text: str) -> str:
        def reference(token: re.Match[str]) -> str:
            return f"{_ESCAPE}{self.protected.index(token[0]):06d}"

        return self.protected_token.sub(reference, text)

    def escaped_document(self, value: Any) -> Any:
        """Escape every text in nested mappings and lists, their keys too."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped_document(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escaped_document, value))
        return self.escaped(value) if isinstance(value, str) else value

    def encode(
        self, escaped: str, encode_opening: Callable[[str], list[int]] | None = None
    ) -> tuple[str, Tokens]:
        """Undo `escaped`, and return the text and its tokens.

        A text that opens a chat has its first piece tokenised by `encode_opening`, as a prompt is.
        """
        text, tokens = "", []
        for index, piece in enumerate(re.split(rf"{_ESCAPE}(\d{{6}})", escaped)):
            if index % 2:
                piece = self.protected[int(piece)]
                tokens += self.literal.encode(piece, add_special_tokens=False).ids
            elif encode_opening and index == 0:
                tokens += encode_opening(piece)
            else:
                anchored = self.backend.encode(self.anchor + piece, add_special_tokens=False)
                tokens += anchored.ids[bool(self.anchor) :]
            text += piece
        return text, np.array(tokens, np.int32)

    def cut(self, text: str, max_tokens: int) -> str:
        """Return `text`, or a prefix of it that already has more than `max_tokens` tokens.

        Tokenising takes hundreds of times a text's size in memory, so a huge one is cut first.
        """
        length = max(8 * max_tokens, _NEVER_CUT)
        while length < len(text):
            # The margin is for the tokens at the cut, which the rest of the text might join.
            if len(self.literal.encode(text[:length], add_special_tokens=False)) > max_tokens + 64:
                return text[:length]
            length *= 2
        return text


class Dialogue:
    """One episode's conversation. It parses each sampled turn, and builds the tokens after it."""

    def __init__(
        self,
        template: Template,
        encoder: ObservationEncoder,
        parser: ToolCallParser | None,
        prompt: Chat,
        text: str,
        stop_tokens: Collection[int] = (),
    ) -> None:
        """`text` is the rendered `prompt`. `stop_tokens` are those at which the engine stops."""
        self.template, self.encoder, self.parser = template, encoder, parser
        self.chat, self.stop_tokens = prompt, stop_tokens
        self.before = text  # the text between the previous turn and the next
        self.calls_made = sum(message["role"] == "tool" for message in prompt.messages)
        # A turn's kind is whether it has no call, one or several, and the roles that answer it.
        self.kinds_seen: frozenset[tuple[int, frozenset[str]]] = frozenset()
        self.kept_messages = 0  # those after them in `chat` give way to the next turn's

    def open(self, observation: str, separator: str = "\n\n") -> Tokens:
        """Append an environment's first observation to the prompt, and return the new tokens."""
        if observation and self.template.source:
            observation = separator + observation
        observation, messages = self.encoder.escaped(observation), self.chat.messages
        marked = self._after_the_mark(with_text_appended(messages, MARK + observation))
        self.chat = replace(self.chat, messages=with_text_appended(messages, observation))
        self.before, tokens = self.encoder.encode(marked)
        return tokens

    def text_of(self, turn: Tokens) -> str:
        """Decode a turn, without the token that ended it."""
        sampled = turn[:-1] if self._stop_token_of(turn) else turn
        return self.encoder.backend.decode(sampled.tolist(), skip_special_tokens=False)

    def calls_in(self, turn: Tokens) -> list[ToolCall]:
        """Parse a turn's tool calls. A malformed call is included, with its `fault`."""
        if not (self.parser and self.chat.tools):
            return []
        text, closed_by = self.text_of(turn), self._stop_token_of(turn)
        closer = self.template.stop_token.search(self.template.ending(calls=1))
        usual = closer[0] if closer else ""
        calls = self.parser.parse(text, self.before, self.chat.tools, closed_by and usual)
        if not calls and closed_by in self.template.closers.only_after_calls:
            return [malformed(f"the turn ends with {closed_by} but has no call in the right form")]
        return calls

    def observe(
        self, turn: Tokens, calls: Sequence[ToolCall], observations: Sequence[Message]
    ) -> Tokens:
        """Add a turn and its observations, and return the tokens up to the next turn.

        Each call has one observation.
        """
        history = list(self.chat.messages)
        if history[-1]["role"] == "assistant":  # a prefill, which the first turn continued
            history.pop()
        escaped = self.encoder.escaped
        following = [{**each, "content": escaped(each["content"])} for each in observations]
        written, id_form = [], self.parser.format.call_id if self.parser else None
        for call, result in zip(calls, following, strict=False):
            name = escaped(call.name[:200]) or "unknown"
            call_id = escaped(call.id) or new_call_id(name, self.calls_made, id_form)
            written.append(tool_call(name, {}, call_id))
            result.update(name=name, tool_call_id=call_id)
            self.calls_made += 1
        shown = len(written) if self.template.writes_parallel_calls else 1
        written = written[:shown] if self.template.writes_calls else []
        rendered = self._after_the_mark([*history, stand_in_for(written), *following])
        self._remember(history, stand_in_for(written, mark="a"), following)
        text = self.template.after_the_turn(rendered, len(written), self._stop_token_of(turn))
        self.before, tokens = self.encoder.encode(text)
        return tokens

    def _remember(self, history: list[Message], turn: Message, following: list[Message]) -> None:
        """Keep the prompt, this turn, and the first turn of each kind with the one before it.

        A template may treat the first specially, as DeepSeek-R1's does a chat's first tool result.
        """
        roles = frozenset(message["role"] for message in following)
        kind = min(len(turn.get("tool_calls", ())), 2), roles
        if kind in self.kinds_seen and not self.template.counts_turns:
            self.chat = self.chat.of(*history[: self.kept_messages], turn, *following)
        else:
            self.chat = self.chat.of(*history, turn, *following)
            self.kinds_seen, self.kept_messages = self.kinds_seen | {kind}, len(self.chat.messages)

    def _stop_token_of(self, turn: Tokens) -> str | None:
        """Return the stop token that ended the turn, or None if the template must end it."""
        last = self.encoder.backend.id_to_token(int(turn[-1])) if len(turn) else None
        is_stated = last in self.template.special_tokens and turn[-1] in self.stop_tokens
        return last if last in self.template.stops or is_stated else None

    def _after_the_mark(self, messages: Sequence[Message]) -> str:
        try:
            _, found, text = self.template.prompt(self.chat.of(*messages)).partition(MARK)
            if not found:
                raise TemplateError("the chat template leaves out the turns before the last")
        except TemplateError as error:
            raise InputError(
                f"{self.chat.place}: the episode cannot go on, as {error}.\n"
                "  Name another template in policy.tokenizer.chat_template."
            ) from None
        return text
