"""`diagnose --mismatch` with a real vLLM."""

import pytest

from nemo_rl_moe.engines.vllm import spec
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_layouts import GRANITE, LLAMA, LORA
from tests.distributed.test_mismatch import BF16, CUT, ROUNDING, diagnose
from tests.support.official_vllm import VERSIONS, variables, with_plugin
from tests.support.rig import apart
from tests.support.vllm import VLLM, vllm_cfg
from tests.vllm.test_agreement import WIDE
from tests.vllm.test_fp8 import EXPERTS, IN_BLOCKS

pytestmark = pytest.mark.rotating
TWO = Layout(2, ep=2)
# name: the policy's layout, the overrides, and whether vLLM can record its routes
HEALTHY = {
    "granite-tp-cut": (TWO, [*GRANITE, *WIDE, *CUT, *vllm_cfg(tensor_parallel_size=2)], True),
    "two-engines-apart": (TWO, [*LORA, *apart(2, TWO), *vllm_cfg(expert_parallel_size=2)], True),
    "stages": (TWO, vllm_cfg(pipeline_parallel_size=2), False),
}


def assert_healthy(found):
    assert found.total < ROUNDING
    assert found.causes["weights"] == 0
    assert (found.shows_layers, found.first_layer) == (True, None)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_engine_differs_by_rounding_alone(rig, name):
    layout, overrides, shows_routes = HEALTHY[name]
    assert_healthy(found := diagnose(rig, *VLLM, *overrides, layout=layout))
    assert found.shows_routes == shows_routes


def test_the_newest_vllm_shows_its_layers_too(rig, tmp_path):
    newest = vllm_cfg(env_vars=variables(VERSIONS[-1], "cpu", tmp_path))
    brief = ["grpo.num_prompts_per_step=2", "policy.generation.max_new_tokens=3"]
    assert_healthy(diagnose(rig, *VLLM, *LLAMA, *LORA, *newest, *brief))


def test_experts_that_an_update_misses(rig, tmp_path):
    stale = vllm_cfg(env_vars=with_plugin("with_stale_experts", tmp_path))
    found = diagnose(rig, *VLLM, BF16, *stale)
    assert (next(iter(found.causes)), found.first_layer) == ("weights", 1)


def test_fp8(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "has_amx", lambda: True)
    fp8 = vllm_cfg(precision="fp8", env_vars=with_plugin("fp8", tmp_path))
    found = diagnose(rig, *VLLM, *IN_BLOCKS, EXPERTS, *fp8)
    assert next(iter(found.causes)) == "quantisation"
    assert found.causes["weights"] == 0


def test_a_merged_adapter_which_the_override_sends_unmerged(rig):
    merged = [*VLLM, BF16, *LLAMA, *LORA, "policy.generation.vllm_kwargs.enable_lora=false"]
    found = diagnose(rig, *merged)
    assert found.causes["adapter_merge"] > 0
    unmerged = diagnose(rig, *merged, "policy.generation.vllm_kwargs.enable_lora=null")
    assert unmerged.causes["adapter_merge"] == unmerged.causes["weights"] == 0
