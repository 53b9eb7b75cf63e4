"""A DTensor recipe's rates and updates, held to `torch.optim` on a Transformers model."""

import copy
import json

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from nemo_rl_moe.checkpoint.manifest import RECIPE
from nemo_rl_moe.checks.explain import differences
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.rehearse.compare import assemble
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.dtensor import DTENSOR, scheduler, weight_shards
from tests.support.rig import train_group
from tests.support.runs import Run, assert_close
from tests.support.tiny_models import hf_logprobs

PROMPT, COMPLETIONS, ADVANTAGES = [3, 1, 4], [[1, 5, 9, 2], [6, 5], [3, 5, 8]], [1.0, -2.0, 0.5]
SCHEDULE = [
    scheduler("LinearLR", start_factor=0.1, total_iters=2),
    scheduler("CosineAnnealingLR", T_max=4, eta_min=1e-3),
    {"milestones": [2]},
]
STATED = {"lr": 1e-2, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.3}


@pytest.mark.rotating(core=["adamw"])
@pytest.mark.parametrize(
    ("name", "kwargs", "ranks"),
    [("AdamW", STATED, 2), ("Adam", STATED, 2), ("AdamW", {"eps": 1e-4}, 1)],
    ids=["adamw", "adam", "defaults"],
)
def test_every_rate_and_every_weight_is_torchs(rig, tiny, name, kwargs, ranks):
    stated = {"name": f"torch.optim.{name}", "kwargs": kwargs}
    policy = rig.policy(
        tiny.override("qwen2"),  # which has biases, and torch decays them and the norms too
        *DTENSOR,
        "policy.optimizer=null",
        f"policy.optimizer={json.dumps(stated)}",
        f"policy.scheduler={json.dumps(SCHEDULE)}",
        "policy.max_grad_norm=0.5",
        "loss_fn.reference_policy_kl_penalty=0",
        layout=Layout(ranks),
    )
    model = copy.deepcopy(tiny.model("qwen2"))
    optimizer = getattr(torch.optim, name)(model.parameters(), **kwargs)
    phases = [
        lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, T_max=4, eta_min=1e-3),
    ]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [2])
    weights = torch.tensor(np.repeat(ADVANTAGES, list(map(len, COMPLETIONS))))
    for _ in range(6):
        metrics, _ = policy.train([train_group(PROMPT, COMPLETIONS, ADVANTAGES)])
        assert metrics["lr"] == optimizer.param_groups[0]["lr"]
        optimizer.zero_grad()
        logprobs = torch.cat([hf_logprobs(model, PROMPT, each) for each in COMPLETIONS])
        (-(logprobs * weights).mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        schedule.step()
    found, expected = assemble(policy.each(weight_shards)[0]), dict(model.named_parameters())
    assert found.keys() == expected.keys()
    for key, weight in expected.items():
        np.testing.assert_allclose(found[key], weight.detach(), atol=5e-6, rtol=0, err_msg=key)


@pytest.mark.rotating
def test_a_moment_in_bfloat16_is_rounded_after_the_update_that_used_it(rig, tmp_path):
    whole, rounded = (
        Run(rig, tmp_path / dtype, *DTENSOR, f"policy.optimizer.kwargs.exp_avg_dtype=torch.{dtype}")
        .train("grpo.max_num_steps=1")
        .tensors(1)
        for dtype in ("float32", "bfloat16")
    )
    first_moments = [key for key in whole if key.startswith("exp_avg/")]
    assert any((whole[key] != rounded[key]).any() for key in first_moments)
    for key in first_moments:
        whole[key] = torch.from_numpy(whole[key]).bfloat16().float().numpy()
    assert_close(rounded, whole, atol=0)


@pytest.mark.rotating
def test_a_resumed_run_goes_on_in_its_schedule_and_its_saved_recipe_is_the_same(rig, tmp_path):
    stated = [*DTENSOR, f"policy.scheduler={json.dumps(SCHEDULE)}"]
    whole = Run(rig, tmp_path / "whole", *stated).train()
    parts = Run(rig, tmp_path / "parts", *stated).train("grpo.max_num_steps=3").train()
    assert len({step["train/lr"] for step in whole.metrics()}) == 4
    for key in ("train/lr", "train/loss", "train/grad_norm"):
        assert [step[key] for step in parts.metrics()] == [step[key] for step in whole.metrics()]
    saved = ResolvedConfig.of(read_recipe(whole.checkpoints / "step_4" / RECIPE))
    assert differences(saved, ResolvedConfig.of(whole.recipe())) == {}
