"""The built-in engine on one rank, behind the `Backend` interface."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from nemo_rl_moe.engines.backend import Backend, OnFinished
from nemo_rl_moe.engines.builtin.engine import BuiltInEngine
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.shards import ShardSlice
from nemo_rl_moe.spec.asynchrony import MaxStaleness
from nemo_rl_moe.spec.capacity import Demand
from nemo_rl_moe.spec.policy_spec import PolicySpec
from nemo_rl_moe.transfer import Bucket, Transport, view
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
        engine.add(new)
        with self.worker.memory.phase("generation"), model.generating():
            ended = engine.run(time_slice.seconds)
        if engine.is_in_use:
            self.running = engine
        else:
            del engine
            self.worker.release_memory()
        return ended if is_leader else {}

    def updating(self) -> contextlib.AbstractContextManager[Transport]:
        return contextlib.nullcontext(IntoModel(self.worker.model))


class IntoModel(Transport):
    """The transport that copies each bucket into this rank's shards of the model."""

    def __init__(self, model: PolicyModel) -> None:
        super().__init__(model.device)
        self.parts: dict[str, list[tuple[Tensor, ShardSlice]]] = defaultdict(list)
        for param in model.sharded_params:
            for part in param.slices:
                self.parts[part.name].append((param.tensor, part))

    def begin(self, buckets: Sequence[Bucket]) -> None:
        if missing := self.parts.keys() - {entry.name for bucket in buckets for entry in bucket}:
            raise RuntimeError(f"the weight update misses {min(missing)}")
        super().begin(buckets)

    @torch.no_grad()
    def deliver(self, bucket: Bucket) -> None:
        for entry in bucket:
            for tensor, part in self.parts.get(entry.name, ()):
                tensor[part.local].copy_(view(self.buffer, entry)[part.source])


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
