"""`rehearse` keeps a recipe's kinds of parallelism and switches, and notices wrong gradients."""

import contextlib
import itertools
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.cli import app
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm.install import PYTHON_VARIABLE
from nemo_rl_moe.metrics.terminal import terminal
from nemo_rl_moe.rehearse import engine, run
from nemo_rl_moe.rehearse.compare import TOLERANCE, trace
from nemo_rl_moe.rehearse.lockstep import compare, record
from nemo_rl_moe.rehearse.shrink import (
    as_overrides,
    covering_layouts,
    layout_overrides,
    shrunk,
    tiny_recipe,
)
from nemo_rl_moe.spec.layout import FIELDS, Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.distributed.test_layouts import LORA
from tests.support import faults, probes
from tests.support.rig import ONE, apart, cfg
from tools.sweep_rehearsals import PARTS, Sweep, runnable

TWO = Layout(2, ep=2)


def pairs_of_kinds(layout):
    return set(
        itertools.combinations_with_replacement(
            [n for n in ("dp", *FIELDS) if getattr(layout, n) > 1], 2
        )
    )


@pytest.mark.rotating(core=["grpo-qwen3-30ba3b-4n8g", "grpo-deepseek-v3-64n8g-async-1off"])
@pytest.mark.parametrize("name", shipped_recipes())
def test_the_shrunken_recipes_can_run_and_cover_every_pair_of_kinds(name):
    resolved = ResolvedConfig.of(read_recipe(name))
    layouts = covering_layouts(resolved)
    assert set().union(*map(pairs_of_kinds, layouts)) == pairs_of_kinds(resolved.layout)
    for layout in layouts:
        tiny = ResolvedConfig.of(
            resolved.recipe.with_overrides(
                [*as_overrides(shrunk(resolved)), *layout_overrides(resolved, layout)]
            )
        )
        assert layout.ranks <= 8
        assert [finding for finding in check(tiny) if finding.blocks] == []
        assert (tiny.model.family, tiny.has_turns) == (resolved.model.family, resolved.has_turns)
        assert tiny.model.rope["rope_type"] == resolved.model.rope["rope_type"]
        for switch in (
            "moe_grouped_gemm",
            "recompute_granularity",
            "moe_router_dtype",
            "ddp.overlap_grad_reduce",
        ):
            assert tiny.fields.values[switch] == resolved.fields.values[switch]
        assert tiny.settings["loss_fn"] == resolved.settings["loss_fn"]


def hosted_on(cluster, monkeypatch):
    for module in (run, engine):
        monkeypatch.setattr(module, "open_hosts", lambda *_: contextlib.nullcontext(cluster))


def rehearse(monkeypatch, cluster, *arguments):
    hosted_on(cluster, monkeypatch)
    return CliRunner().invoke(app, ["rehearse", *arguments], catch_exceptions=False)


@pytest.mark.rotating
def test_a_performance_recipe_passes_in_a_few_lines(rig, monkeypatch):
    """With the task's own reward its first gradient is zero, and Adam then magnifies rounding."""
    result = rehearse(monkeypatch, rig.cluster, "grpo-qwen3-30ba3b-4n8g-40K")
    assert result.exit_code == 0, result.output
    assert len(result.output.splitlines()) < 10
    assert "NCCL" in result.output


@pytest.mark.slow
def test_without_vllm_the_built_in_engine_takes_its_place_apart(rig, monkeypatch, tmp_path):
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "python"))
    placement = [*cfg(expert_model_parallel_size=1), *apart(1)]
    result = rehearse(monkeypatch, rig.cluster, "quickstart-vllm", *placement)
    assert result.exit_code == 0, result.output
    assert "The built-in engine took vLLM's place, as" in result.output
    assert "ok: the built-in engine on 1 rank, not colocated with 1 rank" in result.output


@pytest.mark.rotating
@pytest.mark.parametrize("name", ["quickstart-tools", "quickstart-agent"])
def test_a_recipes_turns_are_rehearsed_and_compared(rig, name):
    turns = ["grpo.max_rollout_turns=5", "policy.router_replay.enabled=true"]
    resolved = ResolvedConfig.of(read_recipe(name, [*turns, "cluster.in_process=false"]))
    short = ["grpo.max_num_steps=2", "grpo.val_at_start=false", "grpo.val_at_end=false"]
    reference = record(tiny_recipe(resolved, ONE, *short), rig.cluster)
    other = record(tiny_recipe(resolved, TWO, *short), rig.cluster, reference)
    assert (found := compare(reference, other)).agrees, str(found)
    steps = other.trace.metrics
    assert all(step["train/turns_max"] == 3 for step in steps)
    assert not any(step["train/out_of_tokens"] + step["train/unscored"] for step in steps)
    assert steps[0].get("train/agent_errors") == (0 if resolved.has_agents else None)
    assert len(other.episodes) == sum(16 * step["train/turns_mean"] for step in steps)

    last = max(other.episodes, key=len)
    other.episodes[last] = replace(turn := other.episodes[last], logprobs=turn.logprobs + 1e-3)
    assert not compare(reference, other).agrees


