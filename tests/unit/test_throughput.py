"""Tokens a second, the share of peak FLOPs, and memory by phase."""

import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import OutOfMemory
from nemo_rl_moe.metrics.throughput import Throughput
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GPUS, identify
from nemo_rl_moe.policy.memory import MemoryMeter
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.plan import Plan
from nemo_rl_moe.trainer.policy import PolicyClient
from nemo_rl_moe.types import Work
from tests.distributed.test_layouts import LORA
from tests.support.rig import branches

SECONDS = {"total_step_time": 1, "generation": 1, "policy_training": 10}


def flagship(gpu, *overrides):
    return Throughput(Case.of(Plan.of(read_recipe("grpo-qwen3-30ba3b-4n8g", overrides))), gpu)


def test_the_share_of_peak_flops_by_hand():
    attention, experts, router = 2048 * 128 * (32 + 4 + 4 + 32), 8 * 3 * 2048 * 768, 2048 * 128
    work = Work(tokens=1e6, scores=1e9, logits=5e5)
    flops = 2 * (
        1e6 * 48 * (attention + experts + router) + 1e9 * 48 * 32 * 2 * 128 + 5e5 * 151936 * 2048
    )
    found = flagship("NVIDIA H100 80GB HBM3").metrics([], [], work, SECONDS)["peak_flops_share"]
    assert found == pytest.approx(
        flops / 10 / 32 / GPUS["h100"].flops, rel=1e-4
    )  # norms' weights count as products


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [(None, "bfloat16"), ("NVIDIA L4", "bfloat16"), ("NVIDIA H200", "float32")],
)
def test_there_is_no_share_of_an_unknown_peak(gpu, precision):
    assert "peak_flops_share" not in flagship(gpu, f"policy.precision={precision}").metrics(
        [], [], Work(), SECONDS
    )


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


@pytest.mark.parametrize(
    ("overrides", "passes"), [([], 4), (LORA, 3), (["loss_fn.reference_policy_kl_penalty=0"], 3)]
)
def test_work_counts_a_shared_prompt_once_for_each_pass(rig, overrides, passes):
    policy = rig.policy(*overrides)
    work = (
        PolicyClient(policy.ranks, policy.spec)
        .train([branches([1, 2], [[3, 4, 5], [6, 7]], [1.0, -1.0])])
        .work
    )
    # No completion's last token is fed in.
    assert work == (passes * (2 + 2 + 1), passes * (1 + 2 + 3 + 4 + 3), passes * 5)


def test_every_step_logs_tokens_a_second_per_rank_and_each_phases_peak(rig):
    for step in rig.trace(layout=Layout(2)).metrics:
        timing = {name.removeprefix("timing/train/"): value for name, value in step.items()}
        sampled = 15 * step["train/mean_gen_tokens_per_sample"]
        assert timing["generation_tokens_per_sec_per_gpu"] == pytest.approx(
            sampled / timing["generation"] / 2
        )
        assert timing["tokens_per_sec_per_gpu"] == pytest.approx(
            (sampled + 15 * 4) / timing["total_step_time"] / 2
        )
        for phase in ("generation", "log-probabilities", "training", "update"):
            assert 0.1 < timing[f"peak_memory_gib/{phase}"] < 4


def test_the_cpus_allocator_also_names_the_phase():
    import torch

    with (
        pytest.raises(OutOfMemory, match="in the training phase"),
        MemoryMeter(torch.device("cpu")).phase("training"),
    ):
        torch.empty(1 << 60, dtype=torch.uint8)
