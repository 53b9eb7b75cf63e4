"""What `diagnose --mismatch` runs on the ranks. Each function takes the rank's worker.

Two of them overwrite the policy's weights, so a worker cannot train afterwards.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl_moe.algorithms.loss import unfiltered_logprobs
from nemo_rl_moe.checkpoint.base import seeded_normal
from nemo_rl_moe.mcore import shards
from nemo_rl_moe.mcore.router import RouterStats
from nemo_rl_moe.moe.experts import GroupedLinear
from nemo_rl_moe.moe.grouped import grouped_product
from nemo_rl_moe.policy.packed_batch import PackedBatch
from nemo_rl_moe.policy.passes import Passes
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.transfer.buckets import IntoModel, Transform, Unchanged, as_sent, is_adapter
from nemo_rl_moe.transfer.links import GroupLink
from nemo_rl_moe.transfer.schedule import Scheduler, Want
from nemo_rl_moe.transfer.update import Sender, Update
from nemo_rl_moe.types import Episode, Microbatch, Request, Sampling, TimeSlice

Layers = dict[int, NDArray[np.float32]]  # each layer's output, as [token, hidden]


def engine_layers(
    worker: Worker, request: Request, time_slice: TimeSlice, rows: slice
) -> tuple[list[Episode], Layers]:
    """Prefill a request. Returns its episodes if this rank leads, and its layers at `rows`."""
    with worker.engine.recording_layers(rows) as layers:
        ended = worker.generate({0: request}, time_slice)
    return ended.get(0, []), layers


def policy_layers(worker: Worker, microbatches: Sequence[Microbatch], replay: bool) -> Layers:
    """The layers at one episode's loss tokens. The results of all ranks add up to the whole."""
    model, layers = worker.model, {}
    (batch,) = PackedBatch.each_of(microbatches, model)

    def keep(index: int, hidden: Tensor) -> None:
        own = model.all_tokens(hidden)[batch.predictors].float()
        if len(own) and not model.tp_rank:
            whole = own.new_zeros(len(batch.loss_tokens.rollout), own.shape[1])
            layers[index] = whole.index_copy(0, batch.predicted, own).cpu().numpy()

    with model.after_each_layer(keep):
        worker.score(microbatches, unfiltered_logprobs, Sampling(), replay)
    return layers


def add_noise(worker: Worker, size: float) -> None:
    """Give the embeddings and each layer's output relative errors of this size. 0 ends that."""

    def disturbed(index: int, hidden: Tensor) -> Tensor:
        # TP ranks that hold the same tokens must draw the same noise.
        noise = seeded_normal(index, "noise", tuple(hidden.shape), size).to(hidden.device)
        return (hidden * (1 + noise)).to(hidden.dtype)

    model, trial = worker.model, worker.trial
    trial.close()
    if size:
        trial.enter_context(model.after_each_layer(disturbed))
        if model.gpt.pre_process:
            embedding = model.gpt.embedding
            trial.enter_context(embedding.register_forward_hook(lambda *c: disturbed(-1, c[-1])))


def disturb_indexers(worker: Worker, size: float) -> None:
    """Give the indexers' scores errors of this size, relative to a row's. `add_noise` ends that."""

    def disturbed(scores: Tensor) -> Tensor:
        is_seen = scores > -torch.inf
        typical = scores.where(is_seen, 0).norm(dim=1) / is_seen.sum(dim=1).sqrt()
        noise = seeded_normal(0, "noise", tuple(scores.shape), size).to(scores.device)
        return scores + noise * typical[:, None]

    for indexer in worker.model.indexers:
        worker.trial.callback(setattr, indexer, "scores_for_choice", indexer.scores_for_choice)
        indexer.scores_for_choice = disturbed


def compare_choices(
    worker: Worker, microbatches: Sequence[Microbatch], replay: bool
) -> NDArray[np.float64]:
    """This rank's part of `RouterStats.choices`. The policy must have just scored."""
    model = worker.model
    tally = RouterStats.empty(model.config, model.device)
    batches = PackedBatch.each_of(microbatches, model)
    Passes(model).run(batches, lambda *_: None, replay=replay, tally=tally)
    return tally.choices.cpu().numpy()


def merge_adapters(worker: Worker) -> None:
    """Merge into the policy's weights the adapters that reach the engine merged."""
    model = worker.model
    with worker.updates.held.merging():
        _overwrite(worker, Unchanged())
    for projection in shards.projections(model.gpt):
        adapter = getattr(projection.module, "adapter", None)
        if adapter and projection.name not in model.spec.engine.unmerged:
            adapter.enabled = False


def quantise_as_the_engine(worker: Worker) -> None:
    """Round the policy's weights as the engine's are, and quantise nothing that it does not."""
    model = worker.model
    if model.spec.engine.fp8:
        _overwrite(worker, worker.updates.transform)
    for module in model.gpt.modules():
        if isinstance(module, GroupedLinear) and not model.spec.engine.uses_megatron_model:
            module.product = grouped_product


def _overwrite(worker: Worker, transform: Transform) -> None:
    """Run a weight update whose destination is the policy's own base weights."""
    model, updates, tensors = worker.model, worker.updates, worker.updates.tensors
    base = [p for p in model.sharded_params if not any(is_adapter(s.name) for s in p.slices)]
    transport, offer = IntoModel(base, model.device), updates.offer()
    want = Want(offer.node, transport.wanted(as_sent(tensors, transform)))
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, (offer, want))
    offers, wants = zip(*by_rank, strict=True)
    scheduler = Scheduler(tensors, transform, offers, wants, colocated=True)
    peers = GroupLink(dist.group.WORLD, model.device)
    schedule, sender = scheduler.schedule(model.spec.bucket_bytes), Sender(updates.held, peers)
    Update(schedule, tensors, transform, dist.get_rank(), peers, sender).run(transport)
