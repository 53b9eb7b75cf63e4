"""Python's handle on `device.cpp`. Import it only where the simulation is active."""

import contextlib
import ctypes
import os
import sys
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from tests.support.simulated_cuda import LIBRARY


@dataclass
class Model:
    """The GPU's model. A test may change it, to meet another GPU's rules."""

    name: str = "Simulated H100"
    capability: tuple[int, int] = (9, 0)
    memory: int = 80 * 2**30


class Usage(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("live", "peak", "capacity"))


model = Model()
ops = torch.ops.simulated
library = ctypes.CDLL(os.environ[LIBRARY])
library.usage_of.restype = ctypes.POINTER(Usage)


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return library.current_device() if index is None else index


def usage(device=None):
    """Return a device's memory use in bytes. Allocating past `capacity` runs out of memory."""
    return library.usage_of(index_of(device)).contents


def on_host(tree):
    """The same bytes, as CPU tensors."""
    return tree_map_only(torch.Tensor, ops.on_host, tree)


@contextlib.contextmanager
def recording():
    """Yield a Counter for each of `kernel`, `bytes`, `sync`, `collective` and `violation`.

    Violations do not raise meanwhile.
    """
    events = defaultdict(Counter)

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
    def listener(kind, what, amount):
        place = "" if kind in (b"kernel", b"bytes") else f" ({_caller()})"
        events[kind.decode()][what.decode() + place] += amount

    library.listen_with(listener)
    try:
        yield events
    finally:
        library.listen_with(None)


def _caller():
    for frame, line in traceback.walk_stack(sys._getframe()):
        for package in ("nemo_rl_moe/", "megatron/"):
            _, found, rest = frame.f_code.co_filename.rpartition(package)
            if found:
                return f"{package}{rest}:{line}"
    return "autograd"
