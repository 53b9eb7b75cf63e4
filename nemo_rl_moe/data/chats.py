"""Read a source's rows as whole chats, for supervised training."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.template import REASONING
from nemo_rl_moe.config.datasets import CHATS, DATASETS, Source
from nemo_rl_moe.data.messages import WEIGHT, as_tools
from nemo_rl_moe.data.rows import Row, has_column, matching_columns
from nemo_rl_moe.data.sources import Example, Examples, Tokenized, UnusableRow
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.types import Message

_CHAT_COLUMNS = ("messages", "conversations")
_OTHER_PARTS = ("tool_calls", REASONING)


class Chats(Examples):
    """A source's supervised examples.

    Each row has a chat that ends with the assistant, or a prompt and an answer.
    """

    trains_on_answers = True

    def __init__(self, source: Source) -> None:
        config = source.config
        self.chat_key = config.get("chat_key") or DATASETS[source.name].chat_key
        self.finds_its_column = not (self.chat_key or config.get("input_key"))
        self.finds_its_column &= DATASETS[source.name].hub_name is None
        self.system_key = config.get("system_key") or DATASETS[source.name].system_key
        super().__init__(source)
        self.system = self.system or config.get("system_prompt")

    @property
    def header_columns(self) -> Sequence[str]:
        return (self.chat_key,) if self.chat_key else super().header_columns

    @property
    def prompt_column(self) -> str:
        return self.chat_key or ("the chat" if self.finds_its_column else self.input_key)

    @property
    def column_choices(self) -> list[Any]:
        stated = ("chat_key", "tool_key", "system_key", "system_prompt")
        return [*super().column_choices, *map(self.source.config.get, stated)]

    def tokenized(self, example: Example, chat_format: ChatFormat) -> list[Tokenized]:
        only_the_last = self.source.recipe.settings["sft"]["only_unmask_final"]
        trained = turns_with_loss(example.messages, only_the_last)
        return [Tokenized(*chat_format.encode_supervised(example.chat, trained))]

    def without_tools(self, index: int) -> Example:
        row, place = self.rows[index]
        prompt, answer = self._parts(row, place)
        messages, question = self._messages(prompt, self._system_of(row, place))
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": answer})
        tools, variables = self._tools(row, place), self._template_kwargs(row, place)
        return Example(
            messages, question, answer, {}, (), place, tools=tools, template_kwargs=variables
        )

    def _parts(self, row: Row, place: str) -> tuple[str | list[Message], str]:
        tools = self._tools(row, place)
        self._system_of(row, place)
        key = self._key_of_the_chat(row)
        value = self._column(row, key or self.input_key, "chat_key" if key else "input_key", place)
        prompt = self._prompt(value, place, tools)
        # TRL's prompt-completion form.
        if not key and isinstance(completion := row.get(self.output_key), list):
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            context = [
                each | {WEIGHT: 0} if each["role"] == "assistant" else each for each in asked
            ]
            prompt = [*context, *cast(list[Message], self._prompt(completion, place, tools))]
        is_whole = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
        if not is_whole and (not key or has_column(row, self.output_key)):
            return super()._parts({**row, self.input_key: prompt}, place)
        turns = [] if isinstance(prompt, str) else list(prompt)
        while turns and turns[-1]["role"] != "assistant":
            turns.pop()
        if not any(turn["role"] != "assistant" for turn in turns):
            raise UnusableRow(
                f"{place}: {key or self.input_key} must be a chat in which the assistant answers. "
                "Add its turn, or remove the row."
            )
        self._require_within_limit(turns, place)
        require_turns_to_train_on(turns, place)
        return turns, turns[-1]["content"]

    def _key_of_the_chat(self, row: Row) -> str | None:
        if self.finds_its_column and (
            self.source.name == CHATS or not has_column(row, self.input_key)
        ):
            default = _CHAT_COLUMNS[0] if self.source.name == CHATS else None
            return next((name for name in _CHAT_COLUMNS if has_column(row, name)), default)
        return self.chat_key

    def _has_a_system_column(self, row: Row) -> bool:
        """Whether a column called `system`, if the row has one, is its system message."""
        return bool(self._key_of_the_chat(row))

    def _system_of(self, row: Row, place: str) -> str | None:
        if self.system_key:
            with contextlib.suppress(UnusableRow):
                return str(self._column(row, self.system_key, "system_key", place))
        elif self._has_a_system_column(row) and isinstance(system := row.get("system"), str):
            return system if system.strip() else self.system  # as ShareGPT has it
        return self.system

    def _tools(self, row: Row, place: str) -> list[Any]:
        key = self.source.config.get("tool_key") or "tools"
        columns = matching_columns(row, key) or (
            matching_columns(row, "functions") if key == "tools" else []
        )
        try:
            return as_tools(row[columns[0]] if columns else None)
        except InputError as error:
            raise InputError(
                f"{place}: {key} {error}. Mend the row, or name another column in "
                f"{self.source.key('tool_key')}."
            ) from None


def turns_with_loss(messages: Sequence[Message], only_the_last: bool) -> list[bool]:
    """Whether each of a chat's assistant turns has loss."""
    flags = [WEIGHT not in message for message in messages if message["role"] == "assistant"]
    if only_the_last:
        last = max((at for at, flag in enumerate(flags) if flag), default=-1)
        return [at == last for at in range(len(flags))]
    return flags


def require_turns_to_train_on(messages: Sequence[Message], place: str) -> None:
    for number, message in enumerate(messages, 1):
        is_empty = not message["content"].strip() and message.keys().isdisjoint(_OTHER_PARTS)
        if message["role"] == "assistant" and is_empty and WEIGHT not in message:
            others = ", ".join(key for key in message if key not in ("role", "content"))
            raise UnusableRow(
                f"{place}: message {number} is the assistant's, and has no content and no "
                f"tool_calls{others and f', only {others:.200}'}. Fill it in, or remove it."
            )
    if not any(turns_with_loss(messages, only_the_last=False)):
        raise UnusableRow(
            f"{place}: every turn of the assistant's is marked to have no loss. Remove the row."
        )
