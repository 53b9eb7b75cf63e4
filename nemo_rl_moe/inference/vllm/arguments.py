"""What a vLLM process is started with: its model folder, its arguments and its environment."""

import ipaddress
import json
import os
import sys
from pathlib import Path
from typing import Any

from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.spec.vllm import VllmSpec
from nemo_rl_moe.types import RankInfo

# Without these, vLLM reports its use to its makers, and may ask a model hub for files.
_OFFLINE = dict.fromkeys(
    ("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"
)
_OF_OUR_INTERPRETER = ("PYTHONPATH", "PYTHONHOME")
_OF_THE_POLICY = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUDA_DEVICE_MAX_CONNECTIONS")


def environment(vllm: VllmSpec, rank_info: RankInfo, python: str, on_cpu: bool) -> dict[str, str]:
    dropped = _OF_THE_POLICY + (() if python == sys.executable else _OF_OUR_INTERPRETER)
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    # vLLM builds kernels with the tools beside its interpreter.
    env["PATH"] = os.pathsep.join(filter(None, [os.path.dirname(python), env.get("PATH")]))
    if on_cpu:
        env["TORCHDYNAMO_DISABLE"] = "1"  # or the first request compiles for minutes
        env["VLLM_MLA_DISABLE"] = "1"  # the CPU's kernel takes DeepSeek's own widths only
        env["OMP_NUM_THREADS"] = str(rank_info.threads)
    env |= vllm.env_vars

    rank = rank_info.rank % vllm.layout.replica_size
    local_rank = min(rank, rank_info.local_rank)  # among the replica's ranks on this node
    if rank_info.node_gpus:
        # vLLM's own all-reduce must see its peers' GPUs, which Ray hides from each rank.
        first = rank_info.local_rank - local_rank
        count = vllm.layout.replica_size - (rank - local_rank)
        env["CUDA_VISIBLE_DEVICES"] = ",".join(rank_info.node_gpus[first : first + count])
    if ipaddress.ip_address(rank_info.address).is_loopback:
        env["GLOO_SOCKET_IFNAME"] = env["NCCL_SOCKET_IFNAME"] = "lo"
    return {
        **env,
        **_OFFLINE,
        "VLLM_HOST_IP": rank_info.address,  # or it opens a socket to a public address to learn it
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(vllm.layout.replica_size),
    }


def write_model_folder(spec: PolicySpec, folder: Path) -> None:
    """A config, and a tokenizer where there are stop strings. The weights come by update."""
    files = {"config.json": spec.vllm_config}
    if spec.tokenizer is not None:
        spec.tokenizer.save(str(folder / "tokenizer.json"))
        files["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def engine_arguments(spec: PolicySpec, vllm: VllmSpec, folder: Path) -> dict[str, Any]:
    """For vLLM's `EngineArgs`."""
    layout, settings = vllm.layout, spec.settings
    arguments = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": spec.tokenizer is None,
        "generation_config": "vllm",  # no sampling defaults of the model's
        "logprobs_mode": "processed_logprobs",
        "dtype": vllm.dtype,
        "max_model_len": vllm.max_model_len,
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
        "data_parallel_size": layout.dp,
        "enable_expert_parallel": layout.ep > 1,
        **vllm.arguments,
    }
    if settings["cluster"]["device"] == "cuda":
        arguments["enable_sleep_mode"] = settings["policy"]["generation"]["colocated"]["enabled"]
        arguments["enable_return_routed_experts"] = spec.replays_routes
        return arguments
    layers = spec.model.layers(spec.fields)
    arguments.setdefault("kv_cache_memory_bytes", vllm.cpu_cache_bytes(settings, layers))
    if spec.fields.multi_latent_attention:
        # The CPU's own norm and rotary kernels give wrong results for its slices of a projection.
        arguments.setdefault("compilation_config", {"custom_ops": ["none"]})
    if spec.replays_routes:
        arguments["enable_prefix_caching"] = False  # see vllm_server/routes.py
    return arguments
