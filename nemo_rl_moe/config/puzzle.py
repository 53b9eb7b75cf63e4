"""Fold `env.sliding_puzzle_game` onto the keys of a data source with an environment.

NeMo RL runs such a recipe with a script of its own, which ignores the recipe's data.
"""

from collections.abc import Mapping

from nemo_rl_moe.config.folding import Folding
from nemo_rl_moe.config.keys import leaves

PUZZLES = "SlidingPuzzle"  # the data set, whose rows seed the boards
SECTION = "env.sliding_puzzle_game"
_STOP_STRINGS = "policy.generation.stop_strings"
_REPEAT, _VALIDATED = 10, 1024


def fold_sliding_puzzle(folding: Folding, inactive: Mapping[str, str]) -> None:
    stated = {
        key.rpartition(".")[2]: value
        for key, value in leaves(folding.get(SECTION) or {})
        if isinstance(value, int)
    }
    if "env" in inactive or not stated:
        return
    if folding.get("data.train.environment") or folding.get("data.default.environment"):
        folding.report("note", SECTION, f"{SECTION} has no effect: the data names an environment.")
        return
    if folding.get("data.train"):
        message = (
            f"{SECTION} takes the place of data.train, data.validation and data.default, as in "
            "NeMo RL's script for it. Set it to null to train on those."
        )
        folding.report("warning", SECTION, message)
    source = {
        "dataset_name": PUZZLES,
        "environment": "nemo_rl_moe.envs.sliding_puzzle:SlidingPuzzle",
        "environment_kwargs": stated,
    }
    folding.put("data.default", None, SECTION)
    folding.put("data.train", source | {"repeat": _REPEAT}, SECTION)
    folding.put("data.validation", source | {"max_samples": _VALIDATED}, SECTION)
    folding.put(_STOP_STRINGS, [*(folding.get(_STOP_STRINGS) or ()), "</action>"], SECTION)
