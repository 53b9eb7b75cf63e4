"""What is concluded from given timings of collectives, and how a GPU rank's NCCL is set up."""

import os
from itertools import chain
from types import SimpleNamespace

import pytest

from nemo_rl_moe.cluster import actors, network
from nemo_rl_moe.cluster.network import Node, Timings, rounds
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.spec.resolved import ResolvedConfig

# Seconds for 64 MiB on each of 8 GPUs a node.
NVLINK, RDMA, TCP = (4e-4, 3e-4), (8e-4, 1e-3), (6e-2, 1e-1)


def timings(count, changed=None, between=RDMA, causes=None, device="cuda"):
    nodes = [Node(f"n{n}", range(8 * n, 8 * n + 8), (causes or {}).get(n)) for n in range(count)]
    seconds = {group: NVLINK if len(group) == 1 else between for group in chain(*rounds(count))}
    return Timings(nodes, seconds | (changed or {}), device)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 64])
def test_every_node_is_timed_alone_and_with_each_neighbour(count):
    for groups in rounds(count):
        assert len(set(chain(*groups))) == len(list(chain(*groups)))
    ring = {tuple(sorted((node, (node + 1) % count))) for node in range(count)}
    assert sorted(chain(*rounds(count))) == sorted(ring | {(node,) for node in range(count)})


def test_a_sound_cluster_gets_its_figures_and_no_warning():
    found = timings(8, {(2, 3): (1.4e-3, 1.7e-3), (5,): (6e-4, 5e-4)})
    assert found.warnings() == []
    assert "0.8 ms to all-reduce and 1 ms all-to-all, which is 268 GB/s" in found.summary()


@pytest.mark.parametrize("count", [3, 4, 5, 16])
def test_a_node_with_a_slow_network_is_named_and_its_neighbours_are_not(count):
    for slow in range(count):
        pairs = {pair: TCP for pair in chain(*rounds(count)) if len(pair) == 2 and slow in pair}
        (warning,) = timings(count, pairs, causes={slow: "NCCL_IB_DISABLE is 1"}).warnings()
        assert warning.startswith(f"node n{slow} is slow: with both of its neighbours")
        assert f"On n{slow}, NCCL_IB_DISABLE is 1, which leaves NCCL only TCP" in warning


@pytest.mark.parametrize("count", [2, 4])
def test_a_node_that_is_slow_among_its_own_gpus_is_named_once(count):
    slow = {group: (4e-3, 1e-3) for group in chain(*rounds(count)) if 1 in group}
    (warning,) = timings(count, slow).warnings()
    assert "node n1 is slow: among its own ranks, an all-reduce takes 10.0 times" in warning


def test_one_slow_pair_is_put_down_to_its_link():
    (warning,) = timings(6, {(2, 3): (8e-4, 5e-3)}).warnings()
    assert "link between nodes n2 and n3 is slow: an all-to-all takes 5.0 times" in warning


@pytest.mark.parametrize("count", [2, 8])
def test_a_fall_back_to_tcp_is_named_with_its_cause(count):
    causes = {1: "/dev/infiniband has no device"}
    (warning,) = timings(count, between=TCP, causes=causes).warnings()
    assert "fallen back to TCP: a node sends 2.68 GB/s" in warning
    assert "On n1, /dev/infiniband has no device" in warning
    assert timings(count, causes=causes).warnings() == []  # as over NVLink between nodes
    assert timings(count, between=TCP, device="cpu").warnings() == []


def test_a_node_with_more_ranks_than_the_others_is_not_called_slow():
    found = timings(5, {(4,): TCP, (3, 4): TCP, (0, 4): TCP})
    found.nodes[4] = Node("n4", range(32, 48))
    assert found.warnings() == []


def test_a_group_takes_as_long_as_its_slowest_rank():
    by_rank = [{(0, 1): (1.0, 4.0)}, {(0, 1): (3.0, 2.0)}]
    assert Timings.of([], by_rank, "cpu").seconds == {(0, 1): (3.0, 4.0)}


def test_a_variable_that_switches_rdma_off_is_the_cause(monkeypatch):
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert network.why_no_rdma(None) == "NCCL_IB_DISABLE is 1"


@pytest.mark.parametrize(
    ("trains", "node_gpus", "stated", "expected"),
    [(False, 1, None, "0"), (False, 1, "1", "1"), (False, 2, None, None), (True, 1, None, None)],
)
def test_nvls_is_off_for_a_non_colocated_replica_that_spans_nodes(
    monkeypatch, trains, node_gpus, stated, expected
):
    resolved = ResolvedConfig.of(read_recipe("grpo-qwen3-30ba3b-4n8g-vllm"))
    assert resolved.engine.layout.replica_size == 2
    monkeypatch.setattr(os, "environ", {"NCCL_NVLS_ENABLE": stated} if stated else {})
    monkeypatch.setattr(actors, "why_no_cuda", lambda: "there is none")
    spec = SimpleNamespace(
        awaits_weights=not trains,
        engine=resolved.engine,
        settings=resolved.settings,
        layout=resolved.layout,
    )
    actors._open_gpu(None, spec, SimpleNamespace(node_gpus=["0"] * node_gpus))
    assert os.environ.get("NCCL_NVLS_ENABLE") == expected
