"""Running on a cluster that someone else started: two guarded nodes on loopback."""

import json
import os
import socket
from unittest import mock

import pytest

from nemo_rl_moe.cluster import attach, guard
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.spec.layout import Layout
from tests.support.runs import Driver, Run
from tests.support.two_nodes import Nodes

EP2, ACROSS = Layout(2, ep=2), ["cluster.num_nodes=2", "cluster.gpus_per_node=1"]


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    """The TMPDIR of the nodes and of their drivers."""
    return tmp_path_factory.mktemp("temporary")


@pytest.fixture(scope="module")
def nodes(temporary):
    guard.guarded_ray()  # first, as its variables must outlast the patch
    with mock.patch.dict(os.environ, TMPDIR=str(temporary)):
        nodes = Nodes()
    yield nodes
    nodes.close()


def test_ranks_are_ordered_by_node_and_gpu_and_every_node_is_checked(nodes, tmp_path):
    driver = Driver(tmp_path, [nodes.address], "tests.support.attached_probe", nodes.env)
    assert driver.watch() == 0, driver.said
    found = json.loads(driver.said.splitlines()[-1])
    assert found["gpus"] == ["0", "1", "0", "1"]
    assert found["devices"] == [0, 1, 0, 1]  # each would be 0 if Ray hid the node's other GPU
    assert found["nodes"][0] == found["nodes"][1] < found["nodes"][2] == found["nodes"][3]
    assert sum("the driver has 1.0" in fault for fault in found["faults"]) == 2
    assert sum("/no/such/model is not there" in fault for fault in found["faults"]) == 2


def test_a_node_that_does_not_share_the_checkpoint_folder_is_refused(tmp_path):
    (fault,) = attach._check_node(
        None, attach._versions(), {}, [], tmp_path / "a mark that only the driver sees"
    )
    assert "must be shared" in fault


def test_more_ranks_than_the_cluster_has(rig, nodes, tmp_path):
    too_many = [
        "cluster.num_nodes=3",
        "cluster.gpus_per_node=2",
        "cluster.placement_timeout_seconds=1",
    ]
    driver = Driver(tmp_path, Run(rig, tmp_path).arguments(*too_many), env=nodes.env)
    assert driver.watch() == 1
    assert (
        "Needed: 3 nodes with 2 CPU each. The cluster's 2 nodes have 4 CPU in total, and"
        in driver.said
    )


def test_a_wrong_token_is_refused(rig, nodes, tmp_path):
    driver = Driver(
        tmp_path, Run(rig, tmp_path).arguments(), env=nodes.env | {"RAY_AUTH_TOKEN": "0" * 64}
    )
    assert driver.watch() == 2, driver.said
    assert "RAY_AUTH_TOKEN" in driver.said
    assert "Traceback" not in driver.said


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "http://127.0.0.1:8265"):
            with pytest.raises(InputError, match="No Ray cluster at"):
                attach._check_reachable(address)


@pytest.mark.rotating
def test_training_across_nodes_then_losing_one(rig, nodes, temporary, tmp_path):
    """The lost node's rank moves to the other node, and the run goes on as if unbroken."""
    steps = ["grpo.max_num_steps=8", "checkpointing.save_period=2"]
    run = Run(rig, tmp_path / "run", *steps)
    driver = Driver(
        tmp_path, run.arguments(*ACROSS, "cluster.max_restarts=1", layout=EP2), env=nodes.env
    )
    driver.watch(until="Saved", period=0.02)
    nodes.lose_one()
    assert driver.watch() == 0, driver.said
    assert f"on the Ray cluster at {nodes.address}" in driver.said
    assert driver.said.index("Network: between two of the 2 nodes") < driver.said.index("Model:")
    assert "died during" in driver.said
    unbroken = Run(rig, tmp_path / "unbroken", *steps).train(layout=EP2)
    for found, expected in zip(run.metrics(), unbroken.metrics(), strict=True):
        # A rank alone on its node has more threads.
        assert found == pytest.approx(expected, abs=1e-4)
    assert driver.left_behind() == []
    assert list(temporary.iterdir()) == []
