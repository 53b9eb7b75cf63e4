"""Carry an indexer's choice to the next pipeline stage, whose first layer reuses it.

The choice's bits travel as further columns of the hidden states. So it stays with its microbatch
under any schedule, and needs no transfer of its own.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl_moe.models.mixers import MultiLatentAttention


class ChoiceRelay:
    """Does nothing unless a layer at an end of this stage shares a choice across that end."""

    def __init__(self, gpt: Any) -> None:
        self.decoder, self.config = gpt.decoder, gpt.config
        numbers = [layer.layer_number - 1 for layer in gpt.decoder.layers]
        self.first, self.last = numbers[0], numbers[-1]
        mixer = gpt.described_layers[self.first].mixer
        self.columns = 0  # that arrive after the hidden states
        if isinstance(mixer, MultiLatentAttention) and mixer.indexer and mixer.reuses_choice:
            self.columns = mixer.indexer.top * 4 // self.config.params_dtype.itemsize
        self.sends = not gpt.post_process

    def receive(self) -> dict[int, Tensor]:
        """Take the choice off the stage's input, and return it by the layer that passed it on."""
        if not self.columns:
            return {}
        received = self.decoder.input_tensor
        self.decoder.input_tensor = received[..., : -self.columns].contiguous()
        chosen = received.detach()[:, 0, -self.columns :].contiguous().view(torch.int32)
        if self.config.sequence_parallel:
            chosen = tensor_parallel.gather_from_sequence_parallel_region(chosen)
        return {self.first - 1: chosen}

    def attached(self, hidden: Tensor, choices: dict[int, Tensor], tp_rank: int) -> Tensor:
        """Return the stage's output with its last layer's choice, if that is passed on."""
        if not self.sends or (chosen := choices.get(self.last)) is None:
            return hidden
        own = chosen.split(len(hidden))[tp_rank if self.config.sequence_parallel else 0]
        return torch.cat([hidden, own.view(hidden.dtype)[:, None]], dim=2)
