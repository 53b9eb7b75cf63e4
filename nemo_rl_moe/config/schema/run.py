"""The schema of `logger`, `checkpointing` and `cluster`, and of the recipe as a whole."""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.algorithm import GRPOConfig, LossConfig, RewardPenaltiesConfig
from nemo_rl_moe.config.schema.async_rl import AsyncRLConfig
from nemo_rl_moe.config.schema.data import DataConfig, EnvConfig
from nemo_rl_moe.config.schema.distillation import DistillationConfig, OPDConfig
from nemo_rl_moe.config.schema.marks import (
    Count,
    Flag,
    Honoured,
    ModelSection,
    NoEffect,
    Open,
    Positive,
    Size,
    Text,
    Unsupported,
    section,
)
from nemo_rl_moe.config.schema.policy import PolicyConfig, RoleConfig
from nemo_rl_moe.config.schema.ppo import PPOConfig, ValueLossConfig
from nemo_rl_moe.config.schema.preference import DPOConfig, RMConfig
from nemo_rl_moe.config.schema.sft import SFTConfig

TRACKER_OPTIONS = {
    "wandb": ("project", "name", "entity", "group", "job_type", "tags", "notes", "mode", "id"),
    "tensorboard": ("log_dir",),
}

_NO_TRACKER = NoEffect("the trackers are TensorBoard and Weights & Biases", loud=True)
_TRACKER_DETAIL = NoEffect(_NO_TRACKER.reason)
_NO_MONITOR = NoEffect("GPU use is not sampled")
_NO_PORTS = NoEffect("ranks meet through a file, or on a port that the system picks")
_ONE_FORMAT = NoEffect("checkpoints have one format; `export` writes a Hugging Face folder")
_LORA_IS_KNOWN = NoEffect("policy.megatron_cfg.peft decides whether adapters are saved")
_ONE_PERIOD = NoEffect(
    "save_period decides when a run saves, and the latest checkpoint is always kept", loud=True
)


@section
class LoggerConfig(TypedDict, total=False):
    log_dir: Annotated[
        Text, Honoured("Where the metrics, the samples and the resolved recipe go.", "logs")
    ]
    num_val_samples_to_print: Annotated[
        Count, Honoured("Completions shown after each validation.", 0)
    ]
    num_samples_to_save: Annotated[
        Count, Honoured("Completions of each step and validation in samples.jsonl.", 2)
    ]
    profile_steps: Annotated[
        list[Size] | None,
        Honoured("Steps to profile into a trace for Perfetto, such as [3, 4].", None),
    ]
    profile_ranks: Annotated[
        list[Count] | None,
        Honoured("The ranks that run torch's profiler in those steps; null is all.", None),
    ]
    wandb_enabled: Annotated[Flag, Honoured("Also log to Weights & Biases.", False)]
    wandb: Annotated[
        Open, Honoured(f"For wandb.init: {', '.join(TRACKER_OPTIONS['wandb'])}.", None)
    ]
    tensorboard_enabled: Annotated[Flag, Honoured("Also log to TensorBoard.", False)]
    tensorboard: Annotated[
        Open, Honoured("Its `log_dir`, which is otherwise `tensorboard` in logger.log_dir.", None)
    ]
    mlflow_enabled: Annotated[Flag, _NO_TRACKER]
    swanlab_enabled: Annotated[Flag, _NO_TRACKER]
    mlflow: Annotated[Open, _TRACKER_DETAIL]
    swanlab: Annotated[Open, _TRACKER_DETAIL]
    monitor_gpus: Annotated[Flag, _NO_MONITOR]
    gpu_monitoring: Annotated[Open, _NO_MONITOR]


