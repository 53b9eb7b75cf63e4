"""How the policy shares its GPUs with a role, or with an engine, as far as that needs no vLLM."""

import numpy as np
import pytest

from nemo_rl_moe.algorithms.loss import unfiltered_logprobs
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.trainer.roles import start_roles
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Sampling
from tests.distributed import test_engine_apart as on_cpus
from tests.distributed import test_roles
from tests.gpu import probes
from tests.support.asynchrony import ahead
from tests.support.distillation import top_k
from tests.support.rig import apart, train_group
from tests.support.runs import Run

pytestmark = pytest.mark.usefixtures("cuda")
GROUP = train_group([3, 4, 5], [[6, 7, 8], [9, 2]], [1.0, -1.0])


# Bytes a parameter: a gradient, two moments, and in bfloat16 a master weight.
@pytest.mark.parametrize(("precision", "freed"), [("float32", 12), ("bfloat16", 14)])
def test_the_optimizer_leaves_the_gpu_and_trains_on_as_if_it_had_stayed(rig, precision, freed):
    gradients = []
    for leaves in (False, True):
        policy = rig.policy(f"policy.precision={precision}")
        policy.train([GROUP])
        if leaves:
            (gone,) = policy.each(probes.make_room_for_vllm)
            assert gone >= freed * policy.workers.describe()[0].trainable
        policy.train([GROUP])
        gradients.append(policy.train([GROUP])[1])
    for name, expected in gradients[0].items():
        np.testing.assert_array_equal(gradients[1][name], expected)


@pytest.mark.rotating
def test_a_teacher_takes_the_optimizers_place_and_then_leaves(rig):
    larger = "teacher.hf_config_overrides.intermediate_size=8192"
    run = prepare(rig.recipe(*top_k("random:llama"), larger, "policy.precision=bfloat16"))
    policy = WorkerGroup(rig.cluster.start(run.spec), run.spec)
    (alone,) = policy.ranks.call(probes.allocated, [()])
    teacher = start_roles(run.roles, rig.cluster, policy)["teacher"]
    first, second = (score(teacher, [GROUP], unfiltered_logprobs, Sampling()) for _ in range(2))
    np.testing.assert_array_equal(first[0][0], second[0][0])

    (idle,), (at_work,) = (each.ranks.call(probes.allocated, [()]) for each in (policy, teacher))
    assert at_work - idle == pytest.approx(2 * teacher.describe()[0].parameters, rel=0.01)
    assert idle <= alone - 6 * policy.describe()[0].trainable  # a gradient and a master weight


@pytest.mark.rotating
def test_a_role_that_trains_leaves_the_gpu_between_its_turns(rig, monkeypatch):
    two_layouts = Layout(2, pp=2), Layout(2, tp=2, ep=2), False
    test_roles.test_a_role_trains_as_one_rank_would_and_leaves_the_policy_alone(
        rig, monkeypatch, *two_layouts
    )


def test_weights_reach_an_engine_on_other_gpus(rig):
    on_cpus.test_it_gives_the_numbers_of_one_rank_that_does_both(rig, "lora-split-to-whole")


def test_an_engine_on_another_gpu_runs_ahead_and_the_run_resumes(rig, tmp_path):
    if rig.ranks < 2:
        pytest.skip("needs 2 GPUs")
    in_flight = ahead(in_flight=True, recompute=True)
    run = Run(rig, tmp_path, *in_flight, *apart(1), "checkpointing.async_save=true")
    steps = run.train("grpo.max_num_steps=2").train().metrics()
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    assert max(step["train/trajectory_age_max"] for step in steps) == 1
    assert steps[0]["train/token_mult_prob_error"] < 1.001
