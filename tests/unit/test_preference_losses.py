"""The losses of DPO and of a reward model equal NeMo RL's own code, in float64."""

from types import SimpleNamespace

import pytest
import torch

from nemo_rl_moe.algorithms.loss import LossTokens
from nemo_rl_moe.algorithms.losses.bradley_terry import BradleyTerry
from nemo_rl_moe.algorithms.losses.dpo import DirectPreference
from nemo_rl_moe.types import Totals
from tests.support.nemo_rl_source import definitions

SEQUENCES, WIDTH = 10, 9
TOTALS = Totals(SEQUENCES, loss_tokens=1, tokens=1, paths=SEQUENCES)
MICROBATCHES = [slice(0, 4), slice(4, 4), slice(4, 10)]  # one is all padding


@pytest.fixture
def theirs(outside_data):
    names = "masked_mean", "NLLLossFn", "PreferenceLossFn", "DPOLossFn"
    return definitions(outside_data, ["utils.py", "loss/loss_functions.py"], names)


def assert_same(ours, expected, leaf):
    """Compare the sum of our microbatches' losses, their metrics and the gradient with theirs."""
    loss, metrics = expected
    total = sum(own for own, _ in ours)
    # NeMo RL adds 1e-8 to each mean's divisor.
    torch.testing.assert_close(total, loss, rtol=1e-8, atol=0)
    gradients = (torch.autograd.grad(each, leaf)[0] for each in (total, loss))
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=0)
    for name in metrics.keys() - {"num_valid_samples"}:
        assert sum(own[name] for _, own in ours).item() == pytest.approx(metrics[name], rel=1e-7)


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("sft_averaged", [False, True])
def test_dpo(theirs, averaged, sft_averaged):
    torch.manual_seed(averaged + 2 * sft_averaged)
    logp, reference = -3 * torch.rand(2, SEQUENCES, WIDTH, dtype=torch.float64)
    logp.requires_grad_()
    mask = (torch.rand(SEQUENCES, WIDTH) < 0.6).index_fill(1, torch.tensor(4), True)
    cfg = {
        "reference_policy_kl_penalty": 0.3,
        "preference_loss_weight": 0.7,
        "sft_loss_weight": 0.2,
        "preference_average_log_probs": averaged,
        "sft_average_log_probs": sft_averaged,
    }
    data = {
        "token_mask": torch.nn.functional.pad(mask.double(), (1, 0)),
        "sample_mask": torch.ones(SEQUENCES, dtype=torch.float64),
        "reference_policy_logprobs": torch.nn.functional.pad(reference, (0, 1)),
    }
    count = torch.tensor(SEQUENCES, dtype=torch.float64)
    expected = theirs.DPOLossFn(SimpleNamespace(**cfg))(logp, data, count, mask.sum())

    def of_microbatch(rows):
        own = mask[rows]
        tokens = LossTokens(own.nonzero()[:, 0], own.sum(1), None, None, None, reference[rows][own])
        outputs = SimpleNamespace(logprobs=lambda: logp[rows][own].expand(2, -1))
        return DirectPreference(SimpleNamespace(settings={"dpo": cfg}))(outputs, tokens, TOTALS)

    assert_same(list(map(of_microbatch, MICROBATCHES)), expected, logp)


def test_bradley_terry(theirs):
    torch.manual_seed(0)
    rewards = (3 * torch.randn(SEQUENCES, dtype=torch.float64)).requires_grad_()
    data = {"sample_mask": torch.ones(SEQUENCES, dtype=torch.float64)}
    count = torch.tensor(SEQUENCES, dtype=torch.float64)
    expected = theirs.PreferenceLossFn()(rewards[:, None], data, count, None)

    def of_microbatch(rows):
        return BradleyTerry(None)(SimpleNamespace(values=lambda: rewards[rows]), None, TOTALS)

    assert_same(list(map(of_microbatch, MICROBATCHES)), expected, rewards)
