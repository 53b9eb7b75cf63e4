"""The chunked recurrences over packed segments, held to a loop over each segment's tokens."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.mcore import recurrence
from nemo_rl_moe.mcore.segments import Segments

GROUPS, HEADS, KEY, VALUE = 2, 3, 5, 4
LENGTHS = st.lists(st.sampled_from([1, 2, 7, 63, 64, 65, 130]), min_size=1, max_size=3)


def token_by_token(query, key, value, log_decay, strength, state, erases):
    """One segment. query, key [token, group, 1 or head, width]."""
    outputs = []
    for q, k, v, decay, beta in zip(query, key, value, log_decay.exp(), strength, strict=True):
        state = state * decay[..., None, None]
        written = v - (state @ k[..., None])[..., 0] if erases else v
        state = state + (written * beta[..., None])[..., None] * k[..., None, :]
        outputs.append((state @ q[..., None])[..., 0])
    return torch.stack(outputs), state


def segment_by_segment(*by_token, states, lengths, erases):
    runs = zip(*(each.split(lengths) for each in by_token), states, strict=True)
    outputs, finals = zip(*(token_by_token(*run, erases) for run in runs), strict=True)
    return torch.cat(outputs), torch.stack(finals)


def both_ways(lengths, erases):
    """The outputs, final states and gradients of ours, and of the loop in float64."""
    torch.manual_seed(0)
    tokens, results = sum(lengths), []
    drawn = [
        torch.randn(tokens, GROUPS, KEY),
        torch.nn.functional.normalize(torch.randn(tokens, GROUPS, KEY), dim=-1),
        torch.randn(tokens, GROUPS, HEADS, VALUE),
        -torch.logspace(-2, 1.5, GROUPS * HEADS).view(GROUPS, HEADS),
        torch.rand(tokens, GROUPS, HEADS),
        torch.randn(len(lengths), GROUPS, HEADS, VALUE, KEY),
    ]
    weights = torch.randn_like(drawn[2]), torch.randn_like(drawn[5])
    for dtype in (torch.float32, torch.float64):
        leaves = [each.to(dtype).requires_grad_() for each in map(torch.clone, drawn)]
        query, key, value, rate, step, states = leaves
        rest = step, states, Segments(lengths, value.device), dtype
        if dtype == torch.float64:
            by_token = query[:, :, None], key[:, :, None], value, rate * step, step
            found = segment_by_segment(*by_token, states=states, lengths=lengths, erases=erases)
        elif erases:
            found = recurrence.delta_rule(query, key, value, rate * step, *rest)
        else:
            found = recurrence.state_space(query, key, value, rate, *rest)
        total = sum((each * weight).sum() for each, weight in zip(found, weights, strict=True))
        results.append([each.double() for each in (*found, *torch.autograd.grad(total, leaves))])
    return results


def assert_agree(lengths, erases):
    for found, expected in zip(*both_ways(lengths, erases), strict=True):
        assert (found - expected).norm() <= 2e-5 * expected.norm()


@given(LENGTHS, st.booleans())
def test_no_state_leaks_between_segments_and_gradients_reach_the_first_state(lengths, erases):
    assert_agree(lengths, erases)


def as_fla_documents_it(*, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens):
    """One packed row, [1, token, head, width], and states [segment, head, key, value]."""
    assert output_final_state and len(q) == 1 and initial_state.is_contiguous()
    by_token, lengths = (q[0] * scale, k[0], v[0], g[0], beta[0]), np.diff(cu_seqlens).tolist()
    output, final = segment_by_segment(
        *by_token, states=initial_state.mT, lengths=lengths, erases=True
    )
    return output[None], final.mT


def as_mamba_ssm_documents_it(*, x, dt, A, B, C, chunk_size, initial_states, return_final_states):
    """Padded rows: x [row, token, head, width], B and C [row, token, group, width]."""
    assert return_final_states and chunk_size.bit_count() == 1
    query, key = (each.repeat_interleave(x.shape[2] // B.shape[2], dim=2) for each in (C, B))
    by_token = (each.flatten(0, 1) for each in (query, key, x, dt * A, dt))
    output, final = segment_by_segment(
        *by_token, states=initial_states, lengths=[x.shape[1]] * len(x), erases=False
    )
    return output.view(x.shape), final


@pytest.mark.parametrize("kernel", [as_fla_documents_it, as_mamba_ssm_documents_it])
def test_the_fused_kernels_get_the_layouts_that_they_document(monkeypatch, kernel):
    """These mocks stand for CUDA kernels, so the calls' layouts are checked and no more."""
    monkeypatch.setattr(recurrence, "_fused", lambda *_: kernel)
    monkeypatch.delattr(recurrence, "_chunked")
    assert_agree([3, 9, 1, 5], erases=kernel is as_fla_documents_it)
