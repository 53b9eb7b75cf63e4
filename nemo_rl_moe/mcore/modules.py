"""Choose between the plain classes of a layer and their subclasses with our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_layer import TransformerLayer

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.gpu import fused
from nemo_rl_moe.mcore import cpu_modules, gpu_modules
from nemo_rl_moe.mcore.attention import CoreAttention
from nemo_rl_moe.mcore.linear import Float32Head
from nemo_rl_moe.mcore.moe import OverlappingMoELayer
from nemo_rl_moe.mcore.norms import RMSNorm
from nemo_rl_moe.mcore.router import Router


@dataclass(frozen=True)
class Modules:
    """The classes that go into Megatron's module specs."""

    layer: Any = TransformerLayer
    norm: Any = RMSNorm
    self_attention: Any = SelfAttention
    core_attention: Any = CoreAttention
    column_linear: Any = ColumnParallelLinear
    row_linear: Any = RowParallelLinear
    mlp: Any = MLP
    shared_experts: Any = SharedExpertMLP
    moe_layer: Any = OverlappingMoELayer
    router: Any = Router
    kernels: Callable[[], str] = lambda: "torch's kernels"  # a description for messages


_ON_CPU_KERNELS = Modules(
    layer=cpu_modules.CpuTransformerLayer,
    norm=cpu_modules.CpuRMSNorm,
    self_attention=cpu_modules.CpuSelfAttention,
    core_attention=cpu_modules.CpuCoreAttention,
    column_linear=cpu_modules.CpuColumnParallelLinear,
    row_linear=cpu_modules.CpuRowParallelLinear,
    moe_layer=cpu_modules.CpuMoELayer,
    router=cpu_modules.CpuRouter,
    kernels=lambda: "our CPU kernels",
)
_ON_GPU_KERNELS = Modules(
    self_attention=gpu_modules.GpuSelfAttention,
    column_linear=gpu_modules.GpuColumnParallelLinear,
    row_linear=gpu_modules.GpuRowParallelLinear,
    mlp=gpu_modules.GpuMLP,
    shared_experts=gpu_modules.GpuSharedExperts,
    router=gpu_modules.GpuRouter,
    kernels=fused.describe,
)


def modules_for(config: Any) -> Modules:
    """Return the module classes for the device and the precision of a TransformerConfig."""
    if config.use_cpu_initialization:
        return _ON_CPU_KERNELS if kernels.exist(config.params_dtype) else Modules()
    return _ON_GPU_KERNELS if fused.is_on() else Modules()


def rebuild_output_layer(gpt: Any, in_float32: bool) -> None:
    """Give the output layer the chosen class and keep its weight. GPTModel takes no spec for it."""
    built = gpt.output_layer
    gpt.output_layer = (Float32Head if in_float32 else modules_for(gpt.config).column_linear)(
        built.input_size,
        built.output_size,
        config=gpt.config,
        init_method=gpt.config.init_method,
        bias=False,
        gather_output=built.gather_output,
        skip_weight_param_allocation=True,
        embedding_activation_buffer=built.embedding_activation_buffer,
        grad_output_buffer=built.grad_output_buffer,
        tp_group=built.tp_group,
    )
    gpt.output_layer.weight = built.weight
