"""The Python contract: a recipe changes only what it states."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter, ValidationError

from nemo_rl_moe.config import (
    MegatronConfig,
    PolicyConfig,
    RecipeError,
    _apply_moe_config,
    load_recipe,
)

ABSENT = object()


@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize("stated", [ABSENT, None, True, False])
def test_absent_and_null_keep_the_backends_default(default, stated):
    model_cfg = SimpleNamespace(moe_grouped_gemm=default)
    _apply_moe_config(
        model_cfg, {"megatron_cfg": {} if stated is ABSENT else {"moe_grouped_gemm": stated}}
    )
    assert vars(model_cfg) == {"moe_grouped_gemm": stated if isinstance(stated, bool) else default}


def test_null_is_passed_on_where_megatron_takes_none():
    model_cfg = SimpleNamespace(
        moe_router_dtype="fp32", expert_tensor_parallel_size=2, expert_model_parallel_size=4
    )
    _apply_moe_config(model_cfg, {"megatron_cfg": dict.fromkeys(vars(model_cfg))})
    assert list(vars(model_cfg).values()) == [None, None, 4]


MOE_KEYS = {
    "moe_grouped_gemm": st.booleans(),
    "expert_model_parallel_size": st.integers(1, 64),
    "expert_tensor_parallel_size": st.integers(1, 8),
    "moe_router_dtype": st.sampled_from(["fp32", "fp64"]),
    "moe_token_dispatcher_type": st.sampled_from(["alltoall", "allgather"]),
    "moe_router_bias_update_rate": st.floats(0, 1),
    "moe_permute_fusion": st.booleans(),
    "moe_enable_deepep": st.booleans(),
    "moe_shared_expert_overlap": st.booleans(),
    "moe_flex_dispatcher_backend": st.just("hybridep"),
    "moe_router_num_groups": st.integers(1, 8),
}


@given(st.fixed_dictionaries({}, optional=MOE_KEYS))
def test_exactly_the_stated_moe_keys_are_written(stated):
    before = dict.fromkeys([*MOE_KEYS, "tensor_model_parallel_size"], "untouched")
    config = {"precision": "bfloat16", "megatron_cfg": {**stated, "tensor_model_parallel_size": 2}}
    model_cfg, untouched = SimpleNamespace(**before), copy.deepcopy(config)
    _apply_moe_config(model_cfg, config)
    assert vars(model_cfg) == before | stated
    assert config == untouched


def test_a_missing_field_raises_before_anything_is_written():
    model_cfg = SimpleNamespace(expert_model_parallel_size=1)
    with pytest.raises(RecipeError, match="has no field moe_grouped_gemm"):
        _apply_moe_config(
            model_cfg, {"megatron_cfg": {"expert_model_parallel_size": 8, "moe_grouped_gemm": True}}
        )
    assert vars(model_cfg) == {"expert_model_parallel_size": 1}


def test_every_moe_key_is_written():
    stated = {
        name: 1
        for name in MegatronConfig.__annotations__
        if name.startswith(("moe_", "expert_", "inference_"))
    }
    model_cfg = SimpleNamespace(**dict.fromkeys(stated))
    _apply_moe_config(model_cfg, {"megatron_cfg": stated})
    assert vars(model_cfg) == stated


@dataclasses.dataclass(slots=True)
class Slotted:
    moe_grouped_gemm: bool = False


class Validated(BaseModel):
    moe_grouped_gemm: bool = False


@pytest.mark.parametrize(
    "model_cfg", [SimpleNamespace(moe_grouped_gemm=False), Slotted(), Validated()]
)
def test_a_target_needs_only_the_fields_that_it_always_did(model_cfg):
    newer = {"moe_permute_fusion": True, "moe_enable_deepep": False, "moe_per_layer_logging": True}
    _apply_moe_config(
        model_cfg, {"megatron_cfg": {"moe_grouped_gemm": True, "moe_router_num_groups": 2, **newer}}
    )
    assert model_cfg.moe_grouped_gemm is True
    assert getattr(model_cfg, "moe_permute_fusion", None) is (
        True if isinstance(model_cfg, SimpleNamespace) else None
    )


def test_the_typed_dicts_add_nothing_and_refuse_typos_and_wrong_types():
    assert TypeAdapter(PolicyConfig).validate_python({"megatron_cfg": {}}) == {"megatron_cfg": {}}
    assert not MegatronConfig.__required_keys__
    for wrong in (
        {"moe_grouped_gem": True},
        {"expert_model_parallel_size": True},
        {"moe_grouped_gemm": 1},
    ):
        with pytest.raises(ValidationError):
            TypeAdapter(MegatronConfig).validate_python(wrong)


def test_a_loaded_recipe_holds_only_what_is_stated():
    assert "moe_grouped_gemm" not in load_recipe("quickstart")["policy"]["megatron_cfg"]
    recipe = load_recipe("grpo-qwen3-30ba3b-4n8g", ["policy.megatron_cfg.moe_grouped_gemm=false"])
    assert recipe["policy"]["megatron_cfg"]["moe_grouped_gemm"] is False
