"""Run flash-linear-attention's and mamba-ssm's kernels on a CPU, in Triton's interpreter.

It computes each kernel's own source with NumPy. That shows values, and nothing of compilation,
tensor cores or speed. `install` changes torch and Triton, so give it a process of its own.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from types import SimpleNamespace

import torch


class _Index(int):
    """A loop's variable, which in a compiled kernel is a tensor that can be cast."""

    def to(self, _dtype):
        return self


def install(folder):
    sys.path.append(folder)
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.autotuner import Autotuner

    initialise = Autotuner.__init__

    def with_one_choice(self, kernel, names, configs, *more, **options):
        initialise(self, kernel, names, configs[:1], *more, **options)

    Autotuner.__init__ = with_one_choice  # timing the others would need a GPU
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=2)
    # Its __init__ imports the CUDA extension of Mamba-1.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(
        importlib.util.find_spec("mamba_ssm")
    )
    state_kernels = importlib.import_module("fla.ops.common.chunk_delta_h")
    state_kernels.range = lambda *bounds: map(_Index, range(*bounds))
