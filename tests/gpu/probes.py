"""Functions that run inside a worker on a GPU."""

import gc
import os
import sys

import torch
import torch.distributed as dist


def loaded_for_the_cpu(worker):
    from nemo_rl_moe.cpu import kernels

    devices = {str(parameter.device) for parameter in worker.model.gpt.parameters()}
    return (
        devices,
        "nemo_rl_moe.cpu.adapter" in sys.modules,
        bool(kernels.library.cache_info().currsize),
    )


def allocated(_worker):
    return torch.cuda.memory_allocated()


def watch_allocated(worker):
    """Note the bytes as each call of generate and train starts.

    No cycle is collected, as none need be in time.
    """
    worker.seen = []
    gc.collect()
    gc.disable()
    for owner, name in ((worker.model, "generating"), (worker.trainer, "train")):

        def watched(*arguments, name=name, method=getattr(owner, name)):  # noqa: B008
            worker.seen.append((name, torch.cuda.memory_allocated()))
            return method(*arguments)

        setattr(owner, name, watched)


def seen_allocated(worker):
    gc.enable()
    return worker.seen


def limit_memory(_worker, more_bytes):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)


def nvshmem_and_ours(worker, splits, align):
    """Each side's table and rows, or why NVSHMEM cannot run here."""
    import torch.distributed._symmetric_memory as symmetric

    from nemo_rl_moe.moe.exchange import dispatch

    own, group = torch.tensor(splits[dist.get_rank()], device=worker.device), dist.group.WORLD
    rows = torch.randn(int(own.sum()), 8, device=worker.device)
    arrived, table = dispatch(rows, own, group, align)
    os.environ["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    # Symmetric tensors are of one size on every rank.
    room = sum(map(sum, splits)) + align * len(own)
    try:
        symmetric.set_backend("NVSHMEM")
        sent, received = (symmetric.empty(room, 8, device=worker.device).zero_() for _ in range(2))
        counts = symmetric.empty(len(own), dtype=torch.long, device=worker.device).copy_(own)
        theirs = symmetric.empty(2, len(own), dtype=torch.long, device=worker.device)
        sent[: len(rows)] = rows
        dist.barrier()
        torch.ops.symm_mem.all_to_all_vdev_2d(
            sent, received, counts, theirs, group.group_name, major_align=align
        )
    except RuntimeError as error:
        return str(error)
    return (theirs.tolist(), received[: len(arrived)].tolist()), (
        table.counts_and_offsets.tolist(),
        arrived.tolist(),
    )


def make_room_for_vllm(worker):
    """The bytes that leave the GPU."""
    before = torch.cuda.memory_allocated()
    worker.residency.offload()
    return before - torch.cuda.memory_allocated()


def free_share(_worker):
    free, total = torch.cuda.mem_get_info()
    return free / total


def take_verdicts(_worker):
    from nemo_rl_moe.gpu import fused

    found = {(name, passed) for (name, _), passed in fused.verdicts.items()}
    fused.verdicts.clear()
    return found
