"""Run the ranks as Ray actors in a placement group."""

import contextlib
import logging
import os
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from nemo_rl_moe.cluster import network
from nemo_rl_moe.cluster.calls import HEALTH, POLLING, Deadlines, PendingCall
from nemo_rl_moe.cluster.gpus import why_no_cuda
from nemo_rl_moe.cluster.guard import embedded_ray, guarded_ray
from nemo_rl_moe.cluster.host import (
    Failure,
    Host,
    build,
    close,
    cores,
    device_index,
    name_of,
)
from nemo_rl_moe.cluster.workers import Poll
from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.errors import InputError, RunError, WorkerError
from nemo_rl_moe.policy.process import gpu_memory, prepare_process, rank_environment
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import RankInfo, Rendezvous

logger = logging.getLogger(__name__)

_STARTING = Deadlines(silence=600)
_TIMING_THE_NETWORK = Deadlines(
    _STARTING.silence,
    network.SECONDS_ALLOWED,
    "a fixed limit; check NCCL_SOCKET_IFNAME, and that the nodes can reach one another",
)
_PEEK_SECONDS = 3.0
# Ray would hide a node's other GPUs from each rank. NCCL then connects slowly, and on NVSwitch
# machines its NVLS can take the ranks in a wrong order (NVIDIA/nccl issues 1749 and 1906).
_WITH_ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


@dataclass(frozen=True, order=True)
class Place:
    """Where a rank's process runs.

    Ranks are numbered in this order, which keeps a tensor-parallel group on neighbouring GPUs of
    one node.
    """

    node: str
    gpu: int
    address: str
    cores: int
    memory: int
    device: int  # that GPU's number in the rank's process
    gpu_id: str  # as CUDA_VISIBLE_DEVICES names it; empty on a CPU
    hostname: str


def _place(_worker: None) -> Place:
    import ray

    context, gpus = ray.get_runtime_context(), ray.get_gpu_ids()
    gpu = int(gpus[0]) if gpus and str(gpus[0]).isdigit() else 0
    address, device = ray.util.get_node_ip_address(), device_index(str(gpus[0])) if gpus else 0
    memory, gpu_id = psutil.virtual_memory().total, str(gpus[0]) if gpus else ""
    node, hostname = context.get_node_id(), socket.gethostname()
    return Place(node, gpu, address, cores(), memory, device, gpu_id, hostname)


