"""Ragged experts against a loop over the experts."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.moe.experts import RaggedExperts
from nemo_rl_moe.moe.grouped import grouped_product


@given(st.lists(st.sampled_from([0, 0, 1, 3, 17]), min_size=1, max_size=5), st.sampled_from([(16, 8), (6, 5), (8, 3)]))
def test_outputs_and_gradients_equal_a_loop(counts, widths):
    torch.manual_seed(0)
    hidden, width = widths
    config = SimpleNamespace(
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        expert_tensor_parallel_size=1,
        params_dtype=torch.float32,
        use_cpu_initialization=True,
        recompute_granularity=None,
    )
    experts = RaggedExperts(len(counts), config)
    first, second = (torch.nn.init.normal_(parameter, std=0.3) for parameter in experts.parameters())
    rows, probs = torch.randn(sum(counts), hidden, requires_grad=True), torch.rand(sum(counts), requires_grad=True)
    looped = []
    for index, (own, weights) in enumerate(zip(rows.split(counts), probs.split(counts), strict=True)):
        gate, up = (own @ first[index].T).chunk(2, dim=1)
        looped.append(weights[:, None] * ((F.silu(gate) * up) @ second[index].T))
    found, expected = experts(rows, torch.tensor(counts), probs)[0], torch.cat(looped)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(output.sum(), (rows, probs, first, second)) for output in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_grouped_product_is_exact_on_aligned_widths(dtype):
    torch.manual_seed(0)
    rows, weight = torch.randn(9, 16, dtype=dtype), torch.randn(3, 8, 16, dtype=dtype)
    expected = torch.cat([rows[:4] @ weight[0].T, rows[4:] @ weight[2].T])
    assert torch.equal(grouped_product(rows, weight, torch.tensor([4, 4, 9], dtype=torch.int32)), expected)
