"""A run's effective backend values as typed attributes, under Megatron's field names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class OptimizerFields:
    """The fields of Megatron's OptimizerConfig."""

    optimizer: str
    lr: float | None
    min_lr: float | None
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    sgd_momentum: float
    use_distributed_optimizer: bool
    clip_grad: float


@dataclass(frozen=True)
class DDPFields:
    """The fields of Megatron's DistributedDataParallelConfig."""

    grad_reduce_in_fp32: bool
    overlap_grad_reduce: bool
    bucket_size: int | None


@dataclass(frozen=True)
class MtpFields:
    """Megatron's `mtp_` fields, of multi-token prediction. A run without it has none of them."""

    num_layers: int  # the number of depths that have a loss
    loss_scaling_factor: float
    use_repeated_layer: bool
    detach_heads: bool

    @property
    def distinct_layers(self) -> int:
        """The number of the model's MTP layers that train."""
        return min(self.num_layers, 1) if self.use_repeated_layer else self.num_layers

    def needs_embedding_copy(self, stages: int, is_tied: bool) -> bool:
        """Whether the last pipeline stage holds the embedding for MTP alone."""
        return bool(self.num_layers) and stages > 1 and not is_tied


@dataclass(frozen=True)
class BackendFields:
    """The fields of Megatron's TransformerConfig, with those that our MoE modules add.

    A size that the model does not have, which is None in Megatron, is 0 here. `values` has each
    field exactly as Megatron does. The optimizer's and DDP's have the prefix `optimizer.` or
    `ddp.`. Those of multi-token prediction have `mtp.`, as Megatron's config must not get them.
    """

    values: Mapping[str, Any]
    optimizer: OptimizerFields
    ddp: DDPFields
    mtp: MtpFields

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    context_parallel_size: int
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int
    sequence_parallel: bool
    num_layers_in_first_pipeline_stage: int | None
    num_layers_in_last_pipeline_stage: int | None

    bf16: bool
    params_dtype: str
    recompute_granularity: str | None
    recompute_method: str | None
    recompute_num_layers: int
    recompute_modules: list[str]

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    gated_linear_unit: bool
    layernorm_epsilon: float
    layernorm_zero_centered_gamma: bool

    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    add_qkv_bias: bool
    qk_layernorm: bool
    attention_output_gate: bool
    softmax_scale: float | None
    multi_latent_attention: bool
    q_lora_rank: int
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int

    num_moe_experts: int
    moe_ffn_hidden_size: int
    moe_shared_expert_intermediate_size: int
    moe_shared_expert_gate: bool
    moe_layer_freq: int | list[int]
    moe_grouped_gemm: bool
    moe_token_dispatcher_type: str
    moe_expert_precision: str | None
    moe_gradient_scale: bool
    moe_shard_expert_weights: bool
    moe_offload_fsdp_all_gather: bool
    moe_offload_ep_all_gather: bool
    moe_per_layer_logging: bool

    moe_router_topk: int
    moe_router_pre_softmax: bool
    moe_router_score_function: str
    moe_router_topk_scaling_factor: float | None
    moe_router_num_groups: int
    moe_router_group_topk: int
    moe_router_dtype: str | None
    moe_router_load_balancing_type: str
    moe_aux_loss_coeff: float
    moe_z_loss_coeff: float | None
    moe_router_enable_expert_bias: bool
    moe_router_bias_update_rate: float

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "BackendFields":
        return cls(
            values=values,
            optimizer=OptimizerFields(**_read(OptimizerFields, values, "optimizer.")),
            ddp=DDPFields(**_read(DDPFields, values, "ddp.")),
            mtp=MtpFields(**_read(MtpFields, values, "mtp.")),
            **_read(cls, values, ""),
        )

    def changed(self, changes: Mapping[str, Any]) -> "BackendFields":
        return BackendFields.of({**self.values, **changes}) if changes else self


def _read(kind: type, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    fields = {}
    for name, is_size in _attributes(kind):
        value = values.get(prefix + name)
        fields[name] = (value or 0) if is_size else value
    return fields


@cache
def _attributes(kind: Any) -> list[tuple[str, bool]]:
    """List the attributes that mirror a Megatron field, each with whether it is an integer size."""
    nested = ("values", "optimizer", "ddp", "mtp") if kind is BackendFields else ()
    return [
        (each.name, each.type is int)
        for each in dataclasses.fields(kind)
        if each.name not in nested
    ]
