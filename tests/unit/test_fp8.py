"""FP8 rollouts without an engine: the bytes, what is quantised, `check` and `plan`."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.checkpoint.fp8 import dequantise, is_quantised, quantise
from nemo_rl_moe.config.inactive import ENGINE
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm import spec as vllm_spec
from nemo_rl_moe.models.tensors import tensor_shapes
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.memory import whole_gpu
from nemo_rl_moe.spec.policy_spec import CORRECTION, PolicySpec
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.transfer.buckets import as_sent, tensors_of, transform_of
from tests.support.nemo_rl_source import definitions
from tests.support.rig import findings
from tests.support.vllm import vllm_cfg

FLAGSHIP = "grpo-qwen3-30ba3b-4n8g-vllm"
FP8 = vllm_cfg(precision="fp8")
EMULATED = f"{ENGINE}.precision=fp8"


def resolve(name, *overrides):
    return ResolvedConfig.of(read_recipe(name, overrides))


def spec_of(name, *overrides):
    return PolicySpec.of(resolve(name, *overrides), None, None, frozenset())


@st.composite
def matrices(draw):
    """Matrices of any size and magnitude, some with a block of zeros or a large last value."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**20)))
    sizes = st.sampled_from([1, 64, 128, 200, 256])
    matrix = torch.randn(draw(sizes), draw(sizes), generator=generator)
    matrix *= 10.0 ** draw(st.sampled_from([-20, -2, 0, 20]))
    if draw(st.booleans()):
        matrix[:128, :128] = 0
    matrix[-1, -1] *= draw(st.sampled_from([1, 50]))
    return matrix.to(draw(st.sampled_from([torch.float32, torch.bfloat16])))


@pytest.fixture(scope="module")
def nemo_rl_cast(outside_data):
    name = "cast_tensor_to_fp8_blockwise"
    file = "../models/generation/vllm/quantization/fp8.py"
    theirs = getattr(definitions(outside_data, [file], [name]), name)

    def cast(weight, power_of_two):
        settings = SimpleNamespace(use_weight_pow2_scale=power_of_two)
        theirs.__globals__["global_fp8_config"] = settings
        values, scales = theirs(weight.float(), [128, 128])
        return values, scales.squeeze(-1)

    return cast


@given(weight=matrices(), power_of_two=st.booleans())
def test_the_bytes_are_those_of_nemo_rl(nemo_rl_cast, weight, power_of_two):
    pairs = zip(quantise(weight, power_of_two), nemo_rl_cast(weight, power_of_two), strict=True)
    for ours, theirs in pairs:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(*(each.flatten().view(torch.uint8) for each in (ours, theirs)))


@given(matrices(), st.booleans())
def test_each_value_is_within_half_a_step_of_e4m3(weight, power_of_two):
    values, scales = quantise(weight, power_of_two)
    scale = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    half_a_step = torch.maximum(weight.float().abs() / 16, scale / 2**10)
    assert ((dequantise(values, scales) - weight.float()).abs() <= 1.001 * half_a_step).all()
    assert not power_of_two or (scales.frexp().mantissa == 0.5).all()


def quantised_modules(model, **keys):
    """The last part of each quantised module's name, by layer, with `*` for a routed expert's."""
    resolved = resolve(FLAGSHIP, f"policy.model_name={model}", *FP8, *vllm_cfg(**keys))
    matrices, found = resolved.engine.fp8.matrices(resolved.layers, resolved.model.naming), {}
    for name in tensor_shapes(resolved.model, resolved.fields):
        if is_quantised(name, matrices):
            parts = name.split(".")
            found.setdefault(int(parts[2]), set()).add("*" * (".experts." in name) + parts[-2])
    return found


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
EXPERTS = {f"*{name}" for name in MLP}


@pytest.mark.parametrize(
    ("model", "keywords", "expected"),
    [
        ("qwen3_moe", [], ATTENTION | EXPERTS),
        ("qwen3_moe", sorted(ATTENTION), EXPERTS),
        ("qwen3_moe", ["k_proj", "down_proj"], {"o_proj"}),  # a fused matrix has one precision
        ("mixtral", ["block_sparse_moe"], ATTENTION),
        ("deepseek_v3", ["a_proj", "b_proj"], {"o_proj"} | MLP | EXPERTS),
    ],
)
def test_keywords_leave_modules_out(model, keywords, expected):
    found = quantised_modules(f"random:{model}", quantization_ignored_layer_kws=keywords)
    assert found[1] == expected


