"""A resumed run is an unbroken one."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from nemo_rl_moe.checkpoint.boxes import BoxReader, rectangles
from nemo_rl_moe.checkpoint.manifest import Manifest
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError, RunError
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.trainer.launch import launch
from nemo_rl_moe.trainer.process import sole_use
from tests.distributed.test_layouts import DEEPSEEK, GRANITE, LORA, SEQUENTIAL, UNSHARDED
from tests.support.rig import ONE, cfg
from tests.support.runs import Run, assert_close, stored_tensors

TWO_STEPS = "grpo.max_num_steps=2"
BF16 = ["policy.precision=bfloat16"]
DYNAMIC = [
    "grpo.use_dynamic_sampling=true",
    "grpo.num_generations_per_prompt=2",
    "policy.train_global_batch_size=3",
]
BIAS = [*DEEPSEEK, *cfg(moe_router_bias_update_rate=0.02, freeze_moe_router=True)]
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint_v1"


@given(st.integers(1, 6), st.integers(1, 6), st.lists(st.integers(0, 36), max_size=4))
def test_runs_cut_anywhere_are_read_back_whole(tmp_path_factory, rows, columns, cuts):
    whole, boxes = torch.arange(2.0 * rows * columns).view(rows, 2 * columns), {}
    for left in (0, columns):
        flat, ends = whole[:, left : left + columns].flatten(), sorted([0, *cuts, 36])
        for start, stop in itertools.pairwise(ends):
            boxes |= rectangles(
                "weight", "w", (slice(None), slice(left, None)), columns, start, flat[start:stop]
            )
    save_file(boxes, path := tmp_path_factory.getbasetemp() / "boxes.safetensors")
    part = (slice(rows // 2, None), slice(1, None))
    assert torch.equal(BoxReader([path]).read("w", whole.shape, part), whole[part])
    with pytest.raises(InputError, match="holds"):
        BoxReader([path]).read("w", (rows + 1, 2 * columns))


@pytest.mark.rotating(core=["bf16", "sharded-experts-offload"])
@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        (DYNAMIC, Layout(2, ep=2)),
        (BF16, Layout(2)),
        ([*BF16, *UNSHARDED], ONE),
        ([*UNSHARDED, *cfg(optimizer__optimizer="sgd")], Layout(2)),
        ([*BIAS, *LORA], Layout(2, tp=2, etp=2)),
        (cfg(moe_shard_expert_weights=True, optimizer__optimizer_cpu_offload=True), Layout(2)),
    ],
    ids=[
        "dynamic-sampling",
        "bf16",
        "bf16-unsharded",
        "sgd",
        "lora-bias",
        "sharded-experts-offload",
    ],
)
def test_in_the_same_layout_it_is_equal_bit_for_bit(rig, tmp_path, overrides, layout):
    unbroken = Run(rig, tmp_path / "a", *overrides).train(layout=layout)
    resumed = (
        Run(rig, tmp_path / "b", *overrides).train(TWO_STEPS, layout=layout).train(layout=layout)
    )
    assert resumed.metrics() == unbroken.metrics()
    assert [step["step"] for step in resumed.metrics()] == [1, 2, 3, 4]
    assert_close(resumed.tensors(4), unbroken.tensors(4), atol=0)


@pytest.mark.rotating(core=["pp-to-ep"])
@pytest.mark.parametrize(
    ("overrides", "before", "after", "switches"),
    [
        (GRANITE, Layout(2, pp=2), Layout(2, ep=2), []),
        (BIAS, Layout(3), Layout(4, tp=2, ep=2, etp=2), SEQUENTIAL),
        (LORA, Layout(4, tp=4, etp=2), ONE, UNSHARDED),
        (cfg(moe_shard_expert_weights=True), Layout(3), Layout(2, ep=2), []),
    ],
    ids=["pp-to-ep", "dp3-to-tp-sequential", "lora-tp-to-one", "sharded-experts"],
)
def test_in_another_layout_it_is_equal_within_rounding(
    rig, tmp_path, overrides, before, after, switches
):
    unbroken = Run(rig, tmp_path / "a", *overrides).train()
    resumed = (
        Run(rig, tmp_path / "b", *overrides)
        .train(TWO_STEPS, layout=before)
        .train(*switches, layout=after)
    )
    for found, expected in zip(resumed.metrics(), unbroken.metrics(), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    found, expected = resumed.tensors(4), unbroken.tensors(4)
    assert_close(found, expected, atol=1e-4)
    moments = [key for key in expected if key.startswith("exp_avg")]
    assert len(moments) > 20
    for key in moments:
        assert np.linalg.norm(found[key] - expected[key]) <= 1e-3 * np.linalg.norm(expected[key]), (
            key
        )


@pytest.fixture(scope="module")
def finished(rig, tmp_path_factory):
    return Run(rig, tmp_path_factory.mktemp("finished")).train()


@pytest.fixture
def run(rig, finished, tmp_path):
    return Run(rig, shutil.copytree(finished.folder, tmp_path / "run"))


def test_a_finished_run_has_nothing_to_do_until_it_is_given_more_steps(run, finished, capsys):
    assert run.train().metrics() == finished.metrics()
    assert "Nothing to do" in capsys.readouterr().out
    assert len(run.train("grpo.max_num_steps=5").metrics()) == 5
    assert (
        "The recipe has changed since:\n  grpo.max_num_steps: 4 -> 5\n" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (["policy.model_name=random:granitemoe"], "family was qwen3_moe and is granitemoe"),
        (["policy.hf_config_overrides.num_experts=4"], "num_moe_experts was 8 and is 4"),
        (["grpo.seed=1"], "base weights are other ones"),
        (LORA, "peft was null"),
    ],
)
def test_another_model_is_refused_and_nothing_is_touched(run, finished, change, reason):
    with pytest.raises(InputError, match=f"belongs to another model.*{reason}"):
        run.train(*change)
    assert (run.metrics(), run.saved()) == (finished.metrics(), finished.saved())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank_0.safetensors", flip_a_bit),
        ("rank_0.safetensors", Path.unlink),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace('"updates": 4', '"updates": 5')),
        ),
        ("manifest.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    run, finished, capsys, name, damage
):
    damage(run.checkpoints / "step_4" / name)
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/rew')
    run.train()
    said = capsys.readouterr().out
    assert (
        f"step_4 is damaged, and is kept but not used: {run.checkpoints / 'step_4' / name}" in said
    )
    assert f"Resuming from {run.checkpoints / 'step_3'}" in said
    assert run.saved() == [*finished.saved(), "step_4.damaged-1"]
    assert run.metrics() == finished.metrics()
    assert_close(run.tensors(4), finished.tensors(4), atol=0)


def test_it_never_starts_afresh_over_checkpoints_that_it_cannot_read(run):
    manifest = run.checkpoints / "step_4/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="format version 3, from a newer"):
        run.train()
    for manifest in run.checkpoints.glob("*/manifest.json"):
        manifest.unlink()
    with pytest.raises(InputError, match=r"Every checkpoint .* is damaged"):
        run.train()


def test_a_checkpoint_holds_nothing_that_could_run(finished):
    assert {path.suffix for path in (finished.checkpoints / "step_4").rglob("*.*")} == {
        ".json",
        ".yaml",
        ".safetensors",
    }


def test_a_second_run_on_the_same_folder_is_refused(run, tmp_path):
    with (
        sole_use(run.checkpoints, "the first run"),
        pytest.raises(InputError, match="Another run is using"),
    ):
        run.train(
            f"checkpointing.checkpoint_dir={run.checkpoints}",
            f"logger.log_dir={tmp_path / 'other'}",
        )


@pytest.mark.rotating
@pytest.mark.parametrize("higher", [True, False])
def test_keep_top_k_keeps_the_best_and_the_latest(rig, tmp_path, higher):
    keeping = [
        "checkpointing.keep_top_k=2",
        "checkpointing.metric_name=train:lr",
        f"checkpointing.higher_is_better={higher}",
    ]
    assert Run(rig, tmp_path, *keeping).train().saved() == (
        ["step_3", "step_4"] if higher else ["step_1", "step_2", "step_4"]
    )


@pytest.mark.rotating
def test_it_saves_by_the_period_at_the_end_and_before_the_time_limit(rig, tmp_path, capsys):
    run = Run(rig, tmp_path, "checkpointing.save_period=3").train(
        "checkpointing.checkpoint_must_save_by=00:00:00:00"
    )
    assert run.saved() == ["step_1"]
    assert "Run the same command again to resume after step 1" in capsys.readouterr().out
    assert run.train().saved() == ["step_1", "step_3", "step_4"]


@pytest.mark.rotating
def test_without_the_optimizer_it_stores_weights_only_and_says_so_on_resuming(
    rig, tmp_path, capsys
):
    run = Run(rig, tmp_path, "checkpointing.save_optimizer=false").train(TWO_STEPS)
    assert all(key.startswith("weight/") for key in run.tensors(2))
    assert run.train().metrics()[2]["train/lr"] == pytest.approx(1e-4 + 9e-4 * 2 / 5)
    assert "the optimizer starts afresh" in capsys.readouterr().out


@pytest.mark.rotating
def test_a_run_that_ends_early_says_why_and_saves(rig, tmp_path, write, capsys):
    rows = "\n".join(
        json.dumps({"input": str(n), "output": "12" if n < 7 else "x"}) for n in range(30)
    )
    data = [
        "data.train=null",
        f"data.train.data_path={write('rows.jsonl', rows)}",
        "data.shuffle=false",
    ]
    early = [
        *data,
        "grpo.max_num_epochs=1",
        "checkpointing.save_period=50",
        "grpo.num_generations_per_prompt=32",
    ]
    assert Run(rig, tmp_path / "a", *early, "grpo.num_prompts_per_step=14").train().saved() == [
        "step_2"
    ]
    assert "the data ran out after step 2: 30 prompts x 1 epochs" in capsys.readouterr().out
    run = Run(
        rig,
        tmp_path / "b",
        *early,
        "grpo.use_dynamic_sampling=true",
        "grpo.dynamic_sampling_max_gen_batches=3",
    )
    with pytest.raises(
        RunError, match=r"could not fill step 3: . of 3 groups after 3 rounds; . of 9 had equal"
    ):
        run.train()
    assert run.saved() == ["step_2"]
    assert Manifest.read(run.checkpoints / "step_2").position["index"] == 6


def test_the_checkpoint_of_format_1_resumes_as_it_did_when_written(rig, tmp_path):
    """The fixture was saved after step 2 on two ranks, and is never regenerated.

    Step 3 is from the unbroken run.
    """
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    assert "exp_avg_sq/model.layers.0.mlp.experts.1.up_proj.weight" in stored_tensors(
        folder / "checkpoints/step_2"
    )
    recipe = read_recipe(
        folder / "checkpoints/step_2/recipe.yaml", [f"logger.log_dir={folder}", *ONE.overrides()]
    )
    (found,) = launch(recipe, rig.cluster, quiet=True)
    expected = json.loads((FIXTURE / "metrics.jsonl").read_text().splitlines()[2])
    for key in ("step", "train/reward", "train/loss", "train/kl", "train/lr"):
        assert found[key] == pytest.approx(expected[key], rel=1e-4), key

    # The KL's gradient has been corrected since, so the norm is held to what that release gives
    # without the KL.
    shutil.rmtree(folder / "checkpoints/step_3")
    (found,) = launch(
        recipe.with_overrides(["loss_fn.reference_policy_kl_penalty=0"]), rig.cluster, quiet=True
    )
    assert found["train/grad_norm"] == pytest.approx(0.5134128, rel=1e-5)