@section
class CheckpointConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Save checkpoints, and resume from the latest.", False)]
    checkpoint_dir: Annotated[
        Text | None, Honoured("null is `checkpoints` in logger.log_dir.", None)
    ]
    save_period: Annotated[
        Size, Honoured("Steps between saves. The last step is always saved.", 10)
    ]
    keep_top_k: Annotated[
        Size | None, Honoured("Keep so many of the best, and the latest; null is all.", None)
    ]
    metric_name: Annotated[
        Annotated[str, Field(pattern=r"^(train|val):.+")] | None,
        Honoured("What is best, such as val:accuracy or train:reward; null is the newest.", None),
    ]
    higher_is_better: Annotated[
        Flag | None, Honoured("Of that metric; null is true for all but a loss.", None)
    ]
    checkpoint_must_save_by: Annotated[
        Annotated[str, Field(pattern=r"^[0-9]+:[0-9]+:[0-9]+:[0-9]+$")] | None,
        Honoured(
            "DD:HH:MM:SS after the start. "
            "The run saves and stops where another step would pass it.",
            None,
        ),
    ]
    save_optimizer: Annotated[
        Flag, Honoured("Without its state, a resumed run is not an unbroken one.", True)
    ]
    allow_other_task: Annotated[
        Flag, Honoured("Resume although the training sources have other names.", False)
    ]
    async_save: Annotated[
        Flag | None,
        Honoured(
            "A step waits only for the copy to host memory, not for the disk; "
            "null is policy.megatron_cfg.checkpoint.async_save.",
            None,
        ),
    ]
    model_save_format: Annotated[Text, _ONE_FORMAT]
    save_consolidated: Annotated[Flag, _ONE_FORMAT]
    model_cache_dir: Annotated[Any, _ONE_FORMAT]
    model_repo_id: Annotated[Any, _ONE_FORMAT]
    is_peft: Annotated[Flag, _LORA_IS_KNOWN]
    peft_config: Annotated[Any, _LORA_IS_KNOWN]
    is_async: Annotated[Flag, NoEffect("it is the DTensor backend's; see async_save")]
    ft_save_period: Annotated[Any, _ONE_PERIOD]
    ft_keep_latest_k: Annotated[Any, _ONE_PERIOD]
    pretrained_checkpoint: Annotated[
        Any, Unsupported("Convert it to Hugging Face form for policy.model_name.")
    ]


@section
class ClusterConfig(TypedDict, total=False):
    num_nodes: Annotated[Size, Honoured("Nodes, with those that only generate.", 1)]
    gpus_per_node: Annotated[Size, Honoured("Ranks on each node.", 1)]
    device: Annotated[Literal["cuda", "cpu"], Honoured("On cpu, a rank is a process.", "cuda")]
    in_process: Annotated[
        Flag, Honoured("Run one rank in the driver's process, without Ray.", False)
    ]
    address: Annotated[
        Text | None,
        Honoured(
            "A Ray cluster's HOST:PORT, `auto`, or `local` for an embedded one; "
            "null is RAY_ADDRESS.",
            None,
        ),
    ]
    endpoint_address: Annotated[
        Text,
        Honoured(
            "The HOST or HOST:PORT at which agents and `serve` reach the model; without a port, "
            "the system picks one.",
            "127.0.0.1",
        ),
    ]
    placement_timeout_seconds: Annotated[
        Positive, Honoured("How long to wait for room on that cluster.", 120)
    ]
    rank_timeout_seconds: Annotated[
        Positive, Honoured("A rank whose process is silent so long has failed.", 300)
    ]
    phase_timeout_seconds: Annotated[
        Positive | None,
        Honoured("The longest that one build, generation, training or save may take.", 14400),
    ]
    max_restarts: Annotated[
        Count,
        Honoured(
            "Failures to survive in all. Workers restart from the last checkpoint; "
            "a replica of vLLM is replaced while training goes on.",
            0,
        ),
    ]
    segment_size: Annotated[
        Size, NoEffect("ranks are ordered by node and GPU, not by NVLink domain")
    ]
    master_port_range_low: Annotated[Size, _NO_PORTS]
    master_port_range_high: Annotated[Size, _NO_PORTS]


@section
class Recipe(TypedDict, total=False):
    grpo: GRPOConfig
    loss_fn: LossConfig
    sft: SFTConfig
    dpo: DPOConfig
    rm: RMConfig
    distillation: DistillationConfig
    on_policy_distillation: OPDConfig
    ppo: PPOConfig
    value_loss_fn: ValueLossConfig
    policy: PolicyConfig
    value: Annotated[RoleConfig, ModelSection("PPO's critic, with the keys of `policy`.")]
    teacher: Annotated[
        RoleConfig, ModelSection("The frozen model of `distillation`, with the keys of `policy`.")
    ]
    data: DataConfig
    env: EnvConfig
    logger: LoggerConfig
    checkpointing: CheckpointConfig
    cluster: ClusterConfig
    async_rl: AsyncRLConfig
    reward_penalties: RewardPenaltiesConfig

    data_plane: Annotated[Open, NoEffect("batches travel through Ray's object store", loud=True)]
