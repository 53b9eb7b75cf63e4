"""Span attention against one dense masked softmax."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.backend.spans import Span, SpanAttention

GROUPS = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=4), min_size=1, max_size=3)


def check_against_dense(groups, device, batch_small):
    """Each group is a prompt's length, then its branches' lengths."""
    torch.manual_seed(0)
    total, at, spans = sum(map(sum, groups)), 0, []
    visible = torch.zeros(total, total, dtype=torch.bool)
    for lengths in groups:
        prompt = range(at, at + lengths[0])
        for index, length in enumerate(lengths):
            rows = range(at, at + length)
            spans.append(Span(rows, (prompt, rows) if index else (rows,)))
            visible[at : at + length, prompt.start : prompt.stop] = True
            visible[at : at + length, at : at + length] = torch.ones(length, length, dtype=torch.bool).tril()
            at += length
    inputs = [torch.randn(total, *shape, device=device, requires_grad=True) for shape in ((4, 16), (2, 16), (2, 8))]
    query, key, value = inputs[0], *(x.repeat_interleave(2, dim=1) for x in inputs[1:])
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible.to(device), -torch.inf) * 0.3
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    found = SpanAttention(spans, device, batch_small=batch_small)(*inputs, 0.3)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_small", [True, False])
@given(GROUPS)
def test_spans_equal_dense_attention(batch_small, groups):
    check_against_dense(groups, torch.device("cpu"), batch_small)


def test_the_plan_for_cuda_holds_no_mask_and_grows_with_the_tokens():
    spans = [
        Span(range(0, 8), (range(0, 8),)),
        Span(range(8, 16), (range(8, 16),)),
        Span(range(16, 40960), (range(8, 40960),)),
    ]
    attention = SpanAttention(spans, torch.device("cpu"), batch_small=False)
    assert [block.mask for block in attention.blocks] == [None] * 3
    assert len(attention.key_rows) == 40960 + 8
