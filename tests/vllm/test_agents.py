"""An agent's branching episodes on vLLM, with its requests' own lengths and stop strings."""

import pytest

from tests.distributed.test_agents import BRANCHING, assert_trained_as_sampled
from tests.support.vllm import VLLM


@pytest.mark.rotating
def test_a_branching_agent_is_trained_as_vllm_sampled(rig):
    assert_trained_as_sampled(rig.trace(*VLLM, *BRANCHING).metrics, limit=1.001)
