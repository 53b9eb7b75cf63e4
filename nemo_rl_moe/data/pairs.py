"""Read a source's rows as preference pairs, in NeMo RL's forms and in TRL's."""

import contextlib
import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.checkpoint.classifier import padding_token
from nemo_rl_moe.config.datasets import DATASETS, PAIR_KEYS, Source
from nemo_rl_moe.data.chats import Chats, require_turns_to_train_on, turns_with_loss
from nemo_rl_moe.data.messages import WEIGHT
from nemo_rl_moe.data.rows import Row, has_column
from nemo_rl_moe.data.sources import Example, Tokenized, UnusableRow, parsed_cell
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message

Response = str | list[Message]  # as the row has it

_RANKED, _GRADED = "completions", "overall_preference"  # NeMo RL's column, and HelpSteer3's
_CONTEXT = "context"  # the prompt's column in both of those forms
_MESSAGE_AS_TEXT = re.compile(r"""\{\s*["'](role|from)["']:\s*["'](assistant|gpt)["']""")
_LIKE_A_PROMPT = ("question", "instruction", "input", "query", "problem", "conversations", _CONTEXT)


class Tie(UnusableRow):
    """HelpSteer3's annotators preferred neither response. The row is skipped, in a file too."""


class Pair(NamedTuple):
    """A row's two responses, and the messages before them."""

    context: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    is_plain_text: bool = False  # the row has two whole texts, which take no chat template


@dataclass(frozen=True, kw_only=True)
class PairExample(Example):
    """A pair as two whole chats. `messages` is the one with the chosen response."""

    rejected: list[Message]
    is_plain_text: bool


