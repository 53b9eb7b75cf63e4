"""The training and validation prompts of a run."""

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.config.datasets import sources, validation_labels
from nemo_rl_moe.config.limits import MAX_REPEATED_ROWS
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.chats import Chats
from nemo_rl_moe.data.files import FileRows
from nemo_rl_moe.data.held_out import (
    Rows,
    as_keys,
    drawn_rows,
    held_out_by_prompt,
    sampled,
    shares_a_prompt,
)
from nemo_rl_moe.data.order import Mixture, Shuffled
from nemo_rl_moe.data.pairs import Pairs
from nemo_rl_moe.data.sources import Examples, UnusableRow
from nemo_rl_moe.errors import InputError, RecipeError
from nemo_rl_moe.types import DataPosition, Prompt

_READERS = {"prompts": Examples, "chats": Chats, "pairs": Pairs}  # by `AlgorithmConfig.rows`


class Selection(NamedTuple):
    """The rows of one source that a stream draws from."""

    examples: Examples
    rows: Rows
    label: str = ""  # the name in the metrics, for a validation source


class PromptStream:
    """Prompts in a seeded order, encoded as they are drawn.

    One that is too long is skipped and counted, never cut.
    """

    def __init__(
        self,
        parts: Sequence[Selection],
        chat_format: ChatFormat,
        longest: int,
        epochs: int,
        seed: int | None,
        weights: Sequence[float] = (),
    ) -> None:
        """A part's share of the draws goes by `weights`, or without them by its size."""
        self.parts = parts
        self.chat_format = chat_format
        self.longest = longest
        self.epochs = epochs
        sizes = [len(part.rows) for part in parts]
        self.ends = np.cumsum([0, *sizes])
        self.position = DataPosition()
        self.order: Shuffled | Mixture = Shuffled(len(self), None if seed is None else (seed,))
        self.draws_by_part = np.array(sizes, float)  # in an epoch
        if weights:
            self.order = Mixture(sizes, weights, seed)
            self.draws_by_part = self.order.shares * len(self)

    def __len__(self) -> int:
        return int(self.ends[-1])

    @property
    def skipped(self) -> str:
        """A description of the rows skipped so far, which is empty if there are none."""
        at = self.position
        unusable = _READERS[self.chat_format.recipe.algorithm.rows].why_unusable
        counts = {f"over {self.longest} tokens": at.too_long, unusable: at.empty}
        return " and ".join(f"{count} {why}" for why, count in counts.items() if count)

    def has(self, count: int, at: DataPosition) -> bool:
        """Whether `count` rows are left after `at`. Some of them may still be skipped."""
        return (self.epochs - at.epoch) * len(self) - at.index + len(at.untrained) >= count

    def draw(self, count: int) -> list[Prompt]:
        """Draw the next `count` prompts, or fewer if the last epoch ends."""
        prompts: list[Prompt] = []
        at = self.position
        epoch, index, too_long, empty = at.epoch, at.index, at.too_long, at.empty
        untrained = deque(each for each in at.untrained if each < len(self))
        if index >= len(self) > 0:  # resumed with fewer rows
            epoch, index = epoch + 1, 0
        while len(prompts) < count and (untrained or epoch < self.epochs) and len(self):
            if untrained:
                drawn = untrained.popleft()
            else:
                drawn, index = self.order.at(epoch, index), index + 1
            try:
                if not (at.resting and at.resting.get(self.row_key(drawn), -1) >= epoch):
                    prompt = replace(self[drawn], epoch=epoch, index=drawn)
                    if prompt.length <= self.longest:
                        prompts.append(prompt)
                    else:
                        too_long += 1
            except UnusableRow:
                empty += 1
            if index == len(self):
                # Where none fitted in the first epoch, further ones would find none either.
                none_fits = epoch == 0 and too_long + empty == len(self)
                epoch, index = self.epochs if none_fits else epoch + 1, 0
        self.position = DataPosition(epoch, index, too_long, empty, at.resting, tuple(untrained))
        return prompts

    def draw_evenly(self, count: int) -> list[Prompt]:
        """Draw `count` prompts round-robin from the starts of the sources."""
        streams = [
            PromptStream([part], self.chat_format, self.longest, 1, None) for part in self.parts
        ]
        drawn: list[list[Prompt]] = [[] for _ in streams]
        turns = deque(range(len(streams)))
        while count and turns:
            if prompts := streams[turns[0]].draw(1):
                drawn[turns[0]] += prompts
                count -= 1
                turns.rotate(-1)
            else:
                turns.popleft()
        self.position = DataPosition(
            too_long=sum(stream.position.too_long for stream in streams),
            empty=sum(stream.position.empty for stream in streams),
        )
        return [prompt for prompts in drawn for prompt in prompts]

    def row_key(self, index: int) -> str:
        """Name a row by its source and its number there, which its `repeat`ed copies share."""
        return "{}:{}".format(*self._locate(index))

    def _locate(self, index: int) -> tuple[int, int]:
        part = int(np.searchsorted(self.ends, index, side="right")) - 1
        return part, int(self.parts[part].rows[index - self.ends[part]])

    def __getitem__(self, index: int) -> Prompt:
        part, row = self._locate(index)
        return encoded(self.parts[part].examples, row, self.chat_format, self.parts[part].label)


