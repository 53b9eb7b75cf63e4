"""One rank's TransformerConfig: Megatron's defaults, the family's values, then the recipe's."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch import Tensor

from nemo_rl_moe.models.mlps import SQRT_SOFTPLUS
from nemo_rl_moe.models.model import Model
from nemo_rl_moe.spec.policy_spec import PolicySpec


@dataclass
class PolicyTransformerConfig(TransformerConfig):
    """Megatron's TransformerConfig, plus the fields of our MoE modules.

    Megatron's `__post_init__` is deferred to `finalize`, so that the recipe is applied first.
    """

    moe_gradient_scale: bool = False
    moe_shard_expert_weights: bool = False
    moe_offload_all_gathers: bool = False
    moe_offload_fsdp_all_gather: bool | None = None
    moe_offload_ep_all_gather: bool | None = None
    moe_expert_precision: str | None = None
    moe_alltoall_2d: bool = False

    def __post_init__(self) -> None:
        pass

    def finalize(self) -> None:
        fields: Any = vars(self)
        stated = fields["moe_router_score_function"]
        if stated == SQRT_SOFTPLUS:  # our router has it, and Megatron would refuse it a bias
            fields["moe_router_score_function"] = "sigmoid"
        super().__post_init__()
        fields["moe_router_score_function"] = stated


@dataclass
class LatentPolicyTransformerConfig(PolicyTransformerConfig, MLATransformerConfig):
    """A `PolicyTransformerConfig` with the fields of multi-latent attention."""


def transformer_config(spec: PolicySpec, device: torch.device) -> Any:
    latent = spec.model.own_fields.multi_latent_attention
    kind: Any = LatentPolicyTransformerConfig if latent else PolicyTransformerConfig
    config = kind(
        **spec.model.fields,
        **_activation(spec.model),
        transformer_impl="local",
        perform_initialization=False,  # `load_weights` fills every weight
        use_cpu_initialization=device.type == "cpu",
        # Stops DDP and the schedule from scaling: our loss divides by global totals.
        calculate_per_token_loss=True,
    )
    vars(config).update(spec.arguments())

    if isinstance(config.params_dtype, str):
        config.params_dtype = getattr(torch, config.params_dtype)
    config.pipeline_dtype = config.params_dtype
    if config.moe_token_dispatcher_type == "alltoall_2d":
        # Megatron's layer knows only its own dispatchers, so it is built with one, which
        # `install_dispatchers` replaces.
        config.moe_token_dispatcher_type, config.moe_alltoall_2d = "alltoall", True
    config.finalize()
    # Set afterwards, since Megatron refuses it with the allgather dispatcher. That only needs equal
    # lengths across ranks, which packing and generation provide.
    config.variable_seq_lengths = True
    return config


def _activation(model: Model) -> dict[str, Any]:
    if not model.own_fields.gated_linear_unit:
        return {"activation_func": _squared_relu}
    if model.options.gelu:
        return {"activation_func": partial(F.gelu, approximate="tanh")}
    if model.options.swiglu_limit is None:
        return {"activation_func": F.silu}
    return {
        "activation_func": partial(_swish, model.options.swiglu_alpha),
        "activation_func_clamp_value": model.options.swiglu_limit,
        "glu_linear_offset": model.options.swiglu_offset,
    }


def _squared_relu(values: Tensor) -> Tensor:
    return values.relu().square()


def _swish(slope: float, values: Tensor) -> Tensor:
    return values * (values * slope).sigmoid()
