"""A vLLM process: what it is started with, calls to it, and the watch for its death or a stall."""

import contextlib
import hashlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from nemo_rl_moe import vllm_server
from nemo_rl_moe.engines.top_tokens import TopTokens
from nemo_rl_moe.engines.vllm.spec import VllmSpec
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import EngineFault, RankInfo
from nemo_rl_moe.vllm_server.protocol import ERROR, RESULT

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
    if not on_cpu:
        # vLLM files what it compiles by the rank within a replica, so replicas would overwrite
        # one another's files.
        replica = rank_info.rank // vllm.layout.replica_size
        env["VLLM_CACHE_ROOT"] = str(_cache_root(env) / f"replica_{replica}")

    rank = rank_info.rank % vllm.layout.replica_size
    local_rank = min(rank, rank_info.local_rank)  # among the replica's ranks on this node
    if rank_info.node_gpus:
        # vLLM numbers its GPUs by LOCAL_RANK, so it sees just its replica's.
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


def _cache_root(env: Mapping[str, str]) -> Path:
    """The folder of vLLM's caches, as vLLM finds it."""
    default = os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    return Path(env.get("VLLM_CACHE_ROOT") or default).expanduser()


def write_model_files(spec: PolicySpec, env: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Write the config, and a tokenizer where there are stop strings. The weights come by update.

    Returns vLLM's arguments `model` and `tokenizer`. The first is part of the key of its compile
    cache, so that folder is named after the config and outlasts the run, unlike `scratch`.
    """
    config = json.dumps(spec.hf_config)
    _write_once(scratch / "config.json", config)
    if spec.tokenizer is not None:
        spec.tokenizer.save(str(scratch / "tokenizer.json"))
        tokenizer_config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
        _write_once(scratch / "tokenizer_config.json", tokenizer_config)
    model = _cache_root(env) / "configs" / hashlib.sha256(config.encode()).hexdigest()[:16]
    try:
        model.mkdir(parents=True, exist_ok=True)
        _write_once(model / "config.json", config)
    except OSError:  # an eager vLLM compiles nothing, and runs with a read-only home
        model = scratch
    return {"model": str(model), "tokenizer": str(scratch)}


def _write_once(path: Path, text: str) -> None:
    """Write a file atomically unless it exists, as other ranks may write or read it too."""
    if not path.exists():
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def engine_arguments(spec: PolicySpec, vllm: VllmSpec) -> dict[str, Any]:
    """The arguments of vLLM's `EngineArgs`, except those from `write_model_files`."""
    layout, settings = vllm.layout, spec.settings
    arguments: dict[str, Any] = {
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
        "max_logprobs": max(TopTokens.of(spec).count, 20),  # 20 is its default
        **vllm.arguments,
    }
    if settings["cluster"]["device"] == "cuda":
        arguments["enable_sleep_mode"] = settings["policy"]["generation"]["colocated"]["enabled"]
        arguments["enable_return_routed_experts"] = spec.replays_routes
        return arguments
    layers = spec.model.layers(spec.fields) + spec.model.mtp_blocks(spec.fields) * vllm.drafts
    cache_bytes = vllm.cpu_cache_bytes(settings, layers, spec.algorithm.sequences_per_step)
    arguments.setdefault("kv_cache_memory_bytes", cache_bytes)
    if spec.fields.multi_latent_attention:
        # The CPU's own norm and rotary kernels give wrong results for its slices of a projection.
        arguments.setdefault("compilation_config", {"custom_ops": ["none"]})
    if spec.replays_routes:
        arguments["enable_prefix_caching"] = False  # see vllm_server/routes.py
    return arguments


_BOOT = Path(vllm_server.__file__).with_name("boot.py")
_POLL_SECONDS = 1.0
_BUSY_SHARE = 0.02  # of a core; a process that waits uses less
_LOG_BYTES = 20_000


@dataclass(frozen=True)
class Timeouts:
    """How many seconds a call may go without a message."""

    idle: float  # while the process uses no CPU
    busy: float  # while it does


class VllmProcess:
    """A handle on a vLLM process. A fault ends it and sets `fault`, and later calls do nothing."""

    def __init__(
        self, python: str, env: Mapping[str, str], files: Sequence[int], timeouts: Timeouts
    ) -> None:
        self.fault: EngineFault | None = None
        self.timeouts = timeouts
        self.calling = threading.Lock()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        output = None if "VLLM_LOGGING_LEVEL" in env else self.log
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = psutil.Popen(
                [python, "-P", str(_BOOT), str(theirs.fileno()), str(os.getpid())],
                env=env,
                pass_fds=[theirs.fileno(), *files],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C lets the step finish
            )
        self.connection = Connection(ours.detach())

    def watch_while_idle(self) -> None:
        """Ping the process between calls, so that a fault is noticed while the policy trains."""

        def ping() -> None:
            while not self.fault:
                time.sleep(_POLL_SECONDS)
                self.call("ping")

        threading.Thread(target=ping, daemon=True).start()

    def call(
        self,
        method: str,
        *arguments: Any,
        timeouts: Timeouts | None = None,
        on_progress: Callable[[Any], None] | None = None,
    ) -> None:
        """Run a method of `vllm_server.Server`."""
        phase = "while idle" if method == "ping" else f"during {method}"
        with self.calling:
            if self.fault:
                return
            # A process that has stopped reading would block a long message for good.
            threading.Thread(target=self._send, args=(method, arguments), daemon=True).start()
            try:
                while (message := self._receive(timeouts or self.timeouts))[0] != RESULT:
                    if message[0] == ERROR:
                        return self.end(f"failed {phase}: {message[1][0]}", message[1][1])
                    if on_progress:
                        on_progress(message[1])
            except TimeoutError as error:
                self.end(f"hung {phase}: {error} (see vllm_cfg.stall_timeout_seconds)")
            except (EOFError, OSError):
                self.end(f"died {phase}: it was killed, it crashed, or memory ran out")

    def end(self, summary: str, trace: str = "") -> None:
        """Kill the process and its children. Another thread may be in a call."""
        if self.fault:
            return
        size = os.fstat(self.log.fileno()).st_size
        log = os.pread(self.log.fileno(), _LOG_BYTES, max(size - _LOG_BYTES, 0))
        self.fault = EngineFault(summary, f"{trace}\n{log.decode(errors='replace')}")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its id is ours until we wait for it
        self.process.wait()

    def _send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(OSError):  # `_receive` finds the process gone
            self.connection.send((method, arguments))

    def _receive(self, timeouts: Timeouts) -> tuple[str, Any]:
        began = worked = time.monotonic()
        used = None
        while not self.connection.poll(_POLL_SECONDS):
            now, before, used = time.monotonic(), used, self._cpu_seconds()
            if before is not None and used - before > _BUSY_SHARE * _POLL_SECONDS:
                worked = now
            if now - worked > timeouts.idle or now - began > timeouts.busy:
                raise TimeoutError(f"it made no progress for {now - began:.0f} s")
        return self.connection.recv()

    def _cpu_seconds(self) -> float:
        """The CPU time of the process and of its children, which compile kernels."""
        try:
            family = [self.process, *self.process.children(recursive=True)]
            return sum(sum(process.cpu_times()[:4]) for process in family)
        except psutil.Error:
            return 0.0
