"""The policy as it was before training, for the KL term."""

import contextlib
from collections.abc import Iterator

import torch

from nemo_rl_moe.backend.network import Network


class Reference:
    """Keeps, on the host, only what training changes. With LoRA it switches the adapters off, and copies no weight."""

    def __init__(self, network: Network) -> None:
        self.network = network
        weights = [] if network.adapters else [p for p in network.gpt.parameters() if p.requires_grad]
        biases = [router.expert_bias for router in network.routers if router.expert_bias is not None]
        self.live = [*weights, *biases]
        self.kept = [tensor.detach().to("cpu", copy=True) for tensor in self.live]

    @contextlib.contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        self._swap()
        try:
            with self.network.without_adapters():
                yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for index, tensor in enumerate(self.live):
            current = tensor.to("cpu", copy=True)
            tensor.copy_(self.kept[index])
            self.kept[index] = current
