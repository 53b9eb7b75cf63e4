"""Each layer's output, for `diagnose --mismatch`. The hooks need vLLM's eager mode."""

import functools
import io
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

_A_LAYER = re.compile(r".*\.layers\.(\d+)")


class LayerRecorder:
    """Records the residual stream after each of this rank's layers, until `finish`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.passes: dict[int, list[Tensor]] = defaultdict(list)
        self.hooks = [
            layer.register_forward_hook(functools.partial(self._keep, int(match[1])))
            for name, layer in model.named_modules()
            if (match := _A_LAYER.fullmatch(name))
        ]

    def _keep(self, index: int, _layer: Any, _inputs: Any, output: Any) -> None:
        # Most layers return their last block's output and the residual, which the next norm adds.
        parts = output if isinstance(output, tuple) else (output,)
        terms = [part.float() for part in parts if part is not None]
        if any(term.shape != terms[0].shape for term in terms):
            return  # hyper-connections leave their last write to the next layer's kernel
        hidden = torch.stack(terms).sum(0)
        self.passes[index].append(hidden.flatten(0, -2).cpu())

    def finish(self, rows: slice) -> dict[int, bytes]:
        """Return these tokens' rows as a .npy file for each layer that has seen them all."""
        for hook in self.hooks:
            hook.remove()
        files = {}
        for index, passes in self.passes.items():
            if len(hidden := torch.cat(passes)) >= rows.stop:
                np.save(file := io.BytesIO(), hidden[rows].numpy())
                files[index] = file.getvalue()
        return files
