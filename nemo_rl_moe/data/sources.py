"""A recipe's data source as numbered examples."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl_moe.config.datasets import DATASETS, Source
from nemo_rl_moe.config.rewards import Reward, rewards_of
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.data.drills import DRILLS
from nemo_rl_moe.data.files import FileRows
from nemo_rl_moe.data.rows import Row, matching, steps_of, with_numbers
from nemo_rl_moe.errors import InputError, RecipeError, did_you_mean, first_line
from nemo_rl_moe.models.source import hub_failure

Message = dict[str, str]


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    question: str
    answer: str
    row: Row  # for the user's own rewards, where there are any
    rewards: tuple[Reward, ...]
    place: str


class UnusableRow(InputError):
    """In the user's file it refuses the run. In a hub data set, which they cannot mend, it is skipped and counted."""


@dataclass(frozen=True)
class _Named:
    rows: Sequence[Row]
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Row, str]:
        return self.rows[index], f"{self.name}, row {index + 1}"


class Examples:
    """A file's rows are all checked at once, so that a bad one cannot end a run later."""

    def __init__(self, source: Source, warn: Callable[[str], None]) -> None:
        self.source, self.dataset, self.rewards = source, DATASETS[source.name], rewards_of(source)
        self.input_key = source.config.get("input_key") or self.dataset.input_key
        self.output_key = source.config.get("output_key") or self.dataset.output_key
        self.needs_answer = not all(reward.is_own for reward in self.rewards)
        self.system, self.template = self._text("system_prompt_file"), self._text("prompt_file")
        if self.template is not None and "{}" not in re.findall(r"\{\{|\}\}|\{\}", self.template):
            raise self._refuse("prompt_file", "has no {} where the prompt should go.")
        self.spellings: dict[str, str] = {}  # how the latest row spelled a column's name
        self.rows = self._rows(warn)
        if not len(self.rows):
            raise self._refuse("data_path", "has no rows.")
        with contextlib.suppress(UnusableRow):
            self[0]  # a hub data set's columns

    def _refuse(self, name: str, text: str) -> RecipeError:
        key = self.source.key(name)
        return RecipeError([self.source.recipe.finding("error", key, f"{key} = {self.source.config.get(name)} {text}")])

    def _text(self, name: str) -> str | None:
        path = self.source.recipe.find_file(self.source.key(name)) if self.source.config.get(name) else None
        try:
            return None if path is None else decode(path.read_bytes())
        except (OSError, UnicodeError) as error:
            raise self._refuse(name, f"cannot be read as text ({error}).") from None

    def _rows(self, warn: Callable[[str], None]) -> FileRows | _Named:
        config = self.source.config
        if self.source.name in DRILLS:
            return _Named(DRILLS[self.source.name](), self.source.name)
        if config.get("data_path") and (path := self.source.recipe.find_file(self.source.key("data_path"))):
            return FileRows(path, (self.input_key, self.output_key), self._parts, warn)
        import datasets

        name = config.get("data_path") or self.dataset.hub_name
        subset, split = config.get("subset") or self.dataset.subset, config.get("split") or self.dataset.split
        try:
            return _Named(datasets.load_dataset(name, subset, split=split), f"{name} ({split})")
        except Exception as error:  # the library raises many kinds
            reason = first_line(error) if isinstance(error, ValueError | FileNotFoundError) else hub_failure(error)
            advice = f"To use a local copy, set {self.source.path}.data_path to its file."
            key = "data_path" if config.get("data_path") else "dataset_name"
            raise self._refuse(key, f"cannot be fetched as {name}: {reason}\n  {advice}") from None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row, place = self.rows[index]
        prompt, answer = self._parts(row, place)
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = question = last["content"]
        if self.template is not None:
            # As str.format would, except that other braces, such as LaTeX's, need no doubling.
            text = re.sub(r"\{\{|\}\}|\{\}", lambda m: question if m[0] == "{}" else m[0][0], self.template)
        messages = [*earlier, {**last, "content": text}]
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        if self.dataset.answer_follows:
            answer = answer.rpartition(self.dataset.answer_follows)[2]
        shown = with_numbers(row) if any(reward.is_own for reward in self.rewards) else {}
        return Example(messages, question, answer.strip(), shown, self.rewards, place)

    def _parts(self, row: Row, place: str) -> tuple[str | list[Message], str]:
        """The prompt and the answer. It runs on every row of a file, so the usual row takes a short way."""
        prompt = row.get(self.spellings.get(self.input_key, self.input_key))
        answer = row.get(self.spellings.get(self.output_key, self.output_key))
        if type(prompt) is not str or not prompt.strip() or prompt[0] == "[":
            prompt = self._prompt(self._column(row, self.input_key, "input_key", place), place)
        if type(answer) is not str or not answer.strip():
            try:
                answer = self._answer(self._column(row, self.output_key, "output_key", place), place)
            except InputError:
                if self.needs_answer:
                    raise
                answer = ""
        return prompt, answer

    def _column(self, row: Row, key: str, setting: str, place: str) -> Any:
        value: Any = row
        if (spelling := self.spellings.get(key)) in row:
            steps = []
            value = row[spelling]
        elif len(whole := matching(row, key)) == 1:
            steps, self.spellings[key] = whole, whole[0]
        else:
            steps = steps_of(key)
        for step in steps:
            if isinstance(value, list) and step.isdigit() and int(step) < len(value):
                value = value[int(step)]
                continue
            columns = list(value) if isinstance(value, Mapping) else []
            if len(found := matching(columns, step)) != 1:
                raise InputError(
                    f"{place}: this row has {'several columns called' if found else 'no column'} {key}; it has "
                    f"{', '.join(columns)[:200] or 'none'}.{did_you_mean(step, columns)} "
                    f"Set {self.source.key(setting)}, or mend the row."
                )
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
            raise InputError(f"{place}: {self.output_key} must be a text or a number, not a {type(value).__name__}.")
        if isinstance(value, float):  # from a binary format, where 72 in a column of fractions became 72.0
            return f"{value:.15g}" if value % 1 else f"{value:.0f}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _prompt(self, value: Any, place: str) -> str | list[Message]:
        if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", value):
            for parse in (json.loads, ast.literal_eval):  # messages in a table's cell, as JSON or as pandas writes them
                with contextlib.suppress(ValueError, SyntaxError, TypeError):
                    return self._prompt(parse(value), place)
        if isinstance(value, str | int | float):
            return self._answer(value, place)
        if not (isinstance(value, list) and value and all(map(_is_message, value))):
            raise InputError(
                f"{place}: {self.input_key} must be a text, or a list of messages with a role and a content."
            )
        return value


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
    )
