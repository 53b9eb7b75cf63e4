"""`rehearse --device cuda`, as whole commands: embedded, on a cluster, and in process."""

import os

import pytest

from tests.e2e.test_attach import nodes, temporary  # noqa: F401
from tests.support.runs import Driver
from tests.support.simulated_cuda import GPUS

FLAGSHIP = ["rehearse", "grpo-qwen3-30ba3b-4n8g", "--device", "cuda"]


def passed(folder, arguments, env):
    driver = Driver(folder, arguments, env=env)
    assert driver.watch() == 0, driver.said
    assert "The rehearsal passed." in driver.said
    assert driver.left_behind(patience=10) == []
    return driver.said


@pytest.mark.rotating
def test_embedded_where_ray_hides_no_gpu(tmp_path):
    """Had both ranks taken GPU 0, the simulated NCCL would refuse them, as the real one does."""
    said = passed(tmp_path, FLAGSHIP, os.environ | {GPUS: "2"})
    assert "ok: 2 ranks (DP2 EP2): tokens and rewards equal" in said
    assert "ok: 2 ranks (DP2 EP2) in bfloat16" in said


@pytest.mark.rotating
def test_on_the_recipes_cluster_across_two_nodes(nodes, tmp_path):  # noqa: F811
    """The driver sees no GPU."""
    layout = ["cluster.num_nodes=2", "cluster.gpus_per_node=1"]
    said = passed(
        tmp_path, ["rehearse", "quickstart", *layout, "--device=cuda"], nodes.env | {GPUS: "0"}
    )
    assert f"Using 2 x 1 GPUs of the Ray cluster at {nodes.address}" in said
    assert "Network: between two of the 2 nodes, 64 MiB a rank" in said


@pytest.mark.rotating
def test_a_wait_for_room_on_the_cluster_is_announced(nodes, tmp_path):  # noqa: F811
    eight_ranks = ["rehearse", "grpo-qwen3-235b-16n8g", "--device=cuda"]
    arguments = [*eight_ranks, "cluster.placement_timeout_seconds=1"]
    driver = Driver(tmp_path, arguments, env=nodes.env | {GPUS: "0"})
    assert driver.watch() == 1, driver.said
    assert "Waiting up to 1 s for room. Needed: 2 nodes with 4 CPU and 4 GPU" in driver.said


@pytest.mark.rotating
def test_in_process(tmp_path):
    said = passed(
        tmp_path,
        ["rehearse", "quickstart-own-reward", "cluster.in_process=true", "--device=cuda"],
        None,
    )
    assert "ok: 1 rank" in said
