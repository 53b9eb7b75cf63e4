"""What one rank does. It needs no Ray: any processes that share a store will do."""

import contextlib
import gc
import logging
import os
import queue
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl_moe.checkpoint.checksums import Blocks, digests
from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.config.schema.run import Recipe
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import Episode, Finished, Request, Sampling, StepReport, StepShare

if TYPE_CHECKING:
    import torch


# Where ranks find each other: a file, or rank 0's address, port and listening socket.
Rendezvous = Path | tuple[str, int, int]
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


@dataclass(frozen=True)
class RankInfo:
    """A rank's place in a run."""

    rank: int
    rendezvous: Rendezvous
    threads: int
    gpu: int = 0  # among those that the process sees


@dataclass(frozen=True)
class WorkerInfo:
    experts: str | None  # the class, on a stage that has experts
    products: str  # what multiplies grouped experts
    kernels: str  # what computes on this rank
    parameters: int
    trainable: int
    gpu: str | None  # its name


@dataclass(frozen=True)
class SavedShard:
    checksum: str
    blocks: Blocks
    optimizer_steps: int
    updates: int  # those of them that were not skipped


def rank_environment(settings: Recipe, tp: int = 1) -> dict[str, str]:
    """The recipe's variables, and ours where neither it nor the process has a value."""
    defaults = {}
    if settings["cluster"]["device"] == "cpu":
        defaults["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fused helpers would need a compiler
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages spare a new tensor most page faults
    elif tp > 1:
        # So that TP's collectives start before the products that should hide them.
        defaults[_CONNECTIONS] = "1"
    stated = settings["policy"]["megatron_cfg"]["env_vars"] or {}
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset | {name: str(value) for name, value in stated.items()}


def prepare_process(spec: PolicySpec, rank_info: RankInfo) -> "torch.device":
    """Do what must precede the import of torch and Megatron, and give this rank's device.

    That is why this module imports them late.
    """
    os.environ.update(rank_environment(spec.settings, spec.layout.tp))
    on_cpu = spec.settings["cluster"]["device"] == "cpu"
    # Megatron warns, on every rank, about each optional package that we do without.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    if not on_cpu:
        warnings.filterwarnings("default", f".*{_CONNECTIONS}")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.")
    # The global groups last until megatron-core 0.23.
    warnings.filterwarnings("ignore", ".*falls back to the global process groups")
    for name in ("megatron", "torchao", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(
        lambda record: "Enum subclass" not in record.getMessage()
    )

    import torch

    torch.set_num_threads(rank_info.threads)
    if not on_cpu:
        torch.cuda.set_device(rank_info.gpu)
        return torch.device("cuda", rank_info.gpu)
    from nemo_rl_moe.cpu import adapter

    adapter.install()
    return torch.device("cpu")


def gpu_memory(spec: PolicySpec, rank_info: RankInfo) -> int:
    device = prepare_process(spec, rank_info)
    import torch

    return torch.cuda.get_device_properties(device).total_memory


class Worker:
    def __init__(self, spec: PolicySpec, rank_info: RankInfo) -> None:
        self.device = prepare_process(spec, rank_info)
        self.finished: queue.SimpleQueue[Finished] = queue.SimpleQueue()
        from nemo_rl_moe.mcore import groups, readback
        from nemo_rl_moe.mcore.network import Network
        from nemo_rl_moe.mcore.optimizer import Optimization
        from nemo_rl_moe.policy.memory import MemoryMeter
        from nemo_rl_moe.policy.trainer import Trainer

        if not gc.get_freeze_count():
            gc.freeze()  # the libraries' objects stay for good, so collections can skip them
        self.memory = MemoryMeter(self.device)
        store = groups.open_store(rank_info.rendezvous, rank_info.rank, spec.layout.ranks)
        with contextlib.ExitStack() as on_failure, self.memory.phase("loading"):
            on_failure.callback(groups.leave)  # the process may be the driver, and go on
            groups.join(
                spec.layout, rank_info.rank, store, self.device, spec.settings["grpo"]["seed"]
            )
            self.network = Network(spec, self.device)
            self.optimization = Optimization(self.network)
            readback.verify(self.optimization)
            self.trainer = Trainer(self.network, self.optimization, self.memory)
            on_failure.pop_all()

    def describe(self) -> WorkerInfo:
        import torch

        from nemo_rl_moe.moe.experts import name_of_products

        gpt = self.network.gpt
        experts = next((type(layer.experts).__name__ for layer in self.network.moe_layers), None)
        products = name_of_products(gpt.config, self.device)
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in gpt.parameters()]
        trainable = sum(size for size, trained in sizes if trained)
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        total = sum(size for size, _ in sizes)
        return WorkerInfo(experts, products, self.network.kernels(), total, trainable, gpu)

    def generate(
        self, requests: list[Request], sampling: Sampling, weight_version: int = 0
    ) -> list[list[Episode]] | None:
        """Sample each request's episodes.

        A replica's ranks all get them, and its leader returns them.
        """
        from nemo_rl_moe.inference.engine import Generation

        is_leader = self.network.gpt.pre_process and self.network.tp_rank == 0
        on_finished = self.finished.put if is_leader else None
        with self.memory.phase("generation"), self.network.generating():
            episodes = Generation(self.network, requests, sampling, on_finished).run(weight_version)
        self.poll_finished()  # the result has them all, and the next call must not inherit any
        self._release_memory()
        return episodes if is_leader else None

    def poll_finished(self) -> list[Finished]:
        """Completions that have ended since the last time.

        Another thread may ask while `generate` runs.
        """
        items: list[Finished] = []
        with contextlib.suppress(queue.Empty):
            while True:
                items.append(self.finished.get_nowait())
        return items

    def train(self, steps: Sequence[StepShare], keep_gradients: bool = False) -> list[StepReport]:
        reports = self.trainer.train(steps, keep_gradients)
        self._release_memory()
        return reports

    def save(self, path: Path, with_optimizer: bool) -> SavedShard:
        from nemo_rl_moe.mcore import state

        built = self.optimization
        with self.memory.phase("saving"):
            state.save(built, path, with_optimizer)
        return SavedShard(*digests(path), built.steps, built.updates)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint.

        The KL reference has been taken by now, so it stays the base weights.
        """
        from nemo_rl_moe.mcore import state

        with self.memory.phase("loading"):
            state.restore(self.optimization, checkpoint)

    def peak_bytes(self) -> int:
        return self.memory.peak

    def close(self) -> None:
        from nemo_rl_moe.mcore import groups

        self.optimization.close()
        groups.leave()
        # megatron-core 0.21 keeps its import errors for good, and through their frames the Worker
        # that imported it.
        del self.network, self.optimization, self.trainer

    def _release_memory(self) -> None:
        import torch

        if self.network.spec.settings["policy"]["megatron_cfg"]["empty_unused_memory_level"] >= 1:
            torch.cuda.empty_cache()
