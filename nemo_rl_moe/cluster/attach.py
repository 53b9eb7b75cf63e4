"""Run on a Ray cluster that the user started.

Its network and authentication settings are left as they are.
"""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from nemo_rl_moe.cluster import scratch
from nemo_rl_moe.cluster.actors import Cluster
from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.config.schema.run import ClusterConfig
from nemo_rl_moe.errors import InputError, first_line
from nemo_rl_moe.spec.engine import engine_classes
from nemo_rl_moe.spec.layout import Placement, Pool
from nemo_rl_moe.types import Rendezvous

logger = logging.getLogger(__name__)

_PACKAGES = ("nemo-rl-moe", "torch", "megatron-core", "safetensors", "numpy")
# Only these reach the workers: the rest of the driver's environment may hold secrets.
_FORWARDED = (
    "NCCL_",
    "GLOO_",
    "TORCH_NCCL_",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    *(name for engine in engine_classes().values() for name in engine.variables),
    kernel_switches.NATIVE,
    kernel_switches.PRODUCTS,
    kernel_switches.FUSED,
)
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def attach(
    address: str,
    cfg: ClusterConfig,
    weights: Path | None,
    checkpoints: Path | None,
    placement: Placement | None = None,
    role_weights: Sequence[Path] = (),
) -> Iterator[Cluster]:
    """Connect to the Ray cluster at `address`. With no `placement`, the policy gets every GPU."""
    placement = placement or Placement(Pool(cfg["num_nodes"], cfg["gpus_per_node"]))
    _check_reachable(address)
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds
        raise InputError(
            f"The Ray cluster at {address} refused this driver: {first_line(error)}\n"
            "  Check that RAY_AUTH_MODE and RAY_AUTH_TOKEN are the cluster's, and that the Ray "
            "versions match."
        ) from None
    folders = [weights, *role_weights] if weights else role_weights
    cluster = _Attached(ray, placement.policy, cfg, folders, checkpoints)
    cluster.role_pools = [_Attached(ray, p, cfg, folders, checkpoints) for p in placement.roles]
    if placement.non_colocated:
        cluster.engine_pool = _Attached(ray, placement.non_colocated, cfg)
    try:
        yield cluster
    finally:
        for pool in filter(None, (cluster, cluster.engine_pool, *cluster.role_pools)):
            with contextlib.suppress(Exception):  # the cluster may be gone
                pool.vacate()
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Refuse an address where nothing listens, which Ray would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        if "://" in address or not port.isdigit():
            raise OSError("it must be the head's HOST:PORT, or auto")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster at {address} (cluster.address or RAY_ADDRESS): {error}."
        ) from None


class _Attached(Cluster):
    def __init__(
        self,
        ray: Any,
        pool: Pool,
        cfg: ClusterConfig,
        weights: Sequence[Path] = (),
        checkpoints: Path | None = None,
    ) -> None:
        patience = cfg["placement_timeout_seconds"]
        super().__init__(ray, pool.nodes, pool.per_node, cfg["device"], patience)
        self.weights, self.checkpoints = weights, checkpoints

    def reserve(self) -> Any:
        free = self.ray.available_resources()
        if any(free.get(name, 0) < self.nodes * self.per_node for name in self.resources):
            # An autoscaler may add nodes.
            logger.info(f"Waiting up to {self.patience:g} s for room. {self.room()}")
        return super().reserve()

    def occupy(self, ranks: int) -> None:
        """Start `ranks` actors, and check each node's packages and folders before weights load."""
        super().occupy(ranks)
        self.call(_use_own_tmpdir, [("GPU" in self.resources,)] * ranks)
        forwarded = {
            name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)
        }
        with tempfile.NamedTemporaryFile(prefix=".shared-", dir=self.checkpoints) as mark:
            asked = (_versions(), forwarded, self.weights, self.checkpoints and Path(mark.name))
            self.refuse_nodes(self.call(_check_node, [asked] * ranks))

    def rendezvous(self, firsts: Sequence[int]) -> list[Rendezvous]:
        addresses = [(self.places[r].address if r in firsts else None,) for r in range(self.ranks)]
        listening = self.call(_listen, addresses)
        return [listening[rank] for rank in firsts]


def _versions() -> dict[str, str]:
    """The package versions, without build tags such as +cpu, since the driver needs no GPU."""
    found = dict.fromkeys(_PACKAGES, "not installed")
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found


def _use_own_tmpdir(_worker: None, on_gpu: bool) -> None:
    scratch.use_own_folder(on_gpu)


def _check_node(
    _worker: None,
    versions: dict[str, str],
    forwarded: dict[str, str],
    weights: Sequence[Path],
    mark: Path | None,
) -> list[str]:
    for name, value in forwarded.items():
        os.environ.setdefault(name, value)  # a node knows its own interfaces best
    faults = [
        f"{name} is {own}, and the driver has {versions[name]}."
        for name, own in _versions().items()
        if own != versions[name]
    ]
    faults += [
        f"the model's folder {folder} is not there. Put it, or HF_HOME, on a shared file system."
        for folder in weights
        if not (folder / "config.json").is_file()
    ]
    if mark and not (mark.exists() and os.access(mark.parent, os.W_OK)):
        faults.append(
            f"{mark.parent} is not the driver's checkpoint folder, or is read-only. It must be "
            "shared."
        )
    return faults


def _listen(_worker: None, address: str | None) -> Rendezvous | None:
    """Open the store's socket on this node's address; torch would listen on every interface."""
    if address is None:
        return None
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    return address, listener.getsockname()[1], listener.detach()
