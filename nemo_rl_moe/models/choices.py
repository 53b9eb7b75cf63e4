"""Which of a model's layers have an indexer, whatever their kind of attention."""

from collections.abc import Sequence

from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import KeyChoice


def key_choices(layers: Sequence[LayerSpec]) -> dict[int, KeyChoice]:
    """What each indexer chooses, by the index of its layer."""
    choices = (getattr(layer.mixer, "choice", None) for layer in layers)
    return {index: choice for index, choice in enumerate(choices) if choice}


def longest_without_a_choice(layers: Sequence[LayerSpec]) -> int | None:
    """The most tokens in a sequence of which every indexer takes all; None without indexers."""
    choices = key_choices(layers).values()
    return min(((each.top + 1) * each.every - 1 for each in choices), default=None)
