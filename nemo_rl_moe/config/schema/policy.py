"""The schema of the `policy` section, apart from `megatron_cfg` and `vllm_cfg`."""

from typing import Annotated, Any, Literal

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.dtensor import DTensorConfig, TorchOptimizerConfig, TorchSchedule
from nemo_rl_moe.config.schema.marks import (
    NO_VISION,
    Count,
    Flag,
    Honoured,
    Integer,
    NoEffect,
    NonNegative,
    Open,
    Positive,
    PositiveShare,
    Precision,
    Size,
    Text,
    Unsupported,
    section,
)
from nemo_rl_moe.config.schema.megatron import MegatronConfig
from nemo_rl_moe.config.schema.vllm import Fp8Config, VllmConfig

SPARSE_TRANSPORTS = ("vllm_zmq_sparse", "vllm_s3_sparse")
_ONE_TRANSPORT = NoEffect(
    "weights travel in buckets: by NCCL between GPUs, by CUDA IPC on a shared GPU, "
    "and by gloo or shared memory on CPUs"
)
_MEGATRON_ENGINE = NoEffect(
    "it configures Megatron's inference server; generation here has its own engine"
)
_OWN_PADDING = NoEffect("a microbatch is padded only as far as its layout needs")
_ONE_PACKER = NoEffect(
    "there is one packer: first-fit decreasing, with a prompt's group kept together"
)
_QUANTISATION = NoEffect("it configures quantisation-aware training")
_NO_PORTS = NoEffect("no engine listens on a port of your choice")
_INTERNAL = NoEffect("NeMo RL sets it for its own workers")
_NO_QUANTISATION = Unsupported("Quantisation-aware training is not built; set it to null.")
_OTHER_ENGINE = Honoured("With that backend, vLLM takes its parallel sizes, precision and limits.")


@section
class TokenizerConfig(TypedDict, total=False):
    name: Annotated[Text | None, Honoured("A hub name or folder; null is the model's.", None)]
    chat_template: Annotated[
        str | None,
        Honoured(
            "`default` is the tokenizer's; null passes the text through; "
            "else Jinja or a .jinja file.",
            "default",
        ),
    ]
    chat_template_kwargs: Annotated[
        Open, Honoured("Variables for the template, such as enable_thinking.", None)
    ]
    keep_special_tokens: Annotated[
        Flag,
        Honoured("Your rewards see special tokens, apart from the one that ends the turn.", True),
    ]
    response_template: Annotated[
        Text | None,
        Honoured(
            "How tool calls are parsed: a format's name, such as hermes, or a .json file. null is "
            "the format in which the chat template writes them, or else the tokenizer's own.",
            None,
        ),
    ]
    use_fastokens: Annotated[Flag, NoEffect("prompts are encoded by the tokenizers library")]
    use_processor: Annotated[Flag, Unsupported("Only text models are built; set it to false.")]
    audio: Annotated[Open, NO_VISION]
    video: Annotated[Open, NO_VISION]


@section
class RewardModelConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag | None, Honoured("A scalar head. The algorithm decides, and this must agree.", None)
    ]
    reward_model_type: Annotated[
        Literal["bradley_terry", "regression"],
        Honoured("`rm` trains by the first; the head is the same in both.", "bradley_terry"),
    ]


@section
class PackingConfig(TypedDict, total=False):
    enabled: Annotated[
        Flag, Honoured("Fill microbatches by tokens rather than by a count of sequences.", True)
    ]
    train_mb_tokens: Annotated[
        Size | None,
        Honoured(
            "Tokens a microbatch; null is max_total_sequence_length x train_micro_batch_size.", None
        ),
    ]
    logprob_mb_tokens: Annotated[Size, NoEffect("every pass uses the training microbatches")]
    algorithm: Annotated[Text, _ONE_PACKER]
    microbatch_order: Annotated[Text, _ONE_PACKER]
    sequence_length_round: Annotated[Size, _OWN_PADDING]
    fuse_loss: Annotated[Flag, NoEffect("the loss always takes a whole microbatch at once")]


