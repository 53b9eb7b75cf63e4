"""A weight update, one bucket at a time: gather whole tensors, transform them, and send them.

The tensors have Hugging Face names. LoRA matrices travel as they are if the engine takes them, and
are otherwise merged. Both sides derive the buckets from the spec.
"""

import contextlib
import datetime
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_moe.checkpoint import fp8
from nemo_rl_moe.mcore import shards
from nemo_rl_moe.mcore.lora import Adapter
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.mcore.shards import ShardedParam, ShardSlice
from nemo_rl_moe.models.fp8 import SCALES, Fp8
from nemo_rl_moe.models.mlps import EXPERT_TABLE
from nemo_rl_moe.models.modules import projection_name
from nemo_rl_moe.models.tensors import Shape, layer_prefix, lora_a_name, mtp_shapes, tensor_shapes
from nemo_rl_moe.spec.policy_spec import PolicySpec

TensorInfo = tuple[str, Shape, str]  # the name, the shape and the dtype
_ALIGNMENT = 256  # bytes


class Entry(NamedTuple):
    """A whole Hugging Face tensor in a bucket."""

    name: str
    shape: Shape
    dtype: str
    start: int  # in bytes
    stop: int


Bucket = Sequence[Entry]


class Transform(Protocol):
    """The stage between gathering and sending, where a quantiser belongs."""

    def outputs(self, entry: Entry) -> Iterable[TensorInfo]:
        """The tensors that are sent in place of this one, such as its values and their scales."""

    def apply(self, entry: Entry, tensor: Tensor) -> Iterable[Tensor]:
        """Compute those tensors, in the same order."""


class Quantiser:
    """The transform of FP8 rollouts. A quantised weight travels as its values, then its scales."""

    def __init__(self, spec: PolicySpec, settings: Fp8) -> None:
        self.matrices = settings.matrices(spec.model.layers(spec.fields), spec.model.naming)
        self.power_of_two = settings.power_of_two

    def outputs(self, entry: Entry) -> Iterable[TensorInfo]:
        if not fp8.is_quantised(entry.name, self.matrices):
            return [entry[:3]]
        scales = entry.name + SCALES, fp8.scales_shape(entry.shape), "float32"
        return [(entry.name, entry.shape, fp8.DTYPE), scales]

    def apply(self, entry: Entry, tensor: Tensor) -> Iterable[Tensor]:
        if not fp8.is_quantised(entry.name, self.matrices):
            return [tensor]
        return fp8.quantise(tensor, self.power_of_two)


def transform_of(spec: PolicySpec) -> Transform | None:
    """The transform that gives the weights the form in which the spec's engine takes them."""
    return Quantiser(spec, spec.engine.fp8) if spec.engine.fp8 else None


def as_sent(buckets: Sequence[Bucket], transform: Transform | None) -> Sequence[Bucket]:
    """What each gathered bucket holds once it is transformed."""
    if transform is None:
        return buckets
    sent: list[list[Entry]] = [[] for _ in buckets]
    for bucket, entries in zip(buckets, sent, strict=True):
        for info in (info for entry in bucket for info in transform.outputs(entry)):
            entries.append(_appended(entries, *info))
    return sent


def buckets_of(spec: PolicySpec, with_base: bool = True) -> list[Bucket]:
    """The buckets in which the policy's weights are gathered, in the dtype of training.

    Without the base weights, they hold just the adapters that the engine takes unmerged.
    """
    shapes = tensor_shapes(spec.model, spec.fields) if with_base else {}
    drafter = drafter_shapes(spec) if with_base else {}  # it comes last, in buckets of its own
    parts = filter(None, (shapes | adapter_shapes(spec), drafter))
    dtype = spec.fields.params_dtype
    return [bucket for part in parts for bucket in pack(part, dtype, spec.bucket_bytes)]


def drafter_shapes(spec: PolicySpec) -> dict[str, Shape]:
    """The multi-token-prediction layer's tensors, if the engine drafts with it."""
    return mtp_shapes(spec.model, spec.fields, int(spec.engine.drafts))


def adapter_shapes(spec: PolicySpec) -> dict[str, Shape]:
    """The LoRA matrices that travel unmerged. As in PEFT, each module has both an A and a B."""
    rank, shapes = spec.settings["policy"]["megatron_cfg"]["peft"]["dim"], dict[str, Shape]()
    for index, layer in enumerate(spec.model.layers(spec.fields)):
        for linear in layer.linears:
            if projection_name(index, linear) in spec.engine.unmerged:
                for name, (rows, columns) in replace(linear, bias=False).hf_shapes():
                    module = layer_prefix(index) + name.removesuffix(".weight")
                    shapes[f"{module}.lora_A.weight"] = rank, columns
                    shapes[f"{module}.lora_B.weight"] = rows, rank
    return shapes


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def pack(shapes: Mapping[str, Shape], dtype: str, limit: int) -> list[Bucket]:
    """Pack whole tensors into buckets, in order. One above `limit` has a bucket to itself."""
    buckets: list[list[Entry]] = [[]]
    for name, shape in shapes.items():
        own_dtype = dtype if len(shape) > 1 else "float32"  # a router's bias is always float32
        if name.endswith(EXPERT_TABLE):
            own_dtype = "int32"
        if buckets[-1] and aligned(_appended(buckets[-1], name, shape, own_dtype).stop) > limit:
            buckets.append([])
        buckets[-1].append(_appended(buckets[-1], name, shape, own_dtype))
    return list(buckets)


