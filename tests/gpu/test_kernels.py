"""The CUDA kernels that the recipes use, in bfloat16 too, against plain arithmetic."""

import pytest
import torch

from nemo_rl_moe.engines.builtin import paged_attention
from nemo_rl_moe.mcore.spans import AttentionOptions, Span, SpanAttention
from nemo_rl_moe.moe.grouped import grouped_product
from tests.support import simulated_cuda
from tests.unit.test_paging import check_decoding_against_dense
from tests.unit.test_spans import check_against_dense

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
WIDTHS = pytest.mark.parametrize("widths", [(128, 128), (192, 128), (20, 10)], ids=str)


@DTYPES
@WIDTHS
def test_spans_equal_dense_attention(cuda, dtype, widths):
    check_against_dense([[33, 1, 17], [5, 140]], cuda, None, dtype, widths)


@DTYPES
@pytest.mark.parametrize(("window", "sinks"), [(20, False), (0, True), (20, True)])
def test_windows_and_sinks_equal_dense_attention(cuda, dtype, window, sinks):
    check_against_dense([[33, 1, 17], [5, 140]], cuda, None, dtype, (64, 64), window, sinks)


@DTYPES
@pytest.mark.parametrize("sinks", [False, True])
def test_paged_decoding_equals_dense_attention(cuda, dtype, sinks):
    check_decoding_against_dense([[33, 1, 17], [5, 140]], 16, cuda, dtype, sinks)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("split", [24, 2048])
def test_flash_decoding_equals_dense_attention(cuda, monkeypatch, split, sinks):
    monkeypatch.setattr(paged_attention, "_SPLIT", split)
    monkeypatch.delattr(paged_attention.PagedAttention, "__call__")
    groups = [[33, 1, 17, 48], [5, 140], [64, 24, 25]]
    check_decoding_against_dense(groups, 16, cuda, torch.bfloat16, sinks, value_width=16)


def long_spans(cuda, dtype, heads, key_width, value_width):
    tokens = 3072 if simulated_cuda.is_active() else 40960
    prompt, rest = range(1024), range(1024, tokens)
    shapes = ((heads, key_width), (1, key_width), (1, value_width))
    inputs = [
        torch.randn(tokens, *shape, dtype=dtype, device=cuda, requires_grad=True)
        for shape in shapes
    ]
    return SpanAttention([Span(prompt, (prompt,)), Span(rest, (prompt, rest))], cuda), inputs


@DTYPES
@pytest.mark.parametrize(
    ("widths", "window", "sinks"),
    [((128, 128), 0, False), ((192, 128), 0, False), ((128, 128), 0, True), ((128, 128), 64, True)],
    ids=str,
)
def test_memory_follows_the_tokens_and_not_their_square(cuda, dtype, widths, window, sinks):
    attention, inputs = long_spans(cuda, dtype, 2, *widths)
    scoring = AttentionOptions(
        0.1, window, torch.zeros(2, dtype=dtype, device=cuda) if sinks else None
    )
    attention(*inputs, scoring)  # the first call also checks the kernel
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    attention(*inputs, scoring).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 10 * sum(x.nbytes for x in inputs)


def test_flash_attention_saves_each_key_once(cuda):
    attention, inputs = long_spans(cuda, torch.bfloat16, 4, 64, 64)
    attention(*inputs, AttentionOptions(0.1))  # the first call also checks the kernel
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.shape) or x, lambda x: x
    ):
        attention(*inputs, AttentionOptions(0.1))
    tokens = len(inputs[0])  # the copies of the prompt's keys would be more
    assert saved == [(tokens, heads, 64) for heads in (4, 1, 1, 4)] + [(4, tokens)]


def check_grouped_product(device, dtype, counts, width_in, width_out):
    torch.manual_seed(0)
    shapes = (sum(counts), width_in), (len(counts), width_out, width_in), (sum(counts), width_out)
    *inputs, gradient = (torch.randn(shape).to(dtype) for shape in shapes)
    rows, weight = (x.to(device).requires_grad_() for x in inputs)
    exact_rows, exact_weight = (x.double().requires_grad_() for x in inputs)
    found = grouped_product(
        rows, weight, torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    )
    expected = torch.cat(
        [own @ each.T for own, each in zip(exact_rows.split(counts), exact_weight, strict=True)]
    )
    found.backward(gradient.to(device))
    expected.backward(gradient.double())
    # One rounding of the result, after a sum in float32.
    tolerances = {
        "rtol": 2**-8 if dtype == torch.bfloat16 else 1e-5,
        "atol": 2e-4,
        "check_dtype": False,
    }
    for ours, exact in (
        (found, expected),
        (rows.grad, exact_rows.grad),
        (weight.grad, exact_weight.grad),
    ):
        torch.testing.assert_close(ours.cpu(), exact, **tolerances)
    assert not weight.grad[torch.tensor(counts) == 0].any()


@DTYPES
@pytest.mark.parametrize("counts", [[162, 0, 257, 1, 0, 83], [0, 0, 7], [0, 0]], ids=str)
@pytest.mark.parametrize("widths", [(256, 96), (45, 35)], ids=str)
def test_the_grouped_product_and_its_gradients_with_empty_groups(cuda, dtype, counts, widths):
    check_grouped_product(cuda, dtype, counts, *widths)
