"""The schema of the `distillation` and `on_policy_distillation` sections."""

from typing import Annotated

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.algorithm import AsyncConfig, OnPolicyConfig
from nemo_rl_moe.config.schema.marks import (
    Count,
    Flag,
    Honoured,
    Integer,
    Open,
    Size,
    Text,
    section,
)


@section
class DistillationConfig(OnPolicyConfig, total=False):
    num_prompts_per_step: Annotated[Size, Honoured("Prompts a step.", 128)]
    num_generations_per_prompt: Annotated[Size, Honoured("The student's completions of each.", 1)]
    topk_logits_k: Annotated[
        Size, Honoured("The KL covers this many tokens: the teacher's likeliest at each place.", 64)
    ]
    max_num_steps: Annotated[Size, Honoured("The run ends here, or when the epochs do.", 1000)]
    max_num_epochs: Annotated[Size, Honoured("Passes over the training prompts.", 10)]
    async_distillation: AsyncConfig

    val_period: Annotated[Integer, Honoured("Steps between validations; 0 or less is never.", 0)]
    val_at_start: Annotated[Flag, Honoured("Validate before the first step.", False)]
    max_val_samples: Annotated[
        Count | None,
        Honoured("The most validation prompts, shared evenly by the sources; null is all.", 512),
    ]


@section
class TeacherPlacementConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag, Honoured("Each teacher has GPUs of its own; otherwise all share the policy's.", False)
    ]
    default_teacher_cfg: Annotated[
        Open,
        Honoured(
            "For every teacher: `num_nodes`, `gpus_per_node`, `precision`, `micro_batch_size`, "
            "`hf_config_overrides`, and keys of megatron_cfg, which may also be under "
            "`megatron_cfg_overrides`.",
            None,
        ),
    ]
    teacher_overrides: Annotated[
        dict[str, Open] | None, Honoured("The same keys for single teachers, by name.", None)
    ]


@section
class OPDConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("It must be true with grpo.adv_estimator.name=opd.", False)]
    teacher_model_by_agent_name: Annotated[
        dict[str, Text | None],
        Honoured("Each teacher's model, by the name of the training source that it teaches.", {}),
    ]
    default_teacher_alias: Annotated[
        Text | None, Honoured("The one of those names that teaches the other sources.", None)
    ]
    strict_agent_name_match: Annotated[
        Flag, Honoured("Refuse a source without a teacher of its own name.", False)
    ]
    deduplicate_shared_teacher_checkpoints: Annotated[
        Flag, Honoured("Load a model once, under the first name that it has.", True)
    ]
    non_colocated_teachers: TeacherPlacementConfig