@section
class EngineConfig(MegatronConfig, Fp8Config, total=False):
    """The built-in engine's own keys. It may also restate any key of `megatron_cfg`."""

    buffer_size_gb: Annotated[Positive, Honoured("The most GiB of KV cache on a rank.", 10)]
    max_tokens: Annotated[
        Size, Honoured("The most tokens in one forward pass; a longer prompt goes alone.", 16384)
    ]
    draft_tokens: Annotated[
        Count,
        Honoured("The most tokens that a pass guesses from the group, and verifies.", 0),
    ]
    precision: Annotated[
        Literal["fp8"] | None,
        Honoured("fp8 emulates FP8 rollouts: it samples from a copy rounded to FP8 blocks.", None),
    ]
    max_model_len: Annotated[Size, NoEffect("policy.max_total_sequence_length is the limit")]
    num_speculative_tokens: Annotated[
        Count, NoEffect("tokens are decoded one at a time, from the same distribution", loud=True)
    ]
    expose_http_server: Annotated[Flag, Unsupported("There is no HTTP server; set it to false.")]
    block_size_tokens: Annotated[Any, _MEGATRON_ENGINE]
    buffer_guaranteed_fraction: Annotated[Any, _MEGATRON_ENGINE]
    enable_chunked_prefill: Annotated[Any, _MEGATRON_ENGINE]
    enable_prefix_caching: Annotated[Any, _MEGATRON_ENGINE]
    inference_cuda_graph_scope: Annotated[Any, _MEGATRON_ENGINE]
    kv_cache_management_mode: Annotated[Any, _MEGATRON_ENGINE]
    materialize_only_last_token_logits: Annotated[Any, _MEGATRON_ENGINE]
    num_cuda_graphs: Annotated[Any, _MEGATRON_ENGINE]
    parsers: Annotated[Any, _MEGATRON_ENGINE]
    unified_memory_level: Annotated[Any, _MEGATRON_ENGINE]
    use_cuda_graphs_for_non_decode_steps: Annotated[Any, _MEGATRON_ENGINE]
    async_engine: Annotated[Any, _MEGATRON_ENGINE]
    logging_step_interval: Annotated[Any, _MEGATRON_ENGINE]
    mamba_inference_ssm_states_dtype: Annotated[Any, _MEGATRON_ENGINE]
    mamba_inference_conv_states_dtype: Annotated[Any, _MEGATRON_ENGINE]
    refit_backend: Annotated[Any, _ONE_TRANSPORT]


@section
class ResourcesConfig(TypedDict, total=False):
    num_nodes: Annotated[
        Count | None,
        Honoured("Where generation is not colocated: the whole nodes that it takes.", None),
    ]
    gpus_per_node: Annotated[
        Count | None,
        Honoured(
            "The GPUs that it takes of a single node; of several, cluster.gpus_per_node.", None
        ),
    ]


@section
class ColocationConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Generation shares the training ranks.", True)]
    resources: ResourcesConfig


@section
class GenerationConfig(TypedDict, total=False):
    backend: Annotated[
        Literal["megatron", "vllm", "sglang", "trtllm", "dynamo"],
        Honoured("The built-in engine, or vLLM, which also runs for the other three.", "megatron"),
    ]
    max_new_tokens: Annotated[
        Size | None, Honoured("The longest completion, within max_total_sequence_length.", None)
    ]
    temperature: Annotated[NonNegative, Honoured("0 is greedy.", 1.0)]
    top_p: Annotated[
        PositiveShare,
        Honoured("Sample from the fewest tokens that hold this much probability.", 1.0),
    ]
    top_k: Annotated[
        Integer | None, Honoured("Sample from this many tokens; null, 0 or -1 is all.", None)
    ]
    val_temperature: Annotated[NonNegative, Honoured("For validation; absent follows temperature.")]
    val_top_p: Annotated[PositiveShare, Honoured("For validation; absent follows top_p.")]
    val_top_k: Annotated[Integer | None, Honoured("For validation; absent follows top_k.")]
    stop_token_ids: Annotated[
        list[Count] | None,
        Honoured("Tokens that end a completion, beside the model's end tokens.", None),
    ]
    ignore_eos: Annotated[Flag, Honoured("The model's end tokens do not end a completion.", False)]
    stop_strings: Annotated[
        list[Text] | None, Honoured("Texts that end a completion, and stay in it.", None)
    ]
    mcore_generation_config: EngineConfig
    vllm_cfg: VllmConfig
    vllm_kwargs: Annotated[
        Open,
        Honoured("Further arguments of vLLM's EngineArgs, apart from those that we set.", None),
    ]
    sglang_cfg: Annotated[Open, _OTHER_ENGINE]
    sglang_kwargs: Annotated[Open, _OTHER_ENGINE]
    trtllm_cfg: Annotated[Open, _OTHER_ENGINE]
    trtllm_kwargs: Annotated[Open, _OTHER_ENGINE]
    dynamo_cfg: Annotated[Open, Honoured("With that backend, vLLM runs as vllm_cfg says.")]
    colocated: ColocationConfig

    port_range_low: Annotated[Size, _NO_PORTS]
    port_range_high: Annotated[Size, _NO_PORTS]
    model_name: Annotated[Text, NoEffect("policy.model_name is the model that generates")]
    bad_words: Annotated[
        list[Text] | None, Unsupported("No token is barred from sampling; set it to null.")
    ]
    use_async_rollouts: Annotated[
        Flag, NoEffect("completions are always batched continuously, and scored as they end")
    ]
    _pad_token_id: Annotated[Any, _INTERNAL]
    _mtp_weights_from_refit: Annotated[Any, _INTERNAL]
    _debug_payload_metrics: Annotated[Any, _INTERNAL]
    refit_transport: Annotated[
        Text | None,
        Honoured(
            "With `vllm_zmq_sparse` or `vllm_s3_sparse`, a non-colocated engine is sent only the "
            "elements that changed, by NCCL. Otherwise it gets all, as by `nccl_reshard`.",
            None,
            replaces={"nixl": "nccl_reshard"},
        ),
    ]
    refit_cfg: Annotated[Open, _ONE_TRANSPORT]
    quant_cfg: Annotated[Any, _NO_QUANTISATION]
    real_quant: Annotated[Flag, Unsupported("Quantised generation is not built; set it to false.")]
    real_quant_ignore: Annotated[Any, _QUANTISATION]
    real_quant_export_cpu_offload: Annotated[Flag, _QUANTISATION]


