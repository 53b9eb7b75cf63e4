"""The worker that runs on each rank.

It does not depend on Ray. The workers can be any processes that share a torch.distributed store.
"""

import contextlib
import functools
import gc
import queue
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.policy.process import prepare_process
from nemo_rl_moe.policy.snapshot import SavedShard, Snapshot
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.types import (
    EngineFault,
    Episode,
    Finished,
    Microbatch,
    RankInfo,
    Rendezvous,
    Request,
    Sampling,
    StepReport,
    StepShare,
    TimeSlice,
)

if TYPE_CHECKING:
    from nemo_rl_moe.algorithms.loss import Readout
    from nemo_rl_moe.engines.backend import Backend
    from nemo_rl_moe.policy.guest import Guest
    from nemo_rl_moe.policy.updates import WeightUpdates
    from nemo_rl_moe.transfer.schedule import Offer, Schedule, Want


@functools.cache
def _freeze_libraries() -> None:
    """Exempt the imported libraries' objects from garbage collection.

    The cache makes this run only once, because `gc.get_freeze_count` is slow.
    """
    if not gc.get_freeze_count():
        gc.freeze()


@dataclass(frozen=True)
class WorkerInfo:
    experts: str | None  # the experts' class name, on a stage that has experts
    products: str  # the name of the grouped GEMM implementation
    kernels: str  # the names of the kernels that this rank uses
    parameters: int
    trainable: int
    gpu: str | None  # its name


