"""Every difference between the supported versions of megatron-core, 0.16 to 0.21."""

from functools import partial
from typing import Any

from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec

# Later versions take plain callables where earlier ones take a ModuleSpec.
_TAKES_BUILDERS = hasattr(MLP, "as_mlp_submodule")


def mend() -> None:
    """0.16 reads this name in the router, and defines it only where Transformer Engine is installed."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


def mlp_spec(module: type, submodules: Any = None) -> Any:
    """How to name a dense MLP, an MoE layer, or its experts, in a layer's spec."""
    if not _TAKES_BUILDERS:
        return ModuleSpec(module=module, submodules=submodules)
    return partial(MLP.as_mlp_submodule if module is MLP else module, submodules=submodules)
