"""Join and leave the process groups of a run."""

import contextlib
import copy
import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from nemo_rl_moe.spec.layout import Layout

# A rank may wait in a collective for as long as the slowest rank generates. The driver notices
# dead ranks.
_TIMEOUT_MINUTES = 24 * 60
_TIMEOUT = datetime.timedelta(minutes=_TIMEOUT_MINUTES)
# Megatron keeps its groups in the private globals of `parallel_state`. These are their values
# before any group exists, and `_arranged` has their values for each layout in use.
_UNARRANGED = {
    name: copy.copy(value)
    for name, value in vars(parallel_state).items()
    if name.startswith("_") and name.isupper() and value in (None, {})
}
_arranged: dict[Layout, dict[str, Any]] = {}


def open_store(rendezvous: Path | tuple[str, int, int], rank: int, ranks: int) -> dist.Store:
    """Open the rendezvous store of the ranks.

    NCCL connects through it in a group's first collective, so it has a collective's timeout.
    """
    if not isinstance(rendezvous, Path):
        host, port, listener = rendezvous
        first = rank == 0
        return dist.TCPStore(
            host, port, ranks, first, _TIMEOUT, master_listen_fd=listener if first else None
        )
    store = dist.FileStore(str(rendezvous), ranks)
    store.set_timeout(_TIMEOUT)
    return store


def join(layout: Layout, rank: int, store: dist.Store, device: torch.device, seed: int) -> None:
    """Initialise torch.distributed and Megatron's process groups on this rank."""
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=rank,
        world_size=layout.ranks,
        timeout=_TIMEOUT,
    )
    arrange(layout, seed)
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    dp_rank = parallel_state.get_data_parallel_rank()
    if layout.replica_of(rank) != replica or layout.dp_of(rank) != dp_rank:
        raise RuntimeError(
            "This version of megatron-core orders ranks in another way than the driver expects."
        )


def arrange(layout: Layout, seed: int) -> None:
    """Create Megatron's model-parallel groups for `layout`, and seed its RNG tracker."""
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=_TIMEOUT_MINUTES,
        create_gloo_process_groups=False,
    )
    # Nothing draws from this generator, as there is no dropout, but recomputation and the embedding
    # save and restore it.
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    _arranged[layout] = _current_groups()


def _current_groups() -> dict[str, Any]:
    return {name: getattr(parallel_state, name) for name in _UNARRANGED}


@contextlib.contextmanager
def switched_to(layout: Layout, seed: int) -> Iterator[None]:
    """Give Megatron the groups of another layout of the same ranks, during the block.

    They are created on first use, which every rank must reach together. All layouts share
    Megatron's scratch buffer, so an idle one holds no device memory but its communicators'.
    """
    before, state = _current_groups(), vars(parallel_state)
    try:
        if layout not in _arranged:
            state.update(copy.deepcopy(_UNARRANGED))
            arrange(layout, seed)
        state.update(_arranged[layout], _GLOBAL_MEMORY_BUFFER=before["_GLOBAL_MEMORY_BUFFER"])
        yield
    finally:
        state.update(before)


def own(partition: Sequence[range]) -> dist.ProcessGroup:
    """Create a process group for each part, and return this rank's. Every rank must call it."""
    return dist.new_subgroups_by_enumeration(list(map(list, partition)), _TIMEOUT)[0]


def leave() -> None:
    _arranged.clear()
    parallel_state.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