class Pairs(Chats):
    """A source's preference pairs. A row's columns decide which form it is read in."""

    why_unusable = "with an empty column or a tie"

    def __init__(self, source: Source) -> None:
        self.default_keys = DATASETS[source.name].pair_keys or PAIR_KEYS
        self.rejected_key = source.config.get("rejected_key") or self.default_keys[2]
        self.has_prompts = False  # whether a row so far had a column for its prompt
        super().__init__(source)

    def _named_columns(self) -> tuple[str, str]:
        config, (prompt, chosen, _) = self.source.config, self.default_keys
        return config.get("prompt_key") or prompt, config.get("chosen_key") or chosen

    @property
    def header_columns(self) -> Sequence[str]:
        return self.output_key, self.rejected_key, _RANKED, _GRADED

    @property
    def column_choices(self) -> list[Any]:
        return [*super().column_choices, self.rejected_key]

    def without_tools(self, index: int) -> PairExample:
        row, place = self.rows[index]
        pair, system = self._pair(row, place), self._system_of(row, place)
        context, question = self._messages(pair.context, system)
        return PairExample(
            context + pair.chosen,
            question,
            pair.chosen[-1]["content"],
            {},
            (),
            place,
            tools=self._tools(row, place),
            template_kwargs=self._template_kwargs(row, place),
            rejected=context + pair.rejected,
            is_plain_text=pair.is_plain_text,
        )

    def _parts(self, row: Row, place: str) -> tuple[str | list[Message], str]:
        """The context and the last chosen turn, by which a prompt's rows are held out together."""
        pair = self._pair(row, place)
        return [*pair.context, pair.chosen[-1]], pair.chosen[-1]["content"]

    def _checked_chats(self, row: Row, place: str) -> list[list[Message]]:
        with contextlib.suppress(Tie):
            pair = self._pair(row, place)
            return [pair.context + pair.chosen, pair.context + pair.rejected]
        return []

    def _has_a_system_column(self, row: Row) -> bool:
        return True

    def _pair(self, row: Row, place: str) -> Pair:
        tools = self._tools(row, place)
        prompt_key, *responses = self._columns_of(row, place)
        chosen, rejected = (self._response(value, name, place, tools) for name, value in responses)
        prompt = None
        if prompt_key:
            value = self._column(row, prompt_key, "prompt_key", place)
            prompt, self.has_prompts = self._read(value, prompt_key, place, tools), True
        if chosen == rejected:
            raise UnusableRow(f"{place}: its two responses are the same. Remove the row.")
        if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
            pair = self._pair_of_whole_texts(chosen, rejected, row, place)
        else:
            opens_with_the_answer = isinstance(chosen, str) or chosen[0]["role"] == "assistant"
            if prompt is None and opens_with_the_answer and _likely_prompt_column(row):
                raise self._no_prompt_column(row, place)
            pair = _pair_of_chats(prompt, chosen, rejected, place)
        # The assistant's earlier turns are part of the prompt.
        context = [m | {WEIGHT: 0} if m["role"] == "assistant" else m for m in pair.context]
        for (name, _), response in zip(responses, (pair.chosen, pair.rejected), strict=True):
            self._require_within_limit(context + response, place)
            require_turns_to_train_on(context + response, f"{place}, with {name}")
        return pair._replace(context=context)

    def _columns_of(
        self, row: Row, place: str
    ) -> tuple[str | None, tuple[str, Any], tuple[str, Any]]:
        """Find the prompt's column, if any, and the name and value of each response, best first."""
        config = self.source.config
        stated = config.get("prompt_key")
        if not (config.get("chosen_key") or has_column(row, self.output_key)):
            if has_column(row, _RANKED):
                return stated or _CONTEXT, *self._ranked(row, place)
            if has_column(row, _GRADED):
                return stated or _CONTEXT, *self._graded(row, place)
        chosen, rejected = (
            (key, self._column(row, key, setting, place))
            for key, setting in (
                (self.output_key, "chosen_key"),
                (self.rejected_key, "rejected_key"),
            )
        )
        has_one = stated or has_column(row, self.input_key)
        return self.input_key if has_one else None, chosen, rejected

    def _ranked(self, row: Row, place: str) -> tuple[tuple[str, Any], tuple[str, Any]]:
        """Read NeMo RL's `completions`, in which the lower rank is preferred."""
        listed = self._column(row, _RANKED, "chosen_key", place)
        listed = parsed_cell(listed) if isinstance(listed, str) else listed
        if not (isinstance(listed, list) and len(listed) == 2):
            raise UnusableRow(
                f"{place}: {_RANKED} must list two objects, each with a rank and a completion. "
                "Write a row for each pair."
            )
        row = {_RANKED: listed}
        ranks = [self._number(row, f"{_RANKED}.{at}.rank", place) for at in range(2)]
        if ranks[0] == ranks[1]:
            raise UnusableRow(f"{place}: its two {_RANKED} have the same rank. Remove the row.")
        best = ranks.index(min(ranks))
        names = f"{_RANKED}.{best}.completion", f"{_RANKED}.{1 - best}.completion"
        chosen, rejected = ((name, self._column(row, name, None, place)) for name in names)
        return chosen, rejected

    def _graded(self, row: Row, place: str) -> tuple[tuple[str, Any], tuple[str, Any]]:
        """Read HelpSteer3's two responses. A preference below 0 is for the first."""
        preference = self._number(row, _GRADED, place)
        if preference == 0:
            raise Tie(f"{place}: {_GRADED} is 0, so neither response is preferred.")
        names = ("response1", "response2") if preference < 0 else ("response2", "response1")
        chosen, rejected = ((name, self._column(row, name, None, place)) for name in names)
        return chosen, rejected

    def _number(self, row: Row, key: str, place: str) -> float:
        value = self._column(row, key, None, place)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
        raise UnusableRow(f"{place}: {key} must be a number, not {value!r:.40}. Mend the row.")

    def _response(self, value: Any, column: str, place: str, tools: Sequence[Any]) -> Response:
        response = self._read(value, column, place, tools)
        if isinstance(response, list) and (role := response[-1]["role"]) != "assistant":
            raise UnusableRow(
                f"{place}: {column} must end with the assistant's turn, and its last role is "
                f"{role!r:.40}. Mend or remove the row."
            )
        return response

    def _read(self, value: Any, column: str, place: str, tools: Sequence[Any]) -> Response:
        """Read a text, a chat, or a single message, as ShareGPT's pairs have."""
        if isinstance(value, str) and _MESSAGE_AS_TEXT.match(value):
            parsed = parsed_cell(f"[{value}]")
            value = parsed if isinstance(parsed, list) else value
        return self._prompt([value] if isinstance(value, dict) else value, place, tools, column)

    def _pair_of_whole_texts(self, chosen: str, rejected: str, row: Row, place: str) -> Pair:
        """Split TRL's implicit prompt off two texts, unless the row seems to have its own."""
        shared = shared_length(chosen.rstrip()[:-1], rejected.rstrip()[:-1])
        prompt = chosen[:shared]
        if _likely_prompt_column(row) or self.has_prompts or not prompt.strip():
            raise self._no_prompt_column(row, place)
        if self.template or self._system_of(row, place):
            raise InputError(
                f"{place}: two whole texts can take no system message and no prompt_file. Put the "
                f"prompt in a column of its own, called {self.input_key}."
            )
        first, second = (_as_chat(text[shared:], "assistant") for text in (chosen, rejected))
        return Pair(_as_chat(prompt, "user"), first, second, is_plain_text=True)

    def _no_prompt_column(self, row: Row, place: str) -> InputError:
        likely = _likely_prompt_column(row)
        setting = f"{self.source.key('prompt_key')}{f'={likely}' if likely else ''}"
        return InputError(
            f"{place}: this row has no column {self.input_key}; it has "
            f"{', '.join(row)[:200]}. Set {setting}, or mend the row."
        )

    def tokenized(self, example: Example, chat_format: ChatFormat) -> list[Tokenized]:
        assert isinstance(example, PairExample)
        if example.is_plain_text:
            chat_format = chat_format.without_template
        chats = [example.chat, replace(example.chat, messages=example.rejected)]
        both = [self._tokenized_chat(chat, chat_format) for chat in chats]
        if both[0].tokens[0] != both[1].tokens[0]:
            raise InputError(
                f"{example.place}: its prompt's first token merges with a response. End the prompt "
                "with a separator, or remove the row."
            )
        return both

    def _tokenized_chat(self, chat: Chat, chat_format: ChatFormat) -> Tokenized:
        if self.source.recipe.algorithm.scalar_head:
            return Tokenized(*chat_format.encode_for_scoring(chat, padding_token(chat_format.hf)))
        trained = turns_with_loss(chat.messages, only_the_last=False)
        return Tokenized(*chat_format.encode_supervised(chat, trained))


