"""The data sets that a recipe can name, and a recipe's list of sources."""

from dataclasses import dataclass
from typing import Any, Literal, cast

from nemo_rl_moe.config.keys import lookup
from nemo_rl_moe.config.loading import LoadedRecipe
from nemo_rl_moe.config.schema.data import SourceConfig

OWN_DATA = "ResponseDataset"
DIGIT_REVERSAL, ARITHMETIC = "DigitReversal", "Arithmetic"


@dataclass(frozen=True)
class Dataset:
    input_key: str
    output_key: str
    hub_name: str | None = None
    subset: str | None = None
    split: str = "train"
    answer_follows: str | None = None


DATASETS = {
    OWN_DATA: Dataset("input", "output"),
    DIGIT_REVERSAL: Dataset("input", "output"),
    ARITHMETIC: Dataset("input", "output"),
    "gsm8k": Dataset("question", "answer", "openai/gsm8k", "main", answer_follows="####"),
    "OpenMathInstruct-2": Dataset("problem", "expected_answer", "nvidia/OpenMathInstruct-2", split="train_1M"),
    "DAPOMath17K": Dataset("prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/DAPO-Math-17k"),
    "DAPOMathAIME2024": Dataset("prompt", "reward_model.ground_truth", "BytedTsinghua-SIA/AIME-2024"),
    "DeepScaler": Dataset("problem", "answer", "agentica-org/DeepScaleR-Preview-Dataset"),
}


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or `data.validation`, completed from `data.default`."""

    recipe: LoadedRecipe
    path: str  # such as data.train or data.train.1

    @property
    def config(self) -> SourceConfig:
        default = lookup(self.recipe.values, "data.default") or {}
        return cast(SourceConfig, default | lookup(self.recipe.values, self.path))

    @property
    def name(self) -> str:
        return self.config.get("dataset_name") or OWN_DATA

    def key(self, name: str) -> str:
        """The dotted key that holds this source's `name`."""
        own = name in lookup(self.recipe.values, self.path) or name not in self.config
        return f"{self.path}.{name}" if own else f"data.default.{name}"


def sources(recipe: LoadedRecipe, role: Literal["train", "validation"]) -> list[Source]:
    stated: Any = lookup(recipe.values, f"data.{role}")
    if isinstance(stated, list):
        return [Source(recipe, f"data.{role}.{index}") for index in range(len(stated))]
    return [Source(recipe, f"data.{role}")] if stated else []
