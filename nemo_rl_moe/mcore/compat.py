"""Bridge the interfaces that differ between megatron-core 0.16 and 0.21."""

import logging
from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer

# Later versions take plain callables where earlier ones take a ModuleSpec.
_TAKES_BUILDERS = hasattr(MLP, "as_mlp_submodule")

# Version 0.16 warns of any subclass of MLP or MoELayer, and then builds it on the default process
# groups, which are the ones that we use.
logging.getLogger(TransformerLayer.__module__).addFilter(
    lambda record: not str(record.msg).startswith("Unknown MLP type")
)


def patch_megatron() -> None:
    """Patch two places where 0.16 reaches for Transformer Engine though it is absent."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    if not _TAKES_BUILDERS:
        # Recomputing a norm takes its default of fp8=False to mean that FP8 is on.
        tensor_parallel.CheckpointWithoutOutput.__init__.__defaults__ = (None,)


def set_expert_norm_group(collection: Any, group: Any) -> None:
    """Set the ranks over which an unsharded optimizer sums the experts' gradient norm.

    Version 0.21 reads `tp_ep_pp_with_egtp_remat` instead of `tp_ep_pp`.
    """
    collection.tp_ep_pp = collection.tp_ep_pp_with_egtp_remat = group


def mlp_spec(module: Any, submodules: Any = None) -> Any:
    """Return the layer-spec entry for a dense MLP, an MoE layer or experts in this version."""
    if not _TAKES_BUILDERS:
        return ModuleSpec(module=module, submodules=submodules)
    is_dense = issubclass(module, MLP) and not issubclass(module, SharedExpertMLP)
    return partial(module.as_mlp_submodule if is_dense else module, submodules=submodules)
