"""`torch.cuda`, for the simulated devices."""

import contextlib
import os
import time
from types import SimpleNamespace

import torch

from tests.support.simulated_cuda import GPUS, kernels, nccl
from tests.support.simulated_cuda.device import index_of, library, model, ops, usage


class Stream:
    """There is only one, in truth: work is done when its call returns."""

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _other):
        pass

    wait_event = wait_stream

    def record_event(self):
        return Event()

    def is_capturing(self):
        return False

    def synchronize(self):
        ops.wait_for_device("synchronize")


class Event(Stream):
    def record(self, _stream=None):
        self.time = time.perf_counter()

    def wait(self, _stream=None):
        pass


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ[GPUS]) if visible is None else len(list(filter(None, visible.split(","))))


def _set_device(device):
    if index_of(device) >= _device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.set_device(index_of(device))


def _exchange_device(index):
    earlier = library.current_device()
    library.set_device(earlier if index < 0 else index)
    return earlier


def _properties(_device=None):
    major, minor = model.capability
    return SimpleNamespace(
        name=model.name,
        major=major,
        minor=minor,
        total_memory=model.memory,
        multi_processor_count=132,
    )


def _free_and_total(_device=None):
    return model.memory - usage().live, model.memory


def _reset_peak(device=None):
    usage(device).peak = usage(device).live


def _limit_memory(fraction, device=None):
    usage(device).capacity = int(fraction * model.memory)


def _resize_storage(storage, size, plain=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return plain(storage, size)
    ops.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
    return storage


def _nothing(*_, **__):
    pass


def install():
    library.install(int(os.environ[GPUS]))
    stream, generator = Stream(), torch.Generator()
    replacements = {
        "_lazy_init": _nothing,
        "_lazy_call": _nothing,
        "is_available": lambda: _device_count() > 0,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": _device_count,
        "current_device": lambda: library.current_device(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "get_device_properties": _properties,
        "get_device_name": lambda _device=None: model.name,
        "get_device_capability": lambda _device=None: model.capability,
        "Stream": Stream,
        "Event": Event,
        "stream": lambda _stream: contextlib.nullcontext(),
        "current_stream": lambda _device=None: stream,
        "default_stream": lambda _device=None: stream,
        "synchronize": lambda _device=None: stream.synchronize(),
        "default_generators": [generator] * int(os.environ[GPUS]),
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "empty_cache": _nothing,
        "memory_allocated": lambda device=None: usage(device).live,
        "memory_reserved": lambda device=None: usage(device).live,
        "max_memory_allocated": lambda device=None: usage(device).peak,
        "reset_peak_memory_stats": _reset_peak,
        "set_per_process_memory_fraction": _limit_memory,
        "mem_get_info": _free_and_total,
    }
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(replacements)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch.backends.cuda.is_built = lambda: True
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.Tensor.record_stream, torch.UntypedStorage.resize_ = _nothing, _resize_storage
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Triton could not run what torch.compile makes
    kernels.install()
    nccl.install()
