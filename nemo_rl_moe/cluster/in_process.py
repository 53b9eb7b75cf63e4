"""`cluster.in_process`: the one rank runs in the driver's own thread, and Ray is never imported."""

import contextlib
import gc
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from nemo_rl_moe.cluster import scratch
from nemo_rl_moe.cluster.guard import LOOPBACK
from nemo_rl_moe.cluster.host import Failure, Host, build, close, cores, name_of
from nemo_rl_moe.cluster.workers import Poll
from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.policy.process import gpu_memory, rank_environment
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import RankInfo, Rendezvous


class InProcess:
    """A Launcher whose only rank runs in the driver's process."""

    # The first device that this process used. Megatron keeps its streams and kernels forever.
    device: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.host = Host()

    def start(
        self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None
    ) -> "InProcess":
        self.host.run(close)
        rank_info = RankInfo(0, self.rendezvous([0])[0], cores())
        if heed_memory:
            on_cpu = spec.settings["cluster"]["device"] == "cpu"
            heed_memory(psutil.virtual_memory().total if on_cpu else gpu_memory(spec, rank_info))
        self.call(build, [(spec, rank_info)])
        return self

    def call_bare(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        return self.call(function, arguments)

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[Any]:
        """Call `function` directly, with no polling. Errors keep their cause, for a debugger."""
        (own,) = arguments
        try:
            return [self.host.run(function, *own)]
        except Exception as error:
            raise Failure.of(error).as_error(0, name_of(function)) from error

    def peek(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.call(function, arguments)

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        return [self.folder / uuid.uuid4().hex for _ in firsts]

    def vacate(self) -> None:
        self.host.run(close)

    def non_colocated(self) -> "InProcess":
        raise InputError("cluster.in_process has one rank, so the engine must be colocated.")

    def for_role(self, index: int) -> "InProcess":
        raise InputError("cluster.in_process has one rank, so every model must share it.")


@contextlib.contextmanager
def open_in_process(device: str) -> Iterator[InProcess]:
    """Host one rank in this process. On exit, free the model and restore torch's settings."""
    import torch

    if InProcess.device not in (None, device):
        raise InputError(
            f"cluster.in_process cannot run on {device} here, as this process has already run on "
            f"{InProcess.device}. Start another process, or set cluster.in_process=false."
        )
    InProcess.device = device
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(gc.unfreeze)
        if device == "cpu":
            from nemo_rl_moe.cpu import adapter

            undo.callback(adapter.uninstall)
        cluster = InProcess(Path(folder))
        undo.callback(cluster.host.run, close)
        yield cluster


@contextlib.contextmanager
def driver_environment(settings: Recipe) -> Iterator[None]:
    """Set an in-process rank's variables now, before the driver imports torch.

    Every run passes through here, so it also checks the kernels' variables, and tidies up.
    """
    variables: Mapping[str, str] = (
        rank_environment(settings) | LOOPBACK if settings["cluster"]["in_process"] else {}
    )
    kernel_switches.check({**os.environ, **rank_environment(settings)})
    with scratch.no_empty_compile_cache(), scratch.with_variables(variables):
        yield
