"""A machine that cannot use CUDA is refused before workers start, with the cause."""

import warnings

import pytest
import torch

from nemo_rl_moe.cluster.gpus import device_index, why_no_cuda
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.rehearse import run as rehearsal
from nemo_rl_moe.trainer import launch
from tests.e2e.test_benchmarks import tool
from tests.support.commands import run

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def too_old_a_driver():
    warnings.warn(
        "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).",
        stacklevel=1,
    )
    return False


@pytest.mark.parametrize(
    "command",
    [
        ["train", "quickstart", "cluster.device=cuda"],
        ["rehearse", "quickstart", "--device", "cuda"],
    ],
)
@pytest.mark.parametrize(
    ("built", "is_available", "cause"),
    [
        (False, lambda: False, "was built without CUDA"),
        (True, lambda: False, "no NVIDIA driver"),
        (True, too_old_a_driver, "driver on your system is too old"),
    ],
)
def test_it_exits_with_status_2_and_the_cause(
    monkeypatch, tmp_path, command, built, is_available, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(launch, "cluster_for", lambda *_: pytest.fail("workers were started"))
    monkeypatch.setattr(rehearsal, "open_hosts", lambda *_: pytest.fail("workers were started"))
    assert cause in run(*command, status=2).stderr


@without_a_gpu
def test_a_clusters_node_is_refused_by_name_before_the_model_is_built(rig):
    spec = rig.policy().spec
    spec.settings["cluster"]["device"] = "cuda"
    with pytest.raises(InputError, match=r"Node 127\.0\.0\.1") as refusal:
        rig.cluster.start(spec)
    assert why_no_cuda() in str(refusal.value)


@without_a_gpu
def test_the_gpu_report_says_so_too(tmp_path):
    done = tool("gpu_report.py", "--out", tmp_path / "report.md")
    assert done.returncode == 2
    assert done.stderr == f"error: The report needs a GPU, and {why_no_cuda()}.\n"


@pytest.mark.parametrize(
    ("visible", "assigned", "index"), [("5", "5", 0), ("4,5,6", "5", 1), (None, "3", 3)]
)
def test_a_rank_takes_the_gpu_that_ray_assigned(monkeypatch, visible, assigned, index):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_index(assigned) == index
