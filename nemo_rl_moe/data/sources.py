"""Read a recipe's data source as examples with random access."""

import ast
import contextlib
import hashlib
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.template import Chat
from nemo_rl_moe.checkpoint.checksums import digest
from nemo_rl_moe.config.datasets import DATASETS, OWN_DATA, Source
from nemo_rl_moe.config.environments import environment_of
from nemo_rl_moe.config.interactions import Interaction, interaction_of
from nemo_rl_moe.config.limits import is_too_deep
from nemo_rl_moe.config.rewards import MATH, Reward, rewards_of
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.data.drills import BUILT_IN_DATASETS
from nemo_rl_moe.data.files import FileRows
from nemo_rl_moe.data.folders import files_in
from nemo_rl_moe.data.messages import BadMessage, as_messages, as_template_kwargs
from nemo_rl_moe.data.named_rows import NamedRows
from nemo_rl_moe.data.rows import Row, has_column, key_parts, matching_columns, with_numbers
from nemo_rl_moe.data.traits import RowTraits
from nemo_rl_moe.errors import InputError, RecipeError, did_you_mean
from nemo_rl_moe.types import Message, Tokens
from nemo_rl_moe.usercode.roles import tool_schema

logger = logging.getLogger(__name__)

MAX_PROMPT = 8 << 20  # characters: about two million tokens
NO_PROMPT = 0  # the hash of a row that cannot be used
_TEMPLATE_KWARGS = "chat_template_kwargs"
_READ_NUMBERS = (MATH, "last_number")
_VERL_INPUT, _VERL_OUTPUT = "prompt", "reward_model.ground_truth"
_CHAT_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value|tool_calls)["']""")


@dataclass(frozen=True)
class Example:
    """One row as messages and an answer, before the chat template is applied."""

    messages: list[Message]  # a final assistant message is a prefill in RL
    question: str
    answer: str
    row: Row  # for the user's own rewards and environment, where there are any
    rewards: tuple[Reward, ...]
    place: str
    is_chat: bool = False
    ground_truth: Any = None
    tools: Sequence[Mapping[str, Any]] = ()
    interaction: Interaction | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chat(self) -> Chat:
        return Chat(self.messages, self.tools, self.template_kwargs, self.place)


class Tokenized(NamedTuple):
    """A prompt or a whole chat as the model gets it."""

    text: str
    tokens: Tokens
    loss_mask: NDArray[np.bool_] | None = None


class RowHashes(NamedTuple):
    """Two 64-bit hashes of each row, which stay the same wherever the row moves.

    They differ only for a supervised chat, whose `key` also covers its last answer.
    """

    prompt: NDArray[np.uint64]  # equal for the rows that ask the same
    key: NDArray[np.uint64]  # identifies a held-out row in a checkpoint


class NoColumn(InputError):
    """A row lacks the column that a key names."""


class UnusableRow(InputError):
    """A row cannot be trained on.

    In the user's own file, this stops the run. In a hub data set, which they cannot edit, the row
    is skipped and counted.
    """


def _hash(texts: list[str]) -> bytes:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest()


