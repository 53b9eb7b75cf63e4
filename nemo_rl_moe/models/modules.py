"""Match LoRA's `target_modules` and `exclude_modules` patterns against projection names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from nemo_rl_moe.config.schema.megatron import PeftConfig
from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.tensors import layer_prefix
from nemo_rl_moe.models.weights import Linear


def projection_name(index: int, linear: Linear) -> str:
    """Return a projection's Megatron name. `index` is global, so PP does not change the name."""
    return f"decoder.layers.{index}.{linear.name}"


def module_names(index: int, linear: Linear, peft: PeftConfig) -> list[str]:
    """Return the names that the patterns see: Megatron's, or those of the modules that it stacks.

    The first expert stands for all of a layer's.
    """
    if peft["module_names"] == "megatron":
        return [projection_name(index, linear)]
    parts = dict.fromkeys(name.format(expert=0) for name, _ in linear.parts)
    return [layer_prefix(index) + name for name in parts]


def adapted_linears(index: int, layer: LayerSpec, peft: PeftConfig) -> list[Linear]:
    """Return the layer's linear layers that get a LoRA adapter, or none if LoRA is off."""
    if not peft["enabled"]:
        return []
    trained = (each for each in layer.linears if not each.frozen)
    return [each for each in trained if is_adapted(module_names(index, each, peft)[0], peft)]


def adapted_projections(layers: Sequence[LayerSpec], peft: PeftConfig) -> set[str]:
    """Return the Megatron names of all the projections that get an adapter."""
    return {
        projection_name(index, linear)
        for index, layer in enumerate(layers)
        for linear in adapted_linears(index, layer, peft)
    }


def matches(name: str, pattern: str, peft: PeftConfig) -> bool:
    if peft["module_names"] == "huggingface":
        pattern = pattern.replace(".*", "*")  # Automodel takes both for any text
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def is_adapted(name: str, peft: PeftConfig) -> bool:
    wanted = any(matches(name, pattern, peft) for pattern in peft["target_modules"] or ["*"])
    return wanted and not any(matches(name, pattern, peft) for pattern in peft["exclude_modules"])
