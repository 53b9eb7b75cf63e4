"""`diagnose --mismatch` names each cause that is planted, and its override removes that cause."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nemo_rl_moe.config.inactive import ENGINE
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.mismatch.experiment import diagnose_mismatch
from nemo_rl_moe.transfer.buckets import Transport
from nemo_rl_moe.types import Sampling
from tests.distributed.test_engine_apart import engine_in
from tests.distributed.test_layouts import DEEPSEEK, LLAMA, LORA, SHARD
from tests.support.commands import document, run
from tests.support.rig import ONE, apart, cfg
from tests.support.runs import Run
from tests.unit.test_fp8 import EMULATED

BATCH = ["grpo.num_prompts_per_step=16", "policy.hf_config_overrides.num_hidden_layers=4"]
BF16 = "policy.precision=bfloat16"
CUT = ["policy.generation.top_k=4"]
CAUSES = {"weights", "quantisation", "adapter_merge", "sampling_mask", "routing", "kernels"}
ROUNDING = 1e-4  # in float32


class Planting:
    """A cluster that calls `plant(worker)` on a non-colocated engine's rank once it is built."""

    def __init__(self, cluster, plant):
        self.cluster, self.start, self.plant = cluster, cluster.start, plant
        self.call_bare = cluster.call_bare

    def non_colocated(self):
        def start(spec):
            ranks = self.cluster.non_colocated().start(spec)
            ranks.call(self.plant, [()])
            return ranks

        return SimpleNamespace(start=start)


def diagnose(rig, *overrides, layout=ONE, plant=None, checkpoint=None):
    recipe = rig.recipe(*BATCH, *overrides, *(apart(1) if plant else ()), layout=layout)
    cluster = Planting(rig.cluster, plant) if plant else rig.cluster
    return diagnose_mismatch(recipe, checkpoint, cluster)


def assert_only(found, cause):
    """In float32, every other cause is nothing but rounding."""
    assert next(iter(found.causes)) == cause
    assert {name for name, change in found.causes.items() if change > ROUNDING} == {cause}


@pytest.mark.usefixtures("shared_cluster")
def test_the_command_finds_fp8_and_its_override_removes_it(rig):
    overrides = rig.recipe(*BATCH, EMULATED, f"{ENGINE}.num_first_layers_in_bf16=1").overrides
    found = document("diagnose", "quickstart", *overrides, "--mismatch")
    assert found["causes"].keys() == CAUSES
    assert (next(iter(found["causes"])), found["first_layer"]) == ("quantisation", 1)
    assert found["causes"]["kernels"] + found["causes"]["weights"] < ROUNDING
    said = run("diagnose", "quickstart", *overrides, found["override"], "--mismatch").stdout
    assert "No layer differs by more than rounding." in said
    assert "The largest cause is kernels. That is float32's rounding" in said


def test_no_cause_is_blamed_where_nothing_differs():
    one_rank = "cluster.in_process=true", "cluster.gpus_per_node=1"
    greedy = "policy.megatron_cfg.expert_model_parallel_size=1", "policy.generation.top_k=1"
    said = run("diagnose", "quickstart", *one_rank, *greedy, "--mismatch").stdout
    assert said.endswith("rounding.\nNo cause changes the log-probabilities of these tokens.\n")


def test_a_recipes_options_need_mismatch():
    assert "with a recipe and --mismatch" in run("diagnose", "quickstart", "a=1", status=2).stderr
    assert "samples none" in run("diagnose", "quickstart-sft", "--mismatch", status=2).stderr


SPLIT = Layout(2, tp=2, etp=2)
LAYOUTS = {
    "tp-cp": (Layout(4, tp=2, cp=2, ep=2), []),
    "pp-apart": (Layout(2, pp=2), engine_in(SPLIT, Layout(2, pp=2))),
    "sharded": (Layout(3), SHARD),
}


@pytest.mark.rotating
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_breakdown(rig, name):
    fp8 = [*DEEPSEEK, *CUT, EMULATED, f"{ENGINE}.num_first_layers_in_bf16=2"]
    layout, switches = LAYOUTS[name]
    expected, found = diagnose(rig, *fp8), diagnose(rig, *fp8, *switches, layout=layout)
    assert found.first_layer == expected.first_layer == 2
    assert found.causes == pytest.approx(expected.causes, abs=1e-5)
    assert found.total == pytest.approx(expected.total, abs=1e-5)


def damage_the_second_layer(worker):
    """Its attention gets a fifth too much of its output projection."""
    updating = worker.engine.updating

    @contextlib.contextmanager
    def damaged():
        with updating() as transport:
            yield transport
        transport.parts["model.layers.1.self_attn.o_proj.weight"][0][0].detach().mul_(1.2)

    worker.engine.updating = damaged


@pytest.mark.rotating
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_damaged_weights(rig, precision):
    found = diagnose(rig, f"policy.precision={precision}", plant=damage_the_second_layer)
    assert (next(iter(found.causes)), found.first_layer) == ("weights", 1)


def ignore_later_updates(worker):
    first = iter([worker.engine.updating()])
    worker.engine.updating = lambda: next(first, contextlib.nullcontext(Transport(worker.device)))


@pytest.mark.rotating
def test_weights_that_are_one_step_old(rig, tmp_path):
    trained = Run(rig, tmp_path, *BATCH, "grpo.max_num_steps=1", *cfg(scheduler=None)).train()
    found = diagnose(rig, plant=ignore_later_updates, checkpoint=trained.checkpoints)
    assert (next(iter(found.causes)), found.first_layer) == ("weights", 0)
    assert diagnose(rig, *apart(1), checkpoint=trained.checkpoints).total < ROUNDING


def flip_routes_in_the_last_layer(worker):
    worker.model.routers[-1].scores_for_choice = lambda scores: scores + 0.5 * (scores * 99).sin()


@pytest.mark.rotating
def test_flipped_routes(rig):
    found = diagnose(rig, plant=flip_routes_in_the_last_layer)
    assert_only(found, "routing")
    assert found.first_layer == 3
    assert found.causes["routing"] == pytest.approx(found.total, abs=1e-5)
    assert diagnose(rig, found.override, plant=flip_routes_in_the_last_layer).total < ROUNDING


def keep_tokens(count):
    def plant(worker):
        step = worker.engine.step
        worker.engine.step = lambda new, piece, *more: step(
            new, replace(piece, sampling=Sampling(top_k=count)), *more
        )

    return plant


@pytest.mark.rotating
@pytest.mark.parametrize(
    ("kept", "stated"), [(6, ["loss_fn.sampling_replay=false"]), (None, [])], ids=["wider", "none"]
)
def test_a_differing_cut(rig, kept, stated):
    found = diagnose(rig, *CUT, *stated, plant=keep_tokens(kept))
    assert_only(found, "sampling_mask")
    assert found.first_layer is None
    assert diagnose(rig, *CUT, *stated, found.override, plant=keep_tokens(kept)).total < ROUNDING


@pytest.mark.rotating
def test_a_merged_adapter(rig):
    """The model is dense, as in bfloat16 a few routes always flip."""
    merged = [BF16, *LLAMA, *LORA, *apart(1)]
    found = diagnose(rig, *merged)
    assert next(iter(found.causes)) == "adapter_merge"
    assert diagnose(rig, *merged, "cluster.gpus_per_node=1", found.override).total < found.total
