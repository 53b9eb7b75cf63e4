"""Take tensors off a GPU while a colocated engine or another model has it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.optimizer import PolicyOptimizer
from nemo_rl_moe.policy.reference import PIECE_BYTES, host_copy

# A storage, and the host's copy of its contents. One without a copy returns as zeros.
_Kept = tuple[UntypedStorage, list[Tensor] | None]


class Residency(ABC):
    """Offloads tensors by freeing their storages. The tensors stay, so Megatron's views are valid.

    On a CPU it does nothing.
    """

    def __init__(self, model: PolicyModel) -> None:
        self.model, self.device = model, model.device
        self.offloaded: list[tuple[UntypedStorage, int, list[Tensor] | None]] = []

    @abstractmethod
    def _keep(self) -> Iterable[_Kept]:
        """The storages to free, each with its copy."""

    def offload(self) -> None:
        if self.offloaded or self.device.type == "cpu":
            return
        for storage, kept in self._keep():
            self.offloaded.append((storage, storage.nbytes(), kept))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def onload(self) -> None:
        for storage, size, kept in self.offloaded:
            storage.resize_(size)
            for index, piece in enumerate(self._pieces(storage)):
                if kept is None:
                    piece.zero_()
                else:
                    piece.copy_(kept[index], non_blocking=True)
        self.offloaded = []

    def _weights(self) -> dict[int, UntypedStorage]:
        return self._storages([param.tensor for param in self.model.sharded_params])

    def _storages(self, tensors: list[Tensor]) -> dict[int, UntypedStorage]:
        here = (t.untyped_storage() for t in tensors if t.device == self.device and t.numel())
        return {storage.data_ptr(): storage for storage in here}

    def _copy(self, storage: UntypedStorage) -> list[Tensor]:
        return list(map(host_copy, self._pieces(storage)))

    def _pieces(self, storage: UntypedStorage) -> tuple[Tensor, ...]:
        whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        return whole.split(PIECE_BYTES)


class TrainingState(Residency):
    """The optimizer's state, and the gradients, whose values are not kept."""

    def __init__(self, optimizer: PolicyOptimizer) -> None:
        super().__init__(optimizer.model)
        self.optimizer = optimizer

    def _keep(self) -> Iterator[_Kept]:
        weights = self._weights()
        gradients = self._storages(self.optimizer.gradient_buffers())
        state = self._storages(self.optimizer.state_tensors())
        for address, storage in (gradients | state).items():
            if address not in weights:  # in float32 the weights are their own masters
                yield storage, None if address in gradients else self._copy(storage)


class Weights(Residency):
    """A role's weights. Those of a frozen one are copied to the host only once."""

    kept: list[_Kept] | None = None

    def _keep(self) -> list[_Kept]:
        if self.kept is None or self.model.spec.trains:
            self.kept = None  # frees the older copy first
            self.kept = [(storage, self._copy(storage)) for storage in self._weights().values()]
        return self.kept
