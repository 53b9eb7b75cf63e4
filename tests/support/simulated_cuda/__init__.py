"""Simulated CUDA devices, for testing the CUDA path without a GPU.

Tensors report `cuda:N` and hold real values, and what CUDA or NCCL would refuse raises. They show
nothing of kernels, streams or speed. `python -m tests.support.simulated_cuda COMMAND...` runs a
command in which every Python process that imports torch gets them. This module imports no torch.
"""

import hashlib
import importlib.util
import os
import subprocess
import tempfile
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

GPUS, LIBRARY = "NEMO_RL_MOE_SIMULATED_GPUS", "NEMO_RL_MOE_SIMULATED_LIBRARY"
_HERE = Path(__file__).parent


def is_active():
    return GPUS in os.environ


@contextmanager
def allowing_atomic_sums():
    """Allow low-precision atomic sums, which a benchmark's other contenders have.

    It excuses ours too. Any other violation raises at the end.
    """
    if not is_active():
        yield
        return
    import torch  # noqa: F401 (its import installs the simulation)

    from tests.support.simulated_cuda import device

    with device.recording() as events:
        yield
    allowed = "low-precision atomic sum"
    if others := [each for each in events["violation"] if not each.startswith(allowed)]:
        raise RuntimeError(f"simulated CUDA: {'; '.join(others)}")


def environment(gpus):
    """Return the environment that gives a new process and its descendants `gpus` devices."""
    path = [str(_HERE / "site"), str(_HERE.parents[2]), os.environ.get("PYTHONPATH")]
    return os.environ | {
        GPUS: str(gpus),
        LIBRARY: str(_library()),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }


def _library():
    """Return the path of `device.cpp`, compiled once against the installed torch."""
    source, torch = _HERE / "device.cpp", Path(importlib.util.find_spec("torch").origin).parent
    header = _HERE / "device_memory.h"
    inputs = f"{source.read_text()} {header.read_text()} {torch} {metadata.version('torch')}"
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nemo-rl-moe"
    library = folder / f"simulated-cuda-{digest[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            compiler = [
                os.environ.get("CXX", "c++"),
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                f"-I{torch}/include",
            ]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            built = Path(scratch) / library.name
            subprocess.run([*compiler, source, *linked, "-o", built], check=True)
            built.replace(library)
    return library
