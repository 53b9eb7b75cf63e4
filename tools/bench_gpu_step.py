"""Time a GRPO training step on one GPU: ours with and without the fused kernels, and Transformers'.

A step is the reference model's pass, the forward and backward passes, clipping and Adam, in
bfloat16 with float32 master weights. All sides start from the same weights and get the same
episodes. Each is timed with each size of microbatch, and its best time counts.
"""

import contextlib
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_moe.cluster.guard import LOOPBACK
from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.policy_spec import PolicySpec, Schedule
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.packing import share_step
from nemo_rl_moe.trainer.policy import forward_work
from nemo_rl_moe.types import Episode, RankInfo, TrainGroup, Work
from tests.support import simulated_cuda
from tests.support.shapes import workload

KL_PENALTY, LEARNING_RATE = 0.01, 1e-6  # as `workload` sets them


class Shape(NamedTuple):
    prompts: int
    generations: int
    prompt_tokens: int
    new_tokens: int

    def groups(self, vocabulary: int) -> list[TrainGroup]:
        random, logprobs = np.random.default_rng(0), np.zeros(self.new_tokens, np.float32)
        draw = partial(random.integers, vocabulary, dtype=np.int32)
        return [
            TrainGroup(
                draw(size=self.prompt_tokens),
                [
                    Episode.sampled(draw(size=self.new_tokens), logprobs, False, None)
                    for _ in range(self.generations)
                ],
                random.normal(size=self.generations).tolist(),
            )
            for _ in range(self.prompts)
        ]


class Timing(NamedTuple):
    seconds: float
    microbatch: int  # tokens
    peak_bytes: int
    grad_norm: float  # of the side's first step on this shape, at the initial weights
    peak_share: float | None = None


Step = Callable[[], float]  # takes a step, and returns the gradient's norm


def best_of(steps: Mapping[int, Step], repeats: int, reset: Callable[[], None]) -> Timing:
    """Time the step of each microbatch size that fits, after a first call that compiles."""
    timings = []
    for microbatch, step in steps.items():
        reset()
        torch.cuda.reset_peak_memory_stats()
        try:
            norm, seconds = step(), [_seconds(step) for _ in range(repeats)]
        except Exception as error:
            if "out of memory" not in str(error) or not timings:
                raise
            continue
        peak = torch.cuda.max_memory_allocated()
        timings.append(Timing(statistics.median(seconds), microbatch, peak, norm))
        print(timings[-1])
    return min(timings)


def _seconds(step: Step) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


class TransformersSide:
    """Transformers' model with grouped experts, flash attention and fused Adam, as TRL runs it.

    Its reference model stays on the GPU, and its log-probabilities are taken in bfloat16.
    """

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**{**sizes, "use_cache": False})
        options = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
        torch.manual_seed(0)
        with torch.device("cpu" if simulated_cuda.is_active() else "cuda"):
            self.model, self.reference = (
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).cuda()
                for _ in range(2)
            )
        self.reset()
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not name.endswith("mlp.gate.weight"))  # as the recipes do
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.masters = [each.detach().float() for each in self.trained]
        self.optimizer = torch.optim.AdamW(self.masters, LEARNING_RATE, fused=True)

    def reset(self) -> None:
        self.model.load_state_dict(self.reference.state_dict())
        self.model.zero_grad()

    def step(self, groups: Sequence[TrainGroup], microbatch: int) -> float:
        rows = [np.concatenate([g.prompt, each.tokens]) for g in groups for each in g.episodes]
        tokens = torch.tensor(np.stack(rows), dtype=torch.long).cuda()
        advantages = torch.tensor([[each] for group in groups for each in group.advantages]).cuda()
        new, size = len(groups[0].episodes[0].tokens), max(microbatch // tokens.shape[1], 1)
        for own, advantage in zip(tokens.split(size), advantages.split(size), strict=True):
            with torch.no_grad():
                reference = self._logprobs(self.reference, own, new)
            logprobs = self._logprobs(self.model, own, new)
            ratio, gap = (logprobs - logprobs.detach()).exp(), reference - logprobs
            losses = KL_PENALTY * (gap.exp() - gap - 1) - advantage * ratio
            (losses.sum() / (len(tokens) * new)).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        for master, parameter in zip(self.masters, self.trained, strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        self.optimizer.step()
        self.optimizer.zero_grad()
        for master, parameter in zip(self.masters, self.trained, strict=True):
            parameter.data.copy_(master)
        return float(norm)

    @staticmethod
    def _logprobs(model: Any, tokens: Tensor, new: int) -> Tensor:
        logits = model(tokens[:, :-1], logits_to_keep=new).logits
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, -new:].flatten(), reduction="none")
        return -losses.float().view(-1, new)

    def initial_weights(self) -> dict[str, Tensor]:
        return {name: values.cpu() for name, values in self.reference.state_dict().items()}


