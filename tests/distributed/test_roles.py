"""A model beside the policy: on the policy's ranks in a layout of its own, or on its own ranks."""

import numpy as np
import pytest

from nemo_rl_moe.algorithms.loss import unfiltered_logprobs
from nemo_rl_moe.cluster.workers import WorkerGroup
from nemo_rl_moe.config.algorithms import GRPOAlgorithm, Resources, Role, SFTAlgorithm
from nemo_rl_moe.rehearse.compare import assemble
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.trainer.policy import Policy
from nemo_rl_moe.trainer.prepare import prepare
from nemo_rl_moe.trainer.roles import start_roles
from nemo_rl_moe.trainer.scoring import score
from nemo_rl_moe.types import Sampling
from tests.support.rig import CFG, ONE, train_group

GROUPS = [train_group([1, 2, 3], [[4, 5, 6, 7], [8, 9]]), train_group([5], [[1, 2, 3]])]


def started(rig, monkeypatch, of_policy, of_role, has_own_ranks=False):
    """The policy, and a copy of it that trains by cross-entropy as a role."""
    sizes = {f"{CFG}.{name}": getattr(of_role, short) for short, name in FIELDS.items()}

    def roles(algorithm, _settings):
        resources = Resources("copy", 1, of_role.ranks) if has_own_ranks else None
        implied = sizes | {f"{CFG}.sequence_parallel": of_role.tp > 1}
        own = algorithm.for_role(SFTAlgorithm)
        return [Role("copy", own, [("policy", "policy")], resources, implied)]

    monkeypatch.setattr(GRPOAlgorithm, "roles", roles)
    gpus = of_policy.ranks + has_own_ranks * of_role.ranks
    run = prepare(rig.recipe(f"cluster.gpus_per_node={gpus}", layout=of_policy))
    policy = WorkerGroup(rig.cluster.start(run.spec), run.spec)
    return policy, start_roles(run.roles, rig.cluster, policy)["copy"]


def logprobs(workers):
    found = score(workers, GROUPS, unfiltered_logprobs, Sampling())
    return np.concatenate([column for group in found for column in group])


@pytest.mark.rotating(core=["other layout"])
@pytest.mark.parametrize(
    ("of_policy", "of_role", "has_own_ranks"),
    [
        pytest.param(Layout(2, pp=2), Layout(2, tp=2, ep=2), False, id="other layout"),
        pytest.param(Layout(2, ep=2), Layout(2, ep=2), False, id="same layout"),
        pytest.param(ONE, Layout(2, cp=2), True, id="own ranks"),
    ],
)
def test_a_role_trains_as_one_rank_would_and_leaves_the_policy_alone(
    rig, monkeypatch, of_policy, of_role, has_own_ranks
):
    def two_steps(*placement):
        policy, role = started(rig, monkeypatch, *placement)
        assert role.spec.layout == placement[1]
        before = logprobs(policy)
        np.testing.assert_allclose(logprobs(role), before, atol=1e-5)
        first = Policy(role, keep_gradients=True).train(GROUPS)
        np.testing.assert_array_equal(logprobs(policy), before)
        of_the_policy = Policy(policy).train(GROUPS)
        second = Policy(role).train(GROUPS)
        assert second.metrics["loss"] < first.metrics["loss"]
        norms = [each.metrics["grad_norm"] for each in (first, of_the_policy, second)]
        return norms, assemble(first.gradients[0])

    expected_norms, expected = two_steps(ONE, ONE)
    norms, gradients = two_steps(of_policy, of_role, has_own_ranks)
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    for name, values in expected.items():
        np.testing.assert_allclose(gradients[name], values, atol=1e-5, err_msg=name)