def _appended(bucket: Bucket, name: str, shape: Shape, dtype: str) -> Entry:
    """The entry of a tensor that follows those in `bucket`."""
    start, size = bytes_of(bucket), math.prod(shape) * getattr(torch, dtype).itemsize
    return Entry(name, tuple(shape), dtype, start, start + size)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def bytes_of(bucket: Bucket) -> int:
    return aligned(bucket[-1].stop) if bucket else 0


def view(buffer: Tensor, entry: Entry) -> Tensor:
    return buffer[entry.start : entry.stop].view(getattr(torch, entry.dtype)).view(entry.shape)


class Transport:
    """The destination of a rank's buckets.

    This base class discards them. It serves a rank that helps to gather, while another rank sends.

    A transport must not raise when its receiver fails: the rank's peers would wait in a collective.
    """

    buffer: Tensor

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def begin(self, buckets: Sequence[Bucket]) -> None:
        """Allocate `buffer`, with room for the largest bucket."""
        size = max(map(bytes_of, buckets))
        self.buffer = torch.empty(size, dtype=torch.uint8, device=self.device)

    def deliver(self, bucket: Bucket) -> None:
        """Pass on what `buffer` holds. It may be overwritten afterwards."""

    def end(self) -> None:
        del self.buffer


def transfer(
    buckets: Sequence[Bucket],
    gather: Callable[[Tensor, Bucket], None],
    transport: Transport,
    transform: Transform | None = None,
) -> None:
    """Gather, transform and send each bucket. Without a transform, one buffer serves throughout."""
    sent = as_sent(buckets, transform)
    transport.begin(sent)
    for bucket, outgoing in zip(buckets, sent, strict=True):
        if transform is None:
            gather(transport.buffer, bucket)
        else:
            gather(gathered := transport.buffer.new_empty(bytes_of(bucket)), bucket)
            tensors = (t for entry in bucket for t in transform.apply(entry, view(gathered, entry)))
            for entry, tensor in zip(outgoing, tensors, strict=True):
                view(transport.buffer, entry).copy_(tensor)
        transport.deliver(outgoing)
    transport.end()


class IntoModel(Transport):
    """The transport that copies each bucket into a rank's shards of a Megatron model.

    It turns FP8 weights back into the model's type, so they keep only their rounding.
    """

    def __init__(self, params: Iterable[ShardedParam], device: torch.device) -> None:
        super().__init__(device)
        self.parts = _by_name(param for param in params if not param.mtp)

    def begin(self, buckets: Sequence[Bucket]) -> None:
        names = {entry.name for bucket in buckets for entry in bucket}
        has_base = not all(map(is_adapter, names))
        if missing := [name for name in self.parts.keys() - names if has_base or is_adapter(name)]:
            raise RuntimeError(f"the weight update misses {min(missing)}")
        super().begin(buckets)

    @torch.no_grad()
    def deliver(self, bucket: Bucket) -> None:
        tensors = {entry.name: view(self.buffer, entry) for entry in bucket}
        for name in tensors.keys() & self.parts.keys():
            whole = tensors[name]
            if name + SCALES in tensors:
                whole = fp8.dequantise(whole, tensors[name + SCALES])
            for tensor, part in self.parts[name]:
                tensor[part.local].copy_(whole[part.source])


def _by_name(params: Iterable[ShardedParam]) -> dict[str, list[tuple[Tensor, ShardSlice]]]:
    """A rank's slices of each Hugging Face tensor, with the parameters that hold them."""
    parts = defaultdict(list)
    for param in params:
        for part in param.slices:
            parts[part.name].append((param.tensor, part))
    return dict(parts)


class Broadcast(Transport):
    """A broadcast from the policy's first rank to a non-colocated engine, by NCCL or gloo.

    It has a process group of its own. The policy and the engine each keep their default group.
    """

    def __init__(
        self, store: dist.Store, rank: int, ranks: int, device: torch.device, seconds: float
    ) -> None:
        super().__init__(device)
        self.timeout = datetime.timedelta(seconds=seconds)
        self.broken = False
        kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self.group = kind(store, rank, ranks, self.timeout)

    def deliver(self, bucket: Bucket) -> None:
        if not self.broken:
            self.broken = True
            with contextlib.suppress(RuntimeError):  # the driver learns the cause from the receiver
                self.receive(self.buffer, bucket)
                self.broken = False

    def receive(self, buffer: Tensor, bucket: Bucket) -> None:
        self.group.broadcast(buffer[: bytes_of(bucket)], 0).wait(self.timeout)

    def close(self) -> None:
        self.group.abort()


