"""The names of a family's tensors in published files, in Transformers and in vLLM.

Internally we use Qwen3-MoE's names, with a separate tensor for each projection of each expert.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

Renames = tuple[tuple[str, str], ...]  # (our substring, theirs) pairs, applied in order
_EXPERT_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True)
class Naming:
    """How to translate our tensor names to each external naming scheme."""

    published: Renames = ()  # in the publisher's files, and so in an export
    in_transformers: Renames = ()  # in a loaded Transformers model, and so in an adapter
    in_vllm: Renames | None = None  # set if vLLM's loader rejects the published names
    multimodal: Renames = ()  # applied after `published`, in files that also hold a vision tower
    # In Transformers' multimodal class, and so in an adapter. Set it only if that is the one class
    # in which Transformers loads the published model.
    in_wrapper: Renames = ()
    also_read: tuple[Renames, ...] = ()  # further spellings in files, which we never write
    # How published files store experts. "apart" has separate tensors for each expert. "stacked" is
    # [expert, out, in], with the gate's rows before the up projection's. "interleaved" is [expert,
    # in, out], with gate and up columns alternating, and may be MXFP4.
    experts: Literal["apart", "stacked", "interleaved"] = "apart"

    @property
    def for_vllm(self) -> Renames:
        return self.published if self.in_vllm is None else self.in_vllm

    def spellings(self, name: str) -> list[str]:
        """Return every name that a file may use for this tensor."""
        each = (), self.published, self.in_transformers, self.published + self.multimodal
        others = self.in_wrapper, *self.also_read
        return list(dict.fromkeys(renamed(name, renames) for renames in (*each, *others)))


def renamed(name: str, renames: Renames) -> str:
    for ours, theirs in renames:
        name = name.replace(ours, theirs)
    return name


class Stacking(NamedTuple):
    """The position of one expert's tensor inside the stacked tensor of all experts."""

    name: str
    expert: int
    part: int
    parts: int  # 2 if the gate and up projections share the stacked tensor, else 1

    @classmethod
    def of(cls, name: str, gated: bool) -> "Stacking | None":
        if not (match := _EXPERT_TENSOR.fullmatch(name)):
            return None
        module, expert, kind, tensor = match.groups()
        shared = gated and kind != "down"
        stack = f"{module}.{'gate_up' if shared else kind}_proj{'_bias' * (tensor == 'bias')}"
        return cls(stack, int(expert), int(shared and kind == "up"), 1 + shared)