class Planting:
    """Calls a probe on the ranks of each run that has `least_ranks`, and `seed` if one is given."""

    def __init__(self, cluster, probe, argument, seed=None, least_ranks=2):
        self.cluster, self.probe, self.argument, self.seed = cluster, probe, argument, seed
        self.least_ranks = least_ranks
        self.seeds = []  # of all runs

    def start(self, spec, _heed_memory):
        ranks = self.cluster.start(spec)
        self.seeds.append(spec.settings["grpo"]["seed"])
        if spec.layout.ranks >= self.least_ranks and self.seed in (None, self.seeds[-1]):
            ranks.call(self.probe, [(self.argument,)] * spec.layout.ranks)
        return ranks


@pytest.mark.rotating(core=["the experts' gradients"])
@pytest.mark.parametrize(
    ("probe", "argument", "sign"),
    [
        (probes.scale_expert_gradients, 1.001, r"worst tensor \S+e-03 \(\S+\.experts\."),
        (probes.break_the_update, "rate", r"update 1\.0e-02 \("),
        (probes.break_the_update, "norm", r"gradient norm \S+e-0[23]"),
        (probes.break_the_update, "gather", r"update 1\.0e\+00 \("),
    ],
    ids=[
        "the experts' gradients",
        "the rate",
        "the gradient norm",
        "weights that are not gathered",
    ],
)
def test_a_planted_fault_fails_it(rig, monkeypatch, probe, argument, sign):
    result = rehearse(monkeypatch, Planting(rig.cluster, probe, argument), "quickstart")
    assert result.exit_code == 1
    assert "MISMATCH: 2 ranks (DP2 EP2): tokens and rewards equal" in result.output
    assert re.search(sign, result.output), result.output


@pytest.mark.rotating
def test_lockstep_copies_the_adapters_alone_and_still_sees_a_wrong_update(rig):
    """Copies of a real model's frozen base, before and after each step, would fill the memory."""
    reference = record(rig.recipe(*LORA), rig.cluster)
    for target in reference.targets:
        assert target.weights.keys() == target.gradients.keys()
        assert all(".lora_" in name for name in target.weights)
    faulty = Planting(rig.cluster, probes.break_the_update, "rate")
    found = record(rig.recipe(*LORA, layout=Layout(2)), faulty, reference)
    assert compare(reference, found).update == pytest.approx(0.01, rel=0.05)


def test_a_fault_under_the_first_seed_alone_fails_it(rig, monkeypatch):
    faulty = Planting(rig.cluster, probes.scale_expert_gradients, 1.01, seed=42)
    result = rehearse(monkeypatch, faulty, "quickstart")
    assert result.exit_code == 1
    assert re.search(r"MISMATCH: .* worst tensor \S+e-02 \(\S+\.experts\.", result.output)
    assert faulty.seeds == [42, 42]


def one_step(layout, *overrides):
    resolved = ResolvedConfig.of(read_recipe("quickstart", overrides))
    return tiny_recipe(resolved, layout, "grpo.max_num_steps=1", "grpo.val_at_end=false")


@pytest.fixture(scope="module")
def reference(rig):
    return record(one_step(ONE), rig.cluster)


def compared(rig, reference, probe, argument):
    return compare(
        reference, record(one_step(TWO), Planting(rig.cluster, probe, argument), reference)
    )


@pytest.mark.rotating
def test_replay_hides_no_fault_in_the_routers_scores(rig, reference):
    found = compared(rig, reference, faults.scale_router_logits, 1.001)
    assert not found.agrees
    assert found.difference.gradient > TOLERANCE


def test_replay_hides_no_wrong_choice_of_experts(rig, reference):
    found = compared(rig, reference, faults.never_choose_expert, 3)
    assert not found.agrees
    assert "routes DIFFER" in str(found)


