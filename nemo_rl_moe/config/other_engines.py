"""Fold a recipe for SGLang, TensorRT-LLM or Dynamo onto vLLM's keys.

The sampling keys of `policy.generation` are the same for every engine. The engine's own section
gives the parallel sizes, the precision and the limits, and `vllm_cfg` whatever that leaves open.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from nemo_rl_moe.config.folding import Folding, respell
from nemo_rl_moe.config.inactive import GENERATION
from nemo_rl_moe.config.keys import leaves
from nemo_rl_moe.config.validation import validate


@dataclass(frozen=True)
class _Engine:
    """An engine of NeMo RL's. Its keys are given from `policy.generation` downward."""

    name: str
    twins: Mapping[str, str]  # each of its keys that vLLM has too, with vLLM's
    # Patterns for its keys that cannot change what is sampled. Any other key must be off.
    harmless: str


_ENGINES = {
    "sglang": _Engine(
        "SGLang",
        {
            "sglang_cfg.tp_size": "vllm_cfg.tensor_parallel_size",
            "sglang_cfg.pp_size": "vllm_cfg.pipeline_parallel_size",
            "sglang_cfg.ep_size": "vllm_cfg.expert_parallel_size",
            "sglang_cfg.context_length": "vllm_cfg.max_model_len",
            "sglang_cfg.mem_fraction_static": "vllm_cfg.gpu_memory_utilization",
            "sglang_cfg.dtype": "vllm_cfg.precision",
            "sglang_cfg.kv_cache_dtype": "vllm_cfg.kv_cache_dtype",
            "sglang_cfg.disable_cuda_graph": "vllm_cfg.enforce_eager",
        },
        "sglang_server_config.* sglang_router_config.* model_path random_seed dp_size skip_* "
        "allow_auto_truncate disable_* *cuda_graph* *_backend *torch_compile* enable_dp_attention "
        "max_running_requests *prefill* schedule_* log_* enable_metrics *fault_tolerance "
        "rollout_health_check_*",
    ),
    "trtllm": _Engine(
        "TensorRT-LLM",
        {
            "trtllm_cfg.tensor_parallel_size": "vllm_cfg.tensor_parallel_size",
            "trtllm_cfg.moe_expert_parallel_size": "vllm_cfg.expert_parallel_size",
            "trtllm_cfg.max_model_len": "vllm_cfg.max_model_len",
            "trtllm_cfg.gpu_memory_utilization": "vllm_cfg.gpu_memory_utilization",
            "trtllm_cfg.precision": "vllm_cfg.precision",
            "trtllm_kwargs.kv_cache_config.mamba_ssm_cache_dtype": (
                "vllm_kwargs.mamba_ssm_cache_dtype"
            ),
        },
        # The last two repeat the keys of grpo.async_grpo.
        "moe_tensor_parallel_size async_engine max_batch_size max_num_tokens batch_wait_* "
        "cuda_graph_config.* enable_chunked_prefill kv_cache_config.enable_block_reuse "
        "in_flight_weight_updates recompute_kv_cache_after_weight_updates",
    ),
    # Dynamo serves vLLM, which it configures from `vllm_cfg`.
    "dynamo": _Engine(
        "Dynamo",
        {},
        "engine *_timeout_s metrics_* *_args.*_parser worker_args.exclude_tools_* "
        "worker_args.structural_tag_* worker_args.endpoint_types frontend_args.tokenizer* "
        "frontend_args.router_*",
    ),
}


def fold_other_engine(folding: Folding, inactive: Mapping[str, str]) -> None:
    key = f"{GENERATION}.backend"
    if GENERATION in inactive or (backend := folding.get(key)) not in _ENGINES:
        return
    engine = _ENGINES[backend]
    message = (
        f"{key} = {backend} names {engine.name}, which is not built, so vLLM runs with the same "
        "sampling settings, parallel sizes and precision."
    )
    folding.report("warning", key, message)
    for name in (f"{backend}_cfg", f"{backend}_kwargs"):
        for inner, value in leaves(folding.get(f"{GENERATION}.{name}") or {}):
            _fold_key(folding, engine, name, inner, value)
        folding.drop(f"{GENERATION}.{name}")
    folding.put(key, "vllm", key)
    # The engine's section takes any value, so its values get their types under vLLM's names.
    folding.values, invalid = validate(folding.values, ())
    for target, problem in invalid.items():
        folding.report("error", folding.aliases[target], respell(problem, folding.aliases))


def _fold_key(folding: Folding, engine: _Engine, section: str, inner: str, value: Any) -> None:
    key = f"{GENERATION}.{section}.{inner}"
    if value is None or (inner, value) == ("dtype", "auto"):
        return
    if twin := engine.twins.get(f"{section}.{inner}"):
        folding.aliases[f"{GENERATION}.{twin}"] = key
        folding.put(f"{GENERATION}.{twin}", value, key)
    elif not value or any(fnmatchcase(inner, pattern) for pattern in engine.harmless.split()):
        folding.report("note", key, f"{key} has no effect: vLLM runs in {engine.name}'s place.")
    else:
        message = (
            f"{key} is unsupported. It may change what {engine.name} samples, and vLLM runs in "
            "its place. Set it to null, and state vLLM's own setting in vllm_cfg or vllm_kwargs."
        )
        folding.report("unsupported", key, message)
