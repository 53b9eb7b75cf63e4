"""Checks on CUDA and NCCL, real or simulated.

A layout with more ranks than there are GPUs is skipped.

NEMO_RL_MOE_TEST_GPU_ON_CPU=N runs those that the CPU suite shares on N CPU ranks, without Ray.
"""

import os
from collections import defaultdict

import pytest
import torch

from nemo_rl_moe.cluster.guard import LOOPBACK
from tests.support import simulated_cuda
from tests.support.processes import Processes
from tests.support.rig import Rig


def pytest_collection_modifyitems(config, items):
    """Simulated devices are slow, so they take every third case of the CPU suite's long tables."""
    if not simulated_cuda.is_active() or os.environ.get("NEMO_RL_MOE_TEST_EVERY_CASE"):
        return
    tables = defaultdict(list)
    for item in items:
        if item.path.name == "test_same_checks.py" and not item.get_closest_marker("slow"):
            tables[item.originalname].append(item)
    long = [cases for cases in tables.values() if len(cases) >= 12]
    dropped = [case for cases in long for place, case in enumerate(cases) if place % 3]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


def rig_of(device, ranks, tmp_path_factory):
    os.environ.update(LOOPBACK)
    processes = Processes(tmp_path_factory.mktemp("stores"))
    yield Rig(processes, device, ranks)
    processes.close()


@pytest.fixture(scope="package")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.device("cuda", 0)


@pytest.fixture(scope="package")
def rig(request, tmp_path_factory):
    if on_cpu := int(os.environ.get("NEMO_RL_MOE_TEST_GPU_ON_CPU", 0)):
        yield from rig_of("cpu", on_cpu, tmp_path_factory)
    else:
        request.getfixturevalue("cuda")
        yield from rig_of("cuda", torch.cuda.device_count(), tmp_path_factory)


@pytest.fixture(scope="package")
def cpu(cuda, tmp_path_factory):
    """The oracle: one CPU rank, in a process of its own."""
    yield from rig_of("cpu", 1, tmp_path_factory)