def test_the_first_and_last_layers_can_stay():
    kept = {"num_first_layers_in_bf16": 1, "num_last_layers_in_bf16": 45}
    assert quantised_modules("Qwen/Qwen3-30B-A3B", **kept).keys() == {1, 2}


def test_about_half_the_bytes_travel_and_plan_counts_them():
    one_rank = vllm_cfg(tensor_parallel_size=1, num_last_layers_in_bf16=1)
    spec = spec_of(FLAGSHIP, *FP8, *one_rank)
    gathered = tensors_of(spec)
    before, after = (
        sum(info.bytes_in(info.whole) for info in tensors)
        for tensors in (gathered, as_sent(gathered, transform_of(spec)))
    )
    assert 0.5 < after / before < 0.525
    (rank,) = Case.of(resolve(FLAGSHIP, *FP8, *one_rank)).generation.ranks
    assert math.isclose(rank.weights, after, rel_tol=1e-4)  # norms travel as float32


def test_plan_counts_the_copy_that_emulation_keeps():
    plain, emulated = (
        whole_gpu(Case.of(resolve("quickstart", *more)), 0, []).device for more in ([], [EMULATED])
    )
    for phase, terms in plain.items():
        assert sum(emulated[phase].values()) == sum(terms.values()) + terms["weights"]


@pytest.mark.parametrize(("name", "overrides"), [(FLAGSHIP, FP8), ("quickstart", [EMULATED])])
def test_the_correction_is_on_unless_the_recipe_says_otherwise(name, overrides):
    settings = spec_of(name, *overrides, f"{CORRECTION}=null").settings
    assert settings["loss_fn"]["use_importance_sampling_correction"]
    warned = findings(name, *overrides, f"{CORRECTION}=false", level="warning")
    assert any("samples from FP8 weights" in each.message for each in warned)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"VLLM_USE_DEEP_GEMM_E8M0": "0"}),
        ({"use_deep_gemm": True}, {"VLLM_USE_DEEP_GEMM": "1", "VLLM_USE_DEEP_GEMM_E8M0": "0"}),
        ({"use_deep_gemm": False}, {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_DEEP_GEMM_E8M0": "0"}),
        ({"pow2_activation_scaling_factors": True}, {"VLLM_USE_DEEP_GEMM_E8M0": "1"}),
    ],
)
def test_vllm_is_told_not_to_round_the_weights_again(keys, expected):
    assert resolve(FLAGSHIP, *FP8, *vllm_cfg(**keys)).engine.env_vars == expected


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (vllm_cfg(is_mx=True), "Blackwell"),
        (vllm_cfg(pow2_activation_scaling_factors=True), "only in DeepGEMM"),
        (vllm_cfg(kv_cache_dtype="fp8"), "use auto"),
        (["policy.model_name=openai/gpt-oss-20b"], "no FP8 blocks for gpt_oss"),
    ],
)
def test_what_is_not_built_is_refused_by_name(overrides, said):
    (finding,) = findings(FLAGSHIP, *FP8, *overrides, level="unsupported")
    assert said in finding.message


@pytest.mark.parametrize(
    ("model", "tp", "said"),
    [
        ("Qwen/Qwen3-30B-A3B", 16, ".experts after 48"),
        ("Qwen/Qwen3.5-35B-A3B", 1, "in_proj_b after 32"),
        ("Qwen/Qwen3-30B-A3B", 8, None),  # each rank has a whole KV head
    ],
)
def test_a_cut_inside_a_block_is_refused_with_the_keywords_that_avoid_it(model, tp, said):
    overrides = [f"policy.model_name={model}", *FP8, *vllm_cfg(tensor_parallel_size=tp)]

    def cuts(*more):
        return [f.message for f in findings(FLAGSHIP, *overrides, *more) if "cut" in f.message]

    assert [said in message for message in cuts()] == [True] * bool(said)
    if said:
        assert cuts(cuts()[0].split("'")[-2]) == []


def test_a_cpu_without_amx_is_pointed_to_the_emulation(monkeypatch):
    monkeypatch.setattr(vllm_spec, "why_no_vllm", lambda _: None)
    engine = resolve(FLAGSHIP, *FP8).engine
    for has_amx in (True, False):
        monkeypatch.setattr(vllm_spec, "has_amx", lambda has_amx=has_amx: has_amx)
        assert (EMULATED in str(engine.why_unavailable("cpu"))) != has_amx
        assert engine.why_unavailable("cuda") is None
    (warning,) = findings("quickstart", *FP8, level="warning")
    assert EMULATED in warning.message
