"""Ragged experts against a loop over the experts: on torch's kernel, on ours, and in MXFP8."""

import os
import random
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config import kernel_switches
from nemo_rl_moe.cpu import kernels, ops
from nemo_rl_moe.mcore.rope import rotate
from nemo_rl_moe.moe import mxfp8
from nemo_rl_moe.moe.experts import RaggedExperts, load_scales
from nemo_rl_moe.moe.grouped import grouped_product, plain_product
from nemo_rl_moe.moe.swiglu import swiglu

COUNTS = st.lists(st.sampled_from([0, 0, 1, 2, 3, 17]), min_size=1, max_size=5)
needs_kernels = pytest.mark.skipif(
    isinstance(kernels.library(), str), reason=str(kernels.library())
)


def experts_of(count, hidden, width, product=None, dtype=torch.float32, precision=None):
    torch.manual_seed(0)
    config = SimpleNamespace(
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        expert_tensor_parallel_size=1,
        params_dtype=dtype,
        use_cpu_initialization=True,
        recompute_granularity=None,
        moe_shard_expert_weights=False,
        moe_expert_precision=precision,
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
    )
    experts = RaggedExperts(count, config)
    for layer in experts.children():
        torch.nn.init.normal_(layer.weight, std=layer.weight.shape[2] ** -0.5)
        layer.product = product or layer.product
    return experts


def ours_and_looped(experts, counts):
    """The output and every gradient, of each."""
    first, second = experts.parameters()
    rows = torch.randn(sum(counts), first.shape[2], dtype=first.dtype, requires_grad=True)
    probs, looped = torch.rand(sum(counts), dtype=first.dtype, requires_grad=True), []
    for index, (own, weights) in enumerate(
        zip(rows.split(counts), probs.split(counts), strict=True)
    ):
        gate, up = (own @ first[index].T).chunk(2, dim=1)
        looped.append((F.silu(gate) * up * weights[:, None]) @ second[index].T)
    gradient, outputs = (
        torch.randn_like(rows),
        (experts(rows, torch.tensor(counts), probs)[0], torch.cat(looped)),
    )
    return [(y, *torch.autograd.grad(y, (rows, probs, first, second), gradient)) for y in outputs]


