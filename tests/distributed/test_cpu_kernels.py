"""The modules that use our C kernels, held to the plain ones that they subclass."""

import contextlib
from itertools import chain

import numpy as np
import pytest
import torch

from nemo_rl_moe.cpu import kernels
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.types import Request, Sampling
from tests.support import kernel_probes, probes
from tests.support.rig import cfg, train_group
from tests.support.tiny_models import hf_logprobs

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 9, 1], [4, 2]]
REQUESTS = [
    Request(np.array(prompt, np.int32), (index,), range(4)) for index, prompt in enumerate(PROMPTS)
]
LONGER = "policy.generation.max_new_tokens=15"
ALLTOALL = cfg(moe_token_dispatcher_type="alltoall")

EVERYWHERE = {"rms_norm", "linear", "attend"}
# Latent attention rotates by torch's operations.
KERNELS_OF = {
    "qwen3_moe": EVERYWHERE | {"rotate", "experts"},
    "qwen3_moe_dense_layer_raw_probs": EVERYWHERE | {"rotate", "experts"},
    "granitemoe": EVERYWHERE | {"rotate", "experts"},
    "deepseek_v3": EVERYWHERE | {"experts"},
    "moonlight": EVERYWHERE | {"experts"},
    "qwen2": EVERYWHERE | {"rotate"},
    "qwen3": EVERYWHERE | {"rotate"},
    "llama": EVERYWHERE | {"rotate"},
}


@pytest.fixture(autouse=True)
def library():
    if not kernels.exist():
        pytest.skip(f"there are no CPU kernels: {kernels.library()}")


def lora(*targets):
    """Adapters that change the output from the start."""
    return cfg(
        peft__enabled=True,
        peft__target_modules=targets,
        peft__lora_B_init_method="xavier",
        peft__alpha=8,
    )


ON_ATTENTION = lora("linear_proj", "self_attention.linear_q*")


def compare_with_plain_modules(policy):
    """Returns the kernels that ran."""
    found, calls, name = policy.each(kernel_probes.generate, REQUESTS, Sampling())[0]
    expected, plain_calls, plain_name = policy.each(
        kernel_probes.generate_without_the_library, REQUESTS, Sampling()
    )[0]
    assert (name, plain_name) == ("our CPU kernels", "torch's kernels")
    assert not plain_calls
    for ours, plain in zip(chain(*found), chain(*expected), strict=True):
        np.testing.assert_array_equal(ours.tokens, plain.tokens)
        np.testing.assert_array_equal(ours.routes, plain.routes)
        np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=2e-5)
    return set(calls)


@pytest.mark.rotating(core=["qwen3_moe", "deepseek_v3", "llama"])
@pytest.mark.parametrize("name", KERNELS_OF)
def test_the_kernels_generate_what_the_plain_modules_do(rig, tiny, name):
    dispatcher = ALLTOALL if "experts" in KERNELS_OF[name] else []
    policy = rig.policy(tiny.override(name), LONGER, *dispatcher)
    assert compare_with_plain_modules(policy) == KERNELS_OF[name]
    assert policy.each(kernel_probes.plain_modules) == [[]]
    assert policy.each(kernel_probes.replaced_methods) == [[]]


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "deepseek_v3", "qwen2"])
def test_so_they_do_with_adapters_on_attention(rig, tiny, name):
    # Qwen2's linear_qkv has a bias, so with an adapter it takes Megatron's way to our product.
    unfused = {"forward"} if name == "qwen2" else set()
    dispatcher = ALLTOALL if "experts" in KERNELS_OF[name] else []
    policy = rig.policy(tiny.override(name), LONGER, *dispatcher, *ON_ATTENTION)
    assert compare_with_plain_modules(policy) == KERNELS_OF[name] | {"adapted_linear"} | unfused


@pytest.mark.parametrize(
    "overrides",
    [[*ALLTOALL, *lora("linear_fc1", "linear_fc2")], cfg(moe_token_dispatcher_type="allgather")],
    ids=["adapters on the experts", "another dispatcher"],
)
def test_experts_that_one_call_cannot_serve_take_the_grouped_product(rig, tiny, overrides):
    policy = rig.policy(tiny.override("qwen3_moe"), LONGER, *overrides)
    assert compare_with_plain_modules(policy) == EVERYWHERE | {"rotate", "forward", "swiglu"}


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3"])
def test_in_bfloat16_the_engine_is_as_near_to_transformers_as_the_plain_modules(rig, tiny, name):
    policy, errors = rig.policy(tiny.override(name), LONGER, "policy.precision=bfloat16"), []
    # In bfloat16, latent attention's down projections also take our product.
    expected = KERNELS_OF[name] | ({"forward"} if name == "deepseek_v3" else set())
    for probe in (kernel_probes.generate, kernel_probes.generate_without_the_library):
        ((groups, calls, _),) = policy.each(probe, REQUESTS, Sampling())
        assert set(calls) == (set() if errors else expected)
        gaps = [
            each.logprobs - hf_logprobs(tiny.model(name), prompt, each.tokens).detach().numpy()
            for prompt, group in zip(PROMPTS, groups, strict=True)
            for each in group
        ]
        errors.append(np.median(np.abs(np.concatenate(gaps))))
    assert 0 < errors[0] < 1.3 * errors[1] < 0.03


