"""Log-probabilities and entropy from unscaled logits, against autograd in float64."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.policy import softmax


def run(logits, targets, real, scale, cap):
    model = SimpleNamespace(
        tp_rank=0,
        logit_scale=lambda _: scale,
        real_logits=lambda _: real,
        spec=SimpleNamespace(model=SimpleNamespace(logit_cap=cap)),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(softmax, "over_vocabulary", lambda values, *_: values)
        patch.setattr(softmax, "_LEAST_BLOCK", 1)
        return softmax.logprobs_and_entropy(model, logits.clone(), targets, 1.0)


@given(
    st.integers(1, 40),
    st.integers(1, 50),
    st.integers(0, 3),
    st.sampled_from([1.0, 0.3, 4.0]),
    st.sampled_from([None, 3.0]),
)
def test_values_and_gradients_are_those_of_float64(rows, real, padding, scale, cap):
    torch.manual_seed(0)
    logits = (torch.randn(rows, real + padding) * 3).requires_grad_()
    targets, incoming = torch.randint(real, (rows,)), torch.randn(2, rows)
    exact = logits.detach().double().requires_grad_()
    logprobs = ((cap * (exact / cap).tanh() if cap else exact) * scale)[:, :real].log_softmax(1)
    entropy = -(logprobs.exp() * logprobs).sum(1)
    expected = torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy])
    found = run(logits, targets, real, scale, cap)
    for result in (found, expected):
        (result * incoming).sum().backward()
    for ours, theirs in ((found, expected), (logits.grad, exact.grad)):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-5, rtol=1e-5)


def test_a_nearly_certain_targets_gradient_survives_bfloat16():
    """It is 1 - p, which would be 0 if -p were rounded before the 1 is added."""
    logits = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    run(logits, torch.tensor([0]), 2, 1.0, None)[0].backward()
    other = torch.tensor(-8.0).sigmoid().item()
    assert logits.grad[0].tolist() == pytest.approx([other, -other], rel=2**-7)