def shared_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    """The length of the common prefix of two texts, chats or arrays of tokens."""
    return len(list(takewhile(bool, map(operator.eq, first, second))))


def _likely_prompt_column(row: Row) -> str | None:
    return next((name for name in _LIKE_A_PROMPT if has_column(row, name)), None)


def _as_chat(value: Response, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _pair_of_chats(
    prompt: Response | None, chosen: Response, rejected: Response, place: str
) -> Pair:
    """Join a prompt to its responses, or find it in two responses that are whole chats.

    Many data sets have whole chats, and the prompt once more in a column of its own.
    """
    context = [] if prompt is None else _as_chat(prompt, "user")
    first, second = (_as_chat(each, "assistant") for each in (chosen, rejected))
    opens_a_chat = first[0]["role"] != "assistant"
    repeats_the_prompt = opens_a_chat and (
        isinstance(prompt, str) or first[: len(context)] == context
    )
    if prompt is not None and not repeats_the_prompt:
        first, second = context + first, context + second
    shared = shared_length(first[:-1], second[:-1])
    if not shared or {first[shared]["role"], second[shared]["role"]} != {"assistant"}:
        raise UnusableRow(
            f"{place}: its two chats must begin with the same prompt, and differ from a turn of "
            "the assistant's on. Mend or remove the row."
        )
    return Pair(first[:shared], first[shared:], second[shared:])