@given(COUNTS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_plain_path_equals_a_loop_bit_for_bit(counts, dtype):
    with mock.patch.object(kernels, "serves", return_value=False):
        found, expected = ours_and_looped(experts_of(len(counts), 16, 8, dtype=dtype), counts)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@given(
    COUNTS,
    st.sampled_from([(16, 8), (6, 5), (8, 3), (45, 35)]),
    st.sampled_from([plain_product, grouped_product]),
)
def test_any_width_and_an_empty_rank_work_on_both_paths(counts, widths, product):
    torch.testing.assert_close(
        *ours_and_looped(experts_of(len(counts), *widths, product), counts), atol=1e-5, rtol=1e-5
    )


@needs_kernels
@pytest.mark.parametrize("counts", [[700, 0, 49], [1, 257]])
def test_the_kernels_are_right_across_their_blocks_and_threads(counts):
    experts, threads = experts_of(len(counts), 531, 301), torch.get_num_threads()
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        found, expected = ours_and_looped(experts, counts)
        assert all((a - b).norm() < 1e-6 * b.norm() for a, b in zip(found, expected, strict=True))


@pytest.fixture
def instructions(request, monkeypatch):
    if request.param not in kernels.usable_instructions():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv(kernels.SWITCH, request.param)
    monkeypatch.setenv(kernel_switches.PRODUCTS, "ours")
    kernels.library.cache_clear()
    yield
    kernels.library.cache_clear()


@needs_kernels
@pytest.mark.parametrize("instructions", kernels.INSTRUCTIONS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_build_sums_in_float32_and_rounds_once(instructions, dtype):
    """Small whole numbers sum exactly in any order, so each result must be equal bit for bit."""
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        counts = draw.choices([0, 1, 5, 7, 49, 200, 531], k=2)
        width_in, width_out = draw.choices([1, 7, 32, 65, 256, 563], k=2)
        shapes = (sum(counts), width_in), (2, width_out, width_in), (sum(counts), width_out)
        rows, weight, gradient = (torch.randint(-9, 10, shape).to(dtype) for shape in shapes)
        earlier = torch.randint(-9, 10, weight.shape).to(draw.choice([dtype, torch.float32]))
        weight.main_grad = earlier.clone()
        output = grouped_product(rows.requires_grad_(), weight.requires_grad_(), ends_of(counts))
        (of_rows,) = torch.autograd.grad(output, rows, gradient)

        exact = [x.detach().double().requires_grad_() for x in (rows, weight)]
        looped = torch.cat([x @ w.T for x, w in zip(exact[0].split(counts), exact[1], strict=True)])
        looped.backward(gradient.double())
        assert torch.equal(output, looped.to(dtype))
        assert torch.equal(of_rows, exact[0].grad.to(dtype))
        assert torch.equal(weight.main_grad, (earlier + exact[1].grad).to(earlier.dtype))


@needs_kernels
@pytest.mark.parametrize("instructions", kernels.INSTRUCTIONS, indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("width", [6, 64, 90])
def test_every_builds_small_steps_equal_torchs(instructions, dtype, tolerance, width):
    torch.manual_seed(0)

    def assert_near(step, plain, *shapes):
        inputs = [(torch.randn(shape) * shape[-1] ** -0.25).to(dtype) for shape in shapes]
        expected = plain(*(each.double() for each in inputs))
        assert (step(*inputs) - expected).norm() < tolerance * expected.norm()

    def plain_experts(x, fc1, fc2):
        gate, up = torch.einsum("td,tkwd->tkw", x, fc1[chosen]).chunk(2, dim=2)
        return torch.einsum("tkw,tkdw,tk->td", F.silu(gate) * up, fc2[chosen], probs.double())

    chosen, probs = torch.rand(7, 4).topk(2).indices, torch.rand(7, 2)
    assert_near(
        lambda x, fc1, fc2: ops.experts(x, chosen, probs, fc1, fc2),
        plain_experts,
        *((7, 40), (4, 2 * width, 40), (4, 40, width)),
    )
    assert_near(
        lambda x, gain: ops.rms_norm(x, gain, 0.1),
        lambda x, gain: F.rms_norm(x, gain.shape, gain, 0.1),
        *((7, width), (width,)),
    )
    assert_near(
        lambda *inputs: ops.adapted_linear(*inputs, 0.5),
        lambda x, w, a, b: x @ (w + 0.5 * b @ a).T,
        *((7, 40), (width, 40), (3, 40), (width, 3)),
    )
    assert_near(
        ops.rotate,
        lambda x, *rotation: rotate(x[:, 0].unflatten(2, (2, -1)), rotation),
        *((7, 1, 3, width), (7, 1, 1, width // 2), (7, 1, 2, width // 2)),
    )
    gradient = torch.randn(7, width).to(dtype)

    def with_gradients(step, *inputs):
        output = step(*(each.requires_grad_() for each in inputs))
        return torch.cat([output, *torch.autograd.grad(output, inputs, gradient.to(output))], dim=1)

    assert_near(
        partial(with_gradients, swiglu),
        partial(with_gradients, lambda x, weights: F.silu(x[:, :width]) * x[:, width:] * weights),
        *((7, 2 * width), (7, 1)),
    )
    broken = torch.full((1, width), torch.nan, dtype=dtype)
    assert ops.linear(broken, broken.expand(width, -1).contiguous()).isnan().all()


def ends_of(counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


@needs_kernels
def test_a_rows_result_does_not_depend_on_its_batch():
    rows, weight = torch.randn(11, 72), torch.randn(1, 9, 72)
    alone = torch.cat([grouped_product(row[None], weight, ends_of([1])) for row in rows])
    assert torch.equal(grouped_product(rows, weight, ends_of([11])), alone)


@needs_kernels
def test_the_kernels_are_never_handed_shapes_that_do_not_match():
    with pytest.raises(ValueError, match="do not match"):
        grouped_product(torch.randn(3, 8), torch.randn(2, 8, 8), ends_of([2, 2]))


@pytest.mark.parametrize("product", [plain_product, grouped_product])
def test_a_broadcast_gradient_is_taken(product):
    rows, weight = torch.randn(5, 8, requires_grad=True), torch.randn(2, 4, 8)
    product(rows, weight, ends_of([2, 3])).sum().backward()
    torch.testing.assert_close(
        rows.grad, weight.sum(dim=1).repeat_interleave(torch.tensor([2, 3]), dim=0)
    )


def test_without_a_compiler_torchs_kernel_takes_over(tmp_path):
    script = (
        "import torch; from nemo_rl_moe.cpu import kernels; from nemo_rl_moe.moe import grouped; "
        "print(kernels.library()); "
        "rows, weight, ends = torch.ones(1, 4), torch.ones(1, 4, 4), torch.tensor([1]).int(); "
        "print(grouped.grouped_product(rows, weight, ends).sum().item())"
    )
    env = os.environ | {"CC": str(tmp_path / "no-compiler"), "XDG_CACHE_HOME": str(tmp_path)}
    why, total = subprocess.check_output(
        [sys.executable, "-c", script], env=env, text=True
    ).splitlines()
    assert "they need" in why
    assert total == "16.0"


def test_the_experts_never_read_a_count_on_the_host():
    """A meta tensor has no values, so reading one raises."""
    experts = experts_of(4, 16, 8, dtype=torch.bfloat16).to("meta")
    rows, probs = (
        torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for shape in ((16, 16), 16)
    )
    for experts.align in (1, 32):
        output = experts(rows, torch.empty(4, dtype=torch.long, device="meta"), probs)[0]
        assert torch.autograd.grad(output, rows, torch.ones_like(output))[0].shape == rows.shape


def test_load_scales():
    assert load_scales(torch.tensor([6, 2, 0, 4])).tolist() == [0.5, 1.5, 3, 0.75]


def decibels(found, expected):
    return 20 * torch.log10(expected.float().norm() / (found.float() - expected.float()).norm())


def test_mxfp8_meets_the_signal_to_noise_floors_with_uneven_and_empty_groups():
    """Experts' rows differ in size by 2^20, so a block that mixed two would lose the smaller."""
    torch.manual_seed(0)
    counts = [70, 0, 3, 33, 0]
    sizes = torch.tensor([1, 1, 2**-20, 1, 1]).repeat_interleave(torch.tensor(counts))[:, None]
    rows = (torch.randn(sum(counts), 96) * sizes).bfloat16().requires_grad_()
    experts = experts_of(len(counts), 96, 64, dtype=torch.bfloat16, precision="mxfp8")
    experts._down = lambda gate_up, *_: gate_up  # the floors are for one product
    weight, gradient = experts.linear_fc1.weight, torch.randn(sum(counts), 128).bfloat16()
    outputs = (
        experts(rows, torch.tensor(counts), rows[:, 0])[0],
        plain_product(rows, weight, ends_of(counts)),
    )
    found, expected = ((y, *torch.autograd.grad(y, (rows, weight), gradient)) for y in outputs)
    for ours, exact, floor in zip(found, expected, (27, 25, 24), strict=True):
        assert floor <= decibels(ours, exact) < 40
    assert decibels(found[2][2], expected[2][2]) >= 24
    assert not found[2][[1, 4]].any()
    assert not mxfp8.is_native(rows.device)


@pytest.mark.parametrize("counts", [[0, 0], [5, 40]])
def test_mxfp8_takes_an_empty_rank_and_unaligned_widths(counts):
    found, expected = ours_and_looped(experts_of(2, 40, 20, precision="mxfp8"), counts)
    assert all((a - b).norm() <= 0.15 * b.norm() for a, b in zip(found, expected, strict=True))