@pytest.mark.parametrize(
    ("probe", "argument", "sign"),
    [
        (faults.shift_random_streams, 1, "tokens and rewards DIFFER"),
        (faults.scale_the_engines_logits, 1.001, "log-probabilities DIFFER"),
    ],
    ids=["random numbers", "logits"],
)
def test_a_fault_in_sampling_is_told_apart_from_training(rig, reference, probe, argument, sign):
    found = compared(rig, reference, probe, argument)
    assert not found.agrees
    assert sign in str(found)
    assert max(found.difference.loss, found.difference.gradient, found.update) <= TOLERANCE


def test_ties_between_experts_and_at_the_samplers_cut_cannot_fail_it(rig):
    tied = Planting(rig.cluster, faults.tie_experts_and_tokens, 2e-7, least_ranks=1)
    one, two = (one_step(layout, "policy.generation.top_k=6") for layout in (ONE, TWO))
    reference = record(one, tied)
    found = compare(reference, record(two, tied, reference))
    assert found.agrees, str(found)
    left_to_itself = trace(two, tied)
    assert left_to_itself.samples != reference.trace.samples
    assert left_to_itself.expert_loads != reference.trace.expert_loads


@pytest.mark.rotating
def test_bfloat16_is_held_to_a_probability_error_of_1_1(rig, monkeypatch):
    faulty = Planting(rig.cluster, faults.lower_bfloat16_logprobs, 0.14)
    result = rehearse(monkeypatch, faulty, "quickstart", "policy.precision=bfloat16")
    assert result.exit_code == 1
    assert re.search(r"MISMATCH: .* in bfloat16: .* 1\.1[45]\d \(limit 1\.1\)", result.output)
    assert "FAILED: the engine does not compute the policy's model." in result.output


@pytest.mark.slow
@pytest.mark.parametrize(("family", "least_ranks"), [("qwen3_next", 1), ("nemotron_h", 2)])
def test_a_fault_after_a_recurrent_chunk_fails_it(rig, monkeypatch, family, least_ranks):
    """Where the reference has the fault too, the engine's decoding still shows it."""
    faulty = Planting(rig.cluster, faults.spoil_later_chunks, -1, least_ranks=least_ranks)
    result = rehearse(monkeypatch, faulty, "quickstart", f"policy.model_name=random:{family}")
    assert result.exit_code == 1
    assert "MISMATCH: 2 ranks (DP2 EP2), one step with long completions" in result.output
    assert ("MISMATCH: 2 ranks (DP2 EP2): " in result.output) == (least_ranks == 2)


@pytest.mark.rotating
def test_no_comparison_rests_on_a_zero_gradient(rig, monkeypatch):
    result = rehearse(monkeypatch, rig.cluster, "quickstart", "policy.generation.top_k=1")
    assert result.exit_code == 1
    assert "Gradients are zero" in result.output
    assert "ok:" not in result.output


@pytest.mark.rotating
def test_it_keeps_the_moe_layers_switches(rig, monkeypatch):
    switches = cfg(
        moe_token_dispatcher_type="alltoall_2d",
        moe_shard_expert_weights=True,
        moe_offload_fsdp_all_gather=True,
        moe_gradient_scale=True,
        moe_expert_precision="mxfp8",
    )
    result = rehearse(
        monkeypatch, rig.cluster, "quickstart", "cluster.gpus_per_node=4", *switches, "--verbose"
    )
    assert result.exit_code == 0, result.output
    for part in (
        "Shrunk:",
        "alltoall_2d",
        "moe_shard_expert_weights=true",
        "ok: 4 ranks (DP4 EP2) in emulated MXFP8",
    ):
        assert part in result.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "grpo_math_1B",
        "sft-nanov3-30BA3B-2n4g-fsdp2-lora",
        "grpo-moonlight-16b-automodel-1n8g-ep8",
        "grpo-qwen2.5-math-1.5b-instruct-1n8g-fsdp2tp1-sglang",
        "grpo-qwen3-30ba3b-4n4g-async-1off",
        "grpo-llama3.2-1b-instruct-1n8g-megatron",
    ],
)
def test_a_sample_of_nemo_rls_recipes_passes_unchanged(rig, outside_data, capsys, tmp_path, name):
    (path,) = (outside_data / "nemo-rl-more").rglob(f"{name}.yaml")
    record = tmp_path / "verdicts.jsonl"
    with terminal():
        sweep = Sweep(rig.cluster, record)
        assert all(sweep.passes(runnable(path), part) for part in PARTS)
    assert ("in-flight" in capsys.readouterr().out.lower()) == ("async" in name)
    # A later sweep takes the verdicts from the record, and so needs no cluster.
    assert Sweep(None, record).passes(runnable(path), "layouts")
