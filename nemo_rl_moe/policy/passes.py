"""Run microbatches through one rank's part of a model, on Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.loss import Readout
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.policy.logprobs import ModelOutputs
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.types import Microbatch, Sampling

# Runs on the last pipeline stage, with a microbatch and its hidden states. It returns the loss to
# backpropagate, or None.
Finish = Callable[[PackedBatch, Tensor], Tensor | None]


class Passes:
    """A model's forward and backward passes. A model that trains passes its DDP `wrapper`."""

    def __init__(self, model: PolicyModel, wrapper: torch.nn.Module | None = None) -> None:
        self.model = model
        self.scheduled = wrapper or model.gpt

    @property
    def reports(self) -> bool:
        """Whether this rank reports its results, which its TP and CP peers duplicate."""
        return not (self.model.tp_rank or parallel_state.get_context_parallel_rank())

    def score(
        self, microbatches: Sequence[Microbatch], readout: Readout, sampling: Sampling, replay: bool
    ) -> list[NDArray[Any]]:
        """Return each microbatch's `readout`. It is empty on all but one rank of a replica."""
        results: list[Tensor] = []

        def read(batch: PackedBatch, hidden: Tensor) -> None:
            results.append(readout(ModelOutputs(self.model, hidden, batch, sampling)))

        self.run(PackedBatch.each_of(microbatches, self.model), read, replay=replay)
        return [result.cpu().numpy() for result in results] if self.reports else []

    def run(
        self, batches: Sequence[PackedBatch], finish: Finish, backward: bool = False, **routing: Any
    ) -> None:
        """Run Megatron's pipeline schedule over `batches`."""

        def forward_step(
            remaining: Iterator[PackedBatch], _model: Any
        ) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(remaining)

            def loss_func(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                loss = finish(batch, hidden)
                no_token_count = torch.zeros((), dtype=torch.int, device=hidden.device)
                return hidden if loss is None else loss, no_token_count, None

            routed = batch.routing(**routing)
            hidden = self.model.forward(
                batch.tokens, batch.positions, batch.attention_backend, routed
            )
            return hidden, loss_func

        if batches:
            with torch.set_grad_enabled(backward):
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=iter(batches),
                    model=[self.scheduled],
                    num_microbatches=len(batches),
                    seq_length=1,  # unused: stages tell each other their lengths
                    micro_batch_size=1,
                    forward_only=not backward,
                )
