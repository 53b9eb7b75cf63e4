"""Gradients that go straight into DDP's buffer, and those that wait for a collective to start."""

import pytest
import torch

from nemo_rl_moe.mcore.linear import gpu_linear
from nemo_rl_moe.moe.main_grad import deferred


def with_ddps_hook(weight):
    """Do what Megatron's DDP does with `overlap_grad_reduce`, and return what it sends."""
    weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
    weight.zero_out_wgrad, sent = True, []  # as on a tied embedding

    def hook(*_):
        assert weight.grad is not None
        if weight.zero_out_wgrad or not weight.grad_added_to_main_grad:
            weight.main_grad.add_(weight.grad)
        weight.grad = None
        sent.append(weight.main_grad.clone())

    weight.accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    weight.accumulator.register_hook(hook)
    return sent


USES = {
    "ours": gpu_linear,
    "deferred": lambda rows, weight: gpu_linear(rows, deferred(weight)),
    "torch's": torch.nn.functional.linear,
    "torch's, deferred": lambda rows, weight: rows @ deferred(weight).T,
}


@pytest.mark.parametrize("first", USES)
@pytest.mark.parametrize("second", USES)
@pytest.mark.parametrize("in_one_pass", [True, False])
def test_no_use_of_a_weight_loses_its_gradient(first, second, in_one_pass):
    torch.manual_seed(0)
    weight, rows = torch.nn.Parameter(torch.randn(3, 4)), torch.randn(2, 5, 4)
    sent = with_ddps_hook(weight)
    losses = [USES[use](own, weight).sum() for use, own in zip((first, second), rows, strict=True)]
    for loss in [sum(losses)] if in_one_pass else losses:
        loss.backward()
    assert len(sent) == 2 - in_one_pass
    torch.testing.assert_close(sent[-1], rows.sum((0, 1)).expand(3, 4))
