"""Each family gives one rank's numbers in every kind of parallelism, and resumes."""

import pytest

from nemo_rl_moe.rehearse.compare import difference
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_layouts import (
    ALLGATHER,
    FULL,
    LORA,
    NO_SP,
    REPLAY,
    SEQUENTIAL,
    SIDE,
    TWO_D,
    UNSHARED,
    selective,
)
from tests.distributed.test_turns import TURNS
from tests.support import probes
from tests.support.families import DENSE, WITH_EXPERTS, WITH_SLOTS, family
from tests.support.rig import cfg, findings, laid_out
from tests.support.runs import Run, assert_close

TWO_STEPS = "grpo.max_num_steps=2"
# The families take turns with these.
SWITCHES = [[], [*TWO_D, *FULL], [*ALLGATHER, *selective("core_attn", "moe_act")]]


def assert_one_ranks_numbers(rig, run, layout, switches=()):
    if run[0].endswith(":gemma4"):  # its first 15 samples earn nothing, and so have no gradient
        run = [*run, "grpo.num_prompts_per_step=8"]
    reference, other = rig.reference(*run), rig.trace(*run, *switches, layout=layout)
    assert all(step["train/grad_norm"] > 0.01 for step in reference.metrics)
    assert all(step["train/token_mult_prob_error"] < 1.0001 for step in other.metrics)
    assert (found := difference(reference, other)).agrees, str(found)


@pytest.mark.rotating(core=["gpt_oss", "qwen3_next", "nemotron_h"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_tp_cp_ep_and_etp_with_replay(rig, name):
    switches = SWITCHES[WITH_EXPERTS.index(name) % len(SWITCHES)]
    run = [*family(name), *REPLAY, TWO_STEPS]
    assert_one_ranks_numbers(rig, run, Layout(4, tp=2, cp=2, ep=2, etp=2), switches)


@pytest.mark.rotating(core=["qwen3_5"])
@pytest.mark.parametrize("name", DENSE)
def test_a_dense_model_under_tp_without_sequence_parallelism(rig, name):
    assert_one_ranks_numbers(rig, [*family(name), TWO_STEPS], Layout(2, tp=2), NO_SP)


# What only some kinds of layer have a path of their own for.
PARTICULAR = {
    "all-heads-norm-past-kv-heads": ("olmoe", Layout(4, tp=4, ep=4), []),
    "gates-past-kv-heads": ("qwen3_next", Layout(4, tp=4, ep=4), UNSHARED),
    "scaled-routing-in-sequence": (
        "gemma4",
        Layout(2, pp=2),
        [*SEQUENTIAL, *selective("moe", "layernorm")],
    ),
    "carried-through-stages": ("small_gemma4", Layout(4, pp=4), FULL),
    "carried-under-tp-and-cp": (
        "small_gemma4",
        Layout(4, tp=2, cp=2),
        selective("core_attn", "layernorm", "mlp"),
    ),
    "carried-under-tp-and-pp": ("small_gemma4", Layout(4, tp=2, pp=2), []),
    "deepseek_v4-hash-router-on-a-later-stage": (
        "deepseek_v4",
        Layout(4, pp=2, ep=2),
        [*ALLGATHER, *selective("core_attn", "layernorm", "moe")],
    ),
    "sequential-biases": ("gpt_oss", Layout(2, etp=2), SEQUENTIAL),
    "sharded-biases": ("gpt_oss", Layout(3), SIDE),
    "sequential-latent-experts": ("nemotron_h", Layout(2, tp=2, etp=2), SEQUENTIAL),
    "latent-experts-on-the-side": ("nemotron_h", Layout(4, ep=2), [*SIDE, *ALLGATHER]),
}


@pytest.mark.rotating(core=["sequential-biases"])
@pytest.mark.parametrize("case", PARTICULAR)
def test_a_layout_that_is_particular_to_a_kind_of_layer(rig, case):
    name, layout, switches = PARTICULAR[case]
    assert_one_ranks_numbers(rig, [*family(name), *REPLAY, TWO_STEPS], layout, switches)


@pytest.mark.rotating(core=["olmoe"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_it_resumes_under_pp_from_tp(rig, tmp_path, name):
    """Every other family with LoRA; `test_export.py` has each with and without."""
    stated = [*family(name), *LORA * (WITH_EXPERTS.index(name) % 2), TWO_STEPS]
    unbroken = Run(rig, tmp_path / "a", *stated).train()
    resumed = Run(rig, tmp_path / "b", *stated)
    resumed.train("grpo.max_num_steps=1", layout=Layout(2, tp=2, etp=2))
    resumed.train(layout=Layout(2, pp=2))
    for found, expected in zip(resumed.metrics(), unbroken.metrics(), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    assert_close(resumed.tensors(2), unbroken.tensors(2), atol=1e-4)


@pytest.mark.rotating(core=["mixtral"])
@pytest.mark.parametrize("name", WITH_SLOTS)
def test_slots_last_through_turns_and_pre_emption(rig, name):
    run = [*family(name), *TURNS, TWO_STEPS]
    size = rig.policy(*run).spec.cache_size
    budget = 30 * size.per_token + 5 * size.per_slot
    engine = "policy.generation.mcore_generation_config"
    cramped = [f"{engine}.buffer_size_gb={max(budget, size.for_one_sequence(48)) / 2**30:.9f}"]
    assert_one_ranks_numbers(rig, run, Layout(1), [*cramped, f"{engine}.max_tokens=6"])


@pytest.mark.rotating(core=["gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("name", WITH_SLOTS)
def test_a_slot_has_the_planned_size_however_long_the_sequence(rig, name):
    stated = "policy.generation.ignore_eos=true", "policy.generation.max_new_tokens=19"
    policy = rig.policy(*family(name), *stated)
    ((per_token, per_slot),) = policy.each(probes.cache_sizes, [1, 2, 3])
    assert (per_token, per_slot) == policy.spec.cache_size
    assert per_slot and (per_token == 0) == (name == "mixtral")


def test_cp_must_divide_a_tp_ranks_recurrent_groups():
    stated = [*family("nemotron_h"), *laid_out(Layout(8, tp=2, cp=4)), *cfg(sequence_parallel=True)]
    (finding,) = findings("quickstart", *stated)
    assert "2 groups of recurrent heads on a TP rank" in finding.message
