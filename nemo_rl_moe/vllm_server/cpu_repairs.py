"""What vLLM's CPU code lacks for weight updates, PP, EP, LoRA, drafts and some routers."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import (
    CPUExpertsFp8,
    CPUUnquantizedExperts,
)
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models import registry


def before_building() -> None:
    # It would start a second interpreter to inspect the model's class, lest that initialise CUDA.
    registry._run_in_subprocess = lambda function: function()
    _allow_expert_parallelism()
    _allow_ungrouped_sigmoid_routers()
    _allow_lora_beside_experts()
    with contextlib.suppress(ImportError):  # the versions that have only Runner V2 lack it
        from vllm.v1.sample import rejection_sampler

        rejection_sampler.expand_batch_to_tokens = _for_each_drafted_token


def _for_each_drafted_token(
    values: Tensor, ends: Tensor, _total: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat each request's temperature or top-p. The CPU's kernel leaves floats uninitialised."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)


def allow_async_scheduling(config: Any) -> None:
    """Turn on asynchronous scheduling, which the CPU platform turns off, to test a GPU's path."""
    config.scheduler_config.async_scheduling = True


def forget_expert_kernels(model: nn.Module) -> None:
    """Drop the experts' kernels, so that a reload builds them again and repacks the weights."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if getattr(method, "moe_kernel", None) is not None:
            vars(method)["moe_kernel"] = None


def repack_head(model: nn.Module) -> None:
    """Repack the LM head's weights, as a tied head gets no tensor of its own in a reload."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)


def _allow_ungrouped_sigmoid_routers() -> None:
    """Put all experts in one group, as the CPU router has a sigmoid only for grouped top-k."""
    initialise = CPURouter.__init__

    def in_one_group(self: Any, *arguments: Any, **named: Any) -> None:
        initialise(self, *arguments, **named)
        if self.scoring_func == "sigmoid" and not self.use_grouped_topk:
            self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1

    CPURouter.__init__ = in_one_group


def _allow_lora_beside_experts() -> None:
    """Keep the CPU's kernels for the experts. With any LoRA, vLLM 0.32 would choose Triton's."""
    finish = FusedMoEConfig.__post_init__

    def without_lora(self: Any) -> None:
        self.is_lora_enabled = False
        finish(self)

    FusedMoEConfig.__post_init__ = without_lora


def allow_pipeline_parallelism(runner: Any) -> None:
    """Allocate a stage's input buffer, as an eager CPU worker skips the warm-up that would."""
    runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
        batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
    )


def _allow_expert_parallelism() -> None:
    """Patch the experts' kernels to use local expert ids, and add two missing collectives."""
    for experts in (CPUUnquantizedExperts, CPUExpertsFp8):
        _use_local_ids(experts)
    CpuCommunicator.all_gatherv = _all_gatherv
    CpuCommunicator.reduce_scatterv = _reduce_scatterv


def _use_local_ids(experts: Any) -> None:
    apply = experts.apply

    def apply_local(self: Any, **arguments: Any) -> None:
        if arguments["expert_map"] is not None:
            ids = arguments["topk_ids"]
            local = arguments["expert_map"][ids].to(ids.dtype)  # -1 is another rank's
            arguments["topk_weights"] = arguments["topk_weights"] * (local >= 0)
            arguments["topk_ids"] = local.clamp(min=0)
        apply(self, **arguments)

    experts.apply = apply_local


def _all_gatherv(self: Any, tensors: list[Tensor], _dim: int, sizes: list[int]) -> list[Tensor]:
    """All-gather along the rows, of which each rank has its own number."""
    gathered = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for whole, own in zip(gathered, tensors, strict=True):
        whole.split(sizes)[self.rank_in_group].copy_(own)
        dist.all_reduce(whole, group=self.device_group)
    return gathered


def _reduce_scatterv(self: Any, tensor: Tensor, _dim: int, sizes: list[int]) -> Tensor:
    total = torch.clone(tensor)
    dist.all_reduce(total, group=self.device_group)
    return total.split(sizes)[self.rank_in_group]
