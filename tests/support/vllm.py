"""Overrides for small runs with vLLM, and its processes."""

import contextlib
import json

import psutil
import torch

from nemo_rl_moe.transfer.buckets import as_sent, pack, tensors_of, transform_of, view
from tests.support.rig import cfg

# At this learning rate, weights that are one step old give an error of about 1.5.
VLLM = [
    "policy.generation.backend=vllm",
    "policy.hf_config_overrides.head_dim=32",
    "policy.refit_buffer_size_gb=1e-4",  # so that a layer and its experts are split between buckets
    "policy.generation.vllm_kwargs.async_scheduling=true",  # as on a GPU
    *cfg(optimizer__lr=1e-2),
]


def vllm_cfg(**values):
    key = "policy.generation.vllm_cfg"
    return [f"{key}.{name}={json.dumps(value)}" for name, value in values.items()]


def vllm_processes():
    """Those below this process, oldest first."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("vllm_server/boot.py") for word in process.cmdline()):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def assert_engines_agree(metrics, limit=1.001):
    assert len(metrics) > 1
    assert all(step["train/grad_norm"] > 0 for step in metrics)
    assert max(step["train/token_mult_prob_error"] for step in metrics) < limit


def send_whole(backend, read):
    """Update a rank's backend without a policy. `read` gives each whole tensor by its name."""
    transform, tensors = transform_of(backend.spec), tensors_of(backend.spec)
    values = {
        output.name: tensor
        for info in tensors
        for output, tensor in zip(
            transform.outputs(info),
            transform.apply(info, read(info.name).to(getattr(torch, info.dtype))),
            strict=True,
        )
    }
    buckets = pack(as_sent(tensors, transform), backend.spec.bucket_bytes)
    with backend.updating() as transport:
        transport.begin(buckets)
        for bucket in buckets:
            for entry in bucket:
                view(transport.buffer, entry).copy_(values[entry.name])
            transport.deliver(bucket)
        transport.end()
