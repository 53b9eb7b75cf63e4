"""The built-in engine on ranks of its own: weight updates from any layout to any, without vLLM."""

import os
import signal

import pytest
import torch

from nemo_rl_moe.errors import RunError
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.transfer.buckets import IntoModel
from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LORA, QWEN2, SEQUENTIAL, SHARD
from tests.support.rig import apart
from tests.support.runs import Interfering, Run

# About ten buckets, so that a layer and its experts are split between some.
SMALL_BUCKETS = ["policy.refit_buffer_size_gb=1e-4"]
SPARSE = ["policy.generation.refit_transport=vllm_zmq_sparse"]

# name: what defines the run, the policy's layout, its switches, and the engine's layout
CASES = {
    "lora-split-to-whole": (LORA, Layout(2, tp=2, etp=2), SEQUENTIAL, Layout(1)),
    "lora-sharded-to-split": (LORA, Layout(3), SHARD, Layout(2, tp=2, etp=2)),
    "tied-stages": (GRANITE, Layout(2, pp=2), SPARSE, Layout(2, tp=2, ep=2)),
    "latent-to-stages": (DEEPSEEK, Layout(2, tp=2, ep=2), [], Layout(2, pp=2)),
    "biases-past-kv-heads": (QWEN2, Layout(4, tp=4), [], Layout(2)),
}


def engine_in(layout, beside):
    key = "policy.generation.mcore_generation_config"
    sizes = [f"{key}.{FIELDS[size]}={getattr(layout, size)}" for size in ("tp", "pp", "ep", "etp")]
    return [*apart(layout.ranks, beside), *sizes, *SMALL_BUCKETS]


@pytest.mark.parametrize(
    "name",
    [
        name if name == "lora-split-to-whole" else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
def test_it_gives_the_numbers_of_one_rank_that_does_both(rig, name):
    run, layout, switches, engine = CASES[name]
    if layout.ranks + engine.ranks > rig.ranks:
        pytest.skip(f"needs {layout.ranks + engine.ranks} ranks, and there are {rig.ranks}")
    found = rig.trace(*run, *switches, *engine_in(engine, layout), layout=layout)
    assert difference(rig.reference(*run), found).agrees
    assert max(step["train/token_mult_prob_error"] for step in found.metrics) < 1.0001


def spoil_updates(_worker):
    """From now on, this process's next engine loads the final norm as zeros."""
    deliver = IntoModel.deliver

    def spoiled(self, bucket):
        IntoModel.deliver = deliver
        deliver(self, bucket)
        with torch.no_grad():
            self.parts["model.norm.weight"][0][0].zero_()

    IntoModel.deliver = spoiled


def test_one_engine_with_wrong_weights_stops_the_run_before_its_first_step(rig, tmp_path):
    def spoil_the_second(cluster):
        cluster.non_colocated().peek(
            lambda worker, it: it and spoil_updates(worker), [(False,), (True,)]
        )

    run = Run(rig, tmp_path, *apart(2))
    with pytest.raises(
        RunError, match=r"of engine 1 differ from the policy's by 0\.\d+ on average"
    ):
        run.train(cluster=Interfering(rig.cluster, "send_weights", 1, spoil_the_second))
    assert run.saved() == []


def kill_the_engine(cluster):
    (pid,) = cluster.non_colocated().peek(lambda _: os.getpid(), [()])
    os.kill(pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_dead_rank_of_the_engine_is_replaced_while_the_policy_lives(rig, tmp_path, capsys):
    unbroken = Run(rig, tmp_path / "a", *apart(1)).train()
    run = Run(rig, tmp_path / "b", *apart(1), *SPARSE, "cluster.max_restarts=1")
    run.train(cluster=Interfering(rig.cluster, "send_weights", 3, kill_the_engine))
    said = "".join(capsys.readouterr())
    assert "Among the generation ranks: Rank 0 died during receive_weights" in said
    assert "Restarting the workers" not in said
    assert run.metrics() == unbroken.metrics()
