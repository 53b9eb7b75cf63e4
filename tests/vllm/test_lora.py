"""LoRA adapters reach vLLM unmerged, and a run stops if vLLM does not apply them."""

import pytest

from nemo_rl_moe.cluster.host import name_of
from nemo_rl_moe.engines.vllm import lora
from nemo_rl_moe.errors import EngineMismatch, RunError
from nemo_rl_moe.rehearse.compare import trace
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LLAMA, QWEN2, SHARD
from tests.support.families import family
from tests.support.official_vllm import VERSIONS, with_plugin
from tests.support.rig import ONE, apart, cfg
from tests.support.runs import Interfering
from tests.support.vllm import VLLM, assert_engines_agree, vllm_cfg
from tests.vllm.test_agreement import WIDE

NEWEST = VERSIONS[-1]
# B starts at zero, as by default. The scale is no power of two, and vLLM pads the rank.
NEW_ADAPTER = cfg(peft__enabled=True, peft__dim=3, peft__alpha=5)
ON_ATTENTION = cfg(peft__target_modules=["linear_qkv", "linear_proj"])
BRIEF = ["grpo.max_num_steps=2", "policy.generation.max_new_tokens=3"]
TP = vllm_cfg(tensor_parallel_size=2)


class CountingUpdates(Interfering):
    """Notes whether each weight update has the base weights."""

    def __init__(self, cluster):
        self.cluster, self.with_base = cluster, []

    def call(self, function, arguments, *more):
        if name_of(function) == "send_weights":
            self.with_base.append(arguments[0][0])
        return self.cluster.call(function, arguments, *more)


def whole_updates(rig, *overrides, layout=ONE):
    """Train, require agreement at each step, and count the updates that had the base weights."""
    counting = CountingUpdates(rig.cluster)
    recipe = rig.recipe(*VLLM, *NEW_ADAPTER, *BRIEF, *overrides, layout=layout)
    assert_engines_agree(trace(recipe, counting).metrics, limit=1.0001)
    return sum(counting.with_base)


# name: the policy's layout, the overrides, and the updates that need the base weights
CASES = {
    "attention": (ONE, ON_ATTENTION, 1),
    "dense-tp-apart": (Layout(2, tp=2), [*LLAMA, *TP, *apart(2, Layout(2))], 1),
    "idle-engine": (Layout(2), [*ON_ATTENTION, *vllm_cfg(expert_parallel_size=2)], 1),
    "stages": (Layout(2), [*QWEN2, *WIDE, *vllm_cfg(pipeline_parallel_size=2)], 1),
    "latent": (ONE, [*DEEPSEEK, "policy.hf_config_overrides.qk_nope_head_dim=24"], 3),
    "mamba": (ONE, family("dense_nemotron_h"), 3),
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", CASES)
def test_only_adapters_travel_unless_some_must_be_merged(rig, name):
    layout, overrides, expected = CASES[name]
    assert whole_updates(rig, *overrides, layout=layout) == expected


# name: the policy's layout, the overrides, and the official version of vLLM
ON_EXPERTS = {
    "sharded-to-tp": (Layout(2), [*SHARD, *TP], None),
    "granite-ep": (Layout(2), [*GRANITE, *WIDE, *TP, *vllm_cfg(expert_parallel_size=2)], None),
    "shared-newest": (ONE, [*family("glm4_moe"), *cfg(moe_router_bias_update_rate=0)], NEWEST),
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", ON_EXPERTS)
def test_the_experts_adapters_reach_the_buffers_of_a_gpus_kernel(rig, tmp_path, monkeypatch, name):
    layout, overrides, version = ON_EXPERTS[name]
    monkeypatch.setattr(lora, "takes_experts", lambda *_: True)
    stand_in = vllm_cfg(env_vars=with_plugin("expert_lora", tmp_path, version))
    assert whole_updates(rig, *overrides, *stand_in, layout=layout) == 1


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        ("without_adapters", EngineMismatch, "does not apply the LoRA adapters"),
        ("without_one_wrapper", RunError, "would not apply the adapters of 2 modules"),
    ],
)
def test_an_adapter_that_is_not_applied_stops_a_bfloat16_run(rig, tmp_path, fault, error, said):
    """At this small scale of the weights, the plain check's limit of 0.2 would let it pass."""
    model = ["policy.precision=bfloat16", "policy.hf_config_overrides.initializer_range=0.02"]
    with pytest.raises(error, match=said):
        whole_updates(rig, *model, *ON_ATTENTION, *vllm_cfg(env_vars=with_plugin(fault, tmp_path)))
