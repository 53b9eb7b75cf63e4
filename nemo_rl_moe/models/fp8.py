"""Which of a model's weights FP8 rollouts and FP8 exports quantise.

They are the linear layers inside the transformer layers. Embeddings, the output layer, norms,
biases and routers keep their type.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl_moe.models.layers import LayerSpec
from nemo_rl_moe.models.mixers import QKV
from nemo_rl_moe.models.mlps import GATE_UP
from nemo_rl_moe.models.naming import Naming, Renames, renamed
from nemo_rl_moe.models.tensors import HEAD, SCORE, layer_prefix
from nemo_rl_moe.models.weights import Linear

BLOCK = 128  # a block of 128 x 128 values shares one scale
SCALES = "_scale_inv"  # added to a weight's name, it names the scales
# The projections that an inference engine fuses into one matrix, which has one precision.
_FUSED = {
    "qkv_proj": QKV,
    "gate_up_proj": GATE_UP,
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: whole for whole, parts in _FUSED.items() for part in parts}
_EXPERT = re.compile(r"\.\d+\.\w+$")


def fused_name(module: str) -> str:
    """The name of the matrix that holds a module in an engine. All routed experts count as one."""
    if ".experts." in module:
        return _EXPERT.sub("", module)
    parent, _, name = module.rpartition(".")
    return f"{parent}.{_FUSED_INTO.get(name, name)}"


@dataclass(frozen=True)
class Fp8:
    """The settings of block-wise FP8, under NeMo RL's rules for what is left out."""

    first_layers: int = 0  # that stay unquantised
    last_layers: int = 0
    keywords: tuple[str, ...] = ()  # a module whose name holds one stays unquantised
    power_of_two: bool = False  # of the scales

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Fp8 | None":
        """Read an engine's section of a recipe. Returns None unless its precision is `fp8`."""
        if section.get("precision") != "fp8":
            return None
        return cls(
            section["num_first_layers_in_bf16"],
            section["num_last_layers_in_bf16"],
            tuple(section["quantization_ignored_layer_kws"] or ()),
            section["pow2_weight_scaling_factors"],
        )

    def matrices(self, layers: Sequence[LayerSpec], naming: Naming) -> frozenset[str]:
        """The `fused_name` of each matrix that is quantised."""
        quantised: set[str] = set()
        for index in range(self.first_layers, len(layers) - self.last_layers):
            quantised.update(
                fused
                for fused, modules in _modules_by_matrix(index, layers[index]).items()
                if not any(self._is_ignored(module, naming) for module in modules)
            )
        return frozenset(quantised)

    def _is_ignored(self, module: str, naming: Naming) -> bool:
        spellings = naming.spellings(f"{module}.")
        return any(word in name.removesuffix(".") for name in spellings for word in self.keywords)

    def hf_config(
        self, layers: Sequence[LayerSpec], naming: Naming, renames: Renames
    ) -> dict[str, Any]:
        """The `quantization_config` of config.json, for tensors that are named by `renames`."""
        quantised, kept = self.matrices(layers, naming), [HEAD, SCORE]
        if streams := layers[-1].streams:
            kept += [each.hf_name for each in streams.final_weights(layers[-1].hidden)]
        if (sandwich := layers[0].sandwich) and sandwich.inputs:
            kept += [each.hf_name for each in sandwich.inputs.replicated(layers[0].hidden)]
        for index, layer in enumerate(layers):
            # A loader may build any module that has a matrix as a linear layer, such as a router.
            others = (each for each in layer.weights if not isinstance(each, Linear))
            kept += [layer_prefix(index) + each.hf_name for each in others if len(each.shape) > 1]
            for fused, modules in _modules_by_matrix(index, layer).items():
                if fused not in quantised:
                    kept += [f"{module}.weight" for module in (fused, *modules)]
        names = (renamed(name, renames).removesuffix(".weight") for name in kept)
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": list(dict.fromkeys(names)),
        }


def modules_in(index: int, linear: Linear) -> Iterator[tuple[str, int]]:
    """The absolute name and the rows of each Hugging Face module in a linear layer.

    The first routed expert stands for all.
    """
    for name, shape in replace(linear, experts=0, bias=False).hf_shapes():
        yield layer_prefix(index) + name.removesuffix(".weight"), shape[0]


def _modules_by_matrix(index: int, layer: LayerSpec) -> dict[str, list[str]]:
    """A layer's modules by `fused_name`. Routed experts are stacked, as Transformers has them."""
    modules = defaultdict(list)
    for linear in layer.linears:
        names = [name for name, _ in modules_in(index, linear)]
        if linear.experts:
            stack = "gate_up_proj" if len(names) > 1 else names[0].rpartition(".")[2]
            modules[fused_name(names[0])].append(f"{fused_name(names[0])}.{stack}")
        else:
            for name in names:
                modules[fused_name(name)].append(name)
    return modules
