"""Check that the built model and optimizer really have the resolved config's values."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state

from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.optimizer import PolicyOptimizer
from nemo_rl_moe.moe import mxfp8
from nemo_rl_moe.moe.dispatchers import (
    AllGatherDispatcher,
    AllToAll2DDispatcher,
    AllToAllDispatcher,
    LocalDispatcher,
    RaggedAllToAllDispatcher,
    SideChannelAllGatherDispatcher,
)
from nemo_rl_moe.moe.experts import RaggedExperts

_DISPATCHERS = {
    AllGatherDispatcher: "allgather",
    SideChannelAllGatherDispatcher: "allgather",
    AllToAllDispatcher: "alltoall",
    LocalDispatcher: "alltoall",
    RaggedAllToAllDispatcher: "alltoall",
    AllToAll2DDispatcher: "alltoall_2d",
}


def built_values(built: PolicyOptimizer | PolicyModel) -> Iterator[tuple[str, Any]]:
    """Yield each field's value from the live configs, and from groups, classes and tensors.

    A frozen model has no optimizer, and is given as it is.
    """
    model = _model_of(built)
    gpt = model.gpt
    owners = {"": gpt.config}
    if isinstance(built, PolicyOptimizer):
        owners |= {"optimizer": built.optimizer.config, "ddp": built.ddp.ddp_config}
    for name, planned in model.spec.fields.values.items():
        owner, _, field = name.rpartition(".")
        if owner not in owners:
            continue
        if name != "ddp.bucket_size" or (planned and owners["ddp"].overlap_grad_reduce):
            yield name, _plain(getattr(owners[owner], field))
    yield "tensor_model_parallel_size", parallel_state.get_tensor_model_parallel_world_size()
    yield "pipeline_model_parallel_size", parallel_state.get_pipeline_model_parallel_world_size()
    yield "context_parallel_size", parallel_state.get_context_parallel_world_size()
    yield "expert_model_parallel_size", parallel_state.get_expert_model_parallel_world_size()
    yield "expert_tensor_parallel_size", parallel_state.get_expert_tensor_parallel_world_size()
    yield from (
        ("params_dtype", _plain(dtype))
        for dtype in {parameter.dtype for parameter in gpt.parameters()}
    )
    for layer in model.moe_layers:
        yield "moe_grouped_gemm", isinstance(layer.experts, RaggedExperts)
        yield "moe_token_dispatcher_type", _dispatcher_name(layer.token_dispatcher)
        yield (
            "moe_offload_ep_all_gather",
            isinstance(layer.token_dispatcher, SideChannelAllGatherDispatcher),
        )
        if isinstance(layer.experts, RaggedExperts):
            yield (
                "moe_expert_precision",
                "mxfp8" if layer.experts.linear_fc1.product is mxfp8.product else None,
            )
            yield "moe_shard_expert_weights", layer.experts.linear_fc1.weight.dim() == 2
    yield from (("moe_offload_fsdp_all_gather", shards.channel.side) for shards in model.sharded)


def _model_of(built: PolicyOptimizer | PolicyModel) -> PolicyModel:
    return built.model if isinstance(built, PolicyOptimizer) else built


def verify(built: PolicyOptimizer | PolicyModel) -> None:
    planned = _model_of(built).spec.fields.values
    wrong = {name: value for name, value in built_values(built) if value != planned[name]}
    if wrong:
        listed = "; ".join(
            f"{name} is {value}, not {planned[name]}" for name, value in wrong.items()
        )
        raise RuntimeError(f"The built model differs from what `explain` shows: {listed}.")


def _dispatcher_name(dispatcher: Any) -> str | None:
    """Return the recipe's name for a dispatcher, from its nearest class in `_DISPATCHERS`."""
    known = (kind for kind in type(dispatcher).__mro__ if kind in _DISPATCHERS)
    return next((_DISPATCHERS[kind] for kind in known), None)


def _plain(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
