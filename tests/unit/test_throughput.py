"""Tokens a second, the share of peak FLOPs, and memory by phase."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import OutOfMemory
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GPUS, identify
from nemo_rl_moe.policy.memory import MemoryMeter
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.types import Work

SECONDS = {"total_step_time": 1, "generation": 1, "policy_training": 10}


def flagship(gpu, *overrides):
    return Throughput(
        Case.of(ResolvedConfig.of(read_recipe("grpo-qwen3-30ba3b-4n8g", overrides))), gpu
    )


def test_the_share_of_peak_flops_by_hand():
    attention, experts, router = 2048 * 128 * (32 + 4 + 4 + 32), 8 * 3 * 2048 * 768, 2048 * 128
    work = Work(tokens=1e6, scores=1e9, logits=5e5)
    flops = 2 * (
        1e6 * 48 * (attention + experts + router) + 1e9 * 48 * 32 * 2 * 128 + 5e5 * 151936 * 2048
    )
    found = flagship("NVIDIA H100 80GB HBM3").metrics([], [], work, SECONDS)["peak_flops_share"]
    # Not exact, because norms' weights count as products.
    assert found == pytest.approx(flops / 10 / 32 / GPUS["h100"].flops, rel=1e-4)


def test_a_step_counts_every_gpu_and_a_phase_those_that_work_in_it():
    apart = "policy.generation.colocated={enabled: false, resources: {num_nodes: 1}}"
    sampled = [SimpleNamespace(tokens=range(n), num_loss_tokens=n, branches=()) for n in (400, 200)]
    groups = [SimpleNamespace(prompt=SimpleNamespace(tokens=range(20)), episodes=sampled)]
    shared, split = (
        flagship("NVIDIA H200", *overrides).metrics(groups, groups, Work(tokens=1), SECONDS)
        for overrides in ([], [apart])
    )
    assert split["tokens_per_sec_per_gpu"] == shared["tokens_per_sec_per_gpu"] == 640 / 32
    assert split["generation_tokens_per_sec_per_gpu"] == 600 / 8
    assert split["peak_flops_share"] / shared["peak_flops_share"] == pytest.approx(32 / 24)


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [(None, "bfloat16"), ("NVIDIA L4", "bfloat16"), ("NVIDIA H200", "float32")],
)
def test_there_is_no_share_of_an_unknown_peak(gpu, precision):
    throughput = flagship(gpu, f"policy.precision={precision}")
    assert "peak_flops_share" not in throughput.metrics([], [], Work(), SECONDS)


def test_gpus_are_known_by_the_names_that_cuda_reports():
    names = {
        "NVIDIA A100-SXM4-80GB": "a100",
        "NVIDIA GB200": "gb200",
        "NVIDIA B200": "b200",
        "NVIDIA H100 PCIe": None,
    }
    assert {name: identify(name) for name in names} == {
        name: GPUS.get(short) for name, short in names.items()
    }


def test_the_cpus_allocator_also_names_the_phase():
    with (
        pytest.raises(OutOfMemory, match="in the training phase"),
        MemoryMeter(torch.device("cpu")).phase("training"),
    ):
        torch.empty(1 << 60, dtype=torch.uint8)
