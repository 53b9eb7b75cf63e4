"""Megatron-Core's defaults for every field that a recipe or a family sets.

A test holds them to both versions.
"""

from importlib import metadata
from typing import Any

_TRANSFORMER_0_16: dict[str, Any] = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "sequence_parallel": False,
    "num_layers_in_first_pipeline_stage": None,
    "num_layers_in_last_pipeline_stage": None,
    "bf16": False,
    "params_dtype": "float32",
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "recompute_modules": None,
    "num_layers": 0,
    "hidden_size": 0,
    "num_attention_heads": 0,
    "num_query_groups": None,
    "kv_channels": None,
    "ffn_hidden_size": None,
    "normalization": "LayerNorm",
    "layernorm_epsilon": 1e-5,
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "softmax_scale": None,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "multi_latent_attention": False,
    "num_moe_experts": None,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_layer_freq": 1,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_dtype": None,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_bias_update_rate": 1e-3,
    "moe_per_layer_logging": False,
}


def transformer_defaults(version: str) -> dict[str, Any]:
    if version.startswith("0.16."):
        return _TRANSFORMER_0_16
    return _TRANSFORMER_0_16 | {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}


try:
    TRANSFORMER = transformer_defaults(metadata.version("megatron-core"))
except metadata.PackageNotFoundError:  # recipes can be checked without it
    TRANSFORMER = _TRANSFORMER_0_16

# Fields that our MoE modules add to TransformerConfig.
EXTENSIONS: dict[str, Any] = {
    "moe_gradient_scale": False,
    "moe_shard_expert_weights": False,
    "moe_offload_all_gathers": False,
    "moe_offload_fsdp_all_gather": None,
    "moe_offload_ep_all_gather": None,
    "moe_expert_precision": None,
}

OPTIMIZER: dict[str, Any] = {
    "optimizer": "adam",
    "lr": None,
    "min_lr": None,
    "weight_decay": 0.01,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_eps": 1e-8,
    "sgd_momentum": 0.9,
    "use_distributed_optimizer": False,
    "clip_grad": 1.0,
}

DDP: dict[str, Any] = {
    "grad_reduce_in_fp32": False,
    "overlap_grad_reduce": False,
    "bucket_size": None,
}

# What Megatron's `__post_init__` puts in place of None.
DERIVED = {
    "expert_tensor_parallel_size": lambda fields: fields["tensor_model_parallel_size"],
    "recompute_modules": lambda fields: ["core_attn"],
}

UMBRELLAS = {
    "moe_offload_fsdp_all_gather": "moe_offload_all_gathers",
    "moe_offload_ep_all_gather": "moe_offload_all_gathers",
}
