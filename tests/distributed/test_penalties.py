"""A faulty turn's advantage reaches the loss."""

import pytest

from nemo_rl_moe.rewards.penalties import Penalties


@pytest.mark.rotating
def test_the_loss_has_each_faulty_turns_advantage(rig, monkeypatch):
    """Here every completion with a 7 is an attempt at a call, and rewards give no advantage."""
    monkeypatch.setattr(f"{Penalties.__module__}._CALL_MARKUP", ["7"])
    flat = ["grpo.reward_scaling.enabled=true", "grpo.reward_scaling.target_max=1e-12"]
    stated = ["grpo.invalid_tool_call_advantage=-5", "grpo.normalize_rewards=false", *flat]
    by_sequence = ["loss_fn.token_level_loss=false", "loss_fn.reference_policy_kl_penalty=0"]
    for step in rig.trace(*stated, *by_sequence).metrics:
        assert 0 < step["train/invalid_tool_call_rate"] < 1 and step["train/grad_norm"] > 0
        assert step["train/loss"] == pytest.approx(5 * step["train/invalid_tool_call_rate"])
