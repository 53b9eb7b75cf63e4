"""A recipe's data source as numbered examples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_rl_moe.config.datasets import DATASETS, DIGIT_REVERSAL, Source
from nemo_rl_moe.config.text import decode
from nemo_rl_moe.data.files import JsonLines
from nemo_rl_moe.errors import InputError, RecipeError, did_you_mean
from nemo_rl_moe.models.source import hub_failure

Message = dict[str, str]


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    answer: str
    reward: str
    place: str


class Rows(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Mapping[str, Any]: ...
    def place(self, index: int) -> str: ...


@dataclass(frozen=True)
class _Named:
    rows: Sequence[Mapping[str, Any]]
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.rows[index]

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


class Examples:
    """A file's rows are all checked at once, so that a bad one cannot end a run later."""

    def __init__(self, source: Source) -> None:
        self.source, self.dataset, self.reward = source, DATASETS[source.name], source.reward
        self.input_key = source.config.get("input_key") or self.dataset.input_key
        self.output_key = source.config.get("output_key") or self.dataset.output_key
        self.system, self.template = self._text("system_prompt_file"), self._text("prompt_file")
        if self.template is not None and "{}" not in re.findall(r"\{\{|\}\}|\{\}", self.template):
            raise self._refuse("prompt_file", "has no {} where the prompt should go.")
        self.rows = self._rows()
        if not len(self.rows):
            raise self._refuse("data_path", "has no rows.")
        for index in range(len(self.rows) if isinstance(self.rows, JsonLines) else 1):
            self[index]

    def _refuse(self, name: str, text: str) -> RecipeError:
        key = self.source.key(name)
        return RecipeError([self.source.recipe.finding("error", key, f"{key} = {self.source.config.get(name)} {text}")])

    def _text(self, name: str) -> str | None:
        path = self.source.recipe.find_file(self.source.key(name)) if self.source.config.get(name) else None
        try:
            return None if path is None else decode(path.read_bytes())
        except (OSError, UnicodeError) as error:
            raise self._refuse(name, f"cannot be read as text ({error}).") from None

    def _rows(self) -> Rows:
        config = self.source.config
        if self.source.name == DIGIT_REVERSAL:
            return _Named([{"input": f"{n:03}=", "output": f"{n:03}"[::-1]} for n in range(1000)], DIGIT_REVERSAL)
        if config.get("data_path") and (path := self.source.recipe.find_file(self.source.key("data_path"))):
            return JsonLines(path)
        import datasets

        name = config.get("data_path") or self.dataset.hub_name
        subset, split = config.get("subset") or self.dataset.subset, config.get("split") or self.dataset.split
        try:
            return _Named(datasets.load_dataset(name, subset, split=split), f"{name} ({split})")
        except Exception as error:  # the library raises many kinds
            reason = (
                str(error).splitlines()[0] if isinstance(error, ValueError | FileNotFoundError) else hub_failure(error)
            )
            advice = f"To use a local copy, set {self.source.path}.data_path to a JSON Lines file."
            key = "data_path" if config.get("data_path") else "dataset_name"
            raise self._refuse(key, f"cannot be fetched as {name}: {reason}\n  {advice}") from None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row, place = self.rows[index], self.rows.place(index)
        prompt = self._column(row, self.input_key, "input_key", place)
        answer = self._column(row, self.output_key, "output_key", place)
        if isinstance(answer, dict | list):
            raise InputError(f"{place}: {self.output_key} must be a text or a number, not a {type(answer).__name__}.")
        answer = str(answer).lower() if isinstance(answer, bool) else str(answer)
        if self.dataset.answer_follows:
            answer = answer.rpartition(self.dataset.answer_follows)[2]
        return Example(self._messages(prompt, place), answer.strip(), self.reward, place)

    def _column(self, row: Any, name: str, setting: str, place: str) -> Any:
        """Letter case and outer spaces in a column's name do not matter; `a.b` reaches into an object."""
        for part in [name] if name in row else name.split("."):
            columns = list(row) if isinstance(row, Mapping) else []
            found = [part] if part in columns else [c for c in columns if c.strip().lower() == part.lower()]
            if len(found) != 1:
                raise InputError(
                    f"{place}: this row has no column {name}; it has {', '.join(columns) or 'none'}."
                    f"{did_you_mean(part, columns)} Set {self.source.key(setting)}, or mend the row."
                )
            row = row[found[0]]
        if row is None or (isinstance(row, str) and not row.strip()):
            raise InputError(f"{place}: {name} is empty. Fill it in, or remove the row.")
        return row

    def _messages(self, prompt: Any, place: str) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise InputError(
                f"{place}: {self.input_key} must be a text, or a list of messages with a role and a content."
            )
        *earlier, last = messages
        if self.template is not None:
            # As str.format would, except that other braces, such as LaTeX's, need no doubling.
            text = re.sub(r"\{\{|\}\}|\{\}", lambda m: last["content"] if m[0] == "{}" else m[0][0], self.template)
            last = {**last, "content": text}
        system = [{"role": "system", "content": self.system}] if self.system and messages[0]["role"] != "system" else []
        return [*system, *earlier, last]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