@contextlib.contextmanager
def torch_taking_products(policy):
    policy.each(kernel_probes.start_giving_torch_tiny_products)
    try:
        yield
    finally:
        policy.each(kernel_probes.stop_giving_torch_tiny_products)


def test_generation_is_the_same_where_torch_takes_the_larger_products(rig, tiny):
    policy = rig.policy(tiny.override("qwen3_moe"), LONGER, *ALLTOALL, *ON_ATTENTION)
    with torch_taking_products(policy):
        ran = compare_with_plain_modules(policy)
    assert "swiglu" in ran  # the experts have left their single call


@pytest.mark.parametrize("in_float32", [False, True])
def test_bfloat16_gradients_are_as_accurate_where_torch_takes_them(rig, tiny, in_float32):
    groups = [train_group(PROMPTS[0], [[3, 1, 4, 1, 5], [9, 2, 6]], [1.0, -0.5])]
    _, expected = rig.policy(tiny.override("qwen2")).train(groups)
    reduction = cfg(distributed_data_parallel_config__grad_reduce_in_fp32=in_float32)
    policy = rig.policy(tiny.override("qwen2"), "policy.precision=bfloat16", *reduction)
    with torch_taking_products(policy):
        _, found = policy.train(groups)
    for name, gradient in expected.items():
        assert np.linalg.norm(found[name] - gradient) < 0.05 * np.linalg.norm(gradient), name


@contextlib.contextmanager
def no_bfloat16_product_by_torch(policy):
    """Run as on a CPU without bfloat16 instructions, where such a product is very slow."""
    policy.each(kernel_probes.start_without_bfloat16_instructions)
    try:
        yield
    finally:
        dtypes = policy.each(kernel_probes.stop_without_bfloat16_instructions)
    assert set().union(*dtypes) == {torch.float32}


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"])
def test_bfloat16_is_widened_in_every_kind_of_layer(rig, tiny, name):
    narrow = "policy.precision=bfloat16", *cfg(moe_router_dtype=None)
    policy = rig.policy(tiny.override(name), *narrow, *lora("linear_proj"), layout=Layout(2, tp=2))
    with no_bfloat16_product_by_torch(policy):
        metrics, _ = policy.train(policy.rollout(PROMPTS[2:], 2))
    assert metrics["token_mult_prob_error"] < 1.05


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_widened_tensor_parallel_layers_give_one_ranks_gradients(rig, tiny, sequence_parallel):
    groups = [train_group(PROMPTS[0], [[3, 1, 4, 1, 5], [9, 2, 6]], [1.0, -0.5])]
    _, expected = rig.policy(tiny.override("qwen2")).train(groups)
    narrow = "policy.precision=bfloat16", *cfg(sequence_parallel=sequence_parallel)
    policy = rig.policy(tiny.override("qwen2"), *narrow, layout=Layout(2, tp=2))
    with no_bfloat16_product_by_torch(policy):
        _, found = policy.train(groups)
    for name, gradient in expected.items():
        assert np.linalg.norm(found[name] - gradient) < 0.05 * np.linalg.norm(gradient), name


def test_tensor_parallel_layers_keep_their_communication(rig, tiny):
    policy = rig.policy(tiny.override("qwen3"), LONGER, *ON_ATTENTION, layout=Layout(2, tp=2))
    assert compare_with_plain_modules(policy) == {"rms_norm", "rotate", "attend", "forward"}


def test_training_after_generation_uses_only_the_kernels_that_have_a_backward_pass(rig, tiny):
    policy = rig.policy(tiny.override("qwen3_moe"), *ALLTOALL, *ON_ATTENTION)
    groups = policy.rollout(PROMPTS, 4)
    policy.each(kernel_probes.start_counting)
    try:
        metrics, _ = policy.train(groups)
    finally:
        (calls,) = policy.each(kernel_probes.stop_counting)
    assert set(calls) == {"forward", "input_gradient", "swiglu", "swiglu_gradients"}
    assert metrics["token_mult_prob_error"] == pytest.approx(1, abs=1e-4)


def test_the_fused_experts_follow_the_routers_own_gating(rig, tiny):
    policy = rig.policy(tiny.override("qwen3_moe"), *ALLTOALL)
    policy.each(probes.prefer_experts, [2, 5])
    ((groups, calls, _),) = policy.each(kernel_probes.generate, REQUESTS, Sampling())
    assert calls["experts"]
    assert {expert for group in groups for expert in group[0].routes.flat} == {2, 5}
