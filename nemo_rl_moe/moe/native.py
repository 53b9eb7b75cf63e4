"""Compile and call `kernels.c`. Without a compiler there is no library, and callers use torch's products."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

SWITCH = "NEMO_RL_MOE_NATIVE"
_SOURCE = Path(__file__).with_name("kernels.c")
# OpenMP's library is loaded by then, as torch's, so both use one pool of threads.
_FLAGS = ("-O2", "-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC")
_KERNELS = ("forward", "input_gradient", "add_weight_gradient")


@functools.cache
def library() -> ctypes.CDLL | str:
    """The kernels, or why there are none."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "they need AVX2, which this CPU lacks"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            loaded = ctypes.CDLL(str(_compiled(Path(scratch))))
    except (OSError, subprocess.SubprocessError):
        return "they need GCC or Clang with OpenMP, as `cc` or in CC"
    for name in _KERNELS:
        getattr(loaded, name).argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 4
        getattr(loaded, name).restype = None
    return loaded


def _compiled(scratch: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    digest = hashlib.sha256(repr((_SOURCE.read_text(), compiler, _FLAGS)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "nemo-rl-moe"
    if (cached := folder / f"kernels-{digest[:16]}.so").exists():
        return cached
    built = scratch / cached.name
    subprocess.run([*compiler, *_FLAGS, str(_SOURCE), "-o", str(built)], check=True, capture_output=True, timeout=120)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (draft := folder / scratch.name).write_bytes(built.read_bytes())
        return draft.replace(cached)  # at once, as other ranks are doing the same
    except OSError:
        return built


def serves(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not isinstance(library(), str)


def run(kernel: str, first: Tensor, second: Tensor, result: Tensor, ends: Tensor, weight: torch.Size) -> Tensor:
    """The caller vouches for the shapes, and that `result` is contiguous."""
    first, second = first.contiguous(), second.contiguous()
    pointers = first.data_ptr(), second.data_ptr(), result.data_ptr(), ends.data_ptr()
    getattr(library(), kernel)(*pointers, ends.shape[0], weight[-2], weight[-1], torch.get_num_threads())
    return result
