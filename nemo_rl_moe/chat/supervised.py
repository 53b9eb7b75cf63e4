"""Tokenise a whole chat for supervised training, and build its loss mask.

A template may rewrite history, for example by dropping earlier reasoning or by closing only the
last turn. So a chat is built as an episode would be: each assistant turn as the model must write
it, and between the turns what the template puts there. A chat is refused if the template would
leave out part of a turn. `template.py` defines the terms "mark" and "stand-in".
"""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.chat.template import (
    MARK,
    NEXT,
    REASONING,
    USER,
    Chat,
    Template,
    TemplateError,
    any_of,
    new_mark,
    stand_in,
    stand_in_for,
    with_arguments,
)
from nemo_rl_moe.config.reasoning import Tags
from nemo_rl_moe.types import Message

_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_THINK_BLOCK = re.compile(r"(?s)\s*<think>\s*(.*?)\s*</think>\s*")
_PART = new_mark()
_REASONING = "reasoning"


class Piece(NamedTuple):
    """A span of a conversation's text, and whether it has loss."""

    text: str
    has_loss: bool


class Turn(NamedTuple):
    """A rendered assistant turn, split where the model begins to write."""

    # The text before the model writes, up to the end of this turn's header. It begins at the chat's
    # start, or after the mark of the stand-in for the previous assistant turn.
    lead: str
    text: str  # what the model writes, with its closing tokens


