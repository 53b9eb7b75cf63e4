"""What a weight update carries: its tensors, their transform, and the buckets that engines load.

The tensors have Hugging Face names. LoRA matrices travel as they are if the engine takes them, and
are otherwise merged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint import fp8
from nemo_rl_moe.models.fp8 import SCALES, Fp8
from nemo_rl_moe.models.mlps import EXPERT_TABLE
from nemo_rl_moe.models.modules import projection_name
from nemo_rl_moe.models.tensors import Shape, layer_prefix, mtp_shapes, tensor_shapes
from nemo_rl_moe.spec.policy_spec import PolicySpec

if TYPE_CHECKING:  # the driver imports this module, and must not import Megatron
    from nemo_rl_moe.mcore.shards import ShardedParam, ShardSlice

Box = tuple[range, ...]  # a slice's place in its whole tensor
_ALIGNMENT = 256  # bytes


class TensorInfo(NamedTuple):
    name: str
    shape: Shape
    dtype: str

    @property
    def whole(self) -> Box:
        return tuple(map(range, self.shape))

    def bytes_in(self, box: Box) -> int:
        return math.prod(map(len, box)) * getattr(torch, self.dtype).itemsize


class Entry(NamedTuple):
    """A slice of a tensor in a buffer. The slice is stored contiguously."""

    name: str
    shape: Shape  # of the whole tensor
    dtype: str
    box: Box
    start: int  # in bytes
    stop: int


Bucket = Sequence[Entry]


class Transform(Protocol):
    """The stage between gathering and sending, where a quantiser belongs."""

    def outputs(self, info: TensorInfo) -> Sequence[TensorInfo]:
        """The tensors that are sent in place of this one, such as its values and their scales."""

    def apply(self, info: TensorInfo, tensor: Tensor) -> Sequence[Tensor]:
        """Compute those tensors from the whole one, in the same order."""


class Unchanged:
    """The transform for an engine that takes the weights in the type of training."""

    def outputs(self, info: TensorInfo) -> Sequence[TensorInfo]:
        return [info]

    def apply(self, info: TensorInfo, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor]


class Quantiser:
    """The transform of FP8 rollouts. A quantised weight travels as its values, then its scales."""

    def __init__(self, spec: PolicySpec, settings: Fp8) -> None:
        self.matrices = settings.matrices(spec.model.layers(spec.fields), spec.model.naming)
        self.power_of_two = settings.power_of_two

    def outputs(self, info: TensorInfo) -> Sequence[TensorInfo]:
        if not fp8.is_quantised(info.name, self.matrices):
            return [info]
        scales = TensorInfo(info.name + SCALES, fp8.scales_shape(info.shape), "float32")
        return [info._replace(dtype=fp8.DTYPE), scales]

    def apply(self, info: TensorInfo, tensor: Tensor) -> Sequence[Tensor]:
        if not fp8.is_quantised(info.name, self.matrices):
            return [tensor]
        return fp8.quantise(tensor, self.power_of_two)


def transform_of(spec: PolicySpec) -> Transform:
    """The transform that gives the weights the form in which the spec's engine takes them."""
    return Quantiser(spec, spec.engine.fp8) if spec.engine.fp8 else Unchanged()


def tensors_of(spec: PolicySpec) -> list[TensorInfo]:
    """The base weights, the unmerged adapters and then the drafter's, as they are gathered."""

    def dtype_of(name: str, shape: Shape) -> str:
        if name.endswith(EXPERT_TABLE):
            return "int32"
        return spec.fields.params_dtype if len(shape) > 1 else "float32"  # as a router's bias is

    shapes = tensor_shapes(spec.model, spec.fields) | adapter_shapes(spec) | drafter_shapes(spec)
    return [TensorInfo(name, tuple(shape), dtype_of(name, shape)) for name, shape in shapes.items()]


def drafter_shapes(spec: PolicySpec) -> dict[str, Shape]:
    """The multi-token-prediction layer's tensors, if the engine drafts with it."""
    return mtp_shapes(spec.model, spec.fields, int(spec.engine.drafts))


def as_sent(tensors: Iterable[TensorInfo], transform: Transform) -> list[TensorInfo]:
    return [output for info in tensors for output in transform.outputs(info)]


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


def pack(tensors: Iterable[TensorInfo], limit: int) -> list[Bucket]:
    """Pack whole tensors into buckets, in order. One above `limit` has a bucket to itself."""
    buckets: list[list[Entry]] = [[]]
    for info in tensors:
        if buckets[-1] and aligned(buckets[-1][-1].stop) + info.bytes_in(info.whole) > limit:
            buckets.append([])
        append(buckets[-1], info, info.whole)
    return list(buckets)


def append(entries: list[Entry], info: TensorInfo, box: Box) -> Entry:
    """Add the entry of a slice that follows the others in their buffer."""
    start = aligned(entries[-1].stop) if entries else 0
    entries.append(Entry(*info, box, start, start + info.bytes_in(box)))
    return entries[-1]


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def bytes_of(bucket: Bucket) -> int:
    """The size of a buffer that holds these entries."""
    return aligned(max((entry.stop for entry in bucket), default=0))


def view(buffer: Tensor, entry: Entry) -> Tensor:
    values = buffer[entry.start : entry.stop].view(getattr(torch, entry.dtype))
    return values.view(tuple(map(len, entry.box)))


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in box)


class Transport:
    """The destination of a rank's buckets.

    This base class discards them. It serves a rank of the policy that has no engine beside it.

    A transport must not raise when its receiver fails: the rank's peers would wait in a collective.
    """

    buffer: Tensor

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def begin(self, buckets: Sequence[Bucket]) -> None:
        """Allocate `buffer`, with room for each bucket at its own place."""
        size = max(map(bytes_of, buckets), default=0)
        self.buffer = torch.empty(size, dtype=torch.uint8, device=self.device)

    def deliver(self, bucket: Bucket) -> None:
        """Pass on a bucket's part of `buffer`, which may be overwritten afterwards."""

    def end(self) -> None:
        del self.buffer


class IntoModel(Transport):
    """The transport that copies each bucket into a rank's shards of a Megatron model.

    It turns FP8 weights back into the model's type, so they keep only their rounding.
    """

    def __init__(self, params: Iterable["ShardedParam"], device: torch.device) -> None:
        super().__init__(device)
        self.parts = parts_by_name(param for param in params if not param.mtp)

    def wanted(self, tensors: Iterable[TensorInfo]) -> tuple[Box | None, ...]:
        """The whole of each tensor of which this rank holds a part."""
        return tuple(
            info.whole if info.name.removesuffix(SCALES) in self.parts else None for info in tensors
        )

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


def parts_by_name(params: Iterable["ShardedParam"]) -> dict[str, list[tuple[Tensor, "ShardSlice"]]]:
    """A rank's slices of each Hugging Face tensor, with the parameters that hold them."""
    parts = defaultdict(list)
    for param in params:
        for part in param.slices:
            parts[part.name].append((param.tensor, part))
    return dict(parts)