Box = tuple[range, ...]  # a slice's place in its whole tensor
# A tensor's source is the rank that broadcasts it, or one of these two values. With _EVERY_RANK,
# each rank already has the whole tensor. With _NO_RANK, its parts come from several ranks.
_EVERY_RANK, _NO_RANK = -1, -2


class Gather:
    """The gather stage. All ranks of the policy build one together, and fill the same buckets."""

    def __init__(self, model: PolicyModel, buckets: Sequence[Bucket]) -> None:
        self.model = model
        self.rank = dist.get_rank()
        shapes = {entry.name: entry.shape for bucket in buckets for entry in bucket}
        parts = _by_name(model.sharded_params)
        own = {
            (name, _box(part, shape)): (tensor, part)
            for name, shape in shapes.items()
            for tensor, part in parts.get(_name_in_the_policy(name, shapes), ())
        }
        holders = _holders(list(own))
        self.sources = {name: _source(name, shape, holders[name]) for name, shape in shapes.items()}
        self.written: dict[str, list[tuple[Tensor, ShardSlice]]] = defaultdict(list)
        for (name, box), held in own.items():
            if self.sources[name] == _EVERY_RANK or holders[name][box][0] == self.rank:
                self.written[name].append(held)
        self.factors: dict[str, tuple[Adapter, Tensor]] = {}

    @contextlib.contextmanager
    def merging(self) -> Iterator[None]:
        """Hold the A matrix of each adapter that travels merged, so that `fill` can merge it.

        If the experts are sharded, getting those matrices is a collective.
        """
        for projection in shards.projections(self.model.gpt):
            adapter = getattr(projection.module, "adapter", None)
            if adapter and projection.name not in self.model.spec.engine.unmerged:
                factor = adapter.whole(adapter.lora_A).detach()
                by_expert = factor if factor.dim() == 3 else factor[None]
                for rows, a in zip(projection.rows, by_expert, strict=True):
                    self.factors |= {f"{each.module}.weight": (adapter, a) for each in rows}
        yield
        self.factors.clear()

    @torch.no_grad()
    def fill(self, buffer: Tensor, bucket: Bucket) -> None:
        """Gather a bucket, with one collective for each run of tensors from the same source."""
        for source, run in groupby(bucket, lambda entry: self.sources[entry.name]):
            entries = list(run)
            words = buffer[entries[0].start : aligned(entries[-1].stop)].view(torch.int32)
            if source == _NO_RANK:
                words.zero_()
            for entry in entries:
                for tensor, part in self.written[entry.name]:
                    view(buffer, entry)[part.source].copy_(self._merged(tensor, part))
            if source == _NO_RANK:
                dist.all_reduce(words)  # each bit has one writer, so a sum of integers is exact
            elif source != _EVERY_RANK:
                dist.broadcast(words, source)

    def _merged(self, tensor: Tensor, part: ShardSlice) -> Tensor:
        """This rank's part of a weight, with LoRA merged in from its own parts of A and B."""
        values = tensor[part.local]
        if part.name not in self.factors:
            return values
        adapter, a = self.factors[part.name]
        b = adapter.lora_B[part.local]
        return torch.addmm(values.float(), b.float(), a.float(), alpha=adapter.scale)


def _name_in_the_policy(name: str, shapes: Mapping[str, Shape]) -> str:
    """Modules that Megatron stacks share one LoRA A matrix, which has the first one's name."""
    module = name.removesuffix(".lora_A.weight")
    return name if module == name else lora_a_name(module, shapes)


def _box(part: ShardSlice, shape: tuple[int, ...]) -> Box:
    return tuple(range(size)[each] for size, each in zip(shape, part.source, strict=True))


def _holders(own: list[tuple[str, Box]]) -> dict[str, dict[Box, list[int]]]:
    """The ranks that hold each part of each tensor."""
    by_rank: list[list[tuple[str, Box]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(by_rank, own)
    holders: dict[str, dict[Box, list[int]]] = defaultdict(dict)
    for rank, parts in enumerate(by_rank):
        for name, box in parts:
            holders[name].setdefault(box, []).append(rank)
    return holders


def _source(name: str, shape: tuple[int, ...], holders: dict[Box, list[int]]) -> int:
    held = sum(math.prod(map(len, box)) for box in holders)
    if held != math.prod(shape):
        raise RuntimeError(
            f"the policy's ranks hold {held} of the {math.prod(shape)} elements of {name}"
        )
    if all(len(ranks) == dist.get_world_size() for ranks in holders.values()):
        return _EVERY_RANK
    first, *others = {ranks[0] for ranks in holders.values()}
    return _NO_RANK if others else first