def masked_tokens(
    template: Template, chat: Chat, trained: Sequence[bool]
) -> tuple[str, list[int], NDArray[np.bool_]]:
    """Return a chat's text, tokens and loss mask. `trained` flags the turns that have loss."""
    chat = chat.of(*(_with_reasoning_in_its_channel(template, each) for each in chat.messages))
    if _GENERATION_TAG.search(template.source or "") and (
        marked := _mask_from_generation_tags(template, chat, trained)
    ):
        return marked
    pieces = list(_pieces(template, chat, trained))
    text = "".join(piece.text for piece in pieces)
    encoded = template.hf(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    mask, start = np.zeros(len(starts), bool), 0
    for piece in pieces:
        if piece.has_loss and piece.text:
            mask |= (stops > start) & (starts < start + len(piece.text))
        start += len(piece.text)
    return text, encoded["input_ids"], mask


def _with_reasoning_in_its_channel(template: Template, message: Message) -> Message:
    """Move a leading <think> block into `reasoning_content`, if the template uses other tags."""
    tags, block = template.reasoning_tags, _THINK_BLOCK.match(message["content"])
    if not (block and tags and tags.opening != "<think>" and message["role"] == "assistant"):
        return message
    reasoning = "\n".join(filter(None, [message.get(REASONING), block[1]]))
    moved = {**message, "content": message["content"][block.end() :]}
    return moved | {REASONING: reasoning} if reasoning else moved


def _mask_from_generation_tags(
    template: Template, chat: Chat, trained: Sequence[bool]
) -> tuple[str, list[int], NDArray[np.bool_]] | None:
    """Take the mask from the template's `{% generation %}` tags, or return None if it is wrong."""
    if not _tags_keep_turns_whole(template, chat):
        return None
    encoded = template.apply(chat, return_dict=True, return_assistant_tokens_mask=True)
    mask = np.array(encoded["assistant_masks"], bool)
    if not all(trained):
        turns = (np.diff(mask.astype(int), prepend=0) > 0).cumsum()
        if turns[-1] != len(trained):
            return None
        mask &= np.array([False, *trained])[turns]
    return template.render(chat), encoded["input_ids"], mask


def _tags_keep_turns_whole(template: Template, chat: Chat) -> bool:
    """Whether the template's `{% generation %}` tags can be trusted for this chat.

    Every part of each assistant turn must be rendered, and the parts of one turn must either all
    have loss or all have none.
    """
    turns = [each for each in chat.messages if each["role"] == "assistant"]
    if len(turns) == 1 and _is_plain(template, turns[0]):
        return True
    parts: dict[str, str] = {}
    marked, marks_of_turns = [], []
    for message in chat.messages:
        known = len(parts)
        marked.append(
            _marked(template, message, parts) if message["role"] == "assistant" else message
        )
        marks_of_turns.append(list(parts)[known:])
    encoded = template.apply(chat.of(*marked), return_dict=True, return_assistant_tokens_mask=True)
    tokens, mask = np.array(encoded["input_ids"]), np.array(encoded["assistant_masks"], bool)
    shown, with_loss = template.render(chat.of(*marked)), template.hf.decode(tokens[mask].tolist())
    tags = template.reasoning_tags
    if tags and re.search(rf"{re.escape(tags.closing)}\s*{re.escape(tags.opening)}", shown):
        return False
    return all(mark in shown for mark in parts) and all(
        len({mark in with_loss for mark in marks}) < 2 for marks in marks_of_turns
    )


def _is_plain(template: Template, message: Message) -> bool:
    """Whether an assistant's message has neither calls nor reasoning."""
    tags = template.reasoning_tags
    has_reasoning = REASONING in message or bool(tags and tags.closing in message["content"])
    return not (has_reasoning or "tool_calls" in message)


def _pieces(template: Template, chat: Chat, trained: Sequence[bool]) -> Iterator[Piece]:
    messages = list(chat.messages)
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    history: list[Message] = []
    written, calls, had_loss, previous = None, 0, False, -1
    for at, has_loss in zip(places, trained, strict=True):
        history += messages[previous + 1 : at]
        try:
            lead, text = render_turn(template, chat.of(*history), messages[at], previous >= 0)
        except TemplateError as error:
            raise TemplateError(f"at or before message {at + 1}, {error}") from None
        if written is not None:
            written, lead = _joined(template, written, calls, lead)
            yield Piece(written, had_loss)
            history[previous] = messages[previous]
        yield Piece(lead, False)
        history.append(stand_in_for(messages[at].get("tool_calls", ())))
        written, had_loss, previous = text, has_loss, at
        calls = len(messages[at].get("tool_calls", ()))
    yield Piece(_closed(template, written or "", calls), had_loss)


def _closed(template: Template, turn: str, calls: int) -> str:
    """Make the chat's last turn end with the token at which the model stops."""
    *closed, rest = template.stop_token.split(template.ending(calls))
    if closed and rest.strip():  # one release of Llama 3.1's template always opens another turn
        return turn.removesuffix(rest)
    header = template.closing_header(after_calls=calls > 0)
    return turn + header if header in template.final_tokens else turn


def _joined(template: Template, turn: str, calls: int, following: str) -> tuple[str, str]:
    """Return a turn with exactly one closing token, and the text from there to the next turn."""
    ending = template.ending(calls)
    if closer := template.stop_token.search(ending):
        after_the_closer = ending[closer.end() :]
        turn = turn.removesuffix(after_the_closer)
        following = template.after_the_turn(following, calls, closer[0])
        kept = commonprefix([after_the_closer, following])  # noqa: RUF071 (texts, not paths)
        kept = kept[: len(kept) - len(kept.lstrip())]
    else:
        following = template.after_the_turn(following, calls, closed_by=None)
        following = following if calls else following.removeprefix(ending)
        header = any_of(template.closers.next_headers).match(following.lstrip())
        if not header and template.closers.next_headers & template.final_tokens:
            raise TemplateError(
                "the chat template cannot end an assistant's turn that neither a user's message "
                "nor a tool's result follows"
            )
        kept = following[: following.index(header[0]) + len(header[0])] if header else ""
    return turn + kept, following[len(kept) :]


def render_turn(template: Template, before: Chat, message: Message, after_mark: bool) -> Turn:
    """Render an assistant message as the model must write it after the messages `before`.

    With `after_mark`, the previous turn is a stand-in, and the text before its mark is left out.
    """
    render = _TurnRenderer(template, before, after_mark)
    turn = render.split(message)
    is_shown = _is_plain(template, message) and message["content"].strip() in turn.text
    if is_shown and not template.last_turn_opens_reasoning:
        return turn
    tags = template.reasoning_tags
    missing = render.missing_parts(message)
    if tags and (_REASONING in missing or template.last_turn_opens_reasoning):
        reasoning, message = _split_reasoning(template, message, tags)
        turn, missing = (
            render.with_reasoning(reasoning, message, tags),
            render.missing_parts(message),
        )
    if missing:
        raise TemplateError(f"the chat template leaves out its {' and its '.join(missing)}")
    return turn


class _TurnRenderer:
    """Renders assistant messages as the turn that follows one history."""

    def __init__(self, template: Template, before: Chat, after_mark: bool) -> None:
        self.template, self.before, self.after_mark = template, before, after_mark
        self.prompt = self._render(add_generation_prompt=True) if before.messages else None

    def _render(self, *more: Message, **how: bool) -> str:
        text = self.template.render(self.before.of(*self.before.messages, *more), **how)
        if self.after_mark and MARK not in text:
            raise TemplateError("the chat template leaves out the assistant's turn before it")
        return text.partition(MARK)[2] if self.after_mark else text

    def _render_up_to(self, message: Message) -> str:
        """Render the history and `message`, up to the end of `message`."""
        template = self.template
        if not template.last_turn_opens_reasoning:
            return self._render(message)
        text = self._render(message, USER)
        end = max((found.end() for found in template.stop_token.finditer(text)), default=len(text))
        return text[:end] + template.stop_token.split(template.ending())[-1]

    def split(self, message: Message) -> Turn:
        text = self._render_up_to(message)
        if self.prompt is not None and text.startswith(self.prompt):
            lead = self.prompt
        else:
            header = self._render_up_to(stand_in(mark=NEXT)).partition(NEXT)[0]
            lead = commonprefix([text, header])  # noqa: RUF071 (texts, not paths)
        written = text[len(lead) :]
        return Turn(self._with_empty_reasoning(lead, written), written)

    def _with_empty_reasoning(self, lead: str, written: str) -> str:
        """Add the empty reasoning that the prompt ends with, if a finished turn lacks it.

        With thinking off, the larger Gemma 4 models answer only after such a prompt.
        """
        tags, prompt = self.template.reasoning_tags, self.prompt or ""
        if not (tags and prompt.startswith(lead)) or tags.closing in written:
            return lead
        return prompt if "".join(prompt[len(lead) :].split()) == "".join(tags) else lead

    def missing_parts(self, message: Message) -> list[str]:
        """Name the parts of `message` that the template leaves out."""
        template, parts = self.template, dict[str, str]()
        marked = _marked(template, message, parts)
        lead, text = self.split(marked)
        missing = [name for mark, name in parts.items() if mark not in text]
        if (tags := template.reasoning_tags) and tags.closing in message["content"]:
            written = _trailing_tags(lead, tags) + text
            if any(written.count(tag) > max(marked["content"].count(tag), 1) for tag in tags):
                missing.append(_REASONING)  # the template adds its own empty tags before it
        return list(dict.fromkeys(missing))

    def with_reasoning(self, reasoning: str, message: Message, tags: Tags) -> Turn:
        """Render `message` with `reasoning` in place of the template's own reasoning tags."""
        lead, text = self.split(message)
        lead = lead.removesuffix(_trailing_tags(lead, tags))
        text = re.sub(rf"\A(?:\s*(?:{any_of(tags).pattern}))+\s*", "", text)
        if not reasoning:
            return Turn(lead + tags.opening + tags.closing, text)
        whole = lead + reasoning + text
        lead = self.prompt if self.prompt and whole.startswith(self.prompt) else lead
        return Turn(lead, whole[len(lead) :])


def _trailing_tags(lead: str, tags: Tags) -> str:
    """Return the reasoning tags at the end of a turn's header, such as an empty pair."""
    found = re.search(rf"(?:(?:{any_of(tags).pattern})\s*)+\Z", lead[-200:])
    return found[0] if found else ""


def _split_reasoning(template: Template, message: Message, tags: Tags) -> tuple[str, Message]:
    """Split a message into its reasoning, as the model writes it, and the rest of the message."""
    source = template.source or ""
    is_tight = tags.opening in source and not re.search(
        rf"{re.escape(tags.opening)}(\\n|\n)", source
    )
    line = "" if is_tight else "\n"
    gap = line * 2 if tags.opening.startswith("<think") else ""  # Gemma 4 answers straight on
    rest = {key: value for key, value in message.items() if key != REASONING}
    reasoning = ""
    if REASONING in message:
        reasoning = f"{tags.opening}{line}{message[REASONING].strip()}{line}{tags.closing}{gap}"
    if tags.closing in (content := message["content"]):
        rest["content"] = content.rpartition(tags.closing)[2].lstrip()
        inline = content.removesuffix(rest["content"]).lstrip()
        reasoning += inline if tags.opening in inline else tags.opening + line + inline
    return reasoning, rest


def _marked(template: Template, message: Message, parts: dict[str, str]) -> Message:
    """Replace each part of an assistant message by a unique mark.

    Each mark is added to `parts`, with the name of the part that it replaced, such as "text".
    """

    def mark(name: str) -> str:
        parts[new := f"{_PART}{len(parts):05d}"] = name
        return new

    marked, tags = dict(message), template.reasoning_tags
    if REASONING in message:
        marked[REASONING] = mark(_REASONING)
    texts = re.split(f"({any_of(tags or ()).pattern})", message["content"])
    answer = max((at for at, text in enumerate(texts) if tags and text == tags.closing), default=-1)
    marked["content"] = "".join(
        mark("text" if at > answer else _REASONING) if at % 2 == 0 and text.strip() else text
        for at, text in enumerate(texts)
    )
    if calls := message.get("tool_calls"):
        names = ["tool call"] + ["further tool calls"] * (len(calls) - 1)
        marked["tool_calls"] = [
            with_arguments(call, {"key": mark(name)})
            for call, name in zip(calls, names, strict=True)
        ]
    return marked


def require_context_shown(template: Template, chat: Chat, text: str, roles: Sequence[str]) -> None:
    """Refuse a chat if its rendered `text` omits a message, or an assistant's tool calls.

    Messages whose role is in `roles` are not checked, and neither is an assistant's text.
    """
    for at, message in enumerate(chat.messages):
        role, calls = message["role"], message.get("tool_calls")
        if role in roles or (role == "assistant" and not calls):
            continue
        if role == "assistant":
            marked, what = stand_in_for(calls or ()), "the tool calls of message"
        elif message["content"].strip() not in text:
            marked = {**message, "content": message["content"] + MARK}
            what = f"the message whose role is {role!r:.40}, which is message"
        else:
            continue
        changed = chat.of(*chat.messages[:at], marked, *chat.messages[at + 1 :])
        is_a_prompt = chat.messages[-1]["role"] != "assistant"
        if MARK not in template.render(changed, add_generation_prompt=is_a_prompt):
            raise TemplateError(f"the chat template leaves out {what} {at + 1}")
