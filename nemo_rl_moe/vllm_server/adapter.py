"""The policy's LoRA adapter, which vLLM applies unmerged to every request."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.utils import is_pp_missing_parameter

# The id never changes, so a request that is under way continues with the next weights.
REQUEST = LoRARequest("policy", 1, "/the/weight/update")


def install(runner: Any, factors: Mapping[str, Tensor]) -> None:
    """Replace the adapter with these LoRA matrices, in which B already holds the scale.

    vLLM reads an adapter from a folder, and again whenever a dummy pass has dropped it. So the
    function that would read the folder is replaced.
    """
    manager, model = runner.lora_manager, runner.get_model()
    rank = next(len(a) for name, a in factors.items() if ".lora_A." in name)
    mapper = getattr(model, "hf_to_vllm_mapper", None)

    def load(request: LoRARequest) -> LoRAModel:
        return LoRAModel.from_lora_tensors(
            request.lora_int_id,
            dict(factors),
            PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),
            device="cpu",
            dtype=runner.lora_config.lora_dtype,
            weights_mapper=mapper and mapper.get_rename_mapper(),
        )

    manager._load_adapter = load
    manager.remove_adapter(REQUEST.lora_int_id)
    manager.add_adapter(REQUEST)
    _require_every_module(model)


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Take LoRA's wrappers out of the model during the block.

    vLLM wraps layers after it has loaded them, so many of its loaders know no wrappers.
    """
    changes: list[tuple[Any, str, Any]] = []
    for parent in model.modules():
        for name, wrapper in parent._modules.items():
            if isinstance(wrapper, BaseLayerWithLoRA):
                changes.append((parent, name, wrapper.base_layer))
        if isinstance(parent, FusedMoEWithLoRA):
            experts = parent.base_layer.routed_experts
            changes.append((experts, "quant_method", experts.quant_method.old_quant_method))
            if hasattr(experts, "lora_base_layer_prefix"):  # gone by vLLM 0.36
                changes.append((experts, "lora_base_layer_prefix", ""))
    with contextlib.ExitStack() as stack:
        for owner, name, plain in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            if not isinstance(plain, nn.Module):
                delattr(owner, name)  # torch lets only a module replace a module
            setattr(owner, name, plain)
        yield


def _require_every_module(model: Any) -> None:
    """Raise if the adapter names a module that vLLM has not wrapped, which it would skip."""
    manager = model.lora_manager
    unused = manager.get_adapter(REQUEST.lora_int_id).loras.keys() - manager.modules.keys()
    if here := sorted(name for name in unused if not is_pp_missing_parameter(name, model)):
        raise RuntimeError(
            f"vLLM would not apply the adapters of {len(here)} modules, such as {here[0]}. Set "
            "policy.generation.vllm_kwargs.enable_lora=false to merge them"
        )
