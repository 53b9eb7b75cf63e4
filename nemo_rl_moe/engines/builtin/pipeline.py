"""Run the engine's forward passes through the pipeline's stages, with one at each stage."""

import contextlib
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.sampling import sample
from nemo_rl_moe.engines.builtin.scheduler import Batch
from nemo_rl_moe.mcore.attention import AttentionBackend
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.router import Routing
from nemo_rl_moe.types import Sampling


@dataclass(kw_only=True)
class Pass:
    """One forward pass of a batch: its inputs, and the results that the pipeline fills in."""

    batch: Batch
    tokens: list[int]
    positions: list[int]
    attention_backend: AttentionBackend
    sampled_rows: list[int] | slice
    uniforms: list[list[float]]  # for each sampled row, one random number per token to draw
    drafts: list[list[int]] = field(default_factory=list)  # of each sequence that decodes
    length: int = 0  # with padding
    in_fixed_shapes: bool = False
    # The pipeline fills these: this stage's routes, and for each uniform its result.
    chosen: dict[int, Tensor] = field(default_factory=dict)
    drawn: list[list[float]] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)
    # Each sampled row's likeliest tokens, as `TopTokens.columns` takes them.
    top: NDArray[np.float32] = field(init=False)


class Pipeline:
    """Moves passes through the stages in lockstep, so all ranks call collectives in one order."""

    def __init__(self, model: PolicyModel, sampling: Sampling, top: int) -> None:
        self.model, self.sampling, self.top = model, sampling, top
        self.group = parallel_state.get_pipeline_model_parallel_group()
        self.ranks, self.stage = dist.get_process_group_ranks(self.group), self.group.rank()
        self.passes: deque[Pass | None] = deque([None] * (len(self.ranks) - 1))  # by stage

    @property
    def is_empty(self) -> bool:
        return not any(self.passes)

    def step(self, entering: Pass | None) -> Pass | None:
        """Advance each pass by one stage, and return the pass that has left the last stage."""
        model, stage, results = self.model, self.stage, None
        self.passes.appendleft(entering)
        if own := self.passes[stage]:
            hidden = self._forward(own)
            if not model.gpt.post_process:
                dist.send(hidden.contiguous(), self.ranks[stage + 1], self.group)
            elif own.uniforms:
                results = self._sample(own, hidden)
        if stage and (coming := self.passes[stage - 1]):
            self._receive(coming)
        if (leaving := self.passes.pop()) and leaving.uniforms:
            self._share(leaving, self._empty_results(leaving) if results is None else results)
        return leaving

    def _forward(self, own: Pass) -> Tensor:
        model, padding = self.model, [0] * (own.length - len(own.tokens))
        inputs = [own.tokens + padding, own.positions + padding]
        tokens, positions = torch.tensor(inputs, device=model.device)
        with model.in_fixed_shapes() if own.in_fixed_shapes else contextlib.nullcontext():
            return model.forward(
                tokens, positions, own.attention_backend, Routing(chosen=own.chosen)
            )

    def _receive(self, coming: Pass) -> None:
        model, config = self.model, self.model.config
        width = (
            model.spec.model.width_before(model.spec.fields, model.layers[0]) + model.relay.columns
        )
        shape = (coming.length // model.spec.token_multiple, 1, width)
        hidden = torch.empty(shape, dtype=config.params_dtype, device=model.device)
        dist.recv(hidden, self.ranks[self.stage - 1], self.group)
        model.gpt.set_input_tensor(hidden)

    def _empty_results(self, own: Pass) -> Tensor:
        """Allocate tokens and their log-probabilities: each row's draws, then its top."""
        shape = 2, len(own.uniforms), max(map(len, own.uniforms)) + self.top
        return torch.empty(shape, dtype=torch.float64, device=self.model.device)

    def _sample(self, own: Pass, hidden: Tensor) -> Tensor:
        model, results = self.model, self._empty_results(own)
        draws = results.shape[2] - self.top
        uniforms = results.new_tensor([row + [0.0] * (draws - len(row)) for row in own.uniforms])
        hidden = model.all_tokens(hidden)[own.sampled_rows]
        logits = model.logits(hidden, self.sampling.temperature)
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
        logits = model.logits_for_choice(logits[:, : model.spec.model.vocab_size])
        results[0], results[1] = sample(logits, uniforms, self.sampling, self.top)
        return results

    def _share(self, leaving: Pass, results: Tensor) -> None:
        if len(self.ranks) > 1:
            dist.broadcast(results, self.ranks[-1], self.group)
        results, top = results.cpu().split([results.shape[2] - self.top, self.top], dim=2)
        if not results[1].isfinite().all():
            raise FloatingPointError(
                "the policy's logits are not finite: its weights are damaged, or it has diverged"
            )
        leaving.drawn, leaving.logprobs = results.tolist()
        leaving.top = top.transpose(0, 1).float().numpy()
