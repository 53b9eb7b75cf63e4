"""Find the slice of each tensor that vLLM's loader reads on this rank, by watching it load."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Box = tuple[range, ...]


class ReadRecorder(TorchDispatchMode):
    """Notes, for each tensor in a buffer, the smallest box around every element that is read.

    An operation reads its inputs unless all of its results are views of the buffer. So a loader
    that narrows a tensor and copies the result reads a slice, and one that converts it first reads
    the whole.
    """

    def __init__(self) -> None:
        super().__init__()
        self.boxes: dict[str, Box] = {}

    @contextlib.contextmanager
    def watching(self, tensors: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
        """Record during the block. The tensors are contiguous views of one buffer, in its order."""
        self.tensors = tensors
        self.starts = [tensor.data_ptr() for _, tensor in tensors]
        self.storage = tensors[0][1].untyped_storage().data_ptr()
        with self:
            yield

    def __torch_dispatch__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if not all(map(self._is_in_the_buffer, tree_leaves(result))):
            for each in filter(self._is_in_the_buffer, tree_leaves((arguments, options))):
                self._note(each)
        return result

    def _is_in_the_buffer(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() == self.storage

    def _note(self, read: Tensor) -> None:
        if not read.numel():
            return
        name, whole = self.tensors[bisect.bisect_right(self.starts, read.data_ptr()) - 1]
        box = box_of(read, whole)
        pairs = zip(box, self.boxes.get(name, box), strict=True)
        self.boxes[name] = tuple(
            range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs
        )


def box_of(view: Tensor, whole: Tensor) -> Box:
    """A box of `whole` that holds every element of a view of it. For a slice it is that slice."""
    everything = tuple(map(range, whole.shape))
    if view.element_size() != whole.element_size():
        return everything
    offset = (view.data_ptr() - whole.data_ptr()) // whole.element_size()
    first = last = np.array(np.unravel_index(offset, whole.shape))
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size > 1:
            last = last + (size - 1) * np.array(np.unravel_index(stride, whole.shape))
    if (last >= whole.shape).any():  # the view wraps from one row into the next
        return everything
    return tuple(range(int(start), int(end) + 1) for start, end in zip(first, last, strict=True))
