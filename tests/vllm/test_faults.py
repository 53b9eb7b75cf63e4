"""Replicas that die or hang, and updates that go wrong."""

import logging
import time

import psutil
import pytest

from nemo_rl_moe.engines.vllm.backend import SharedMemory
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.spec.layout import Layout
from tests.support.rig import apart
from tests.support.runs import Interfering, Run
from tests.support.vllm import VLLM, assert_engines_agree, vllm_processes


class Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def first(self, text):
        return next(record for record in self.records if text in record.getMessage())


@pytest.fixture
def said():
    logger, handler = logging.getLogger("nemo_rl_moe"), Said()
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)


class Strike:
    """Does `action` to one rank's vLLM process, and notes when."""

    def __init__(self, rank, action):
        self.rank, self.action = rank, action

    def __call__(self, cluster):
        processes = cluster.call(lambda worker: worker.engine.process.process.pid, [(), ()])
        getattr(psutil.Process(processes[self.rank]), self.action)()
        self.time = time.time()


@pytest.mark.rotating
def test_dead_and_hung_replicas_are_named_and_replaced_and_then_the_run_saves(rig, tmp_path, said):
    two = Layout(2, ep=2)
    run = Run(rig, tmp_path, *VLLM, "cluster.max_restarts=2", "checkpointing.save_period=9")
    hang, kill, last = Strike(1, "suspend"), Strike(0, "kill"), Strike(1, "kill")
    # Each start of a replica is followed by one call that checks it.
    cluster = Interfering(rig.cluster, "generate", 3, hang)  # step 2
    cluster = Interfering(cluster, "train", 3, kill)
    cluster = Interfering(cluster, "train", 4, last)
    with pytest.raises(RunError) as stopped:
        run.train("grpo.max_num_steps=6", layout=two, cluster=cluster)

    assert said.first("replica 1 (generation rank 1) hung").created - hang.time < 30
    assert said.first("replica 0 (generation rank 0) died").created - kill.time < 30
    assert said.first("Restarting what failed of the engine (2 of 2)")
    assert not any("Restarting the workers" in record.getMessage() for record in said.records)
    assert "replica 1 (generation rank 1) died" in str(stopped.value)
    assert "resume after step 4" in str(stopped.value)
    assert run.saved() == ["step_4"]
    assert [step["step"] for step in run.metrics()] == [1, 2, 3, 4]
    assert_engines_agree(run.metrics())
    assert vllm_processes() == []


def drop_an_expert(_worker):
    """From this process's next update."""
    deliver, end = SharedMemory.deliver, SharedMemory.end

    def without(self, bucket):
        deliver(self, [entry for entry in bucket if "layers.1.mlp.experts.5.up" not in entry.name])

    def restore(self):
        SharedMemory.deliver, SharedMemory.end = deliver, end
        end(self)

    SharedMemory.deliver, SharedMemory.end = without, restore


@pytest.mark.rotating
def test_an_update_that_misses_a_tensor_is_an_error(rig, tmp_path):
    def spoil(cluster):
        cluster.non_colocated().peek(drop_an_expert, [()])

    with pytest.raises(RunError, match=r"missed 1 of .*: model.layers.1.mlp.experts.5.up_proj"):
        Run(rig, tmp_path, *VLLM, *apart(1)).train(
            cluster=Interfering(rig.cluster, "score", 1, spoil)
        )
    assert vllm_processes() == []


@pytest.mark.rotating
def test_an_argument_that_vllm_lacks_is_named_and_not_retried(rig, tmp_path, said):
    run = Run(rig, tmp_path, *VLLM, "cluster.max_restarts=2")
    with pytest.raises(RunError, match=r"failed during start: .*'max_num_sequences'"):
        run.train("policy.generation.vllm_kwargs.max_num_sequences=4")
    assert not any("Restarting" in record.getMessage() for record in said.records)
