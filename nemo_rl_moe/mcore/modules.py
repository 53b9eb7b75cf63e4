"""Choose between the plain classes of a layer and their subclasses with CPU kernels."""

from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.mcore import cpu_modules
from nemo_rl_moe.mcore.attention import CoreAttention
from nemo_rl_moe.mcore.float32_head import Float32Head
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
    moe_layer: Any = MoELayer
    router: Any = Router
    kernels: str = "torch's kernels"  # a description for messages


_ON_CPU_KERNELS = Modules(
    layer=cpu_modules.CpuTransformerLayer,
    norm=cpu_modules.CpuRMSNorm,
    self_attention=cpu_modules.CpuSelfAttention,
    core_attention=cpu_modules.CpuCoreAttention,
    column_linear=cpu_modules.CpuColumnParallelLinear,
    row_linear=cpu_modules.CpuRowParallelLinear,
    moe_layer=cpu_modules.CpuMoELayer,
    router=cpu_modules.CpuRouter,
    kernels="our CPU kernels",
)


def modules_for(config: Any) -> Modules:
    """Return the module classes for the device and the precision of a TransformerConfig."""
    # The library comes last, since asking for it compiles and loads it.
    if config.use_cpu_initialization and kernels.exist(config.params_dtype):
        return _ON_CPU_KERNELS
    return Modules()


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
