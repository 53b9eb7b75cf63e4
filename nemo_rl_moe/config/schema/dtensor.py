"""The schema of the keys of NeMo RL's DTensor backend: `dtensor_cfg`, `optimizer` and `scheduler`.

`config/dtensor.py` folds them onto `megatron_cfg`, which has their defaults.
"""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    BelowOne,
    Count,
    Flag,
    Honoured,
    MegatronSection,
    NoEffect,
    NonNegative,
    Positive,
    PositiveShare,
    Share,
    Size,
    Text,
    Unsupported,
    section,
)
from nemo_rl_moe.config.schema.megatron import FreezeConfig, MegatronConfig, MomentDtype

_OF_FSDP = NoEffect("it configures FSDP, in whose place Megatron's DDP runs")
_KERNEL = NoEffect("it chooses among Automodel's kernels, and Megatron's layers run")
_UPDATE_KERNEL = NoEffect("it chooses how the same update is computed")
_MASTER_WEIGHTS = NoEffect("the optimizer always keeps float32 master weights")
_PLAIN_ADAM = Unsupported("Only Adam's plain update is built; set it to false.")


@section
class LoRAConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("As megatron_cfg.peft.enabled.")]
    match_all_linear: Annotated[
        Flag, Honoured("Adapt every projection in a layer, whatever the two lists say.")
    ]
    target_modules: Annotated[
        list[Text],
        Honoured("Hugging Face module names or `*` patterns. Two empty lists mean `*_proj`."),
    ]
    exclude_modules: Annotated[list[Text], Honoured("Names or patterns to leave out.")]
    dim: Annotated[Size, Honoured("As megatron_cfg.peft.dim.")]
    alpha: Annotated[Positive, Honoured("As megatron_cfg.peft.alpha.")]
    lora_A_init: Annotated[
        Literal["xavier", "uniform"], Honoured("How A is drawn; uniform is peft's kaiming.")
    ]
    dropout: Annotated[
        BelowOne, Unsupported("Dropout would make the trainer disagree with its rollout; use 0.")
    ]
    dropout_position: Annotated[Text, NoEffect("there is no adapter dropout")]
    use_triton: Annotated[Flag, _KERNEL]


@section
class AutomodelBackendConfig(TypedDict, total=False):
    gate_precision: Annotated[
        Literal["float32", "float64", "torch.float32", "torch.float64"],
        Honoured("As megatron_cfg.moe_router_dtype."),
    ]
    fake_balanced_gate: Annotated[
        Flag, Unsupported("The router always chooses the experts; set it to false.")
    ]
    _target_: Annotated[Text, _KERNEL]
    attn: Annotated[Text, _KERNEL]
    linear: Annotated[Text, _KERNEL]
    rms_norm: Annotated[Text, _KERNEL]
    rope_fusion: Annotated[Flag, _KERNEL]
    experts: Annotated[Text, _KERNEL]
    dispatcher: Annotated[Text, _KERNEL]
    enable_deepep: Annotated[Flag, _KERNEL]
    enable_hf_state_dict_adapter: Annotated[Flag, NoEffect("weights go by Hugging Face name")]
    enable_fsdp_optimizations: Annotated[Flag, _OF_FSDP]


@section
class AutomodelKwargs(TypedDict, total=False):
    backend: AutomodelBackendConfig
    freeze_config: FreezeConfig
    force_hf: Annotated[Flag, _KERNEL]
    use_liger_kernel: Annotated[Flag, _KERNEL]
    attn_implementation: Annotated[Text, _KERNEL]


@section
class MoEParallelizerConfig(TypedDict, total=False):
    lm_head_precision: Annotated[
        Literal["float32", "torch.float32"], Honoured("As megatron_cfg.fp32_lm_head.")
    ]
    ignore_router_for_ac: Annotated[Flag, NoEffect("a recomputed router chooses as it did before")]
    reshard_after_forward: Annotated[Flag, _OF_FSDP]
    wrap_outer_model: Annotated[Flag, _OF_FSDP]


