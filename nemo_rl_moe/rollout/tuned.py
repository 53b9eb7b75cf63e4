"""On a CPU in float32, generation does each small step of a layer in one call of `native/generation.c`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from nemo_rl_moe import native
from nemo_rl_moe.backend.attention import AttentionPlan, CoreAttention, RMSNorm
from nemo_rl_moe.backend.network import Network
from nemo_rl_moe.moe.dispatchers import LocalDispatcher


@contextlib.contextmanager
def tuned_steps(network: Network) -> Iterator[None]:
    """The model and the order of its modules stay as they are; only these modules' arithmetic is replaced."""
    swaps = list(_swaps(network)) if native.serves(next(network.gpt.parameters())) else []
    for module, forward in swaps:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, _ in swaps:
            del vars(module)["forward"]


def _swaps(network: Network) -> Iterator[tuple[Any, Any]]:
    config, layout = network.config, network.spec.layout
    for module in network.gpt.modules():
        if isinstance(module, RMSNorm):
            yield module, partial(_rms_norm, module.weight, torch.tensor(module.eps))
        elif isinstance(module, CoreAttention):
            yield module, partial(_attention, module)
        elif layout.tp * layout.etp == 1 and isinstance(module, ColumnParallelLinear | RowParallelLinear):
            yield module, partial(_dense, module.weight, module.bias)
    for adapter in network.adapters:
        if layout.tp * layout.etp == 1 and adapter.lora_A.dim() == 2 and not network.sharded:
            yield adapter, partial(_adapter, adapter.lora_A, adapter.lora_B)
    for layer in network.moe_layers:
        plain = not (network.sharded or config.moe_expert_precision) and len(list(layer.experts.parameters())) == 2
        if plain and type(layer.token_dispatcher) is LocalDispatcher:
            yield layer, partial(_experts, layer, *layer.experts.parameters())


def _rms_norm(weight: Tensor, eps: Tensor, hidden: Tensor) -> Tensor:
    result, width = hidden.new_empty(hidden.shape), hidden.shape[-1]
    native.call("rms_norm", (hidden.contiguous(), weight, eps, result), hidden.numel() // width, width)
    return result


def _linear(hidden: Tensor, weight: Tensor) -> Tensor:
    width_out, width_in = weight.shape
    result, rows = hidden.new_empty(*hidden.shape[:-1], width_out), hidden.numel() // width_in
    native.call("linear", (hidden.contiguous(), weight, result), rows, width_out, width_in, torch.get_num_threads())
    return result


def _dense(own: Tensor, bias: Tensor | None, hidden: Tensor, weight: Tensor | None = None) -> tuple[Tensor, None]:
    result = _linear(hidden, own if weight is None else weight)
    return result if bias is None else result.add_(bias), None


def _adapter(a: Tensor, b: Tensor, hidden: Tensor) -> Tensor:
    return _linear(_linear(hidden, a), b)


def _attention(
    core: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: AttentionPlan, **__: Any
) -> Tensor:
    tokens, plan, turned = query.shape[0], packed_seq_params, []
    for heads in (query, key):  # [token, 1, head, width]
        turned.append(result := heads.new_empty(tokens, *heads.shape[2:]))
        native.call("rotate", (heads.contiguous(), *plan.rotation, result), tokens, heads.shape[2], heads.shape[3] // 2)
    return plan.attend(core.layer, turned[0], turned[1], value.squeeze(1), core.scale).reshape(tokens, 1, -1)


def _experts(layer: Any, first: Tensor, second: Tensor, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    probs, chosen = layer.router(hidden)[0].float().contiguous(), layer.router.chosen.contiguous()
    (count, dim, width), result = second.shape, hidden.new_empty(hidden.shape)
    scratch = hidden.new_empty(chosen.numel(), dim + 3 * width), torch.empty_like(chosen, dtype=torch.int32)
    tensors = hidden.contiguous(), chosen, probs, first, second, *scratch, result
    native.call("experts", tensors, *chosen.shape, count, dim, width, torch.get_num_threads())
    return result if layer.shared_experts is None else result + layer.shared_experts(hidden), None
