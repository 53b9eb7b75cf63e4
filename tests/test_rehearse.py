"""`rehearse` keeps a recipe's kinds of parallelism and its switches, and notices wrong gradients."""

import contextlib
import itertools

import pytest
from typer.testing import CliRunner

from nemo_rl_moe.cli import app
from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.plan.check import check
from nemo_rl_moe.plan.layout import FIELDS
from nemo_rl_moe.plan.plan import Plan
from nemo_rl_moe.rehearse import run
from nemo_rl_moe.rehearse.shrink import as_overrides, covering_layouts, layout_overrides, shrunk
from tests import probes
from tests.rig import cfg


def pairs_of_kinds(layout):
    return set(itertools.combinations_with_replacement([n for n in ("dp", *FIELDS) if getattr(layout, n) > 1], 2))


@pytest.mark.parametrize("name", shipped_recipes())
def test_the_shrunken_recipes_can_run_and_cover_every_pair_of_kinds(name):
    plan = Plan.of(read_recipe(name))
    layouts = covering_layouts(plan)
    assert set().union(*map(pairs_of_kinds, layouts)) == pairs_of_kinds(plan.layout)
    for layout in layouts:
        tiny = Plan.of(plan.recipe.with_overrides([*as_overrides(shrunk(plan)), *layout_overrides(plan, layout)]))
        assert layout.ranks <= 8
        assert [finding for finding in check(tiny) if finding.blocks] == []
        assert tiny.model.family == plan.model.family
        assert tiny.model.rope["rope_type"] == plan.model.rope["rope_type"]
        for switch in ("moe_grouped_gemm", "recompute_granularity", "moe_router_dtype", "ddp.overlap_grad_reduce"):
            assert tiny.fields[switch] == plan.fields[switch]
        assert tiny.settings["loss_fn"] == plan.settings["loss_fn"]


def rehearse(monkeypatch, cluster, *arguments):
    monkeypatch.setattr(run, "open_hosts", lambda *_: contextlib.nullcontext(cluster))
    return CliRunner().invoke(app, ["rehearse", *arguments], catch_exceptions=False)


def test_a_performance_recipe_passes_and_says_what_it_did(rig, monkeypatch):
    result = rehearse(monkeypatch, rig.cluster, "grpo-deepseek-v3-32n8g")
    assert result.exit_code == 0, result.output
    for part in (
        "Kept:",
        "moe_grouped_gemm=true",
        "Shrunk:",
        "num_layers: 61 -> 3",
        "ok: 4 ranks (DP2 PP2 EP2)",
        "NCCL",
    ):
        assert part in result.output


def test_a_planted_gradient_bug_fails_it(rig, monkeypatch):
    """A scale error of 1% in the experts alone, which Adam hides from the loss and the samples."""

    class Faulty:
        def start(self, spec, _heed_memory):
            ranks = rig.cluster.start(spec)
            if spec.layout.ep > 1:
                ranks.call(probes.scale_expert_gradients, [(1.01,)] * spec.layout.ranks)
            return ranks

    result = rehearse(monkeypatch, Faulty(), "quickstart")
    assert result.exit_code == 1
    assert "MISMATCH: 2 ranks (DP2 EP2): tokens and rewards equal" in result.output
    assert ".experts." in result.output


def test_it_keeps_the_moe_layers_switches(rig, monkeypatch):
    switches = cfg(
        moe_token_dispatcher_type="alltoall_2d",
        moe_shard_expert_weights=True,
        moe_offload_fsdp_all_gather=True,
        moe_gradient_scale=True,
        moe_expert_precision="mxfp8",
    )
    result = rehearse(monkeypatch, rig.cluster, "quickstart", "cluster.gpus_per_node=4", *switches)
    assert result.exit_code == 0, result.output
    for part in ("alltoall_2d", "moe_shard_expert_weights=true", "ok: 4 ranks (DP4 EP2) in emulated MXFP8"):
        assert part in result.output
