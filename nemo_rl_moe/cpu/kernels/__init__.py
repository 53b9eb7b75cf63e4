"""CPU kernels in C, compiled on first use.

Without a compiler there is no library, and callers use torch's own kernels.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

SWITCH = "NEMO_RL_MOE_NATIVE"
# The first includes the second.
_SOURCES = [Path(__file__).with_name(name) for name in ("generation.c", "products.c")]
# OpenMP's library is loaded by then, as torch's, so both use one pool of threads.
_FLAGS = ("-O2", "-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC")
_ARGUMENTS = {  # so many pointers, then so many sizes
    "forward": (4, 4),
    "input_gradient": (4, 4),
    "add_weight_gradient": (4, 4),
    "linear": (3, 4),
    "adapted_linear": (6, 5),
    "rms_norm": (4, 2),
    "rotate": (4, 3),
    "experts": (8, 6),
    "attend": (10, 9),
}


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
    for name, (pointers, sizes) in _ARGUMENTS.items():
        getattr(loaded, name).argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * sizes
        getattr(loaded, name).restype = None
    return loaded


def _compiled(scratch: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    texts = [source.read_text() for source in _SOURCES]
    digest = hashlib.sha256(repr((texts, compiler, _FLAGS)).encode()).hexdigest()
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(cache_home) / "nemo-rl-moe"
    cached = folder / f"kernels-{digest[:16]}.so"
    if cached.exists():
        return cached
    built = scratch / cached.name
    subprocess.run(
        [*compiler, *_FLAGS, str(_SOURCES[0]), "-lm", "-o", str(built)],
        check=True,
        capture_output=True,
        timeout=120,
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / scratch.name
        staged.write_bytes(built.read_bytes())
        return staged.replace(cached)  # atomically, as other ranks are doing the same
    except OSError:
        return built


def exist() -> bool:
    return not isinstance(library(), str)


def serves(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and exist()


def call(kernel: str, tensors: Sequence[Tensor], *sizes: int) -> None:
    """Run a kernel. The caller vouches for types and shapes, and that tensors are contiguous."""
    getattr(library(), kernel)(*map(Tensor.data_ptr, tensors), *sizes)