def _rank_info(rank: int, rendezvous: Rendezvous, places: Sequence[Place], pools: int) -> RankInfo:
    place = places[rank]
    neighbours = [number for number, other in enumerate(places) if other.node == place.node]
    return RankInfo(
        rank,
        rendezvous,
        threads=max(place.cores // pools // len(neighbours), 1),
        gpu=place.device,
        address=place.address,
        local_rank=neighbours.index(rank),
        node_gpus=tuple(places[number].gpu_id for number in neighbours if place.gpu_id),
    )


def _open_gpu(_worker: None, spec: PolicySpec, rank_info: RankInfo) -> int | str:
    """Initialise the rank's GPU. Returns its memory in bytes, or why it cannot be used."""
    os.environ.update(rank_environment(spec.settings, spec.layout.tp))  # before torch loads
    if spec.awaits_weights and spec.engine.server_size > len(rank_info.node_gpus):
        # NCCL's NVLS has failed for non-colocated replicas that span nodes (NVIDIA-NeMo/RL issue
        # 1352). The engine's server inherits the variable.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    return why_no_cuda() or gpu_memory(spec, rank_info)


def _choose_cpu_kernels(
    _worker: None, spec: PolicySpec, rank_info: RankInfo
) -> kernel_switches.Choice:
    prepare_process(spec, rank_info)
    from nemo_rl_moe.cpu import products

    kernel_switches.check(os.environ)  # a node may have its own values
    return products.choice()


def _pin_cpu_kernels(_worker: None, pins: dict[str, str]) -> None:
    os.environ.update(pins)


class Cluster(ABC):
    """A Launcher on Ray. Its processes outlast a run, so that several runs import torch once."""

    def __init__(self, ray: Any, nodes: int, per_node: int, device: str, patience: float) -> None:
        self.ray, self.nodes, self.per_node, self.patience = ray, nodes, per_node, patience
        self.resources = {"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1}
        self.actor = ray.remote(concurrency_groups={HEALTH: 1, POLLING: 1})(Host)
        self.group: Any = None
        self.hosts: list[Any] = []
        self.places: list[Place] = []
        self.ranks, self.deadlines = 0, _STARTING
        self.engine_pool: Cluster | None = None
        self.role_pools: list[Cluster] = []
        self.timed_nodes: set[str] = set()
        self.timings: network.Timings | None = None  # the latest network measurement

    def start(
        self, spec: PolicySpec, heed_memory: Callable[[int], None] | None = None
    ) -> "Cluster":
        cfg = spec.settings["cluster"]
        self._clear(spec.layout.ranks)
        (rendezvous,), places = self.rendezvous([0]), self.places[: self.ranks]
        sharing = [sum(other.node == place.node for other in places) for place in places]
        rank_infos = [
            _rank_info(rank, rendezvous, places, self._pools_at_work(spec))
            for rank in range(self.ranks)
        ]
        if cfg["device"] == "cuda":
            memory = self._open_gpus(spec, rank_infos)
        else:
            memory = [place.memory // count for place, count in zip(places, sharing, strict=True)]
            if len({place.node for place in places}) > 1:
                self._agree_on_cpu_kernels(spec, rank_infos)
        self._time_network(spec, rank_infos)
        if heed_memory:
            heed_memory(min(memory))
        # Importing torch holds the GIL for long stretches, so cluster.rank_timeout_seconds applies
        # only after the build.
        self.deadlines = Deadlines(_STARTING.silence, cfg["phase_timeout_seconds"])
        self.call(build, [(spec, rank_info) for rank_info in rank_infos])
        self.deadlines = Deadlines(cfg["rank_timeout_seconds"], cfg["phase_timeout_seconds"])
        return self

    def call_bare(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        self._clear(len(arguments))
        return self.call(function, arguments)

    def _clear(self, ranks: int) -> None:
        self.deadlines = _STARTING
        self.call(close, [()] * self.ranks)
        self.occupy(ranks)

    def _open_gpus(self, spec: PolicySpec, rank_infos: Sequence[RankInfo]) -> list[int]:
        answers = self.call(_open_gpu, [(spec, rank_info) for rank_info in rank_infos])
        self.refuse_nodes([[f"{answer}."] if isinstance(answer, str) else [] for answer in answers])
        return answers

    def _agree_on_cpu_kernels(self, spec: PolicySpec, rank_infos: Sequence[RankInfo]) -> None:
        """If the nodes' CPUs differ, make every rank use the kernels that all of them support.

        Ranks that repeat a computation, as TP ranks do in the router, must round alike.
        """
        choices = self.call(_choose_cpu_kernels, [(spec, rank_info) for rank_info in rank_infos])
        if pins := kernel_switches.common_pins(choices):
            listed = " and ".join(f"{name}={value}" for name, value in pins.items())
            logger.info(f"The nodes would choose different CPU kernels, so all use {listed}.")
            self.call(_pin_cpu_kernels, [(pins,)] * self.ranks)

    def _time_network(self, spec: PolicySpec, rank_infos: Sequence[RankInfo]) -> None:
        """Measure and log the network's speed, if the ranks span nodes that are not yet timed."""
        by_node: dict[str, list[int]] = {}
        for rank, place in enumerate(self.places[: self.ranks]):
            by_node.setdefault(place.node, []).append(rank)
        if len(by_node) == 1 or by_node.keys() <= self.timed_nodes:
            return
        device, ranks_by_node = spec.settings["cluster"]["device"], list(by_node.values())
        (rendezvous,) = self.rendezvous([0])
        self.deadlines = _TIMING_THE_NETWORK
        by_rank = self.call(
            network.time_collectives,
            [(spec, replace(info, rendezvous=rendezvous), ranks_by_node) for info in rank_infos],
        )
        causes = self.call(network.why_no_rdma, [()] * self.ranks)
        nodes = []
        for ranks in ranks_by_node:
            place, cause = self.places[ranks[0]], causes[ranks[0]] if device == "cuda" else None
            nodes.append(network.Node(f"{place.hostname} ({place.address})", ranks, cause))
        self.timings = network.Timings.of(nodes, by_rank, device)
        self.timings.log()
        self.timed_nodes |= by_node.keys()

    def refuse_nodes(self, faults_by_rank: Sequence[Sequence[str]]) -> None:
        by_place = zip(self.places, faults_by_rank, strict=False)
        lines = {
            f"Node {place.address} ({place.node[:8]}): {fault}"
            for place, faults in by_place
            for fault in faults
        }
        if lines:
            raise InputError("\n".join(sorted(lines)))

    @abstractmethod
    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        """Create a new rendezvous for each of these ranks, at which others can connect to it."""

    def non_colocated(self) -> "Cluster":
        assert self.engine_pool is not None, "the cluster was opened without room for an engine"
        return self.engine_pool

    def for_role(self, index: int) -> "Cluster":
        return self.role_pools[index]

    def occupy(self, ranks: int) -> None:
        """Start actors until there are `ranks` of them, and sort them by node and GPU.

        Ray orders its bundles by neither.
        """
        if len(self.hosts) < ranks:
            self.group = self.group or self.reserve()
            self.hosts += [
                self._host(index // self.per_node) for index in range(len(self.hosts), ranks)
            ]
            self.ranks = len(self.hosts)
            placed = sorted(
                zip(self.call(_place, [()] * self.ranks), self.hosts, strict=True),
                key=lambda p: p[0],
            )
            self.places, self.hosts = [place for place, _ in placed], [host for _, host in placed]
        self.ranks = ranks

    def reserve(self) -> Any:
        """Reserve one bundle per node, with a timeout, as Ray would wait for resources forever."""
        group = self.ray.util.placement_group(
            [dict.fromkeys(self.resources, self.per_node)] * self.nodes, "SPREAD"
        )
        if not group.wait(self.patience):
            self.ray.util.remove_placement_group(group)
            raise RunError(
                f"No room for the ranks after {self.patience:g} s "
                f"(cluster.placement_timeout_seconds). {self.room()}"
            )
        return group

    def room(self) -> str:
        def listed(amounts: Any, times: int = 1) -> str:
            return " and ".join(
                f"{amounts.get(name, 0) * times:g} {name}" for name in self.resources
            )

        live = sum(node["Alive"] for node in self.ray.nodes())
        return (
            f"Needed: {self.nodes} nodes with {listed(self.resources, self.per_node)} each. The "
            f"cluster's {live} nodes have {listed(self.ray.cluster_resources())} in total, and "
            f"{listed(self.ray.available_resources())} free."
        )

    def _host(self, bundle: int) -> Any:
        place = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            self.group, bundle
        )
        on_gpu = {"num_gpus": 1, "runtime_env": _WITH_ALL_GPUS_VISIBLE}
        return self.actor.options(
            num_cpus=1, scheduling_strategy=place, **(on_gpu if "GPU" in self.resources else {})
        ).remote()

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        poll: Poll | None = None,
    ) -> list[Any]:
        hosts = self.hosts[: self.ranks]
        references = [
            host.call.remote(function, *own) for host, own in zip(hosts, arguments, strict=True)
        ]
        pending = PendingCall(self.ray, hosts, references, name_of(function))
        try:
            return pending.wait(self.deadlines, poll)
        except (WorkerError, KeyboardInterrupt):
            self.vacate()
            raise

    def _pools_at_work(self, spec: PolicySpec) -> int:
        """How many pools of ranks compute on one node's cores at the same time."""
        return 1

    def peek(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        references = [
            host.call.options(concurrency_group=POLLING).remote(function, *own)
            for host, own in zip(self.hosts, arguments, strict=False)
        ]
        answers: list[Any] = [None] * len(arguments)
        if references:
            self.ray.wait(references, num_returns=len(references), timeout=_PEEK_SECONDS)
        for rank, reference in enumerate(references):
            with contextlib.suppress(self.ray.exceptions.RayError):
                answers[rank] = self.ray.get(reference, timeout=0)
        return [None if isinstance(answer, Failure) else answer for answer in answers]

    def vacate(self) -> None:
        """End every rank's process.

        Removing the group also ends one that is too stuck to be asked.
        """
        for host in self.hosts:
            self.ray.kill(host)
        if self.group is not None:
            self.ray.util.remove_placement_group(self.group)
        self.group, self.hosts, self.places, self.ranks = None, [], [], 0


class _Embedded(Cluster):
    def __init__(self, folder: Path, size: int, device: str) -> None:
        super().__init__(guarded_ray(), 1, size, device, patience=120)
        self.folder = folder

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        """Rendezvous through files, because a TCP store would listen on every interface."""
        return [self.folder / uuid.uuid4().hex for _ in firsts]

    def _pools_at_work(self, spec: PolicySpec) -> int:
        is_colocated = spec.settings["policy"]["generation"]["colocated"]["enabled"]
        has_two_pools = spec.awaits_weights or not is_colocated
        return 2 if has_two_pools and MaxStaleness.of(spec.settings).steps else 1


@contextlib.contextmanager
def open_cluster(
    size: int, device: str, engine_ranks: int = 0, role_ranks: Sequence[int] = ()
) -> Iterator[Cluster]:
    """Start an embedded Ray for `size` policy ranks and the others, on any number of cores."""
    ranks = size + engine_ranks + sum(role_ranks)
    with embedded_ray(cpus=ranks, gpus=ranks if device == "cuda" else 0) as folder:
        cluster = _Embedded(folder, size, device)
        if engine_ranks:
            cluster.engine_pool = _Embedded(folder, engine_ranks, device)
        cluster.role_pools = [_Embedded(folder, each, device) for each in role_ranks]
        yield cluster
