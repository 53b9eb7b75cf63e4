"""The schema of `policy.generation.vllm_cfg`, and of the FP8 keys that both engines have."""

from typing import Annotated, Literal

from typing_extensions import TypedDict

from nemo_rl_moe.config.schema.marks import (
    NO_VISION,
    Count,
    Flag,
    Honoured,
    NoEffect,
    Open,
    Positive,
    PositiveShare,
    Size,
    Text,
    Unsupported,
    section,
)

_NO_SERVER = NoEffect("it configures vLLM's HTTP server; agents use our endpoint")
_NO_REFIT_SERVER = NoEffect("weight updates go from rank to rank, without a server")
_NO_METRICS = NoEffect("vLLM's own metrics are not collected")
NO_FP8_CACHE = "A quantised KV cache changes what is sampled; use auto."


@section
class Fp8Config(TypedDict, total=False):
    """The keys that say how an engine's weights are quantised, where its `precision` is fp8."""

    num_first_layers_in_bf16: Annotated[
        Count, Honoured("With fp8, so many first layers stay unquantised.", 0)
    ]
    num_last_layers_in_bf16: Annotated[
        Count, Honoured("With fp8, so many last layers stay unquantised.", 0)
    ]
    quantization_ignored_layer_kws: Annotated[
        list[Text] | None,
        Honoured("With fp8, a module whose name holds one of these stays unquantised.", None),
    ]
    pow2_weight_scaling_factors: Annotated[
        Flag, Honoured("With fp8, the weights' scales are powers of two.", False)
    ]


@section
class VllmConfig(Fp8Config, total=False):
    tensor_parallel_size: Annotated[
        Size, Honoured("TP: ranks that split each layer. They may span nodes.", 1)
    ]
    pipeline_parallel_size: Annotated[Size, Honoured("PP: stages that split the layers.", 1)]
    expert_parallel_size: Annotated[
        Size, Honoured("EP: ranks that split the experts whole. 1, or a multiple of TP.", 1)
    ]
    enable_expert_parallel: Annotated[Flag, NoEffect("an expert_parallel_size above 1 enables it")]
    gpu_memory_utilization: Annotated[
        PositiveShare,
        Honoured("The share of a GPU for vLLM's weights, workspace and KV cache.", 0.6),
    ]
    max_model_len: Annotated[
        Size | None,
        Honoured("A sequence ends here, or at max_total_sequence_length if that is less.", None),
    ]
    enforce_eager: Annotated[
        Flag, Honoured("No compilation and no CUDA graphs. On cpu there never are any.", False)
    ]
    precision: Annotated[
        Literal["float32", "bfloat16", "float16", "fp8"],
        Honoured(
            "Of vLLM's weights and activations; absent follows policy.precision. fp8 quantises the "
            "linear layers in blocks, and keeps the rest in bfloat16."
        ),
    ]
    use_deep_gemm: Annotated[
        Flag, Honoured("With fp8, use DeepGEMM's kernels; absent is vLLM's choice.")
    ]
    pow2_activation_scaling_factors: Annotated[
        Flag,
        Honoured(
            "With fp8, the activations' scales are powers of two. It needs use_deep_gemm and "
            "pow2_weight_scaling_factors.",
            False,
        ),
    ]
    fp32_lm_head: Annotated[
        Flag, Honoured("Compute logits in float32; absent follows megatron_cfg.fp32_lm_head.")
    ]
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"],
        Honoured(
            "The KV cache has the type of the activations.",
            "auto",
            dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), NO_FP8_CACHE),
        ),
    ]
    logprobs_mode: Annotated[
        Literal["processed_logprobs", "raw_logprobs", "processed_logits", "raw_logits"],
        Honoured(
            "Log-probabilities are those after temperature, top-k and top-p, as in training.",
            "processed_logprobs",
            dict.fromkeys(
                ("raw_logprobs", "processed_logits", "raw_logits"),
                "The loss needs the distribution that was sampled from; use processed_logprobs.",
            ),
        ),
    ]
    enable_prefix_caching: Annotated[
        Flag, Honoured("Prefill a prompt once for its group; absent is vLLM's choice.")
    ]
    env_vars: Annotated[
        dict[str, str | int | float | bool] | None,
        Honoured("Set in vLLM's processes. A switch becomes 1 or 0.", None),
    ]
    stall_timeout_seconds: Annotated[
        Positive | None,
        Honoured(
            "A replica that makes no progress for so long is hung. Null is 20 on cpu, and 300 on "
            "cuda, where any step may have to compile a kernel.",
            None,
        ),
    ]

    async_engine: Annotated[
        Flag, NoEffect("completions are always batched continuously, and scored as they end")
    ]
    skip_tokenizer_init: Annotated[Flag, NoEffect("vLLM takes and returns token ids")]
    load_format: Annotated[Text, NoEffect("vLLM gets its weights from the policy, never a file")]
    cap_max_tokens_to_context: Annotated[
        Flag, NoEffect("a completion always ends where its sequence is full")
    ]
    enable_return_routed_experts: Annotated[
        Flag, NoEffect("policy.router_replay.enabled decides whether they are returned")
    ]
    use_tqdm: Annotated[Flag, NoEffect("the terminal shows the run's own progress")]
    distributed_executor_backend: Annotated[Text, NoEffect("the placement decides where vLLM runs")]
    enable_vllm_metrics_logger: Annotated[Flag, _NO_METRICS]
    vllm_metrics_logger_interval: Annotated[Positive, _NO_METRICS]
    video: Annotated[Open, NO_VISION]
    reset_encoder_cache_after_weight_update: Annotated[Flag, NO_VISION]
    http_refit_api_key_env_var: Annotated[Text, _NO_REFIT_SERVER]
    http_refit_server_port: Annotated[Count, _NO_REFIT_SERVER]
    zmq_refit_server_port: Annotated[Count, _NO_REFIT_SERVER]
    http_server_serving_chat_kwargs: Annotated[Open, _NO_SERVER]
    tool_parser_plugin: Annotated[Text, _NO_SERVER]
    reasoning_parser_plugin: Annotated[Text, _NO_SERVER]

    is_mx: Annotated[
        Flag,
        Unsupported(
            "MXFP8 rollouts need Blackwell's kernels, and are not built. Set it to false for FP8 "
            "in blocks of 128 x 128."
        ),
    ]
    expose_http_server: Annotated[
        Flag, Unsupported("Set it to false. A source's `agent` gets our endpoint.")
    ]