class Worker:
    """Holds this rank's part of a model and of the engine, and the roles that share the rank."""

    def __init__(self, spec: PolicySpec, rank_info: RankInfo) -> None:
        self.device = prepare_process(spec, rank_info)
        from nemo_rl_moe.policy.memory import MemoryMeter

        self.spec, self.rank_info = spec, rank_info
        self.memory = MemoryMeter(self.device)
        self.finished: queue.SimpleQueue[Finished] = queue.SimpleQueue()
        self.snapshot: Snapshot | None = None
        self.trial = contextlib.ExitStack()  # undoes a change to the model that a check has made
        self.guests: dict[str, Guest] = {}  # by role
        self.engine: Backend = spec.engine.load("backend").BACKEND(self)
        if spec.trains or spec.engine.uses_megatron_model:
            self._join_and_build()

    def _join_and_build(self) -> None:
        from nemo_rl_moe.mcore import groups

        spec, rank = self.spec, self.rank_info.rank
        _freeze_libraries()
        store = groups.open_store(self.rank_info.rendezvous, rank, spec.layout.ranks)
        with contextlib.ExitStack() as on_failure, self.memory.phase("loading"):
            on_failure.callback(groups.leave)  # this may be the driver, which outlives a failure
            groups.join(spec.layout, rank, store, self.device, spec.algorithm.seed)
            self._build()
            on_failure.pop_all()

    def _build(self) -> None:
        from nemo_rl_moe.mcore import readback
        from nemo_rl_moe.mcore.model import PolicyModel

        self.model = PolicyModel(self.spec, self.device)
        if self.spec.trains:
            self._build_training()
        elif not self.spec.awaits_weights:
            readback.verify(self.model)

    def _build_training(self) -> None:
        from nemo_rl_moe.mcore import readback
        from nemo_rl_moe.mcore.optimizer import PolicyOptimizer
        from nemo_rl_moe.policy.residency import TrainingState
        from nemo_rl_moe.policy.train_step import TrainStep

        self.optimizer = PolicyOptimizer(self.model)
        readback.verify(self.optimizer)
        self.trainer = TrainStep(self.model, self.optimizer, self.memory)
        self.residency = TrainingState(self.optimizer)

    def _make_room_for_the_engine(self) -> None:
        if self.spec.engine.sleeps_on(self.device.type):
            self.residency.offload()

    def _take_the_gpu(self) -> None:
        """Put a colocated engine to sleep, and onload the optimizer. The engine wakes by itself."""
        self.engine.sleep()
        self.residency.onload()

    def release_memory(self) -> None:
        import torch

        if self.spec.settings["policy"]["megatron_cfg"]["empty_unused_memory_level"] >= 1:
            torch.cuda.empty_cache()

    def generate(self, new: dict[int, Request], time_slice: TimeSlice) -> dict[int, list[Episode]]:
        """Run one step of the engine: see `Backend.step`."""
        self._make_room_for_the_engine()
        ended = self.engine.step(new, time_slice, self.finished.put)
        self.poll_finished()  # drain the queue, so that the next call starts empty
        return ended

    def poll_finished(self) -> list[Finished]:
        """The completions that ended since the last poll. It may run beside `generate`."""
        items: list[Finished] = []
        with contextlib.suppress(queue.Empty):
            while True:
                items.append(self.finished.get_nowait())
        return items

    def start_server(self, rendezvous: Rendezvous | None) -> None:
        """Start this rank's server process of the engine, unless `rendezvous` is None."""
        if rendezvous is not None:
            self._make_room_for_the_engine()
            self.engine.start(rendezvous)

    def server_fault(self) -> EngineFault | None:
        return self.engine.fault()

    def stop_server(self, wanted: bool = True) -> None:
        if wanted:
            self.engine.stop()

    def reset_engine(self, wanted: bool) -> None:
        """Replace the backend with a new one, which has no server and no fault."""
        if wanted:
            self.engine.stop()
            self.engine = type(self.engine)(self)

    @functools.cached_property
    def updates(self) -> "WeightUpdates":
        from nemo_rl_moe.policy.updates import WeightUpdates

        return WeightUpdates(self)

    def connect(self, rendezvous: Rendezvous, rank: int, ranks: int) -> None:
        """Join the link between the policy and a non-colocated engine, as `rank`."""
        self.updates.connect(rendezvous, rank, ranks)

    def offer_weights(self) -> "Offer":
        return self.updates.offer()

    def want_weights(self) -> "Want":
        self._make_room_for_the_engine()
        return self.updates.want()

    def adopt_schedules(self, schedules: Mapping[bool, "Schedule"], is_sparse: bool) -> None:
        self.updates.adopt(schedules, is_sparse)

    def describe(self) -> WorkerInfo:
        import torch

        from nemo_rl_moe.moe.experts import name_of_products

        gpt = self.model.gpt
        experts = next((type(layer.experts).__name__ for layer in self.model.moe_layers), None)
        products = name_of_products(gpt.config, self.device)
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in gpt.parameters()]
        trainable = sum(size for size, trained in sizes if trained)
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        total = sum(size for size, _ in sizes)
        return WorkerInfo(experts, products, self.model.kernels(), total, trainable, gpu)

    def train(self, steps: Sequence[StepShare], keep_gradients: bool = False) -> list[StepReport]:
        self.engine.sleep(self.spec.engine.is_updated_after_each_step(self.spec.settings))
        self._take_the_gpu()
        reports = self.trainer.train(steps, keep_gradients)
        self.release_memory()
        return reports

    def evaluate(self, share: StepShare) -> dict[str, float]:
        self._take_the_gpu()
        with self.memory.phase("log-probabilities"):
            return self.trainer.evaluate(share)

    def score(
        self,
        microbatches: Sequence[Microbatch],
        readout: "Readout",
        sampling: Sampling,
        replay: bool,
        of_reference: bool = False,
    ) -> list[NDArray[Any]]:
        from nemo_rl_moe.policy.passes import Passes

        self.engine.sleep()
        with self.memory.phase("log-probabilities"), contextlib.ExitStack() as stack:
            if of_reference:
                assert self.trainer.reference is not None
                self.residency.onload()  # the policy's weights wait in the gradient buffers
                stack.enter_context(self.trainer.reference.in_place_of_policy())
            return Passes(self.model).score(microbatches, readout, sampling, replay)

    def send_weights(self, with_base: bool) -> None:
        """Run a weight update on a rank of the policy, which also feeds a colocated engine.

        Without the base weights, only unmerged adapters travel.
        """
        self._make_room_for_the_engine()
        self.updates.run(with_base)

    def receive_weights(self, with_base: bool) -> None:
        """Run a weight update on a rank of a non-colocated engine."""
        self.updates.run(with_base)

    def try_adapters(self, on: bool) -> None:
        """Put random adapters in the place of those that the engine takes, or put those back."""
        from nemo_rl_moe.policy.trial_adapters import trial_adapters

        if on:
            self.trial.enter_context(trial_adapters(self.model))
        else:
            self.trial.close()

    def save(self, path: Path, with_optimizer: bool) -> SavedShard:
        return self._copy_to_host(with_optimizer).write(path)

    def take_snapshot(self, with_optimizer: bool) -> None:
        """Copy the state to host memory, the only part of a save that training waits for."""
        self.snapshot = self._copy_to_host(with_optimizer)

    def write_snapshot(self, path: Path) -> SavedShard | str | None:
        """Start or poll the snapshot's background write. It may run beside any other method."""
        assert self.snapshot is not None
        return self.snapshot.write_in_background(path)

    def await_snapshot(self) -> None:
        if self.snapshot:
            self.snapshot.wait()

    def _copy_to_host(self, with_optimizer: bool) -> Snapshot:
        from nemo_rl_moe.mcore import state

        built = self.optimizer
        self._take_the_gpu()
        with self.memory.phase("saving"):
            return Snapshot(state.host_copy(built, with_optimizer), built.steps, built.updates)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint.

        The KL reference was copied when the worker was built, so it keeps the base weights.
        """
        from nemo_rl_moe.mcore import state

        self._take_the_gpu()
        with self.memory.phase("loading"):
            state.restore(self.optimizer, checkpoint)

    def peak_bytes(self) -> int:
        return max(each.memory.peak for each in (self, *self.guests.values()))

    def close(self) -> None:
        from nemo_rl_moe.mcore import groups

        while self.guests:
            self.guests.popitem()[1].release()
        self.release()
        groups.leave()

    def release(self) -> None:
        """Free the model and stop the engine."""
        self.await_snapshot()
        if self.spec.trains:
            self.optimizer.close()
            del self.optimizer, self.trainer, self.residency
        self.reset_engine(True)
        if updates := vars(self).pop("updates", None):
            updates.close()
        # megatron-core 0.21 keeps its import errors forever, and their tracebacks keep this worker
        # alive, so the model is dropped explicitly.
        vars(self).pop("model", None)
