"""Build one rank of a vLLM replica.

Each rank is a process that runs the whole engine in step with its peers, which is vLLM's external
launcher. So a replica can span nodes without a Ray of its own.
"""

import datetime
import os
import socket
from typing import Any

import torch.distributed as dist
from vllm import EngineArgs, LLMEngine
from vllm.distributed import get_tp_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.platforms import current_platform
from vllm.utils import network_utils
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

from nemo_rl_moe.vllm_server import cpu_repairs
from nemo_rl_moe.vllm_server.weights import BucketReceiver

_TRANSFER_BACKEND = "nemo_rl_moe"
_TIMEOUT = datetime.timedelta(days=1)  # the rank that started this process notices a stall


class Executor(ExecutorWithExternalLauncher):
    def _distributed_args(self) -> tuple[str, int, int]:
        """Give each process a name of its own, as the process group exists already.

        On a CPU, ranks of one name would talk through shared memory, where they spin while they
        wait and leave files behind when they are killed. These use gloo.
        """
        _, rank, local_rank = super()._distributed_args()
        return f"file://{os.getpid()}", rank, local_rank


def build_engine(arguments: dict[str, Any], rendezvous: str | tuple[str, int, int]) -> Any:
    network_utils._get_open_port = _open_port
    if current_platform.is_cpu():
        cpu_repairs.allow_expert_parallelism()
        cpu_repairs.allow_ungrouped_sigmoid_routers()
    WeightTransferEngineFactory.register_engine(_TRANSFER_BACKEND, BucketReceiver)
    config = EngineArgs(
        **arguments,
        distributed_executor_backend="external_launcher",
        weight_transfer_config={"backend": _TRANSFER_BACKEND},
    ).create_engine_config()
    _join(rendezvous)
    engine = LLMEngine(config, Executor, log_stats=False)
    if current_platform.is_cpu() and config.parallel_config.pipeline_parallel_size > 1:
        cpu_repairs.allow_pipeline_parallelism(engine.model_executor.driver_worker.model_runner)
    if not get_tp_group().is_first_rank:
        # Only the first TP rank's worker returns routed experts, and any other rank's scheduler
        # would fail for want of them.
        engine.engine_core.engine_core.scheduler.aux_output_connector = None
    return engine


def _join(rendezvous: str | tuple[str, int, int]) -> None:
    """Make the process group for vLLM, whose own store would listen on every interface."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: dist.Store
    if isinstance(rendezvous, str):
        store = dist.FileStore(rendezvous, ranks)
    else:
        host, port, listener = rendezvous
        first = rank == 0
        store = dist.TCPStore(
            host, port, ranks, first, _TIMEOUT, master_listen_fd=listener if first else None
        )
    dist.init_process_group(
        current_platform.dist_backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT
    )


def _open_port(*_: Any, **__: Any) -> int:
    """A free port of this node's address. vLLM's own search binds every interface."""
    host = os.environ["VLLM_HOST_IP"]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])
