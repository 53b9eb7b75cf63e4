"""The schema of `policy.megatron_cfg`."""

from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    NEEDS_TE,
    NO_VISION,
    Backend,
    BelowOne,
    Count,
    Flag,
    Honoured,
    NoEffect,
    NonNegative,
    Open,
    Positive,
    Precision,
    Share,
    Size,
    SwitchedOff,
    Text,
    Unsupported,
    open_section,
    section,
)


def _moe(doc: str, backend_default: Any, **more: Any) -> Backend:
    return Backend(doc, backend_default=backend_default, step="moe", **more)


def _parallel(doc: str, backend_default: Any, **more: Any) -> Backend:
    return Backend(doc, backend_default=backend_default, step="parallel", **more)


def _optimizer(doc: str, backend_default: Any, **more: Any) -> Backend:
    return Backend(doc, backend_default=backend_default, step="optimizer", **more)


_FOLLOWS_PRECISION = NoEffect(
    "the optimizer follows policy.precision and always keeps float32 master weights"
)
_NO_FLEX = SwitchedOff("it configures the flex dispatcher, in whose place alltoall runs")
_NO_FUSION = SwitchedOff(
    "it needs Transformer Engine, so it is switched off and our own operations run"
)
_FUSED = NoEffect("on a GPU, our own fused kernels run where they fit, whatever the key says")
_NO_INFERENCE_LAYERS = SwitchedOff("generation uses the layers that train")
_NO_GRAPHS = NoEffect("CUDA graphs are not used")
_NO_CONVERSION = NoEffect("Hugging Face weights are read directly, without a conversion")
_CHUNKED_HEAD = NoEffect(
    "logits are only formed where there is loss; policy.logprob_chunk_size bounds them"
)

MomentDtype = Literal["torch.float32", "torch.bfloat16"]
RecomputeModule = Literal[
    "core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"
]


@section
class FreezeConfig(TypedDict, total=False):
    freeze_language_model: Annotated[
        Flag, Unsupported("Nothing would be left to train. To freeze the base weights, use LoRA.")
    ]
    freeze_vision_model: Annotated[Flag, NO_VISION]
    freeze_vision_projection: Annotated[Flag, NO_VISION]
    freeze_vision_tower: Annotated[Flag, NO_VISION]
    freeze_audio_model: Annotated[Flag, NO_VISION]
    freeze_audio_projection: Annotated[Flag, NO_VISION]
    freeze_audio_tower: Annotated[Flag, NO_VISION]


@section
class PeftConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Train LoRA adapters and freeze the base weights.", False)]
    target_modules: Annotated[
        list[Text],
        Honoured(
            "Megatron module names or `*` patterns. Empty means every projection in a layer.", []
        ),
    ]
    exclude_modules: Annotated[list[Text], Honoured("Names or patterns to leave out.", [])]
    module_names: Annotated[
        Literal["megatron", "huggingface"],
        Honoured("Whose names those two lists use: linear_qkv, or q_proj and so on.", "megatron"),
    ]
    dim: Annotated[Size, Honoured("The adapters' rank.", 8)]
    alpha: Annotated[Positive, Honoured("An adapter's output is scaled by alpha / dim.", 32)]
    lora_A_init_method: Annotated[
        Literal["xavier", "kaiming", "normal"], Honoured("How A is drawn.", "xavier")
    ]
    lora_B_init_method: Annotated[
        Literal["zero", "xavier", "kaiming", "normal"], Honoured("How B is drawn.", "zero")
    ]
    dropout: Annotated[
        BelowOne, Unsupported("Dropout would make the trainer disagree with its rollout; use 0.")
    ]
    dropout_position: Annotated[Text, NoEffect("there is no adapter dropout")]
    a2a_experimental: Annotated[
        Flag, NoEffect("adapters only exchange their rank-sized activations")
    ]
    lora_dtype: Annotated[Text | None, NoEffect("adapters follow policy.precision")]


