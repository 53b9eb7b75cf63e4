"""What one rank of the policy does. It needs no Ray: any processes that share a store will do."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.policy.engine_worker import EngineWorker
from nemo_rl_moe.policy.snapshot import SavedShard, Snapshot
from nemo_rl_moe.types import StepReport, StepShare

if TYPE_CHECKING:
    from nemo_rl_moe.transfer.gather import Gather


@dataclass(frozen=True)
class WorkerInfo:
    experts: str | None  # the class, on a stage that has experts
    products: str  # what multiplies grouped experts
    kernels: str  # what computes on this rank
    parameters: int
    trainable: int
    gpu: str | None  # its name


class Worker(EngineWorker):
    def _build_training(self) -> None:
        from nemo_rl_moe.mcore import readback
        from nemo_rl_moe.mcore.optimizer import Optimization
        from nemo_rl_moe.policy.residency import Residency
        from nemo_rl_moe.policy.trainer import Trainer

        self.optimization = Optimization(self.network)
        readback.verify(self.optimization)
        self.trainer = Trainer(self.network, self.optimization, self.memory)
        self.residency = Residency(self.optimization)
        self.gather: Gather | None = None
        self.snapshot: Snapshot | None = None

    def _make_room_for_vllm(self) -> None:
        if self.device.type == "cuda":
            self.residency.leave()

    def _take_the_gpu(self) -> None:
        """From a colocated vLLM, which wakes when it is next needed."""
        if self.vllm:
            self.vllm.sleep()
        self.residency.come_back()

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

    def train(self, steps: Sequence[StepShare], keep_gradients: bool = False) -> list[StepReport]:
        self._take_the_gpu()
        reports = self.trainer.train(steps, keep_gradients)
        self._release_memory()
        return reports

    def logprob_gaps(self, share: StepShare) -> list[tuple[float, float]]:
        self._take_the_gpu()
        return self.trainer.logprob_gaps(share)

    def loss(self, share: StepShare) -> float:
        with self.memory.phase("log-probabilities"):
            return self.trainer.loss(share)

    def send_weights(self) -> None:
        """To this rank's vLLM, or from the first rank over the link."""
        from nemo_rl_moe.transfer.buckets import buckets_of
        from nemo_rl_moe.transfer.gather import Gather
        from nemo_rl_moe.transfer.transport import Transport, transfer

        buckets = buckets_of(self.spec)
        self.gather = gather = self.gather or Gather(self.network, buckets)
        with contextlib.ExitStack() as stack:
            transport = self.link or Transport(self.device)
            if self.vllm:
                self._make_room_for_vllm()
                transport = stack.enter_context(self.vllm.updating())
            with self.memory.phase("transfer"), gather.merging():
                transfer(buckets, gather.fill, transport)

    def save(self, path: Path, with_optimizer: bool) -> SavedShard:
        return self._copy_to_host(with_optimizer).write(path)

    def take_snapshot(self, with_optimizer: bool) -> None:
        """The part of a save that training must wait for."""
        self.snapshot = self._copy_to_host(with_optimizer)

    def write_snapshot(self, path: Path) -> SavedShard | str | None:
        """As `Snapshot.write_in_background`. It may be called beside any other method."""
        assert self.snapshot is not None
        return self.snapshot.write_in_background(path)

    def await_snapshot(self) -> None:
        if self.snapshot:
            self.snapshot.wait()

    def _copy_to_host(self, with_optimizer: bool) -> Snapshot:
        from nemo_rl_moe.mcore import state

        built = self.optimization
        self._take_the_gpu()
        with self.memory.phase("saving"):
            return Snapshot(state.host_copy(built, with_optimizer), built.steps, built.updates)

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
        self.await_snapshot()
        self.optimization.close()
        super().close()
        del self.optimization, self.trainer, self.residency, self.gather
