"""On a CPU in float32, generation does each small step of a layer in one call of `native/generation.c`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.mcore.attention import AttentionPlan, CoreAttention, RMSNorm
from nemo_rl_moe.mcore.network import Network
from nemo_rl_moe.moe.dispatchers import LocalDispatcher

Step = Callable[..., Any]
Output = tuple[Tensor, None]


@contextlib.contextmanager
def tuned_steps(network: Network) -> Iterator[None]:
    """The model and its weights stay as they are. Reading them leaves every cache cold, so each call saved counts."""
    swaps = _swaps(network) if kernels.serves(next(network.gpt.parameters())) else ()
    with contextlib.ExitStack() as undo:
        for module, name, replacement in swaps:
            if name not in vars(module):  # someone's own replacement wins
                vars(module)[name] = replacement
                undo.callback(vars(module).pop, name)
        yield


def _swaps(network: Network) -> Iterator[tuple[Any, str, Any]]:
    config, whole = network.config, network.spec.layout.tp * network.spec.layout.etp == 1
    for module in network.gpt.modules():
        if isinstance(module, RMSNorm):
            yield module, "forward", partial(_rms_norm, module.weight, torch.tensor(module.eps))
        elif isinstance(module, CoreAttention):
            yield module, "forward", partial(_attention, module)
        elif whole and isinstance(module, ColumnParallelLinear | RowParallelLinear):
            if (adapter := getattr(module, "adapter", None)) is None:
                yield module, "forward", partial(_dense, module.weight, module.bias)
            elif module.bias is None:
                scale = torch.tensor(adapter.scale, dtype=torch.float32)
                yield (
                    module,
                    "forward",
                    partial(_adapted, module.weight, adapter.lora_A, adapter.lora_B, scale),
                )
                yield adapter, "enabled", False
    for layer in network.moe_layers:
        if config.moe_router_dtype != "fp64":
            yield layer.router, "gating", partial(_linear, weight=layer.router.weight)
        plain = (
            not (network.sharded or config.moe_expert_precision)
            and len(list(layer.experts.parameters())) == 2
        )
        if plain and type(layer.token_dispatcher) is LocalDispatcher:
            yield (
                layer,
                "forward",
                partial(_experts, layer, _routing(layer.router), *layer.experts.parameters()),
            )
    # Last, as they call the replacements directly, which are in place by now.
    for layer in network.gpt.decoder.layers if whole else ():
        attention = layer.self_attention
        if not config.multi_latent_attention:
            steps = _direct(
                attention,
                "linear_qkv",
                "q_layernorm",
                "k_layernorm",
                "core_attention",
                "linear_proj",
            )
            yield attention, "forward", partial(_self_attention, config, steps)
        steps = _direct(layer, "input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp")
        yield layer, "forward", partial(_layer, network.spec.model.residual_scale, steps)


def _direct(parent: Any, *names: str) -> list[Any]:
    parts = (getattr(parent, name, None) for name in names)
    return [part and vars(part).get("forward", part) for part in parts]


def _layer(scale: float, steps: Sequence[Step], hidden_states: Tensor, **given: Any) -> Output:
    hidden, (first_norm, attention, second_norm, mlp) = hidden_states, steps
    hidden = hidden.add(
        attention(first_norm(hidden), packed_seq_params=given["packed_seq_params"])[0], alpha=scale
    )
    return hidden.add_(mlp(second_norm(hidden))[0], alpha=scale), None


def _self_attention(config: Any, steps: Sequence[Step], hidden: Tensor, **plan: Any) -> Output:
    """Megatron stacks each KV head after its query heads."""
    tokens, width, (qkv, q_norm, k_norm, core, proj) = len(hidden), config.kv_channels, steps
    heads = qkv(hidden)[0].view(tokens, 1, config.num_query_groups, -1, width)
    query, key, value = (
        heads[:, :, :, :-2].reshape(tokens, 1, -1, width),
        heads.select(3, -2),
        heads.select(3, -1),
    )
    if config.qk_layernorm:
        query, key = q_norm(query), k_norm(key)
    return proj(core(query, key, value, None, **plan))


def _routing(router: Any) -> Step:
    """From tokens to the weights of their chosen experts, [token, top-k]."""
    config, weight = router.config, router.weight
    unusual = (
        config.moe_router_pre_softmax
        or config.moe_router_topk_scaling_factor
        or config.moe_router_dtype == "fp64"
    )
    if unusual or config.moe_router_score_function != "softmax":
        return lambda hidden: router(hidden)[0].float().gather(1, router.chosen)
    return lambda hidden: router.get_replay_topk(
        _linear(hidden[:, 0], weight), config.moe_router_topk
    )[0].softmax(1)


def _rms_norm(weight: Tensor, eps: Tensor, hidden: Tensor) -> Tensor:
    result, width = hidden.new_empty(hidden.shape), hidden.shape[-1]
    kernels.call(
        "rms_norm", (hidden.contiguous(), weight, eps, result), hidden.numel() // width, width
    )
    return result


def _linear(hidden: Tensor, weight: Tensor) -> Tensor:
    width_out, width_in = weight.shape
    result, rows = hidden.new_empty(*hidden.shape[:-1], width_out), hidden.numel() // width_in
    kernels.call(
        "linear",
        (hidden.contiguous(), weight, result),
        rows,
        width_out,
        width_in,
        torch.get_num_threads(),
    )
    return result


def _dense(
    own: Tensor, bias: Tensor | None, hidden: Tensor, weight: Tensor | None = None
) -> Output:
    result = _linear(hidden, own if weight is None else weight)
    return result if bias is None else result.add_(bias), None


def _adapted(weight: Tensor, a: Tensor, b: Tensor, scale: Tensor, hidden: Tensor) -> Output:
    (width_out, rank), width_in = b.shape, hidden.shape[-1]
    result, rows = hidden.new_empty(*hidden.shape[:-1], width_out), hidden.numel() // width_in
    tensors = hidden.contiguous(), weight, a, b, scale, result
    kernels.call(
        "adapted_linear", tensors, rows, width_out, width_in, rank, torch.get_num_threads()
    )
    return result, None


def _attention(
    core: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    packed_seq_params: AttentionPlan,
    **__: Any,
) -> Tensor:
    tokens, plan, turned = query.shape[0], packed_seq_params, []
    for heads in (query, key):  # [token, 1, head, width]
        turned.append(result := heads.new_empty(tokens, *heads.shape[2:]))
        kernels.call(
            "rotate",
            (heads.contiguous(), *plan.rotation, result),
            tokens,
            heads.shape[2],
            heads.shape[3] // 2,
        )
    return plan.attend(core.layer, turned[0], turned[1], value.squeeze(1), core.scale).reshape(
        tokens, 1, -1
    )


def _experts(
    layer: Any, route: Step, first: Tensor, second: Tensor, hidden: Tensor, *_: Any, **__: Any
) -> Output:
    probs, chosen = route(hidden), layer.router.chosen.contiguous()
    (count, dim, width), result = second.shape, hidden.new_empty(hidden.shape)
    scratch = (
        hidden.new_empty(chosen.numel(), dim + 3 * width),
        torch.empty_like(chosen, dtype=torch.int32),
    )
    tensors = hidden.contiguous(), chosen, probs, first, second, *scratch, result
    kernels.call("experts", tensors, *chosen.shape, count, dim, width, torch.get_num_threads())
    return result if layer.shared_experts is None else result + layer.shared_experts(hidden), None