@section
class OptimizerConfig(TypedDict, total=False):
    optimizer: Annotated[
        Literal["adam", "sgd"] | None, _optimizer("AdamW, or SGD with momentum.", "adam")
    ]
    lr: Annotated[
        NonNegative | None, _optimizer("The peak learning rate. Required.", None, takes_none=True)
    ]
    min_lr: Annotated[
        NonNegative | None, _optimizer("Where the decay ends.", None, takes_none=True)
    ]
    weight_decay: Annotated[NonNegative | None, _optimizer("How fast the weights decay.", 0.01)]
    decoupled_weight_decay: Annotated[
        Flag | None, _optimizer("As in AdamW; false adds the decay to Adam's gradient.", True)
    ]
    decay_norms_and_biases: Annotated[
        Flag, Honoured("They decay too, as in a plain torch optimizer.", False)
    ]
    adam_beta1: Annotated[BelowOne | None, _optimizer("Decay of Adam's first moment.", 0.9)]
    adam_beta2: Annotated[BelowOne | None, _optimizer("Decay of Adam's second moment.", 0.999)]
    adam_eps: Annotated[Positive | None, _optimizer("Added to Adam's denominator.", 1e-08)]
    exp_avg_dtype: Annotated[
        MomentDtype,
        Honoured("Adam's first moment is rounded to this, which saves no memory.", "torch.float32"),
    ]
    exp_avg_sq_dtype: Annotated[MomentDtype, Honoured("The same for the second.", "torch.float32")]
    sgd_momentum: Annotated[BelowOne | None, _optimizer("SGD's momentum.", 0.9)]
    use_distributed_optimizer: Annotated[
        Flag | None, _optimizer("Shard Adam's state over data-parallel ranks.", False)
    ]
    clip_grad: Annotated[
        NonNegative | None, _optimizer("The largest gradient norm; 0 turns clipping off.", 1.0)
    ]
    bf16: Annotated[Flag, _FOLLOWS_PRECISION]
    fp16: Annotated[Flag, Unsupported("Use policy.precision=bfloat16 or float32.")]
    params_dtype: Annotated[Text, _FOLLOWS_PRECISION]
    use_precision_aware_optimizer: Annotated[Flag, NEEDS_TE]
    optimizer_cpu_offload: Annotated[
        Flag, Honoured("The moments rest on the host, and visit the device to update.", False)
    ]
    optimizer_offload_fraction: Annotated[Share, Honoured("The share of them that does.", 1.0)]
    overlap_cpu_optimizer_d2h_h2d: Annotated[
        Flag, NoEffect("offloaded moments travel one tensor at a time")
    ]


@section
class SchedulerConfig(TypedDict, total=False):
    tick: Annotated[
        Literal["rollout", "optimizer_step"],
        Honoured(
            "What the schedule counts. Where it is absent, a resumed run counts as it began.",
            "rollout",
        ),
    ]
    lr_decay_style: Annotated[
        Literal["constant", "linear", "cosine", "inverse-square-root"],
        Honoured("The curve after warm-up.", "constant"),
    ]
    lr_decay_iters: Annotated[
        Size | None, Honoured("Ticks until min_lr; null is the length of the run.", None)
    ]
    lr_warmup_iters: Annotated[Count, Honoured("Ticks of linear warm-up.", 0)]
    lr_warmup_init: Annotated[
        NonNegative, Honoured("The learning rate at the start of warm-up.", 0.0)
    ]
    start_weight_decay: Annotated[
        NonNegative | None, Honoured("null is optimizer.weight_decay.", None)
    ]
    end_weight_decay: Annotated[
        NonNegative | None, Honoured("null is optimizer.weight_decay.", None)
    ]
    weight_decay_incr_style: Annotated[
        Literal["constant", "linear", "cosine"],
        Honoured("From start to end over the run.", "constant"),
    ]