def parsed_cell(text: str) -> Any:
    """Parse the list in a table's cell, as JSON or as pandas writes them, or keep the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = parse(text)
            if isinstance(parsed, list) and not is_too_deep(parsed):
                return parsed
    return text


class Examples:
    """A source's examples by index.

    All rows of a file are checked when it is opened, so that a bad one cannot end a run later.
    """

    trains_on_answers = False  # in RL, only the rewards use the answer
    why_unusable = "with an empty column"  # describes the rows that are skipped

    def __init__(self, source: Source) -> None:
        self.source = source
        self.dataset = DATASETS[source.name]
        self.rewards = rewards_of(source)
        self.interaction = interaction_of(source)
        self.label = source.label
        self.input_key, self.output_key = self._named_columns()
        self.failure_score = source.config.get("failure_score")
        self.needs_answer = self.trains_on_answers or any(each.is_verifier for each in self.rewards)
        self.system, self.template = self._text("system_prompt_file"), self._text("prompt_file")
        if self.template is not None and "{}" not in re.findall(r"\{\{|\}\}|\{\}", self.template):
            raise self._refuse("prompt_file", "has no {} where the prompt should go.")
        self.spellings: dict[str, str] = {}  # how the latest row spelled a column's name
        self.warned_of_answers = False
        self.has_an_answer = False  # in any row so far
        self.missing_answer_error: InputError | None = None  # the error for a row without one
        self.has_seen_a_row = False
        self.traits = RowTraits()
        self.rows = self._rows()
        if not len(self.rows):
            raise self._refuse("data_path", "has no rows.")
        with contextlib.suppress(UnusableRow):
            self.without_tools(0)  # checks a hub data set's columns

    def _named_columns(self) -> tuple[str, str]:
        """The columns of the prompt and of the answer."""
        config, known = self.source.config, self.dataset
        return config.get("input_key") or known.input_key, config.get(
            "output_key"
        ) or known.output_key

    @property
    def column_choices(self) -> list[Any]:
        """What decides which parts of a row are read, for a resume to compare."""
        return [self.input_key, self.output_key, self.dataset.answer_follows]

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas of the source's tools and its environment's. This runs the user's code."""
        tools = self.interaction.tools if self.interaction else ()
        environment = environment_of(self.source)
        schemas = [tool.load(self.source.recipe, tool_schema) for tool in tools]
        return [*schemas, *(environment.tools.values() if environment else ())]

    @property
    def prompt_column(self) -> str:
        """How an error names the column that holds the prompt."""
        return self.input_key

    @property
    def header_columns(self) -> Sequence[str]:
        """The columns by which a table's header line is recognised."""
        return self.input_key, self.output_key

    def _refuse(self, name: str, text: str) -> RecipeError:
        key = self.source.key(name)
        message = f"{key} = {self.source.config.get(name)} {text}"
        return RecipeError([self.source.recipe.finding("error", key, message)])

    def _text(self, name: str) -> str | None:
        """Read the file that the source's key `name` names, or return None if it names none."""
        if not self.source.config.get(name):
            return None
        path = self.source.recipe.find_file(self.source.key(name))
        try:
            if path and path.stat().st_size > MAX_PROMPT:
                raise self._refuse(name, f"is past the limit of {MAX_PROMPT >> 20} MiB.")
            return None if path is None else decode(path.read_bytes())
        except (OSError, UnicodeError) as error:
            raise self._refuse(name, f"cannot be read as text ({error}).") from None

    def _rows(self) -> FileRows | NamedRows:
        config = self.source.config
        if self.source.name in BUILT_IN_DATASETS:
            return NamedRows(BUILT_IN_DATASETS[self.source.name](), self.source.name)
        if paths := self.source.local_paths():
            try:
                paths = files_in(paths[0], self.source) if paths[0].is_dir() else paths
            except InputError as error:
                raise self._refuse("data_path", str(error)) from None
            is_numeric = any(reward.function in _READ_NUMBERS for reward in self.rewards)
            numeric_answer = self.output_key if is_numeric else None
            return FileRows(paths, self.header_columns, self._check_row, numeric_answer)
        name = config.get("data_path") or self.dataset.hub_name
        subset = config.get("subset") or self.dataset.subset
        try:
            return NamedRows.from_the_hub(name, subset, config.get("split") or self.dataset.split)
        except InputError as error:
            advice = f"To use a local copy, set {self.source.path}.data_path to its file."
            key = "data_path" if config.get("data_path") else "dataset_name"
            raise self._refuse(key, f"cannot be fetched as {name}: {error}\n  {advice}") from None

    def __len__(self) -> int:
        return len(self.rows)

    def _messages(
        self, prompt: str | list[Message], system: str | None
    ) -> tuple[list[Message], str]:
        """Apply the prompt file and the system prompt. Also returns the original question."""
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        )
        asking = max(
            (at for at, message in enumerate(messages) if message["role"] == "user"),
            default=len(messages) - 1,
        )
        question = messages[asking]["content"]
        if self.template is not None:
            # As str.format would, except that other braces, such as LaTeX's, need no doubling.
            text = re.sub(
                r"\{\{|\}\}|\{\}", lambda m: question if m[0] == "{}" else m[0][0], self.template
            )
            messages[asking] = {**messages[asking], "content": text}
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages, question

    def __getitem__(self, index: int) -> Example:
        example = self.without_tools(index)
        return replace(example, tools=self.tools) if self.tools else example

    def without_tools(self, index: int) -> Example:
        """Build an example without the tools' schemas, which would import the user's code."""
        row, place = self.rows[index]
        prompt, answer = self._parts(row, place)
        messages, question = self._messages(prompt, self.system)
        if self.dataset.answer_follows:
            answer = answer.rpartition(self.dataset.answer_follows)[2]
        answer, shown, ground_truth = answer.strip(), {}, None
        if self.interaction or any(reward.is_own for reward in self.rewards):
            shown = with_numbers(row)
            with contextlib.suppress(InputError):
                ground_truth = self._column(shown, self.output_key, "output_key", place)
        return Example(
            messages,
            question,
            answer,
            shown,
            self.rewards,
            place,
            is_chat=not isinstance(prompt, str),
            ground_truth=None if isinstance(ground_truth, str) else ground_truth,
            interaction=self.interaction,
            template_kwargs=self._template_kwargs(row, place),
        )

    def tokenized(self, example: Example, chat_format: ChatFormat) -> list[Tokenized]:
        """Render and tokenise each chat of an example. Only a preference pair has two."""
        is_left_open = bool(self.interaction and self.interaction.environment)
        return [Tokenized(*chat_format.encode_prompt(example.chat, is_left_open))]

    def _template_kwargs(self, row: Row, place: str) -> dict[str, Any]:
        if _TEMPLATE_KWARGS not in row:
            return {}
        try:
            return as_template_kwargs(row[_TEMPLATE_KWARGS])
        except InputError as error:
            raise InputError(f"{place}: {_TEMPLATE_KWARGS} {error}.") from None

    def _check_row(self, row: Row, place: str) -> None:
        """Check a file's row, and remember it if it has a new trait to try the template on."""
        self.traits.note(row, self._checked_chats(row, place), self._template_kwargs(row, place))

    def _checked_chats(self, row: Row, place: str) -> list[list[Message]]:
        prompt, _ = self._parts(row, place)
        return [] if isinstance(prompt, str) else [prompt]

    @cached_property
    def hashes(self) -> RowHashes:
        """The hashes of every row's prompt, from one pass over the rows."""
        rows: Iterable[tuple[Row, str]]
        if isinstance(self.rows, FileRows):
            rows = map(self.rows.__getitem__, range(len(self)))
        else:
            rows = self.rows.in_order(None if self.trains_on_answers else self.header_columns)
        pairs = bytearray()
        for row, place in rows:
            try:
                prompt, _ = self._parts(row, place)
            except InputError:  # a hub data set's bad row, which is handled when it is drawn
                pairs += NO_PROMPT.to_bytes(8) * 2
                continue
            texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
            key = _hash(texts)
            ends_with_an_answer = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
            is_answered = self.trains_on_answers and ends_with_an_answer
            pairs += (_hash(texts[:-1]) if is_answered else key) + key
        return RowHashes(*np.frombuffer(pairs, ">u8").astype(np.uint64).reshape(-1, 2).T)

    def rows_digest(self) -> str:
        """Checksum the bytes of the source's files, or what identifies a hub data set."""
        if isinstance(self.rows, FileRows):
            parts = list(map(digest, self.rows.paths))
        else:
            parts = self.rows.identity
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def _parts(self, row: Row, place: str) -> tuple[str | list[Message], str]:
        """Extract a row's prompt and answer.

        It runs on every row of a file, so a row of two plain texts takes a fast path.
        """
        if not self.has_seen_a_row:
            self._recognise_verl(row)
        last_turn = ""
        prompt = row.get(self.spellings.get(self.input_key, self.input_key))
        answer = row.get(self.spellings.get(self.output_key, self.output_key))
        if type(prompt) is not str or not prompt.strip() or prompt[0] == "[":
            prompt = self._prompt(self._column(row, self.input_key, "input_key", place), place)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt, last_turn = self._without_answer(prompt, place)
        self._require_within_limit(prompt, place)
        if type(answer) is not str or not answer.strip():
            try:
                answer = self._answer(
                    self._column(row, self.output_key, "output_key", place), place
                )
            except InputError as error:
                chat_answers = last_turn.strip() and isinstance(error, NoColumn | UnusableRow)
                if self.needs_answer and not chat_answers:
                    raise
                answer = last_turn
                if isinstance(error, NoColumn | UnusableRow) and not chat_answers:
                    self._note_missing_answer(error)
                    return prompt, answer
        self.has_an_answer = True
        return prompt, answer

    def _recognise_verl(self, row: Row) -> None:
        """Use verl's columns where the first row has them, and the recipe names no others."""
        self.has_seen_a_row = True
        is_verls = has_column(row, _VERL_OUTPUT) or (
            has_column(row, "data_source") and has_column(row, _VERL_INPUT)
        )
        if self.source.name != OWN_DATA or not is_verls:
            return
        is_named = self.source.config.get("output_key") or has_column(row, self.output_key)
        if has_column(row, _VERL_OUTPUT) and not is_named:
            self.output_key = _VERL_OUTPUT
        if not (self.source.config.get("input_key") or has_column(row, self.input_key)):
            self.input_key = _VERL_INPUT

    def _note_missing_answer(self, error: InputError) -> None:
        """Keep the error of the first row without an answer column, or else an empty answer's."""
        is_worse = isinstance(error, NoColumn) and not isinstance(
            self.missing_answer_error, NoColumn
        )
        if self.missing_answer_error is None or is_worse:
            self.missing_answer_error = error

    def require_answers(self, reward: Reward) -> None:
        """Refuse rows without an answer column, for a user's reward that takes `ground_truth`.

        Some answers may be empty, but not all. verl's data has empty ones where a judge scores.
        """
        error = self.missing_answer_error
        if isinstance(error, NoColumn) or (error and not self.has_an_answer):
            raise InputError(f"{error}\n  The reward {reward.function} takes it as ground_truth.")

    def _require_within_limit(self, prompt: str | list[Message], place: str) -> None:
        if isinstance(prompt, str):
            length = len(prompt)
        else:
            length = sum(len(message["content"]) for message in prompt)
        if length > MAX_PROMPT:
            raise UnusableRow(
                f"{place}: this prompt is past the limit of {MAX_PROMPT:,} characters. "
                "Remove the row."
            )

    def _without_answer(self, chat: list[Message], place: str) -> tuple[list[Message], str]:
        """Split a chat that ends with the assistant into the prompt and that last turn's text."""
        stated = self.source.config.get("last_assistant_turn")
        if stated == "prefill" and chat[-1]["content"].strip():
            return chat, ""
        if stated is None and not self.warned_of_answers:
            self.warned_of_answers = True
            logger.warning(
                f"{place}: this chat ends with the assistant's turn. That leaves the prompt, and "
                f"is the answer where the row has no {self.output_key}. "
                f"Set {self.source.path}.last_assistant_turn=answer to confirm, "
                "or prefill to continue the turn."
            )
        prompt = list(chat)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        if not prompt:
            raise UnusableRow(
                f"{place}: this chat has only the assistant's turns. "
                "Add the prompt, or remove the row."
            )
        return prompt, chat[-1]["content"]

    def _column(self, row: Row, key: str, setting: str | None, place: str) -> Any:
        """Read a row's column. `setting` is the source's key that can name another."""
        value: Any = row
        if (spelling := self.spellings.get(key)) in row:
            steps = []
            value = row[spelling]
        elif len(whole := matching_columns(row, key)) == 1:
            steps, self.spellings[key] = whole, whole[0]
        else:
            steps = key_parts(key)
        for step in steps:
            if isinstance(value, list) and step.isdigit() and int(step) < len(value):
                value = value[int(step)]
                continue
            columns = list(value) if isinstance(value, Mapping) else []
            if len(found := matching_columns(columns, step)) != 1:
                problem = "several columns called" if found else "no column"
                fix = f"Set {self.source.key(setting)}, or mend" if setting else "Mend"
                message = (
                    f"{place}: this row has {problem} {key}; it has "
                    f"{', '.join(columns)[:200] or 'none'}.{did_you_mean(step, columns)} "
                    f"{fix} the row."
                )
                raise InputError(message) if found else NoColumn(message)
            value = value[found[0]]
        if (
            value is None
            or (isinstance(value, str) and not value.strip())
            or (type(value) is float and math.isnan(value))
        ):
            raise UnusableRow(f"{place}: {key} is empty. Fill it in, or remove the row.")
        return value

    def _answer(self, value: Any, place: str) -> str:
        if isinstance(value, dict | list | bytes):
            raise InputError(
                f"{place}: {self.output_key} must be a text or a number, "
                f"not a {type(value).__name__}."
            )
        # A float comes from a binary format, where 72 in a column of fractions became 72.0.
        if isinstance(value, float):
            return f"{Decimal(f'{value:.15g}'):f}" if value % 1 else f"{value:.0f}"
        if isinstance(value, Decimal):
            return f"{value:f}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _prompt(
        self, value: Any, place: str, tools: Sequence[Any] = (), column: str = ""
    ) -> str | list[Message]:
        written = value
        if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
            value = parsed_cell(value)
        if isinstance(value, str | int | float):
            return self._answer(value, place)
        try:
            return as_messages(value, tools)
        except InputError as error:
            if isinstance(written, str):
                has_roles = all(isinstance(each, dict) and "role" in each for each in value)
                if not has_roles:
                    return written  # JSON that is no chat
            kind = UnusableRow if isinstance(error, BadMessage) else InputError
            raise kind(f"{place}: {column or self.prompt_column} {error}.") from None
