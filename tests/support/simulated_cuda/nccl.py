"""NCCL's rules, over gloo.

With `mirror_peers`, one process stands for a rank of a world of any size.
"""

import math
import os
import sys
import warnings
import weakref
import zlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves

from tests.support.simulated_cuda.device import on_host, ops

_library = torch.library.Library("c10d", "IMPL")
_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_POINT_TO_POINT = ("send", "recv_")
_COLLECTIVES = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "reduce_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
)

_world = SimpleNamespace(is_nccl=False, mirrored=False, connected=weakref.WeakSet(), last_sent={})


def mirror_peers():
    """Make every peer act as this rank does. Shapes are right, and values mean nothing."""
    _world.mirrored = True


def install():
    initialise, device_for_objects = dist.init_process_group, c10d._get_object_coll_device

    def init_process_group(backend=None, **options):
        _world.is_nccl = backend == "nccl"
        if _world.mirrored:
            import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers it)

            backend = "fake"
        elif _world.is_nccl:
            backend = "gloo"
            # As in `cpu/adapter.py`: otherwise gloo's threads spin on one another's locks.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        initialise(backend, **options)

    dist.init_process_group = init_process_group
    dist.ProcessGroupNCCL = _LoneGroup
    c10d._get_object_coll_device = lambda group=None: (
        "cuda" if _world.is_nccl else device_for_objects(group)
    )
    with warnings.catch_warnings(action="ignore"):
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            # Every call passes this key, whatever its tensors' device.
            _library.impl(name, _staged(name), "BackendSelect")


class _LoneGroup:
    """A communicator that is made without torch's registry of groups."""

    def __init__(self, store, rank, size, timeout):
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.abort, self.size = self.gloo.abort, self.gloo.size

    def alltoall(self, outputs, inputs):
        _check("alltoall_", [*outputs, *inputs])
        sizes, sent = ([len(part) for part in parts] for parts in (outputs, inputs))
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        work = self.gloo.alltoall_base(received, torch.cat(on_host(inputs)), sizes, sent)

        def wait(timeout):
            """Nothing arrives earlier, so reading a message too soon shows."""
            work.wait(timeout)
            for output, part in zip(on_host(outputs), received.split(sizes), strict=True):
                output.copy_(part)

        return SimpleNamespace(wait=wait)


def _staged(name):
    op = getattr(torch.ops.c10d, name).default
    group_at = [argument.name for argument in op._schema.arguments].index("process_group")

    def run(*args):
        if not _world.is_nccl:
            return op.redispatch(_HOST, *args)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        _check(name, tensors)
        ops.note("collective", name)
        args, group = on_host(args), dist.ProcessGroup.unbox(args[group_at])
        if _world.mirrored:
            _MIRRORED.get(name, _nothing)(group, *args)
            return _finished(op, args)
        if name not in _POINT_TO_POINT and group not in _world.connected:
            _world.connected.add(group)
            _connect(group)
        # A rank cannot tell from its own messages whether an all-to-all is even.
        if name in _UNEVEN and (name == "alltoall_" or len({each.shape for each in tensors}) > 1):
            _UNEVEN[name](group, *args)
            return _finished(op, args)
        return op.redispatch(_HOST, *args)

    return run


def _check(name, tensors):
    for tensor in tensors if name != "barrier" else ():
        if tensor.is_cpu:
            ops.violation(f"CPU tensor in {name}")
        elif tensor.device.index != torch.cuda.current_device():
            ops.violation(f"tensor of another rank's GPU in {name}")
        if not tensor.is_contiguous():
            ops.violation(f"strided tensor in {name}")


def _connect(group):
    """Wait for every rank and check that each has its own GPU, as NCCL's first collective does."""
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.current_device()
    # Several of Ray's nodes may share this machine.
    node = None
    if "RAY_RAYLET_PID" in os.environ:
        node = sys.modules["ray"].get_runtime_context().get_node_id()
    gpu = f"{node} {visible.split(',')[index] if visible else index}"
    own = torch.tensor([zlib.crc32(gpu.encode())])
    gpus = torch.empty(group.size(), dtype=torch.long)
    _exchange(group, list(gpus), [own] * group.size())
    if len(gpus.unique()) < len(gpus):
        ops.violation("two ranks on one GPU")


def _finished(op, args):
    future = torch.futures.Future()
    future.set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return work if len(op._schema.returns) == 1 else (args[0], work)


def _exchange(group, outputs, inputs):
    """Rank r gets `inputs[r]`, and `outputs[r]` comes from it."""
    sent, sizes = [part.numel() for part in inputs], [part.numel() for part in outputs]
    flat = torch.cat([part.flatten() for part in inputs])
    received = flat.new_empty(sum(sizes))
    work = torch.ops.c10d.alltoall_base_.default.redispatch(
        _HOST, received, flat, group.boxed(), sizes, sent
    )
    dist.Work.unbox(work).wait()
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view_as(output))


def _gather_unevenly(group, outputs, inputs, *_):
    _exchange(group, outputs[0], inputs * group.size())


def _sum_unevenly(group, outputs, inputs, *_):
    parts = outputs[0].new_empty(group.size(), *outputs[0].shape)
    _exchange(group, list(parts), inputs[0])
    torch.sum(parts, dim=0, out=outputs[0])


# NCCL takes tensors of different sizes in these, and gloo does not.
_UNEVEN = {"allgather_": _gather_unevenly, "reduce_scatter_": _sum_unevenly}
_UNEVEN["alltoall_"] = lambda group, outputs, inputs, *_: _exchange(group, outputs, inputs)


def _nothing(*_):
    pass


def _repeat_into(_group, outputs, inputs, *_):
    outputs, inputs = tree_leaves(outputs), tree_leaves(inputs)
    for index, output in enumerate(outputs):
        values = inputs[index % len(inputs)].flatten()
        if len(values):
            repeats = math.ceil(output.numel() / len(values))
            output.view(-1).copy_(values.repeat(repeats)[: output.numel()])
        else:
            output.zero_()


def _remember(_group, tensors, *_):
    _world.last_sent[tensors[0].shape, tensors[0].dtype] = tensors[0].clone()


def _echo(_group, tensors, *_):
    tensors[0][...] = _world.last_sent.get((tensors[0].shape, tensors[0].dtype), 0)


def _zero_unless_root(group, tensors, _group, root, *_):
    if root != group.rank():
        tensors[0].zero_()


_MIRRORED = {
    name: _repeat_into
    for name in _COLLECTIVES
    if "gather" in name or "scatter" in name or "alltoall" in name
}
_MIRRORED |= {"send": _remember, "recv_": _echo, "broadcast_": _zero_unless_root}