@section
class DDPConfig(TypedDict, total=False):
    grad_reduce_in_fp32: Annotated[
        Flag | None,
        Backend("Accumulate and reduce gradients in float32.", backend_default=False, step="ddp"),
    ]
    overlap_grad_reduce: Annotated[
        Flag | None,
        Backend("Reduce gradients during the last backward.", backend_default=False, step="ddp"),
    ]
    bucket_size: Annotated[
        Size | None,
        Backend(
            "Elements in one overlapped reduction.",
            backend_default=None,
            step="ddp",
            takes_none=True,
        ),
    ]
    overlap_param_gather: Annotated[
        Flag, NoEffect("weights are gathered at once, as generation needs them all")
    ]
    average_in_collective: Annotated[
        Flag, NoEffect("the loss is divided by global totals, so gradients are summed")
    ]
    use_custom_fsdp: Annotated[
        Flag,
        NoEffect(
            "Megatron's DDP runs, in which only use_distributed_optimizer and "
            "moe_shard_expert_weights shard anything",
            loud=True,
        ),
    ]
    data_parallel_sharding_strategy: Annotated[Text, NoEffect("it configures Megatron's FSDP")]


_OF_THE_BRIDGE = NoEffect("it configures Megatron-Bridge's checkpoints")


@open_section
class BridgeCheckpointConfig(TypedDict, total=False):
    async_save: Annotated[
        Flag, Honoured("Stands in where checkpointing.async_save is null.", False)
    ]
    ckpt_assume_constant_structure: Annotated[Any, _OF_THE_BRIDGE]
    ckpt_fully_parallel_save_process_group: Annotated[Any, _OF_THE_BRIDGE]
    ckpt_fully_parallel_load_process_group: Annotated[Any, _OF_THE_BRIDGE]
    ckpt_fully_parallel_load_exchange_algo: Annotated[Any, _OF_THE_BRIDGE]