@torch.no_grad()
def _load(weights: Mapping[str, Tensor], sharded_params: Sequence[Any], _spec: Any = None) -> None:
    """Fill our parameters from Transformers', in which a layer's experts are two tensors."""
    for param in sharded_params:
        for part in param.slices:
            if found := re.fullmatch(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.weight", part.name):
                stack = "down_proj" if found[3] == "down" else "gate_up_proj"
                values = weights[f"{found[1]}.{stack}"][int(found[2])]
                values = values if found[3] == "down" else values.chunk(2)[found[3] == "up"]
            else:
                values = weights[part.name]
            param.tensor[part.local].copy_(values[part.source])


class OurSide:
    """A worker of the `wide` model in this process."""

    def __init__(
        self, sizes: Mapping[str, Any], weights: Mapping[str, Tensor], folder: Path
    ) -> None:
        self.sizes, self.folder = dict(sizes), folder
        folder.mkdir()
        os.environ.update(LOOPBACK)
        spec = self._spec(self._resolved(Shape(1, 8, 4096, 4096), 8192))
        with mock.patch("nemo_rl_moe.mcore.model.load_weights", partial(_load, weights)):
            self.worker = Worker(spec, RankInfo(0, folder / "store", torch.get_num_threads()))

    def _resolved(self, shape: Shape, microbatch: int) -> ResolvedConfig:
        overrides = workload(self.folder, "qwen3_moe", self.sizes, *shape, microbatch)
        return ResolvedConfig.of(
            read_recipe("quickstart", [*overrides, "policy.precision=bfloat16"])
        )

    @staticmethod
    def _spec(resolved: ResolvedConfig) -> PolicySpec:
        return PolicySpec.of(resolved, None, Schedule("rollout", 1000), frozenset())

    def reset(self) -> None:
        reference = self.worker.trainer.reference
        for piece, kept in zip(reference.pieces, reference.kept, strict=True):
            piece.copy_(kept)

    def step_of(self, shape: Shape, microbatch: int) -> Step:
        spec = self._spec(self._resolved(shape, microbatch))
        groups = shape.groups(self.sizes["vocab_size"])
        return lambda: self.worker.train(share_step(groups, spec))[0].grad_norm

    def with_peak_share(self, shape: Shape, timing: Timing) -> Timing:
        """Add `peak_flops_share`, as a run logs it. A shared prompt counts once."""
        resolved = self._resolved(shape, timing.microbatch)
        (share,) = share_step(shape.groups(self.sizes["vocab_size"]), self._spec(resolved))
        throughput = Throughput(Case.of(resolved), torch.cuda.get_device_name())
        flops = 4 * throughput.flops(Work(*forward_work(share.trained, is_shared=True)))
        peak = throughput.peak_flops
        return timing._replace(peak_share=peak and flops / timing.seconds / peak)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure(
    sizes: Mapping[str, Any],
    shapes: Mapping[Shape, Sequence[int]],
    folder: Path,
    repeats: int,
) -> Iterator[tuple[str, Shape, Timing]]:
    """Yield each side's best timing on each shape, of the microbatch sizes that it is given."""
    theirs = TransformersSide(sizes)
    for shape, microbatches in shapes.items():
        groups = shape.groups(sizes["vocab_size"])
        steps = {size: partial(theirs.step, groups, size) for size in microbatches}
        yield "Transformers", shape, best_of(steps, repeats, theirs.reset)
    weights = theirs.initial_weights()
    del theirs, steps
    for title, switch in (("Ours", "1"), ("Ours, unfused", "0")):
        _free_memory()
        with mock.patch.dict(os.environ, {kernel_switches.FUSED: switch}):
            ours = OurSide(sizes, weights, folder / switch)
            with contextlib.closing(ours.worker):
                for shape, microbatches in shapes.items():
                    steps = {size: ours.step_of(shape, size) for size in microbatches}
                    best = best_of(steps, repeats, ours.reset)
                    yield title, shape, ours.with_peak_share(shape, best)
