"""Ranks as Ray actors in a placement group."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_rl_moe.cluster.guard import embedded_ray, guarded_ray
from nemo_rl_moe.cluster.host import Failure, Host
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.plan.spec import PolicySpec
from nemo_rl_moe.worker import Seat

_PLACEMENT_SECONDS = 120
_ROOT_CAUSE_SECONDS = 2.0


class WorkerError(RunError):
    """`details` is the worker's traceback, where it raised."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def open_cluster(size: int, device: str) -> Iterator["Cluster"]:
    """An embedded Ray with room for `size` ranks, however few cores there are."""
    with embedded_ray(cpus=size, gpus=size if device == "cuda" else 0) as folder:
        yield Cluster(guarded_ray(), size, device, folder)


class Cluster:
    """Its processes outlast a run, so that several runs pay for importing torch once."""

    def __init__(self, ray: Any, size: int, device: str, folder: Path) -> None:
        self.ray, self.folder = ray, folder
        self.resources = {"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1}
        self.group = ray.util.placement_group([self.resources] * size, strategy="PACK")
        if not self.group.wait(_PLACEMENT_SECONDS):
            raise RunError(f"Ray found no room for {size} x {self.resources}; free: {ray.available_resources()}.")
        self.hosts: list[Any] = []
        self.ranks = 0

    def start(self, spec: PolicySpec) -> "Cluster":
        """Build a policy on the first ranks, in place of any earlier one."""
        self.call("close", [()] * self.ranks)
        self.ranks = spec.layout.ranks
        self.hosts += [self._host(bundle) for bundle in range(len(self.hosts), self.ranks)]
        store, threads = str(self.folder / uuid.uuid4().hex), max(usable_cores() // self.ranks, 1)
        self.call("build", [(spec, Seat(rank, store, threads)) for rank in range(self.ranks)])
        return self

    def _host(self, bundle: int) -> Any:
        place = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self.group, bundle)
        options = {"num_cpus": 1, "num_gpus": self.resources.get("GPU", 0), "scheduling_strategy": place}
        return self.ray.remote(Host).options(**options).remote()

    def call(self, method: str | Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Results by rank. At the first failure every rank is ended, as the others would wait in a collective."""
        hosts = self.hosts[: self.ranks]
        pending = {
            h.call.remote(method, *own): rank for rank, (h, own) in enumerate(zip(hosts, arguments, strict=True))
        }
        results: dict[int, Any] = {}
        while pending:
            self._collect(pending, results, count=1, timeout=None)
            if any(isinstance(result, Failure | BaseException) for result in results.values()):
                # A dead rank's peers lose their connection, and may say so before Ray reports the death.
                self._collect(pending, results, count=len(pending), timeout=_ROOT_CAUSE_SECONDS)
                self._end_hosts()
                raise _root_cause(results, method if isinstance(method, str) else method.__name__)
        return [results[rank] for rank in range(len(results))]

    def _collect(self, pending: dict[Any, int], results: dict[int, Any], count: int, timeout: float | None) -> None:
        for reference in self.ray.wait(list(pending), num_returns=count, timeout=timeout)[0] if pending else ():
            rank = pending.pop(reference)
            try:
                results[rank] = self.ray.get(reference)
            except self.ray.exceptions.RayError as error:
                results[rank] = error

    def _end_hosts(self) -> None:
        for host in self.hosts:
            self.ray.kill(host)
        self.hosts, self.ranks = [], 0


def _root_cause(results: dict[int, Any], phase: str) -> WorkerError:
    for rank, result in results.items():
        if isinstance(result, BaseException):
            return WorkerError(
                f"Rank {rank} died during {phase} ({type(result).__name__}). If memory ran out, lower "
                "policy.sequence_packing.train_mb_tokens or the KV cache's buffer_size_gb, or use "
                "activation_checkpointing, logprob_chunk_size or LoRA.",
                str(result),
            )
    rank, failure = next((rank, result) for rank, result in results.items() if isinstance(result, Failure))
    return WorkerError(f"Rank {rank} failed during {phase}: {failure.summary}", failure.trace)
