"""What files and other programs call a family's tensors.

Ours are Qwen3-MoE's names, with each expert's projections apart.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

Renames = tuple[tuple[str, str], ...]  # our part of a name, and theirs; applied in this order
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True)
class Naming:
    published: Renames = ()  # in the publisher's files, and so in an export
    in_transformers: Renames = ()  # once it has loaded them, and so in an adapter
    in_vllm: Renames | None = None  # where its loader does not take the published names
    also_read: Renames = ()
    # In published files. Stacked is [expert, out, in], with the gate's rows before the up
    # projection's. Interleaved is [expert, in, out], with the two taking turns, and may be MXFP4.
    experts: Literal["apart", "stacked", "interleaved"] = "apart"

    def spellings(self, name: str) -> list[str]:
        """All that a file may call it."""
        each = (), self.published, self.in_transformers, self.also_read
        return list(dict.fromkeys(renamed(name, renames) for renames in each))


def renamed(name: str, renames: Renames) -> str:
    for ours, theirs in renames:
        name = name.replace(ours, theirs)
    return name


class Stacking(NamedTuple):
    """Where one expert's tensor lies in that of all experts."""

    name: str
    expert: int
    part: int
    parts: int  # 2 where gate and up share it

    @classmethod
    def of(cls, name: str, gated: bool) -> "Stacking | None":
        if not (match := _OF_AN_EXPERT.fullmatch(name)):
            return None
        module, expert, kind, tensor = match.groups()
        shared = gated and kind != "down"
        stack = f"{module}.{'gate_up' if shared else kind}_proj{'_bias' * (tensor == 'bias')}"
        return cls(stack, int(expert), int(shared and kind == "up"), 1 + shared)
