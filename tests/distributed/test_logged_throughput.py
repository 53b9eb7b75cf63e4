"""The work that real ranks count, and the rates and memory peaks that a step logs."""

import pytest

from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.policy import Policy
from tests.distributed.test_layouts import LORA
from tests.support.rig import train_group


@pytest.mark.parametrize(
    ("overrides", "passes"), [([], 4), (LORA, 3), (["loss_fn.reference_policy_kl_penalty=0"], 3)]
)
def test_work_counts_a_shared_prompt_once_for_each_pass(rig, overrides, passes):
    policy = rig.policy(*overrides)
    group = train_group([1, 2], [[3, 4, 5], [6, 7]], [1.0, -1.0])
    work = Policy(policy.workers).train([group]).work
    # No completion's last token is fed in.
    assert work == (passes * (2 + 2 + 1), passes * (1 + 2 + 3 + 4 + 3), passes * 5)


def test_every_step_logs_tokens_a_second_per_rank_and_each_phases_peak(rig):
    for step in rig.trace(layout=Layout(2)).metrics:
        timing = {name.removeprefix("timing/train/"): value for name, value in step.items()}
        sampled = 15 * step["train/mean_gen_tokens_per_sample"]
        assert timing["generation_tokens_per_sec_per_gpu"] == pytest.approx(
            sampled / timing["generation"] / 2
        )
        assert timing["tokens_per_sec_per_gpu"] == pytest.approx(
            (sampled + 15 * 4) / timing["total_step_time"] / 2
        )
        for phase in ("generation", "log-probabilities", "training", "update"):
            assert 0.1 < timing[f"peak_memory_gib/{phase}"] < 4
