"""The schema of the `data` and `env` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    NO_VISION,
    BelowOne,
    Count,
    Flag,
    Honoured,
    ModelSection,
    NoEffect,
    Open,
    Positive,
    Real,
    Share,
    Size,
    Text,
    Unsupported,
    section,
)
from nemo_rl_moe.config.schema.policy import RoleConfig

_MISPLACED = NoEffect(
    "only the key of this name under data.train, data.validation or data.default is read", loud=True
)
_EVALUATION = NoEffect(
    "it configures NeMo RL's evaluation script; `eval` reads data.validation", loud=True
)
_OTHER_ENVIRONMENT = NoEffect("that environment is not built")


@section
class RewardConfig(TypedDict, total=False):
    function: Annotated[Text, Honoured("What env_name takes. Required.")]
    weight: Annotated[Real, Honoured("Its factor in the sum; 1 when absent.")]
    name: Annotated[
        Text, Honoured("It is logged as train/reward/NAME; the function's name when absent.")
    ]
    timeout_seconds: Annotated[
        Positive, Honoured("A slower call has failed, and counts as a timeout; 10 when absent.")
    ]
    failure_score: Annotated[
        Real | None,
        Honoured(
            "What a call that raises or times out scores, before its weight. When absent, the "
            "source's failure_score decides."
        ),
    ]
    kwargs: Annotated[
        Open,
        Honoured("`function` is then a factory or a class, and is called once with these."),
    ]
    num_workers: Annotated[
        Size, Honoured("Its processes, never more than the cores; 2 when absent.")
    ]
    max_concurrency: Annotated[
        Size,
        Honoured(
            "The most calls under way, whatever the cores. When absent: 64 for an `async def` "
            "function, and one a process for a plain one."
        ),
    ]
    style: Annotated[
        Literal["plain", "trl", "verl"],
        Honoured("Whose arguments it takes; its signature decides when absent."),
    ]


@section
class SourceConfig(TypedDict, total=False):
    dataset_name: Annotated[
        Text, Honoured("A known data set, or ResponseDataset (also when absent) for your own.")
    ]
    data_path: Annotated[
        Text | None,
        Honoured(
            "A file, a glob, a folder or a hub data set; with a known name, a local copy of it."
        ),
    ]
    name: Annotated[
        Text,
        Honoured("In validation/accuracy/NAME; the file's stem or the dataset_name when absent."),
    ]
    subset: Annotated[Text | None, Honoured("The configuration of a hub data set or a folder.")]
    split: Annotated[Text | None, Honoured("The split of a hub data set or a folder.")]
    input_key: Annotated[
        Text, Honoured("The prompt's column; `input`, or verl's `prompt`, when absent.")
    ]
    output_key: Annotated[
        Text,
        Honoured(
            "The answer's column; `output`, or verl's `reward_model.ground_truth`, when absent."
        ),
    ]
    chat_key: Annotated[
        Text,
        Honoured("For `sft`: a whole chat's column; `messages` or `conversations` when absent."),
    ]
    tool_key: Annotated[
        Text, Honoured("For chats and pairs: the tools' column; `tools` when absent.")
    ]
    system_key: Annotated[
        Text | None, Honoured("For chats and pairs: the system message's column.")
    ]
    system_prompt: Annotated[
        Text | None, Honoured("For chats and pairs: the system message of other rows.")
    ]
    prompt_key: Annotated[Text, Honoured("For pairs: the prompt's column; `prompt` when absent.")]
    chosen_key: Annotated[Text, Honoured("For pairs: the better response; `chosen` when absent.")]
    rejected_key: Annotated[Text, Honoured("For pairs: the worse one; `rejected` when absent.")]
    use_preserving_dataset: Annotated[Flag, NoEffect("each row keeps its own keys")]
    last_assistant_turn: Annotated[
        Literal["answer", "prefill"],
        Honoured(
            "Where a chat ends with the assistant: that is the answer (also when absent), "
            "or is continued."
        ),
    ]
    prompt_file: Annotated[Text | None, Honoured("A text in which `{}` stands for the prompt.")]
    system_prompt_file: Annotated[Text | None, Honoured("The system message.")]
    env_name: Annotated[
        Text,
        Honoured(
            "The reward: math (also when absent), exact_match, position_match, last_number, "
            "reward_model, "
            "math_multi_reward, or your own `FILE.py:function` or `package.module:function`."
        ),
    ]
    rewards: Annotated[
        list[RewardConfig] | None, Honoured("Several weighted rewards, in env_name's place.")
    ]
    failure_score: Annotated[
        Real | None,
        Honoured(
            "The reward of an episode whose environment, agent or reward failed. When absent, "
            "that episode is unscored: it is in no baseline, loss or mean reward."
        ),
    ]
    tools: Annotated[
        list[Text] | None, Honoured("Functions that the model may call: `FILE.py:function`.")
    ]
    environment: Annotated[
        Text | None,
        Honoured("`FILE.py:Class`, with `reset` and either `step` or, as in TRL, tool methods."),
    ]
    environment_kwargs: Annotated[Open, Honoured("For that class's constructor.")]
    agent: Annotated[
        Text | None,
        Honoured(
            "`FILE.py:function` of (row, base_url, api_key), which plays each episode through "
            "our OpenAI endpoint. It returns a reward, or None to leave that to the rewards."
        ),
    ]
    timeout_seconds: Annotated[
        Positive,
        Honoured(
            "For one call of a tool or of the environment, and 30 when absent. For an agent's own "
            "work between two replies, and 600 when absent."
        ),
    ]
    num_workers: Annotated[
        Size,
        Honoured("The processes that each tool, environment and agent starts with; 2 when absent."),
    ]
    max_concurrency: Annotated[
        Size,
        Honoured(
            "The most calls of each tool, instances of the environment or episodes of the agent "
            "at a time. When absent: 32 for a plain tool, 256 for an `async def` one, and "
            "every episode, but one at a time for OpenEnv."
        ),
    ]
    split_validation_size: Annotated[
        BelowOne, Honoured("The share of a training source held out for validation.")
    ]
    max_samples: Annotated[
        Count | None, Honoured("Use so many of its rows, drawn at random; null or 0 is all.")
    ]
    seed: Annotated[Count, Honoured("Seeds that split and that draw; grpo.seed when absent.")]
    repeat: Annotated[Size, Honoured("Use each row this many times.")]
    weight: Annotated[
        Positive | None,
        Honoured(
            "Training sources are drawn from in proportion to this; 1 when absent. If no source "
            "has a weight, their sizes decide."
        ),
    ]
    processor: Annotated[
        Text, NoEffect("every prompt goes through prompt_file and the chat template")
    ]
    download_dir: Annotated[Text, NoEffect("hub data sets go to the cache that HF_HOME names")]
    num_frames: Annotated[Any, NO_VISION]
    video_sampling_style: Annotated[Any, NO_VISION]
    video_target_num_patches: Annotated[Any, NO_VISION]
    video_temporal_patch_size: Annotated[Any, NO_VISION]
    video_maintain_aspect_ratio: Annotated[Any, NO_VISION]
    min_generation_tokens: Annotated[Any, NO_VISION]


Sources = SourceConfig | list[SourceConfig] | None


@section
class RestConfig(TypedDict, total=False):
    epochs: Annotated[
        Count,
        Honoured("A prompt that is always or never solved sits out so many epochs; 0 is off.", 0),
    ]
    solved_at: Annotated[
        Real | None,
        Honoured(
            "The lowest reward that solves a prompt. With null, a prompt rests if its rewards are "
            "all equal.",
            None,
        ),
    ]


@section
class DataConfig(TypedDict, total=False):
    train: Annotated[Sources, Honoured("The training prompts: one source or a list. Required.")]
    validation: Annotated[Sources, Honoured("The validation prompts: one source or a list.", None)]
    default: Annotated[SourceConfig | None, Honoured("What a source does not state itself.", None)]
    max_input_seq_length: Annotated[
        Size | None, Honoured("Longer prompts are skipped and counted.", None)
    ]
    max_skipped_share: Annotated[
        Share, Honoured("A run that would skip more of a source's rows is refused.", 0.5)
    ]
    shuffle: Annotated[Flag, Honoured("Shuffle the training prompts each epoch.", True)]
    rest: RestConfig

    num_workers: Annotated[Count, NoEffect("prompts are encoded on the driver as they are drawn")]
    use_multiple_dataloader: Annotated[
        Flag, Unsupported("List the sources under data.train; they are mixed.")
    ]
    val_data_paths: Annotated[Open, Unsupported("List the sources under data.validation.")]
    num_prompts_per_dataloader: Annotated[Any, NoEffect("it configures use_multiple_dataloader")]
    custom_dataloader: Annotated[Any, NoEffect("it configures use_multiple_dataloader")]
    dataset_name: Annotated[Text, _MISPLACED]
    prompt_file: Annotated[Text, _MISPLACED]
    system_prompt_file: Annotated[Text, _MISPLACED]
    split: Annotated[Text, _MISPLACED]
    env_name: Annotated[Text, _MISPLACED]
    processor: Annotated[Text, _MISPLACED]
    repeat: Annotated[Size, _MISPLACED]
    problem_key: Annotated[Text, _EVALUATION]
    solution_key: Annotated[Text, _EVALUATION]
    file_format: Annotated[Text, _EVALUATION]
    add_system_prompt: Annotated[Flag, Unsupported("Give the source a system_prompt_file.")]
    add_bos: Annotated[
        Flag | None,
        Honoured(
            "For `sft` and `dpo`: a chat that lacks BOS gets it. null begins it as `train` would.",
            None,
        ),
    ]
    add_eos: Annotated[
        Flag, Honoured("For `sft` and `dpo`: a chat that lacks EOS gets it, with loss.", True)
    ]
    add_generation_prompt: Annotated[
        Flag, NoEffect("each assistant turn has its header, which never carries loss")
    ]


@section
class MathConfig(TypedDict, total=False):
    num_workers: Annotated[
        Size, Honoured("The most scoring processes; never more than the cores.", 8)
    ]
    timeout_seconds: Annotated[
        Positive, Honoured("A slower verdict scores 0, and counts as a timeout.", 10)
    ]
    math_verify_impl: Annotated[
        Literal["hf_math_verify", "dapo_math_verify"],
        Honoured(
            "Equal by math-verify, or by DAPO's rule on the last `Answer:` line.", "hf_math_verify"
        ),
    ]
    reasoning_delimiter: Annotated[
        Text | None,
        Honoured(
            "Where reasoning ends, for the built-in rewards. `auto` takes it from the chat format, "
            "and gives 0 to reasoning that never ends. With a text, they judge what follows its "
            "last occurrence, and give 0 without one. null judges the whole completion.",
            "auto",
        ),
    ]
    stop_strings: Annotated[Any, Unsupported("State policy.generation.stop_strings.")]
    verifier_type: Annotated[Text, Unsupported("Only the maths verifier is built.", ("math",))]


@section
class BoardConfig(TypedDict, total=False):
    size: Annotated[
        Annotated[Size, Field(ge=2, le=100)], Honoured("The most rows of a board; 3 when absent.")
    ]
    shuffle_moves: Annotated[
        Size, Honoured("The most moves that shuffle it, rounded up to odd; 10 when absent.")
    ]


@section
class GameConfig(TypedDict, total=False):
    game_config: BoardConfig
    max_moves: Annotated[Size, Honoured("An episode ends after so many moves; 30 when absent.")]


@section
class PuzzleConfig(TypedDict, total=False):
    cfg: GameConfig


@section
class RewardRoleConfig(RoleConfig, total=False):
    max_model_len: Annotated[
        Size,
        Honoured(
            "The reward fails for an episode of more tokens, by this model's tokenizer; twice "
            "policy.max_total_sequence_length when absent."
        ),
    ]
    batch_size: Annotated[Size, Honoured("Its train_micro_batch_size.")]
    checkpoint_path: Annotated[Any, Unsupported("Name a checkpoint or an export in model_name.")]
    enabled: Annotated[Flag, NoEffect("a source's env_name or rewards decide whether it runs")]
    processor: Annotated[Text, NoEffect("it reads each episode through its own chat template")]


@section
class EnvConfig(TypedDict, total=False):
    math: MathConfig
    reward_model: Annotated[
        RewardRoleConfig,
        ModelSection("The sequence classifier that gives the reward_model reward."),
    ]
    sliding_puzzle_game: PuzzleConfig
    dapo: Annotated[Open, NoEffect("DAPO's verifier is env.math.math_verify_impl=dapo_math_verify")]
    should_use_nemo_gym: Annotated[Flag, Unsupported("NeMo Gym is not built; set it to false.")]
    should_log_nemo_gym_responses: Annotated[Flag, _OTHER_ENVIRONMENT]
    should_mask_flagged_samples: Annotated[Flag, NoEffect("only NeMo Gym flags samples")]
    nemo_gym: Annotated[Open, _OTHER_ENVIRONMENT]
    code: Annotated[Open, _OTHER_ENVIRONMENT]
    code_jaccard: Annotated[Open, _OTHER_ENVIRONMENT]
    math_multi_reward: Annotated[
        Open, NoEffect("those three rewards only compare text, each in a process of its own")
    ]
