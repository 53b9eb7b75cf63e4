"""The weights inside a layer: their names in Megatron and in Hugging Face, shapes and splits.

Names are relative to the layer. Shapes are those of the whole tensor, before any parallelism.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
Split = Literal["out", "in"] | None
# (Hugging Face module, row count) pairs. A repeated module continues with its next rows.
Parts = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Replicated:
    """A tensor that is replicated on every rank of a pipeline stage."""

    name: str  # the attribute in Megatron's layer, such as `input_layernorm.weight`
    hf_name: str
    shape: Shape
    # A recipe can freeze routers. A frozen parameter is one that no gradient reaches.
    role: Literal["parameter", "router", "frozen", "buffer"] = "parameter"


def norm(name: str, hf_name: str, width: int) -> Replicated:
    """Describe a norm's weight, given its module's Megatron and Hugging Face names."""
    return Replicated(f"{name}.weight", f"{hf_name}.weight", (width,))


class RowRange(NamedTuple):
    """A range of rows of a Hugging Face module's weight."""

    module: str
    start: int
    stop: int


@dataclass(frozen=True)
class Linear:
    """One of Megatron's linear layers, which stacks the rows of one or more of Hugging Face's."""

    name: str  # the module in Megatron's layer, such as `self_attention.linear_qkv`
    parts: Parts
    columns: int
    split: Split  # the side that TP divides, or ETP for routed experts
    bias: bool = False
    # The parts are split into this many groups and interleaved. None means one group per rank.
    groups: int | None = None
    # For routed experts, how many there are. `{expert}` in a part's name stands for the index.
    experts: int = 0
    frozen: bool = False  # no gradient reaches it, so it is neither trained nor adapted

    @cached_property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def hf_shapes(self) -> Iterator[tuple[str, Shape]]:
        """Yield the name and shape of each of its Hugging Face tensors, for every expert."""
        modules = Counter[str]()
        for template, rows in self.parts:
            modules[template] += rows
        for expert in range(self.experts or 1):
            for template, rows in modules.items():
                module = template.format(expert=expert)
                yield f"{module}.weight", (rows, self.columns)
                if self.bias:
                    yield f"{module}.bias", (rows,)

    def local_shape(self, ranks: int) -> tuple[int, int]:
        """Return the weight's shape on one of `ranks` ranks, for one expert."""
        if self.split == "out":
            return self.rows // ranks, self.columns
        if self.split == "in":
            return self.rows, self.columns // ranks
        return self.rows, self.columns

    def local_columns(self, rank: int, ranks: int) -> slice:
        if self.split != "in":
            return slice(None)
        width = self.columns // ranks
        return slice(rank * width, (rank + 1) * width)

    def local_rows(self, rank: int, ranks: int) -> list[RowRange]:
        """Return the Hugging Face rows that one rank holds, in the order that it stacks them."""
        if self.split != "out":
            return [RowRange(module, 0, rows) for module, rows in self.parts]
        return _rows_of_rank(self.parts, self.groups or ranks, rank, ranks)


@dataclass(frozen=True)
class PerHead:
    """A tensor outside a linear layer whose rows TP splits, such as a per-head bias."""

    name: str  # the attribute in Megatron's layer
    hf_name: str
    sections: tuple[int, ...]  # row counts of sections, interleaved like a `Linear`'s parts
    row_shape: Shape = ()
    groups: int | None = None

    @property
    def shape(self) -> Shape:
        return sum(self.sections), *self.row_shape

    def local_rows(self, rank: int, ranks: int) -> list[RowRange]:
        parts = tuple((self.hf_name, rows) for rows in self.sections)
        return _rows_of_rank(parts, self.groups or ranks, rank, ranks)


def _rows_of_rank(parts: Parts, groups: int, rank: int, ranks: int) -> list[RowRange]:
    """Return one rank's rows of the interleaved stack of `parts`.

    Megatron splits the stack evenly, so a split falls inside a group if TP exceeds the number of KV
    heads.
    """
    height = sum(rows for _, rows in parts) // ranks
    ranges = []
    offset = 0  # of the current part of the current group, in the whole stack
    for group in range(groups):
        earlier = Counter[str]()  # rows of each module
        for module, rows in parts:
            size = rows // groups
            first = earlier[module] + group * size
            start = max(rank * height - offset, 0)
            stop = min((rank + 1) * height - offset, size)
            if start < stop:
                ranges.append(RowRange(module, first + start, first + stop))
            offset += size
            earlier[module] += rows
    return ranges


@dataclass(frozen=True)
class Table:
    """An embedding table whose rows are split over the ranks that split the experts.

    Transformers holds it whole. Files, checkpoints and weight updates have it in shards of rows.
    """

    name: str  # the attribute in Megatron's layer
    hf_name: str  # of the whole table
    shape: tuple[int, int]
    shard_rows: int

    def shards(self) -> Iterator[RowRange]:
        """Yield each shard's Hugging Face name, with its rows in the whole table."""
        module, rows = self.hf_name.removesuffix(".weight"), self.shape[0]
        for index, start in enumerate(range(0, rows, self.shard_rows)):
            stop = min(start + self.shard_rows, rows)
            yield RowRange(f"{module}.shard_{index}.weight", start, stop)

    def hf_shapes(self) -> Iterator[tuple[str, Shape]]:
        return ((name, (stop - start, self.shape[1])) for name, start, stop in self.shards())


Weight = Linear | PerHead | Replicated | Table