@section
class RouterReplayConfig(TypedDict, total=False):
    enabled: Annotated[Flag, Honoured("Train on the experts that the rollout chose.", False)]


@section
class PolicyConfig(TypedDict, total=False):
    model_name: Annotated[
        Text,
        Honoured("A hub name, a folder, or `random:FAMILY` for a tiny random model. Required."),
    ]
    hf_config_overrides: Annotated[
        Open, Honoured("Replaces values of the model's config.json.", None)
    ]
    tokenizer: TokenizerConfig
    precision: Annotated[
        Precision | None,
        Honoured("Of weights and activations.", refuses={"float16": "Use bfloat16 or float32."}),
    ]
    max_total_sequence_length: Annotated[
        Size, Honoured("The most tokens in a prompt and its completion.", 512)
    ]
    train_global_batch_size: Annotated[
        Size | None,
        Honoured("Sequences or pairs an optimizer step; null is the whole rollout.", None),
    ]
    train_micro_batch_size: Annotated[
        Size, Honoured("Sequences or pairs a microbatch, where packing is off.", 4)
    ]
    sequence_packing: PackingConfig
    share_prompts: Annotated[
        Flag, Honoured("Compute once in training what a group's episodes begin with.", True)
    ]
    logprob_chunk_size: Annotated[
        Size | None,
        Honoured("Form logits this many tokens at a time, and again in the backward pass.", None),
    ]
    max_grad_norm: Annotated[
        NonNegative | None, Honoured("Sets clip_grad where that is absent; null is no clipping.")
    ]
    refit_buffer_size_gb: Annotated[
        Positive,
        Honoured("GiB of a weight update's bucket. A larger tensor still travels whole.", 0.5),
    ]
    router_replay: RouterReplayConfig
    megatron_cfg: MegatronConfig
    generation: GenerationConfig
    dtensor_cfg: DTensorConfig
    optimizer: TorchOptimizerConfig
    scheduler: Annotated[
        TorchSchedule,
        Honoured("With dtensor_cfg: one of torch's schedulers, or a list with milestones.", None),
    ]

    logprob_batch_size: Annotated[Size, NoEffect("every pass uses the training microbatches")]
    generation_batch_size: Annotated[
        Size, NoEffect("the KV cache's size decides how many sequences run together")
    ]
    make_sequence_length_divisible_by: Annotated[Size, _OWN_PADDING]
    dynamic_batching: Annotated[
        Open, NoEffect("sequences are never padded to one length; see sequence_packing")
    ]
    offload_optimizer_for_logprob: Annotated[
        Flag, NoEffect("only megatron_cfg.optimizer.optimizer_cpu_offload moves its state")
    ]
    activation_checkpointing_enabled: Annotated[
        Flag, NoEffect("the key is activation_checkpointing, in the backend's section", loud=True)
    ]
    dequantize_base_checkpoint: Annotated[Flag, NoEffect("quantised weights always are, at load")]
    disable_modelopt_layer_spec: Annotated[Flag, _QUANTISATION]
    quant_calib_data: Annotated[Any, _QUANTISATION]
    quant_calib_size: Annotated[Any, _QUANTISATION]
    quant_batch_size: Annotated[Any, _QUANTISATION]
    quant_sequence_length: Annotated[Any, _QUANTISATION]

    draft: Annotated[
        Open, Unsupported("Draft models are not built; set policy.draft.enabled=false.")
    ]
    is_vlm: Annotated[Flag, Unsupported("Only text models are built; set it to false.")]
    pretrained_checkpoint: Annotated[
        Any, Unsupported("Convert it to Hugging Face form for policy.model_name.")
    ]
    reward_model_cfg: RewardModelConfig
    quant_cfg: Annotated[Any, _NO_QUANTISATION]


@section
class RoleResourcesConfig(TypedDict, total=False):
    num_nodes: Annotated[
        Count | None,
        Honoured("The nodes that it has to itself. With neither key, it shares the policy's GPUs."),
    ]
    gpus_per_node: Annotated[
        Count | None, Honoured("Its GPUs on each of them, or those that it takes of a single node.")
    ]


@section
class RoleConfig(PolicyConfig, total=False):
    """The section of a model beside the policy, such as a teacher."""

    resources: RoleResourcesConfig
