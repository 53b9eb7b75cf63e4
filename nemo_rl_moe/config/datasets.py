"""The data sets that a recipe can name, and a recipe's list of sources."""

from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any, Literal, cast

from nemo_rl_moe.config.catalog import find_matches, is_glob
from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.puzzle import PUZZLES
from nemo_rl_moe.config.schema.data import SourceConfig

OWN_DATA, CHATS = "ResponseDataset", "openai_format"
DIGIT_REVERSAL, ARITHMETIC = "DigitReversal", "Arithmetic"
GENERATED = (DIGIT_REVERSAL, ARITHMETIC, PUZZLES)  # the data sets that need no files
_RANKED, _BINARY = "PreferenceDataset", "BinaryPreferenceDataset"
NEED_A_PATH = OWN_DATA, CHATS, _RANKED, _BINARY  # these name a form of rows, not a data set
PAIR_KEYS = "prompt", "chosen", "rejected"
_DRILL_PAIR_KEYS = "input", "output", "rejected"


@dataclass(frozen=True)
class Dataset:
    """A known data set: its default columns, and where it is on the hub."""

    input_key: str
    output_key: str
    hub_name: str | None = None
    subset: str | None = None
    split: str = "train"
    answer_follows: str | None = None
    system_key: str | None = None  # for supervised training
    chat_key: str | None = None  # where it has whole chats, for the same
    pair_keys: tuple[str, str, str] | None = None  # as `PAIR_KEYS`, if it has preference pairs


DATASETS = {
    OWN_DATA: Dataset("input", "output", pair_keys=PAIR_KEYS),
    CHATS: Dataset("messages", "output"),
    DIGIT_REVERSAL: Dataset("input", "output", pair_keys=_DRILL_PAIR_KEYS),
    ARITHMETIC: Dataset("input", "output", pair_keys=_DRILL_PAIR_KEYS),
    PUZZLES: Dataset("input", "output"),
    "gsm8k": Dataset("question", "answer", "openai/gsm8k", "main", answer_follows="####"),
    "OpenMathInstruct-2": Dataset(
        "problem", "expected_answer", "nvidia/OpenMathInstruct-2", split="train_1M"
    ),
    "DAPOMath17K": Dataset(
        "prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/DAPO-Math-17k"
    ),
    "DAPOMathAIME2024": Dataset(
        "prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/AIME-2024"
    ),
    "squad": Dataset("question", "answers.text.0", "rajpurkar/squad", system_key="context"),
    _RANKED: Dataset("context", "output", pair_keys=PAIR_KEYS),
    _BINARY: Dataset("prompt", "output", pair_keys=PAIR_KEYS),
    "HelpSteer3": Dataset(
        "context", "output", "nvidia/HelpSteer3", "preference", pair_keys=PAIR_KEYS
    ),
    "Tulu3Preference": Dataset(
        "prompt", "output", "allenai/llama-3.1-tulu-3-8b-preference-mixture", pair_keys=PAIR_KEYS
    ),
    "DeepScaler": Dataset("problem", "answer", "agentica-org/DeepScaleR-Preview-Dataset"),
    "AIME2024": Dataset("problem", "answer", "HuggingFaceH4/aime_2024"),
    "tulu3_sft_mixture": Dataset(
        "messages", "output", "allenai/tulu-3-sft-mixture", chat_key="messages"
    ),
    "Nemotron-Cascade-2-SFT-Math": Dataset(
        "messages", "output", "nvidia/Nemotron-Cascade-2-SFT-Data", "math", chat_key="messages"
    ),
}


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or `data.validation`, completed from `data.default`."""

    recipe: LoadedRecipe
    path: str  # its dotted key, such as data.train or data.train.1

    @property
    def config(self) -> SourceConfig:
        default = lookup(self.recipe.values, "data.default") or {}
        return cast(SourceConfig, default | lookup(self.recipe.values, self.path))

    @property
    def name(self) -> str:
        return self.config.get("dataset_name") or OWN_DATA

    @property
    def label(self) -> str:
        """The source's name in the metrics."""
        if name := self.config.get("name"):
            return name
        if not (stated := self.config.get("data_path")):
            return self.name
        parts = list(takewhile(lambda part: not is_glob(part), Path(stated).parts))
        path = self.recipe.find_file(self.key("data_path"))
        if path and path.is_file():
            return Path(path.name.removesuffix(".gz")).stem
        return Path(*parts).name or self.name

    def local_paths(self) -> list[Path]:
        """Find the file, folder or glob matches of `data_path`. Empty for a hub data set."""
        if not (stated := self.config.get("data_path")):
            return []
        if path := self.recipe.find_file(self.key("data_path")):
            return [path]
        if not is_glob(stated):
            return []
        statement = self.recipe.statement(self.key("data_path"))
        return find_matches(stated, statement.file if statement else None)

    def key(self, name: str) -> str:
        """Return the dotted key that gives this source its `name`: its own, or data.default's."""
        own = name in lookup(self.recipe.values, self.path) or name not in self.config
        return f"{self.path}.{name}" if own else f"data.default.{name}"


def sources(recipe: LoadedRecipe, role: Literal["train", "validation"]) -> list[Source]:
    stated: Any = lookup(recipe.values, f"data.{role}")
    if isinstance(stated, list):
        return [Source(recipe, f"data.{role}.{index}") for index in range(len(stated))]
    return [Source(recipe, f"data.{role}")] if stated else []


def validation_labels(recipe: LoadedRecipe) -> dict[str, str]:
    """Give each validation source a unique label, by the source's dotted key.

    A repeated label gets a number.
    """
    held_out = [
        source for source in sources(recipe, "train") if source.config.get("split_validation_size")
    ]
    labels: dict[str, str] = {}
    for source in held_out + sources(recipe, "validation"):
        options = chain([source.label], (f"{source.label}_{number}" for number in count(2)))
        labels[source.path] = next(label for label in options if label not in labels.values())
    return labels
