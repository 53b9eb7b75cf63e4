"""A Transformers model on the CPU that holds the weights of one decoder layer at a time.

It lets the driver run a model of any size on a few tokens, in float32.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl_moe.checkpoint.base import BaseWeights, stack_experts
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.models.naming import Stacking
from nemo_rl_moe.models.source import read_json_object
from nemo_rl_moe.models.tensors import table_shards


@dataclass(frozen=True)
class WeightSlot:
    """The module and attribute in which a Transformers model keeps one tensor."""

    path: str  # the module's path in the model, before PEFT wraps it
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


def transformers_config(folder: Path, model: Model) -> Any:
    """Load the folder's config.json with Transformers, without running a model's own code."""
    from transformers import CONFIG_MAPPING

    kind = read_json_object(folder / "config.json").get("model_type")
    if kind not in CONFIG_MAPPING:
        kind = families()[model.family].exported_type
    return CONFIG_MAPPING[kind].from_pretrained(folder)


def empty_model(config: Any, with_vision_tower: bool = False) -> Any:
    """Build a model whose parameters are placeholders, which have a shape but take no memory.

    They are not on the meta device, because PEFT moves an adapter to the device of its base layer.
    """
    from accelerate import init_empty_weights  # type: ignore[import-untyped]
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if with_vision_tower else AutoModelForCausalLM
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(
            config if with_vision_tower else config.get_text_config(),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_placeholder(parameter), requires_grad=False))
    return model.eval()


def _placeholder(tensor: Tensor) -> Tensor:
    """Return zeros of the tensor's shape, which take no memory unless the tensor is a vector.

    Vectors are small, and stay real so that PEFT can load an adapter's biases into them.
    """
    return torch.zeros(tensor.shape) if tensor.dim() < 2 else torch.zeros(()).expand(tensor.shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and not any(tensor.stride())


class LayerwiseModel:
    """A Transformers model that loads each layer's matrices just before it runs, then frees them.

    Tensors go by our names, with the routed experts stacked as Transformers has them. Vectors, the
    embedding and the output layer are held throughout.
    """

    def __init__(self, config: Any, weights: BaseWeights, with_vision_tower: bool = False) -> None:
        self.weights = weights
        self.hf = empty_model(config, with_vision_tower)
        self.decoder = self.hf.get_decoder()
        self.parts = _parts_by_stack(weights)
        self.slots = self._find_slots()
        head, embedding = self.hf.get_output_embeddings(), self.hf.get_input_embeddings()
        for name, slot in self.slots.items():
            if not (name.startswith("model.layers.") and is_placeholder(slot.tensor)):
                slot.tensor.data = self.read(name)
        if weights.model.tied_embeddings:
            head.weight = embedding.weight

    def _find_slots(self) -> dict[str, WeightSlot]:
        present, slots = self.hf.state_dict(), {}
        for name in self.parts:
            found = [each for each in self.weights.model.naming.spellings(name) if each in present]
            if not found:
                raise LookupError(f"the installed Transformers has no tensor for {name}")
            path, _, attribute = found[0].rpartition(".")
            slots[name] = WeightSlot(path, self.hf.get_submodule(path), attribute)
        return slots

    def read(self, name: str) -> Tensor:
        """Read a tensor from the files as a new float32 copy."""
        with self.weights:
            parts = [self.weights.read(part) for part in self.parts[name]]
            if self.parts[name] == [name]:
                return parts[0].to(torch.float32, copy=True)
            if self.parts[name][0] in table_shards(self.weights.model):
                return torch.cat(parts).float()
            return stack_experts(parts, self.weights.model).float()

    def names_in(self, layer: int | None) -> list[str]:
        """List the tensors of one decoder layer, or with None those outside the layers."""
        if layer is None:
            return [name for name in self.slots if not name.startswith("model.layers.")]
        return [name for name in self.slots if name.startswith(f"model.layers.{layer}.")]

    def load_all(self) -> None:
        for index in range(len(self.decoder.layers)):
            self._load(index)

    def _load(self, layer: int) -> None:
        for name in self.names_in(layer):
            if is_placeholder(self.slots[name].tensor):
                self.slots[name].tensor.data = self.read(name)

    @torch.no_grad()
    def run(self, tokens: Tensor, after_layer: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Run a forward pass and return the logits. The model can run only once.

        `after_layer` is given each layer's index and output while the layer still has its weights,
        and returns the next layer's input.
        """
        index_of = {layer: index for index, layer in enumerate(self.decoder.layers)}

        def finish(layer: nn.Module, _inputs: Any, output: Any) -> Any:
            if isinstance(output, tuple):  # GLM-5's layers also pass on their choice of keys
                output = (after_layer(index_of[layer], output[0]), *output[1:])
            else:
                output = after_layer(index_of[layer], output)
            for parameter in layer.parameters():
                parameter.data = _placeholder(parameter)
            return output

        for layer in index_of:
            layer.register_forward_pre_hook(lambda layer, _: self._load(index_of[layer]))
            layer.register_forward_hook(finish)
        return self.hf(input_ids=tokens, use_cache=False).logits

    def tensors(self, layer: int | None) -> Iterator[tuple[str, Tensor]]:
        """Yield a layer's current tensors, also from modules that PEFT has replaced."""
        for name in self.names_in(layer):
            slot = self.slots[name]
            yield name, getattr(self.hf.get_submodule(slot.path), slot.attribute).detach()


def _parts_by_stack(weights: BaseWeights) -> dict[str, list[str]]:
    """Map each Transformers tensor to our tensors in it: one, a stack of experts, or shards."""
    parts, shards = defaultdict(list), table_shards(weights.model)
    for name in weights.shapes:
        stacking = Stacking.of(name, weights.model.own_fields.gated_linear_unit)
        whole = shards[name][0] if name in shards else name
        parts[stacking.name if stacking else whole].append(name)
    return dict(parts)
