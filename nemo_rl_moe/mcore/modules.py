"""Which class implements each part of a layer. This is the one place that chooses."""

from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer

from nemo_rl_moe.mcore.attention import CoreAttention, RMSNorm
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


def modules_for(config: Any) -> Modules:
    """The implementations for the device and the precision of a TransformerConfig."""
    return Modules()
