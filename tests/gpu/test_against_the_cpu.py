"""A GPU gives one CPU rank's results."""

import numpy as np
import pytest

from nemo_rl_moe.checkpoint.manifest import Checkpoint
from nemo_rl_moe.models.families import families
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_layouts import LORA, REPLAY
from tests.gpu import probes
from tests.support.probes import weights
from tests.support.rig import ONE, cfg, train_group
from tests.support.runs import Run, assert_close, stored_tensors

EP2 = Layout(2, ep=2)
BF16, PROMPTS = "policy.precision=bfloat16", [[1, 2, 3, 4, 5], [6, 7]]
RUNS = {family: ([f"policy.model_name=random:{family}"], ONE) for family in families()}
RUNS |= {
    "lora": (LORA, ONE),
    "ep": ([], EP2),
    "lora-tp": (LORA, Layout(2, tp=2, etp=2)),
    "pp": ([], Layout(2, pp=2)),
}
CORE = ["qwen3_moe", "granitemoe", "gpt_oss", "qwen3_next", "nemotron_h", "lora-tp"]
TOP_KEYS = dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "deepseek_v4"), "index_topk")
TOP_KEYS |= dict.fromkeys(("qwen4_exp", "qwen4_moe"), "indexer_budget")


def test_nothing_of_the_cpus_path_is_loaded(rig, cuda):
    rig.trace()
    assert rig.cluster.call(probes.loaded_for_the_cpu, [()]) == [({"cuda:0"}, False, False)]


@pytest.mark.rotating(core=CORE)
@pytest.mark.parametrize("name", RUNS)
def test_three_steps_in_float32(rig, cpu, name):
    overrides, layout = RUNS[name]
    found = difference(cpu.reference(*overrides), rig.trace(*overrides, layout=layout))
    assert found.agrees, str(found)


def distance(found, expected):
    return np.sqrt(sum(np.square(found[name] - values).sum() for name, values in expected.items()))


@pytest.mark.rotating(core=CORE)
@pytest.mark.parametrize("name", RUNS)
def test_bfloat16_is_as_near_to_float32_as_on_the_cpu(rig, cpu, name):
    """Two roundings cannot be equal. Routes are replayed, so no near tie moves a token."""
    overrides, layout = RUNS[name]
    if name in TOP_KEYS:  # an indexer's choice is not replayed, so it is given room for every key
        overrides = [*overrides, f"policy.hf_config_overrides.{TOP_KEYS[name]}=48"]
    policy, exact_policy = (
        rig.policy(*overrides, *REPLAY, BF16, layout=layout),
        cpu.policy(*overrides, *REPLAY),
    )
    groups = exact_policy.rollout(PROMPTS, 4)
    exact, rounded = (
        exact_policy.train(groups)[1],
        cpu.policy(*overrides, *REPLAY, BF16).train(groups)[1],
    )
    metrics, found = policy.train(groups)
    size = distance(dict.fromkeys(exact, 0), exact)
    # A tiny delta net rounds worse: Transformers' own gradient moves by 5% or more in bfloat16.
    # DeepSeek-V4's moves by 4.6% on the CPU.
    share = 0.08 if name.startswith(("qwen3_next", "qwen3_5", "qwen4", "deepseek_v4")) else 0.06
    assert 0 < distance(found, exact) < 1.5 * distance(rounded, exact) < share * size
    assert metrics["token_mult_prob_error"] < 1.02
    assert policy.train(policy.rollout(PROMPTS, 4))[0]["token_mult_prob_error"] < 1.02


@pytest.mark.rotating(core=["1 rank-whole"])
@pytest.mark.parametrize(
    "overrides",
    [[], LORA, cfg(optimizer__optimizer_cpu_offload=True)],
    ids=["whole", "lora", "offload"],
)
@pytest.mark.parametrize("layout", [ONE, EP2], ids=str)
def test_a_run_that_moves_between_the_devices_resumes_as_the_cpus_own(
    rig, cpu, tmp_path, overrides, layout
):
    for each, steps, at in ((rig, 1, layout), (rig, 2, layout), (cpu, 3, ONE), (rig, 4, layout)):
        moved = Run(each, tmp_path / "moved", *overrides).train(
            f"grpo.max_num_steps={steps}", layout=at
        )
    unbroken = Run(cpu, tmp_path / "unbroken", *overrides).train()
    for found, expected in zip(moved.metrics(), unbroken.metrics(), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    assert_close(moved.tensors(4), unbroken.tensors(4), atol=1e-4)


@pytest.mark.parametrize("layout", [ONE, Layout(2)], ids=str)
def test_bfloat16_state_comes_back_bit_for_bit(rig, cuda, tmp_path, layout):
    run = Run(rig, tmp_path, BF16, "grpo.max_num_steps=2").train(layout=layout)
    trained, folder = rig.cluster.call(weights, [()] * layout.ranks), run.checkpoints / "step_2"
    saved, checkpoint, policy = (
        run.tensors(2),
        Checkpoint.verified(folder),
        rig.policy(BF16, layout=layout),
    )
    policy.each(Worker.restore, checkpoint)
    np.testing.assert_equal(policy.each(weights), trained)
    policy.ranks.call(Worker.save, [(path, True) for path in checkpoint.tensor_files])
    assert_close(stored_tensors(folder), saved, atol=0)


@pytest.mark.rotating(core=["alltoall-True-1 rank"])
@pytest.mark.parametrize("layout", [ONE, Layout(2, tp=2, ep=2)], ids=str)
@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("dispatcher", ["alltoall", "alltoall_2d", "allgather"])
def test_a_bfloat16_forward_pass_at_top_8_is_repeatable(rig, cuda, dispatcher, grouped, layout):
    """A real GPU shows atomics by differing results, and the simulated one by refusing them."""
    top_8 = [
        "policy.hf_config_overrides.num_experts=16",
        "policy.hf_config_overrides.num_experts_per_tok=8",
    ]
    long = ["policy.max_total_sequence_length=256", "policy.sequence_packing.train_mb_tokens=256"]
    switches = cfg(moe_token_dispatcher_type=dispatcher, moe_grouped_gemm=grouped)
    policy, draw = (
        rig.policy(BF16, *top_8, *long, *switches, layout=layout),
        np.random.default_rng(0).integers,
    )
    group = train_group(draw(13, size=30), draw(13, size=(3, 60)), [1.0, -1.0, 0.5])
    first, *others = (policy.logprobs(group) for _ in range(4))
    np.testing.assert_array_equal(others, [first] * 3)
    assert policy.train([group])[0]["grad_norm"] > 0