@section
class MegatronConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag,
        Honoured(
            "Megatron-Core is the only training backend.",
            True,
            {False: "Set it to true, or enable dtensor_cfg, whose keys then configure Megatron."},
        ),
    ]

    tensor_model_parallel_size: Annotated[
        Size | None, _parallel("TP: ranks that split attention and dense layers.", 1)
    ]
    pipeline_model_parallel_size: Annotated[
        Size | None, _parallel("PP: stages that split the layers.", 1)
    ]
    context_parallel_size: Annotated[
        Size | None, _parallel("CP: ranks that split a microbatch's tokens.", 1)
    ]
    sequence_parallel: Annotated[
        Flag | None, _parallel("Split tokens over the TP ranks between projections.", False)
    ]
    num_layers_in_first_pipeline_stage: Annotated[
        Size | None, _parallel("For an uneven split.", None, takes_none=True)
    ]
    num_layers_in_last_pipeline_stage: Annotated[
        Size | None, _parallel("For an uneven split.", None, takes_none=True)
    ]
    pipeline_dtype: Annotated[
        Precision | None,
        Honoured(
            "What stages exchange. It must equal policy.precision.",
            refuses={"float16": "Use policy.precision's value."},
        ),
    ]

    expert_model_parallel_size: Annotated[Size | None, _moe("EP: ranks that split the experts.", 1)]
    expert_tensor_parallel_size: Annotated[
        Size | None,
        _moe("ETP: ranks that split each expert; null follows TP.", None, takes_none=True),
    ]
    moe_grouped_gemm: Annotated[
        Flag | None, _moe("true builds RaggedExperts, false Megatron's SequentialMLP.", False)
    ]
    moe_token_dispatcher_type: Annotated[
        Literal["alltoall", "alltoall_2d", "allgather", "flex"] | None,
        _moe("How tokens reach their experts.", "allgather", replaces={"flex": "alltoall"}),
    ]
    moe_expert_precision: Annotated[
        Literal["mxfp8"] | None,
        _moe(
            "Of the routed experts' products; null follows the model.",
            None,
            is_ours=True,
            takes_none=True,
        ),
    ]
    moe_gradient_scale: Annotated[
        Flag | None,
        _moe("Scale an expert's gradient by the mean load over its own.", False, is_ours=True),
    ]
    moe_shard_expert_weights: Annotated[
        Flag | None,
        _moe("Experts rest sharded over the ranks that would copy them.", False, is_ours=True),
    ]
    moe_offload_fsdp_all_gather: Annotated[
        Flag | None,
        _moe(
            "Gather those shards a layer ahead, and sum their gradients, on a side channel.",
            None,
            is_ours=True,
        ),
    ]
    moe_offload_ep_all_gather: Annotated[
        Flag | None,
        _moe("The allgather dispatcher's tokens use a side channel.", None, is_ours=True),
    ]
    moe_offload_all_gathers: Annotated[
        Flag | None,
        _moe("Stands for both of those, where they are not stated.", False, is_ours=True),
    ]
    moe_router_dtype: Annotated[
        Literal["fp32", "fp64"] | None,
        _moe("The router's precision; null follows the model.", None, takes_none=True),
    ]
    moe_router_load_balancing_type: Annotated[
        Literal["none", "aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn"] | None,
        _moe(
            "The auxiliary loss: over each sequence (seq_aux_loss) "
            "or over the optimizer step (the other two).",
            "aux_loss",
            refuses={
                "sinkhorn": "It makes a token's experts depend on its batch; use none or aux_loss."
            },
        ),
    ]
    moe_aux_loss_coeff: Annotated[NonNegative | None, _moe("The auxiliary loss's weight.", 0.0)]
    moe_z_loss_coeff: Annotated[
        NonNegative | None, _moe("The router z-loss's weight.", None, takes_none=True)
    ]
    moe_router_enable_expert_bias: Annotated[
        Flag | None, _moe("Add a bias to sigmoid scores when choosing experts.", False)
    ]
    moe_router_bias_update_rate: Annotated[
        NonNegative | None, _moe("The bias's move toward even load, each step.", 0.001)
    ]
    freeze_moe_router: Annotated[Flag, Honoured("Leave the routers' weights as they are.", False)]
    fp32_lm_head: Annotated[
        Flag, Honoured("The output layer gives float32 logits, in training and generation.", False)
    ]
    moe_router_num_groups: Annotated[
        Size | None,
        _moe("Groups of experts; null is none.", None, takes_none=True, target_may_lack=True),
    ]
    moe_router_group_topk: Annotated[
        Size | None,
        _moe(
            "Groups that a token may use; null is all.", None, takes_none=True, target_may_lack=True
        ),
    ]
    moe_per_layer_logging: Annotated[
        Flag | None, _moe("Log every layer's load on every expert.", False, target_may_lack=True)
    ]

    activation_checkpointing: Annotated[
        Flag | None, Honoured("Recompute activations in the backward pass.")
    ]
    recompute_granularity: Annotated[
        Literal["full", "selective"] | None,
        Honoured("Whole layers (also when absent), or recompute_modules."),
    ]
    recompute_modules: Annotated[
        list[RecomputeModule] | None, Honoured("What selective recomputes; null is core_attn.")
    ]
    empty_unused_memory_level: Annotated[
        Literal[0, 1, 2],
        Honoured(
            "Release cached CUDA memory: 1 between phases, 2 also after each optimizer step.", 0
        ),
    ]
    model_overrides: Annotated[
        Open, Honoured("TransformerConfig fields that have no key of their own.")
    ]
    env_vars: Annotated[
        dict[str, str | int | float | bool] | None,
        Honoured("Set in every worker before torch is imported.", None),
    ]

    peft: PeftConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    distributed_data_parallel_config: DDPConfig

    apply_rope_fusion: Annotated[Flag, _FUSED]
    bias_activation_fusion: Annotated[Flag, _FUSED]
    gradient_accumulation_fusion: Annotated[Flag, _FUSED]
    moe_permute_fusion: Annotated[Flag, _NO_FUSION]
    moe_router_fusion: Annotated[Flag, _NO_FUSION]
    use_fused_weighted_squared_relu: Annotated[Flag, NEEDS_TE]
    attention_backend: Annotated[Text, NoEffect("attention runs through PyTorch's fused kernels")]
    transformer_impl: Annotated[
        Text, NoEffect("layers are built from Megatron's local modules and ours")
    ]
    moe_shared_expert_overlap: Annotated[
        Flag, SwitchedOff("it is switched off: our `alltoall` overlaps shared experts by itself")
    ]
    moe_enable_deepep: Annotated[
        Flag,
        SwitchedOff(
            "DeepEP is not built, so it is switched off and tokens travel by all-to-all", loud=True
        ),
    ]
    inference_moe_token_dispatcher_type: Annotated[Text, _NO_INFERENCE_LAYERS]
    inference_grouped_gemm_backend: Annotated[Text, _NO_INFERENCE_LAYERS]
    moe_pad_experts_for_cuda_graph_inference: Annotated[Flag, SwitchedOff(_NO_GRAPHS.reason)]
    hybridep_num_ranks_per_nvlink_domain: Annotated[Size, NoEffect(_NO_FLEX.reason)]
    hybridep_use_mnnvl: Annotated[Flag, NoEffect(_NO_FLEX.reason)]
    track_moe_metrics: Annotated[Flag, NoEffect("the load on the experts is always logged")]
    clear_memory_caches_before_refit: Annotated[
        Flag, NoEffect("empty_unused_memory_level decides when cached memory is released")
    ]
    radio_force_cpe_eval_mode: Annotated[Flag, NO_VISION]
    freeze_vision_model: Annotated[Flag, NO_VISION]
    freeze_vision_projection: Annotated[Flag, NO_VISION]
    freeze_sound_encoder: Annotated[Flag, NO_VISION]
    freeze_sound_projection: Annotated[Flag, NO_VISION]
    moe_flex_dispatcher_backend: Annotated[Text, SwitchedOff(_NO_FLEX.reason, loud=True)]
    moe_hybridep_num_sms: Annotated[Size, _NO_FLEX]
    moe_hybridep_prepad_packed_inputs: Annotated[Flag, _NO_FLEX]
    moe_deepep_num_sms: Annotated[Size, _NO_FLEX]
    defer_fp32_logits: Annotated[Flag, _CHUNKED_HEAD]
    use_fused_linear_logprobs: Annotated[Flag, _CHUNKED_HEAD]
    fused_linear_logprobs_chunk_size: Annotated[Size, _CHUNKED_HEAD]
    use_linear_ce_fusion_loss: Annotated[Flag, _CHUNKED_HEAD]
    linear_ce_fusion_chunk_size: Annotated[Size, _CHUNKED_HEAD]
    cuda_graph_impl: Annotated[Any, _NO_GRAPHS]
    cuda_graph_modules: Annotated[Any, _NO_GRAPHS]
    cuda_graph_scope: Annotated[Any, _NO_GRAPHS]
    cuda_graph_warmup_steps: Annotated[Count, _NO_GRAPHS]
    force_reconvert_from_hf: Annotated[Flag, _NO_CONVERSION]
    converter_type: Annotated[Text, _NO_CONVERSION]
    checkpoint: BridgeCheckpointConfig
    use_gloo_process_groups: Annotated[
        Flag, NoEffect("only Megatron's own checkpoints need those groups")
    ]
    freeze_config: FreezeConfig
    fine_grained_activation_offloading: Annotated[
        Flag,
        NoEffect(
            "activations stay on the device, where activation_checkpointing shrinks them", loud=True
        ),
    ]
    virtual_pipeline_model_parallel_size: Annotated[
        Size,
        NoEffect("each rank runs one stage, in the plain 1F1B schedule", loud=True, off=(1,)),
    ]
    pipeline_model_parallel_layout: Annotated[
        Any,
        NoEffect(
            "the layers are split as num_layers_in_first_pipeline_stage and "
            "num_layers_in_last_pipeline_stage say, or else as evenly as possible",
            loud=True,
        ),
    ]
    offload_modules: Annotated[Any, NoEffect("it configures fine_grained_activation_offloading")]
    train_iters: Annotated[
        Count, NoEffect("the length of the run comes from grpo.max_num_steps and the data")
    ]

    mtp_num_layers: Annotated[
        Count,
        Honoured("Train multi-token prediction (MTP) of so many further tokens. 0 is off.", 0),
    ]
    mtp_loss_scaling_factor: Annotated[
        NonNegative, Honoured("The weight of the MTP loss, which is the mean over its depths.", 0.1)
    ]
    mtp_use_repeated_layer: Annotated[
        Flag, Honoured("Use the model's first MTP layer at every depth.", False)
    ]
    mtp_detach_heads: Annotated[
        Flag,
        Honoured("The MTP loss trains only the MTP layers, which are clipped apart.", False),
    ]

    fp8_cfg: Annotated[
        Open, Unsupported("Set fp8_cfg.enabled=false; for the experts, see moe_expert_precision.")
    ]