def encoded(examples: Examples, index: int, chat_format: ChatFormat, label: str = "") -> Prompt:
    """Tokenise one row, as a prompt, as a whole chat with its loss mask, or as a pair of chats."""
    example = examples[index]
    if example.interaction:
        example = replace(
            example, messages=list(chat_format.with_tools_described(example.chat).messages)
        )
    try:
        first, *rejected = examples.tokenized(example, chat_format)
    except InputError as error:
        is_the_users = isinstance(examples.rows, FileRows) or index == 0
        raise error if is_the_users else UnusableRow(str(error)) from None
    prompt = Prompt(
        first.tokens,
        first.text,
        example.answer,
        example.rewards,
        example.place,
        example.question,
        example.row,
        label,
        messages=example.messages,
        is_chat=example.is_chat,
        data_source=examples.label,
        ground_truth=example.ground_truth,
        tools=example.tools,
        template_kwargs=example.template_kwargs,
        interaction=example.interaction,
        loss_mask=first.loss_mask,
        failure_score=examples.failure_score,
    )
    return (
        replace(prompt, rejected=replace(prompt, **rejected[0]._asdict())) if rejected else prompt
    )


@dataclass(frozen=True)
class Data:
    """A recipe's opened data sources, and the rows that each training source holds out."""

    recipe: LoadedRecipe
    train: list[Examples]
    validation: list[Examples]
    held_out: list[Rows]
    keys: list[str] | None = None  # the held-out prompts' keys; None if rows were drawn one by one

    @classmethod
    def open(cls, recipe: LoadedRecipe) -> "Data":
        kind = _READERS[recipe.algorithm.rows]
        train = [kind(source) for source in sources(recipe, "train")]
        validation = [kind(source) for source in sources(recipe, "validation")]
        for examples in train + validation:
            repeat, key = examples.source.config.get("repeat") or 1, examples.source.key("repeat")
            if repeat > 1 and repeat * len(examples) > MAX_REPEATED_ROWS:
                message = (
                    f"{key} = {repeat:,} x {len(examples):,} rows is past the limit of "
                    f"{MAX_REPEATED_ROWS:,}."
                )
                raise RecipeError(
                    [recipe.finding("error", key, f"{message} Raise the epochs instead.")]
                )
        data = cls(recipe, train, validation, list(map(drawn_rows, train)))
        return data.holding_out([]) if shares_a_prompt(train, data.held_out) else data

    @property
    def by_prompt(self) -> bool:
        """Whether the held-out rows were chosen by their prompts, rather than one by one."""
        return self.keys is not None

    @property
    def holds_rows_out(self) -> bool:
        return any(examples.source.config.get("split_validation_size") for examples in self.train)

    def held_out_keys(self) -> list[str]:
        """List the keys of the held-out prompts, in the order of validation."""
        if self.keys is not None:
            return self.keys
        parts = zip(self.train, self.held_out, strict=True)
        hashes = [examples.hashes.key[rows] for examples, rows in parts if len(rows)]
        return as_keys(np.concatenate(hashes)) if hashes else []

    def holding_out(self, keys: Sequence[str]) -> "Data":
        """Return a copy that holds out every row whose prompt is one of `keys`.

        A source without such rows draws new prompts to hold out.
        """
        held_out, all_keys = held_out_by_prompt(self.train, keys)
        return replace(self, held_out=held_out, keys=all_keys)

    def split_by_row(self) -> "Data":
        """Return a copy that holds out single rows, even if a prompt is then on both sides."""
        return replace(self, held_out=list(map(drawn_rows, self.train)), keys=None)

    def require_that_rows_render(self, chat_format: ChatFormat) -> None:
        """Render the first row of each kind, so that the template refuses none in mid-run."""
        for examples in self.train + self.validation:
            for index in examples.traits.rows_to_render:
                with contextlib.suppress(UnusableRow):
                    encoded(examples, index, chat_format)

    def streams(self, chat_format: ChatFormat) -> tuple[PromptStream, PromptStream]:
        """Build the training and the validation stream."""
        settings, labels = self.recipe.settings, validation_labels(self.recipe)

        def selected(examples: Examples, rows: Rows, label: str = "") -> Selection:
            repeat = examples.source.config.get("repeat") or 1
            return Selection(examples, np.tile(sampled(examples, rows), repeat), label)

        train, validation = [], []
        for examples, held_out in zip(self.train, self.held_out, strict=True):
            train.append(selected(examples, np.delete(np.arange(len(examples)), held_out)))
            if label := labels.get(examples.source.path):
                validation.append(Selection(examples, sampled(examples, held_out), label))
        validation += [
            selected(each, np.arange(len(each)), labels[each.source.path])
            for each in self.validation
        ]
        algorithm, room = self.recipe.algorithm, settings["policy"]["max_total_sequence_length"]
        if algorithm.generates:
            room -= 1  # leave a token for the completion
        longest = min(settings["data"]["max_input_seq_length"] or room, room)
        shuffle = algorithm.seed if settings["data"]["shuffle"] else None
        stated = [examples.source.config.get("weight") for examples in self.train]
        weights = [weight or 1.0 for weight in stated] if any(stated) else []
        return (
            PromptStream(train, chat_format, longest, algorithm.max_num_epochs, shuffle, weights),
            PromptStream(validation, chat_format, longest, 1, None),
        )
