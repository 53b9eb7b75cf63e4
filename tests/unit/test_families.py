"""A new family is one module: nothing else has to know of it."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models.as_trained import config_as_trained
from nemo_rl_moe.models.tensors import tensor_shapes
from nemo_rl_moe.models.weights import Linear
from nemo_rl_moe.rehearse.shrink import as_overrides, shrunk
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.recurrent_kernels import Kernel
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support import probes
from tests.support.commands import document
from tests.support.families import family
from tests.support.rig import cfg, findings, laid_out

RECIPE = "quickstart"

# No two sizes are equal, so that a transposed or misplaced shape shows.
SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
}


@pytest.fixture
def mistral(tmp_path):
    """Adds the family's module to the package. Gives the overrides that name such a model."""
    AutoConfig.for_model("mistral", sliding_window=None, **SIZES).save_pretrained(tmp_path / "m")
    probes.add_mistral()
    yield [f"policy.model_name={tmp_path / 'm'}", *laid_out(Layout(1))]
    probes.remove_mistral()


def in_transformers(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


@pytest.mark.parametrize("layers", [3, 2], ids=["whole", "cut by the recipe"])
def test_check_plan_and_shapes_agree_with_transformers(mistral, layers):
    overrides = [*mistral, *cfg(model_overrides__num_layers=layers)]
    theirs = in_transformers({"model_type": "mistral", **SIZES, "num_hidden_layers": layers})
    shapes = {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
    resolved = ResolvedConfig.of(read_recipe(RECIPE, overrides))

    assert not findings(RECIPE, *overrides)
    assert tensor_shapes(resolved.model, resolved.fields) == shapes
    assert document("plan", RECIPE, *overrides)["parameters"] == theirs.num_parameters()
    exported, unstated = config_as_trained(resolved.source.config, resolved.fields)
    assert not unstated
    assert in_transformers(exported).num_parameters() == theirs.num_parameters()


def test_its_lora_targets_are_counted_and_a_misfit_is_refused(mistral):
    lora = cfg(peft__enabled=True, peft__dim=2, peft__target_modules=["linear_qkv"])
    rows = (4 + 2 + 2) * 10
    assert document("plan", RECIPE, *mistral, *lora)["trained_parameters"] == 3 * 2 * (rows + 48)
    refused = findings(RECIPE, *mistral, *laid_out(Layout(3, tp=3)))
    assert any("80 hidden units a dense layer" in finding.message for finding in refused)


def test_it_shrinks_for_a_rehearsal(mistral):
    resolved = ResolvedConfig.of(read_recipe(RECIPE, mistral))
    overrides = [*mistral, *as_overrides(shrunk(resolved))]
    tiny = ResolvedConfig.of(read_recipe(RECIPE, overrides))
    assert (tiny.model.family, len(tiny.layers)) == ("mistral", 2)
    assert not findings(RECIPE, *overrides)


def test_a_window_that_the_file_leaves_to_transformers_is_its_default(mistral, tmp_path):
    (tmp_path / "m" / "config.json").write_text(json.dumps({"model_type": "mistral", **SIZES}))
    assert [
        layer.mixer.window for layer in ResolvedConfig.of(read_recipe(RECIPE, mistral)).layers
    ] == [4096] * 3


def test_a_router_that_deepseeks_config_cannot_state_is_a_warning():
    router = {"moe_router_score_function": "softmax", "moe_router_pre_softmax": True}
    overrides = cfg(model_overrides=router, moe_router_enable_expert_bias=False)
    warnings = findings(RECIPE, "policy.model_name=random:deepseek_v3", *overrides, level="warning")
    assert sum("--inexact" in warning.message for warning in warnings) == len(router)


@pytest.mark.parametrize("stated", [{}, {"mlp_layer_types": ["sparse", "sparse"]}])
def test_glms_dense_layers_are_written_for_both_transformers_and_vllm(stated):
    overrides = family("glm4_moe_lite", num_hidden_layers=4, first_k_dense_replace=2, **stated)
    resolved = ResolvedConfig.of(
        read_recipe(RECIPE, overrides + cfg(model_overrides__num_layers=3))
    )
    exported, _ = config_as_trained(resolved.source.config, resolved.fields)
    assert [layer.is_moe for layer in resolved.layers] == [False, False, True]
    assert exported["mlp_layer_types"] == ["dense", "dense", "sparse"]
    assert exported["first_k_dense_replace"] == 2


@pytest.mark.parametrize(
    "stated",
    [
        {"index_topk_pattern": "FSFSS"},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {"index_topk_freq": 2},
        {"indexer_types": ["full", "shared", "shared", "full", "shared"], "index_topk_freq": 2},
    ],
)
def test_glm_5_s_shared_choices_are_written_for_both_transformers_and_vllm(stated):
    overrides = family("glm_moe_dsa", **{"index_topk_pattern": None, **stated}, num_hidden_layers=5)
    resolved = ResolvedConfig.of(
        read_recipe(RECIPE, overrides + cfg(model_overrides__num_layers=4))
    )
    kinds = AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=5, **stated).indexer_types[:4]
    assert [not layer.mixer.choice for layer in resolved.layers] == [k == "shared" for k in kinds]
    exported, _ = config_as_trained(resolved.source.config, resolved.fields)
    assert exported["indexer_rope_interleave"]
    assert exported.pop("indexer_types") == kinds  # vLLM reads only the other keys
    assert AutoConfig.for_model(**exported).indexer_types == kinds


def test_a_stack_is_interleaved_by_group_and_may_be_cut_inside_one():
    qkv = Linear("qkv", (("q", 8), ("k", 2), ("v", 2)), columns=5, split="out", groups=1)
    assert qkv.local_rows(0, 2) == [("q", 0, 6)]
    assert qkv.local_rows(1, 2) == [("q", 6, 8), ("k", 0, 2), ("v", 0, 2)]
    fc1 = Linear("fc1", (("gate", 6), ("up", 6)), columns=5, split="out")
    assert fc1.local_rows(1, 2) == [("gate", 3, 6), ("up", 3, 6)]


VLLM = "policy.generation.backend=vllm", "policy.hf_config_overrides.head_dim=32"
NOT_FOR_VLLM = {
    "a key that it ignores": (family("gpt_oss"), "swiglu_limit = 1.0, which vLLM ignores"),
    "float32 on a cpu": (family("qwen3_next"), "Use bfloat16"),
    "sparse attention on a cpu": (family("deepseek_v32"), "no sparse attention"),
    "ungated experts on a cpu": (family("nemotron_h"), "no experts without a gate"),
}


@pytest.mark.parametrize("name", NOT_FOR_VLLM)
def test_a_model_that_vllm_would_not_build_is_refused_it(name):
    overrides, message = NOT_FOR_VLLM[name]
    assert not findings(RECIPE, *overrides)
    (refusal,) = findings(RECIPE, *overrides, *VLLM)
    assert message in refusal.message


@pytest.mark.parametrize(
    ("name", "package"), [("qwen3_5", "flash-linear-attention"), ("nemotron_h", "mamba-ssm")]
)
@pytest.mark.parametrize("is_installed", [False, True])
def test_check_warns_where_gpus_lack_a_mixers_kernel(monkeypatch, name, package, is_installed):
    monkeypatch.setattr(Kernel, "is_installed", lambda _: is_installed)
    stated = *family(name), *laid_out(Layout(1)), "policy.precision=bfloat16"
    for device, warns in (("cpu", False), ("cuda", not is_installed)):
        found = findings(RECIPE, *stated, f"cluster.device={device}", level="warning")
        assert any(package in each.message for each in found) == warns
