"""CPU kernels in C, compiled on first use for this CPU's instructions and a precision.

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

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.cpu import onednn

SWITCH = kernel_switches.NATIVE
_SOURCE = Path(__file__).with_name("generation.c")  # which includes the others
_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTIONS = {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": (*_AVX512, "-mavx512bf16")}
_PRECISIONS = {torch.float32: "-DBFLOAT16=0", torch.bfloat16: "-DBFLOAT16=1"}
# torch has already loaded the OpenMP runtime, so our kernels share its thread pool.
_FLAGS = ("-O2", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC")
_ARGUMENTS = {  # each kernel's number of pointer arguments, then of integer arguments
    "forward": (4, 5),
    "input_gradient": (4, 5),
    "add_weight_gradient": (4, 5),
    "swiglu": (3, 3),
    "swiglu_gradients": (5, 3),
    "linear": (3, 5),
    "adapted_linear": (6, 5),
    "rms_norm": (4, 2),
    "rotate": (4, 3),
    "experts": (8, 6),
    "attend": (10, 9),
}


def usable_instructions() -> list[str]:
    """List the instruction sets that this CPU has and SWITCH allows, with the best last."""
    capability = torch.backends.cpu.get_cpu_capability()
    count = {"AVX2": 1, "AVX512": 2 + torch.cpu._is_avx512_bf16_supported()}.get(capability, 0)
    usable, limit = list(INSTRUCTIONS)[:count], os.environ.get(SWITCH)
    if limit == "0":
        return []
    return usable[: usable.index(limit) + 1] if limit in usable else usable


def may_use_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions that SWITCH allows, as every CPU with AMX does."""
    return "avx512_bf16" in usable_instructions()


@functools.cache
def library(dtype: torch.dtype = torch.float32) -> ctypes.CDLL | str:
    """Compile and load the kernels for `dtype`, or return the reason why that is impossible."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    if not (usable := usable_instructions()):
        return "they need AVX2, which this CPU lacks"
    flags = (*_FLAGS, *INSTRUCTIONS[usable[-1]], _PRECISIONS[dtype])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            loaded = ctypes.CDLL(str(_compiled(flags, Path(scratch))))
    except (OSError, subprocess.SubprocessError):
        return "they need GCC 10 or Clang 9 or later with OpenMP, as `cc` or in CC"
    for name, (pointers, sizes) in _ARGUMENTS.items():
        getattr(loaded, name).argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * sizes
        getattr(loaded, name).restype = None
    return loaded


def _compiled(flags: tuple[str, ...], scratch: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    texts = [source.read_text() for source in sorted(_SOURCE.parent.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((texts, compiler, flags)).encode()).hexdigest()
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(cache_home) / "nemo-rl-moe"
    cached = folder / f"kernels-{digest[:16]}.so"
    if cached.exists():
        return cached
    built = scratch / cached.name
    subprocess.run(
        [*compiler, *flags, str(_SOURCE), "-lm", "-o", str(built)],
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


def exist(dtype: torch.dtype = torch.float32) -> bool:
    return dtype in _PRECISIONS and not isinstance(library(dtype), str)


def serves(tensor: Tensor) -> bool:
    """Whether our kernels support this tensor's device and dtype."""
    return tensor.is_cpu and exist(tensor.dtype)


def needs_widening(tensor: Tensor) -> bool:
    """Whether to avoid torch's bfloat16 products for this tensor, for example by upcasting.

    Without bfloat16 instructions, they are 4 to 50 times slower than in float32.
    """
    is_narrow = tensor.dtype == torch.bfloat16 and serves(tensor)
    return is_narrow and (not may_use_bfloat16() or onednn.emulates_bfloat16())


def call(kernel: str, tensors: Sequence[Tensor], *sizes: int) -> None:
    """Run a kernel in the first tensor's precision.

    Nothing is checked: the caller must pass contiguous tensors of the right dtypes and shapes.
    """
    getattr(library(tensors[0].dtype), kernel)(*map(Tensor.data_ptr, tensors), *sizes)
