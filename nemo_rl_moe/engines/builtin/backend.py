"""The built-in engine on one rank, behind the `Backend` interface."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nemo_rl_moe.engines.backend import Backend, OnFinished
from nemo_rl_moe.engines.builtin.engine import BuiltInEngine
from nemo_rl_moe.mcore.shards import ShardedParam
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.capacity import Demand
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.transfer.buckets import Box, IntoModel, TensorInfo, Transport
from nemo_rl_moe.types import Episode, Request, TimeSlice


class BuiltInBackend(Backend):
    """Runs the worker's Megatron model. The KV cache exists only while requests are under way."""

    running: BuiltInEngine | None = None

    def step(
        self, new: dict[int, Request], time_slice: TimeSlice, on_finished: OnFinished = None
    ) -> dict[int, list[Episode]]:
        model, staleness = self.worker.model, time_slice.staleness
        is_leader = model.gpt.pre_process and model.tp_rank == 0
        engine, self.running = self.running, None
        if engine is None or time_slice.is_endless:
            demands = demands_of(self.spec, new.values())
            if not time_slice.is_endless and (staleness.in_flight or self.spec.has_turns):
                demands = [greatest_demand(self.spec, staleness)]
            report = on_finished if is_leader and time_slice.is_endless else None
            engine = BuiltInEngine(model, demands, time_slice.sampling, report)
        engine.note_weights(time_slice.weight_version, staleness.recompute_kv_cache)
        engine.abort(time_slice.aborted)
        engine.add(new)
        with self.worker.memory.phase("generation"), self._on_its_weights(), model.generating():
            ended = engine.run(time_slice.seconds)
        if engine.is_in_use:
            self.running = engine
        else:
            del engine
            self.worker.release_memory()
        return ended if is_leader else {}

    def wanted(self, tensors: Sequence[TensorInfo]) -> tuple[Box | None, ...]:
        return IntoModel(self.worker.model.sharded_params, self.device).wanted(tensors)

    def updating(self) -> contextlib.AbstractContextManager[Transport]:
        params = self._copies or self.worker.model.sharded_params
        return contextlib.nullcontext(IntoModel(params, self.device))

    @contextlib.contextmanager
    def recording_layers(self, rows: slice) -> Iterator[dict[int, Any]]:
        model, layers = self.worker.model, dict[int, Any]()

        def keep(index: int, hidden: torch.Tensor) -> None:
            # A prompt is prefilled in one pass, and any later ones are padding.
            layers.setdefault(index, model.all_tokens(hidden)[rows].float().cpu().numpy().copy())

        with model.after_each_layer(keep):
            yield layers

    @functools.cached_property
    def _copies(self) -> list[ShardedParam]:
        """The engine's own weights, if it emulates FP8 on the policy's model."""
        engine = self.spec.engine
        if not (engine.shares_model and engine.fp8):
            return []
        params = self.worker.model.sharded_params
        return [replace(each, tensor=torch.zeros_like(each.tensor)) for each in params]

    @contextlib.contextmanager
    def _on_its_weights(self) -> Iterator[None]:
        """Put any copies in the place of the model's weights during the block."""

        def swap() -> None:
            for live, copy in zip(self.worker.model.sharded_params, self._copies, strict=False):
                live.tensor.data, copy.tensor.data = copy.tensor.data, live.tensor.data

        swap()
        try:
            yield
        finally:
            swap()


def demands_of(spec: PolicySpec, requests: Collection[Request]) -> list[Demand]:
    """The cache that these requests can need. A completion's last token is never cached."""
    return [
        Demand(1, len(r.prompt), len(r.samples), spec.room_for(r.length, r.max_tokens) - 1)
        for r in requests
    ]


def greatest_demand(spec: PolicySpec, staleness: MaxStaleness) -> Demand:
    """The cache that a replica can need if it is given further requests while it works."""
    config = spec.algorithm
    steps = config.oversampling if config.max_rounds else staleness.steps + 1
    return Demand(
        math.ceil(steps * config.rows_per_step / spec.layout.replicas),
        spec.settings["policy"]["max_total_sequence_length"] - 1,
        config.sequences_per_row,
        spec.longest_episode - 1,
    )


BACKEND = BuiltInBackend
