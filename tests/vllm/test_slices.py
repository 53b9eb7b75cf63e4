"""Each of vLLM's ranks is sent only the slices that it reads, and ends with the same bits."""

import pytest

from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.distributed.test_layouts import DEEPSEEK
from tests.support.rig import apart, cfg
from tests.support.runs import Interfering, Run
from tests.support.vllm import VLLM, assert_engines_agree, vllm_cfg
from tools import count_weight_update as tool

TWO = Layout(2, tp=2, ep=2)
SPARSE = "policy.generation.refit_transport=vllm_zmq_sparse"
CASES = {
    "tp": vllm_cfg(tensor_parallel_size=2),
    "latent-ep": [
        *DEEPSEEK,
        "policy.hf_config_overrides.qk_nope_head_dim=24",
        *vllm_cfg(tensor_parallel_size=2, expert_parallel_size=2),
    ],
}


def slices(worker):
    """The rank's spec, what it holds, and what its vLLM reads."""
    read = zip(worker.updates.tensors, worker.want_weights().boxes, strict=True)
    return worker.spec, worker.offer_weights().parts, dict(read)


@pytest.mark.rotating
@pytest.mark.parametrize("name", CASES)
def test_the_counted_slices_are_those_that_the_ranks_hold_and_read(rig, tmp_path, name):
    found = []

    def note(cluster):
        found.extend(cluster.call(slices, [(), ()]))

    run = Run(rig, tmp_path, *VLLM, *CASES[name])
    run.train(layout=TWO, cluster=Interfering(rig.cluster, "send_weights", 1, note))
    assert_engines_agree(run.metrics())
    resolved = ResolvedConfig.of(rig.recipe(*VLLM, *CASES[name], layout=TWO))
    assert len(found) == 2
    for rank, (spec, held, read) in enumerate(found):
        assert set(held) == set(tool.held_by(resolved, spec, rank))
        counted = {
            name: box for name, box in tool.loaded_by(resolved, spec, rank).items() if all(box)
        }
        assert {info.name: box for info, box in read.items() if box and all(box)} == counted


@pytest.mark.rotating
def test_sparse_updates_give_the_run_of_whole_ones_also_after_a_replica_is_replaced(rig, tmp_path):
    def kill(cluster):
        cluster.non_colocated().peek(lambda worker: worker.engine.process.process.kill(), [()])

    # In bfloat16 a small step changes few elements.
    recipe = [
        *VLLM,
        *apart(1),
        "policy.precision=bfloat16",
        *cfg(optimizer__lr=1e-4),
    ]
    whole = Run(rig, tmp_path / "whole", *recipe).train()
    sparse = Run(rig, tmp_path / "sparse", *recipe, SPARSE, "cluster.max_restarts=1")
    sparse.train(cluster=Interfering(rig.cluster, "train", 2, kill))
    assert sparse.metrics() == whole.metrics()
