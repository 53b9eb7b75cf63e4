"""The training and validation prompts of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl_moe.batch import Prompt
from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.data.sources import Examples, UnusableRow
from nemo_rl_moe.data.tokenizer import ChatTokenizer

Selection = tuple[Examples, NDArray[np.int64]]  # a source, and which of its rows


@dataclass
class Position:
    epoch: int = 0
    index: int = 0
    too_long: int = 0  # prompts skipped so far
    empty: int = 0  # likewise, rows of a hub data set that lack a prompt or an answer


class PromptStream:
    """Prompts in a seeded order, encoded as they are drawn. One that is too long is skipped and counted, never cut."""

    def __init__(
        self, parts: Sequence[Selection], tokenizer: ChatTokenizer, longest: int, epochs: int, seed: int | None
    ) -> None:
        self.parts, self.tokenizer, self.longest, self.epochs, self.seed = parts, tokenizer, longest, epochs, seed
        self.ends = np.cumsum([0, *(len(rows) for _, rows in parts)])
        self.position = Position()
        self._order: tuple[int, NDArray[np.int64]] | None = None

    def __len__(self) -> int:
        return int(self.ends[-1])

    @property
    def skipped(self) -> str:
        """What has been left out so far, in words; empty where nothing has."""
        at = self.position
        counts = {f"over {self.longest} tokens": at.too_long, "with an empty column": at.empty}
        return " and ".join(f"{count} {why}" for why, count in counts.items() if count)

    def has(self, count: int, at: Position) -> bool:
        """Whether so many rows are left, some of which may yet prove too long."""
        return (self.epochs - at.epoch) * len(self) - at.index >= count

    def draw(self, count: int) -> list[Prompt]:
        """Fewer than `count` only where the last epoch has ended."""
        prompts: list[Prompt] = []
        at = self.position
        if at.index >= len(self) > 0:  # resumed with fewer rows
            at.epoch, at.index = at.epoch + 1, 0
        while len(prompts) < count and at.epoch < self.epochs and len(self):
            try:
                if len((prompt := self[self._epoch_order()[at.index]]).tokens) <= self.longest:
                    prompts.append(prompt)
                else:
                    at.too_long += 1
            except UnusableRow:
                at.empty += 1
            wraps, at.index = divmod(at.index + 1, len(self))
            at.epoch += wraps
            if at.too_long + at.empty == len(self) and (at.epoch, at.index) == (1, 0):
                at.epoch = self.epochs  # none fits, so further epochs would find none either
        return prompts

    def _epoch_order(self) -> NDArray[np.int64]:
        epoch = self.position.epoch
        if self._order is None or self._order[0] != epoch:
            shuffled = None if self.seed is None else np.random.default_rng([self.seed, epoch]).permutation(len(self))
            self._order = epoch, np.arange(len(self)) if shuffled is None else shuffled
        return self._order[1]

    def __getitem__(self, index: int) -> Prompt:
        part = int(np.searchsorted(self.ends, index, side="right")) - 1
        examples, rows = self.parts[part]
        example = examples[int(rows[index - self.ends[part]])]
        text, tokens = self.tokenizer.encode(example)
        return Prompt(tokens, text, example.answer, example.rewards, example.place, example.question, example.row)


def open_prompts(
    recipe: LoadedRecipe, tokenizer: ChatTokenizer, warn: Callable[[str], None]
) -> tuple[PromptStream, PromptStream]:
    """The training prompts, and the validation prompts with what the training sources hold out."""
    settings = recipe.settings
    seed = settings["grpo"]["seed"]
    train: list[Selection] = []
    validation: list[Selection] = []
    for role, selections in (("train", train), ("validation", validation)):
        for source in sources(recipe, "train" if role == "train" else "validation"):
            examples, config = Examples(source, warn), source.config
            rows = np.arange(len(examples))
            if role == "train" and (share := config.get("split_validation_size")):
                order = np.random.default_rng(seed if config.get("seed") is None else config["seed"]).permutation(rows)
                held = min(max(round(share * len(rows)), 1), len(rows) - 1)
                validation.append((examples, order[:held]))
                rows = np.sort(order[held:])
            selections.append((examples, np.tile(rows, config.get("repeat") or 1)))
    room = settings["policy"]["max_total_sequence_length"] - 1
    longest = min(settings["data"]["max_input_seq_length"] or room, room)
    shuffle = seed if settings["data"]["shuffle"] else None
    return (
        PromptStream(train, tokenizer, longest, settings["grpo"]["max_num_epochs"], shuffle),
        PromptStream(validation, tokenizer, longest, 1, None),
    )
