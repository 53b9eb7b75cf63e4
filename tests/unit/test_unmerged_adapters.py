"""Which LoRA adapters each engine takes unmerged, and what follows for updates and the loss."""

import pytest

from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.spec.engine import adapted
from nemo_rl_moe.transfer.buckets import is_adapter, tensors_of
from tests.support.rig import apart, cfg
from tests.support.vllm import vllm_cfg
from tests.unit.test_fp8 import FLAGSHIP, resolve, spec_of

LORA = cfg(peft__enabled=True, peft__dim=24)
ATTENTION = {"self_attention.linear_qkv", "self_attention.linear_proj"}
EXPERTS = {"mlp.experts.linear_fc1", "mlp.experts.linear_fc2"}
DEEPSEEK = "policy.model_name=deepseek-ai/DeepSeek-V3"


def merged(resolved):
    projections = adapted(resolved)
    return {projections[name].name for name in projections.keys() - resolved.engine.unmerged}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], set()),
        (["cluster.device=cpu"], EXPERTS),
        (vllm_cfg(expert_parallel_size=8), EXPERTS),
        (cfg(peft__exclude_modules=["linear_fc2"]), {"mlp.experts.linear_fc1"}),
        (["policy.model_name=openai/gpt-oss-20b"], EXPERTS),
        ([DEEPSEEK], {"self_attention.linear_kv_up_proj"}),
        (cfg(peft__dim=513), ATTENTION | EXPERTS),
        (["policy.generation.vllm_kwargs.enable_lora=false"], ATTENTION | EXPERTS),
    ],
)
def test_what_vllm_cannot_take_is_merged_and_corrected_for(overrides, expected):
    overrides = [*LORA, "loss_fn.use_importance_sampling_correction=null", *overrides]
    resolved, spec = resolve(FLAGSHIP, *overrides), spec_of(FLAGSHIP, *overrides)
    assert merged(resolved) == expected
    assert spec.keeps_its_base == (not expected)
    assert spec.settings["loss_fn"]["use_importance_sampling_correction"] == bool(expected)
    if expected:
        assert not merged(resolve(FLAGSHIP, *overrides, resolved.engine.without_merging(resolved)))


def test_the_built_in_engine_merges_only_on_ranks_of_its_own():
    assert not merged(resolve("quickstart", *LORA))
    assert merged(resolve("quickstart", *LORA, *apart(2))) == ATTENTION | EXPERTS


def test_a_router_bias_that_moves_needs_whole_updates():
    overrides = [DEEPSEEK, *LORA, *cfg(peft__target_modules=["linear_proj"])]
    for rate in (0, 0.001):
        spec = spec_of(FLAGSHIP, *overrides, *cfg(moe_router_bias_update_rate=rate))
        assert spec.keeps_its_base == (not rate)


def test_plan_counts_the_adapter_that_travels():
    one_rank, lora = vllm_cfg(tensor_parallel_size=1), cfg(peft__enabled=True, peft__dim=32)
    (plain,), (adapted_rank,) = (
        Case.of(resolve(FLAGSHIP, *one_rank, *more)).generation.ranks for more in ([], lora)
    )
    tensors = tensors_of(spec_of(FLAGSHIP, *lora))
    sent = sum(info.bytes_in(info.whole) for info in tensors if is_adapter(info.name))
    assert adapted_rank.weights - plain.weights == sent
