"""What the CUDA path does for GPUs, NCCL and their host."""

import tomllib
from pathlib import Path

import pytest
import torch

from nemo_rl_moe.moe import mxfp8
from nemo_rl_moe.spec.layout import Layout
from tests.gpu.simulated import probes
from tests.gpu.test_kernels import check_grouped_product
from tests.support.rig import cfg

TP2 = Layout(2, tp=2, etp=2)


def test_the_reference_swap_never_waits_and_takes_no_device_memory(rig):
    assert rig.policy("policy.precision=bfloat16").each(probes.reference_swap) == [(0, 0, {True})]


def test_the_store_waits_as_long_as_a_collective(rig):
    assert rig.policy().each(probes.store_timeout) == [24 * 3600]


def test_tensor_parallel_ranks_get_one_connection_unless_the_recipe_says_otherwise(rig):
    assert rig.policy(layout=TP2).each(probes.connections) == [("1", True)] * 2
    stated = cfg(env_vars={"CUDA_DEVICE_MAX_CONNECTIONS": "8"})
    assert rig.policy(*stated, layout=TP2).each(probes.connections) == [("8", True)] * 2


def test_an_expert_without_rows_gets_no_gradient_on_a_b200(cuda):
    with probes.on_a_b200():
        check_grouped_product(cuda, torch.bfloat16, [5, 0, 9, 0], 32, 16)


def test_native_mxfp8_names_its_missing_packages_and_the_extra_has_them(cuda):
    mxfp8.require_kernels(cuda)
    with (
        probes.on_a_b200(),
        pytest.raises(ImportError, match=r"nvidia-cutlass-dsl.*\[mxfp8\] extra"),
    ):
        mxfp8.require_kernels(cuda)
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert {each.partition(";")[0] for each in project["optional-dependencies"]["mxfp8"]} > {
        *mxfp8.NATIVE_PACKAGES
    }