@section
class DTensorConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag,
        Honoured("Megatron takes these keys, `optimizer` and `scheduler` for megatron_cfg.", False),
    ]
    tensor_parallel_size: Annotated[Size, Honoured("As megatron_cfg.tensor_model_parallel_size.")]
    context_parallel_size: Annotated[Size, Honoured("As megatron_cfg.context_parallel_size.")]
    expert_parallel_size: Annotated[Size, Honoured("As megatron_cfg.expert_model_parallel_size.")]
    sequence_parallel: Annotated[
        Flag, Honoured("As in megatron_cfg, but off without TP, and on for experts with TP.")
    ]
    activation_checkpointing: Annotated[Flag, Honoured("Recompute whole layers.")]
    cpu_offload: Annotated[Flag, Honoured("As megatron_cfg.optimizer.optimizer_cpu_offload.")]
    env_vars: Annotated[
        dict[str, str | int | float | bool] | None, Honoured("As megatron_cfg.env_vars.")
    ]
    on_megatron: Annotated[
        MegatronConfig | None,
        MegatronSection("Any keys of megatron_cfg, such as PP. They win over the others here."),
    ]
    lora_cfg: LoRAConfig
    automodel_kwargs: AutomodelKwargs
    moe_parallelizer: MoEParallelizerConfig

    _v2: Annotated[Flag, NoEffect("both versions of the DTensor backend run on Megatron")]
    dp_replicate_size: Annotated[Size, _OF_FSDP]
    defer_fsdp_grad_sync: Annotated[Flag, _OF_FSDP]
    custom_parallel_plan: Annotated[Any, NoEffect("TP splits the layers as Megatron does")]
    clear_cache_every_n_steps: Annotated[
        Count, NoEffect("on_megatron.empty_unused_memory_level releases cached memory")
    ]


@section
class OptimizerArguments(TypedDict, total=False):
    lr: Annotated[NonNegative, Honoured("The rate that the scheduler scales; 0.001 when absent.")]
    betas: Annotated[
        Annotated[list[BelowOne], Field(min_length=2, max_length=2)],
        Honoured("The decay of the two moments; [0.9, 0.999] when absent."),
    ]
    eps: Annotated[Positive, Honoured("Added to the denominator; 1e-8 when absent.")]
    weight_decay: Annotated[
        NonNegative, Honoured("On every weight. When absent, 0.01 for AdamW and otherwise 0.")
    ]
    exp_avg_dtype: Annotated[MomentDtype, Honoured("As in megatron_cfg.optimizer.")]
    exp_avg_sq_dtype: Annotated[MomentDtype, Honoured("As in megatron_cfg.optimizer.")]
    amsgrad: Annotated[Flag, _PLAIN_ADAM]
    maximize: Annotated[Flag, _PLAIN_ADAM]
    foreach: Annotated[Flag, _UPDATE_KERNEL]
    fused: Annotated[Flag, _UPDATE_KERNEL]
    capturable: Annotated[Flag, _UPDATE_KERNEL]
    master_weights: Annotated[Flag, _MASTER_WEIGHTS]
    store_param_remainders: Annotated[Flag, _MASTER_WEIGHTS]


@section
class TorchOptimizerConfig(TypedDict, total=False):
    name: Annotated[
        Text,
        Honoured("torch.optim.AdamW, torch.optim.Adam, or Transformer Engine's FusedAdam."),
    ]
    kwargs: OptimizerArguments


SCHEDULER_MODULE = "torch.optim.lr_scheduler"
# Each class of that module that a recipe may name, with its required and its optional arguments.
SCHEDULERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "ConstantLR": ((), ("factor", "total_iters")),
    "LinearLR": ((), ("start_factor", "end_factor", "total_iters")),
    "PolynomialLR": ((), ("total_iters", "power")),
    "CosineAnnealingLR": (("T_max",), ("eta_min",)),
    "CosineAnnealingWarmRestarts": (("T_0",), ("T_mult", "eta_min")),
    "ExponentialLR": (("gamma",), ()),
    "StepLR": (("step_size",), ("gamma",)),
    "MultiStepLR": (("milestones",), ("gamma",)),
}


def _argument(name: str) -> Honoured:
    takers = (kind for kind, groups in SCHEDULERS.items() if any(name in each for each in groups))
    return Honoured(f"Of {', '.join(takers)}.")


@section
class SchedulerArguments(TypedDict, total=False):
    factor: Annotated[PositiveShare, _argument("factor")]
    start_factor: Annotated[PositiveShare, _argument("start_factor")]
    end_factor: Annotated[Share, _argument("end_factor")]
    total_iters: Annotated[Size, _argument("total_iters")]
    power: Annotated[Positive, _argument("power")]
    T_max: Annotated[Size, _argument("T_max")]
    T_0: Annotated[Size, _argument("T_0")]
    T_mult: Annotated[Size, _argument("T_mult")]
    eta_min: Annotated[NonNegative, _argument("eta_min")]
    gamma: Annotated[Positive, _argument("gamma")]
    step_size: Annotated[Size, _argument("step_size")]
    milestones: Annotated[list[Count], _argument("milestones")]


@section
class SchedulerEntry(TypedDict, total=False):
    name: Annotated[Text, Honoured(f"One of {SCHEDULER_MODULE}'s {', '.join(SCHEDULERS)}.")]
    kwargs: SchedulerArguments
    milestones: Annotated[
        list[Count],
        Honoured("In an entry of its own: the ticks at which the next scheduler takes over."),
    ]


TorchSchedule = SchedulerEntry | list[SchedulerEntry] | None
