"""What a rank on a GPU hands to vLLM for its bucket. torch's CUDA half is a stand-in here."""

import inspect
import pickle
from unittest.mock import MagicMock

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from nemo_rl_moe.engines.vllm import backend

CUDA_HANDLE = bytes(range(64))


def share(monkeypatch, handle):
    """The handle that vLLM gets, and the allocator's settings while the buffer was allocated."""
    arguments = dict.fromkeys(inspect.signature(rebuild_cuda_tensor).parameters)
    reduced = rebuild_cuda_tensor, (arguments | {"storage_handle": handle}).values()
    seen, empty = [], torch.empty

    def allocate(*sizes, **options):
        seen.append(torch._C._accelerator_getAllocatorSettings())
        return empty(*sizes, **options)

    monkeypatch.setattr(backend, "reduce_tensor", lambda _: reduced)
    monkeypatch.setattr(torch, "empty", allocate)
    shared = backend.CudaIpc(torch.device("cpu"), None, MagicMock()).share(256)
    return pickle.loads(pickle.dumps(shared))["cuda_ipc"]["storage_handle"], *seen


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_bucket_is_no_expandable_segment_and_the_other_settings_stay(monkeypatch, variable):
    stated = "max_split_size_mb:512,expandable_segments:True"
    monkeypatch.setenv(variable, stated)
    try:
        _, settings = share(monkeypatch, b"\x03c" + CUDA_HANDLE)
        assert settings == "max_split_size_mb:512,expandable_segments:False"
        assert torch._C._accelerator_getAllocatorSettings() == stated
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


@pytest.mark.parametrize("header", [b"\x02c", b"\x03c", b"\x04c", b""])
def test_the_handle_has_no_version_for_an_older_torch_to_refuse(monkeypatch, header):
    assert share(monkeypatch, header + CUDA_HANDLE)[0] == CUDA_HANDLE
