"""GPT-OSS's tensors, as vLLM's loader takes them one expert at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank

_OF_AN_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(gate|up|down)_proj\.(weight|bias)")


class GptOssTensors:
    def __init__(self, live: Mapping[str, Tensor]) -> None:
        """`live` are the model's parameters, from before the reload."""
        self.live = live
        self.gates: dict[str, Tensor] = {}  # whose up projection may come in the next bucket

    def converted(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if name.endswith(".sinks"):
                self._write_sinks(name, tensor)
            if not (match := _OF_AN_EXPERT.fullmatch(name)):
                yield name, tensor
                continue
            expert, projection, kind = match.groups()
            if projection == "gate":
                self.gates[kind] = tensor.clone()
            elif projection == "up":
                interleaved = torch.stack([self.gates.pop(kind), tensor], dim=1).flatten(0, 1)
                yield f"{expert}.w13_{kind}", interleaved.t()
            else:
                yield f"{expert}.w2_{kind}", tensor.t()

    def _write_sinks(self, name: str, tensor: Tensor) -> None:
        """vLLM copies them past its reload, into a placeholder."""
        if (own := self.live.get(name.replace(".self_attn.", ".attn."))) is not None:
            own.copy_(tensor.split(len(own))[get_tensor_model_parallel_rank()])
