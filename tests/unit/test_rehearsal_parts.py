"""What a rehearsal replays, and the boundaries that its sequences cross."""

import json
import math

import pytest
import torch

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.mcore.recurrence import _MAMBA_CHUNK
from nemo_rl_moe.mcore.segments import _CHUNK
from nemo_rl_moe.mcore.spans import _LEAST_TILE
from nemo_rl_moe.rehearse.choices import ScoreLog
from nemo_rl_moe.rehearse.compare import prob_error
from nemo_rl_moe.rehearse.run import low_precisions
from nemo_rl_moe.rehearse.shrink import long_completions, tiny_recipe
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.prepare import prepare

TIED = torch.tensor([[0.5, 0.5 + 1e-7, 0.1]])
FLIPPED = TIED[:, [1, 0, 2]]


def test_every_copy_of_a_tied_row_makes_the_first_ones_choice():
    log = ScoreLog(3)
    assert log.record(torch.cat([TIED, FLIPPED])).argmax(1).tolist() == [1, 1]
    assert log.record(FLIPPED).argmax(1).tolist() == [1]
    assert log.replay(FLIPPED).argmax(1).tolist() == [1]


def test_scores_that_differ_by_more_than_the_tolerance_are_left_as_they_are():
    log = ScoreLog(3)
    log.record(TIED)
    wrong = TIED + torch.tensor([[2e-4, 0, 0], [0, 0, 2e-4], [torch.nan, 0, 0]])
    torch.testing.assert_close(log.replay(wrong).float(), wrong, rtol=0, atol=0, equal_nan=True)


def test_equal_scores_have_one_order_and_padding_stays_out():
    log, padded = ScoreLog(3), torch.tensor([[0.25, 0.25, 0.25, -1e38]])
    log.record(padded[:, :3])
    assert (log.replay(padded).diff() < 0).all()


def test_the_probability_error_counts_every_step_but_those_with_older_samples():
    key, age = "train/token_mult_prob_error", "train/trajectory_age_max"
    assert prob_error([{key: 1.15}, {key: 1.01, age: 0}, {key: 2.0, age: 1}]) == 1.15
    assert math.isnan(prob_error([{key: 1.0}, {key: math.nan}]))


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart-sft"])
def test_prompts_cross_a_chunk_of_each_recurrent_kernel_and_a_tile_of_attention(recipe):
    run = prepare(tiny_recipe(ResolvedConfig.of(read_recipe(recipe)), Layout(1)))
    lengths = sorted({len(prompt.tokens) for prompt in run.prompts.draw(12)})
    assert lengths[0] > max(_CHUNK, _LEAST_TILE)
    assert lengths[-1] > _MAMBA_CHUNK


@pytest.mark.parametrize(("device", "chunk"), [("cpu", _CHUNK), ("cuda", _MAMBA_CHUNK)])
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_recurrent_models_completions_cross_a_chunk(family, device, chunk):
    resolved = ResolvedConfig.of(read_recipe("quickstart", [f"policy.model_name=random:{family}"]))
    tiny = ResolvedConfig.of(tiny_recipe(resolved, Layout(1), *long_completions(resolved, device)))
    assert tiny.get("policy.generation.ignore_eos")
    assert tiny.longest_completion > chunk + 1


def test_a_reference_into_a_withdrawn_section_keeps_its_value_and_any_other_follows():
    stated = [
        "checkpointing.save_period=7",
        "grpo.seed=${checkpointing.save_period}",
        "policy.generation.val_top_k=${grpo.max_num_steps}",
    ]
    tiny = tiny_recipe(ResolvedConfig.of(read_recipe("quickstart", stated)), Layout(1))
    assert not any(each.blocks for each in tiny.findings)
    assert tiny.settings["grpo"]["seed"] == 7
    assert tiny.settings["policy"]["generation"]["val_top_k"] == 3


def test_moments_are_rounded_only_in_the_run_that_has_no_reference():
    key = "policy.megatron_cfg.optimizer.exp_avg_dtype"
    resolved = ResolvedConfig.of(read_recipe("quickstart", [f"{key}=torch.bfloat16"]))
    assert ResolvedConfig.of(tiny_recipe(resolved, Layout(1))).get(key) == "torch.float32"
    assert low_precisions(resolved, "cpu") == {"bfloat16 moments": [f"{key}=torch.bfloat16"]}


SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("gpt_oss", {}),
        ("gpt_oss", {"layer_types": [SLIDING] * 4}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
        ("qwen2", {"max_window_layers": 3}),
        ("qwen3", {"max_window_layers": 0}),
        ("qwen2_moe", {}),
        ("qwen2_moe", {"layer_types": [SLIDING] * 4}),
        ("qwen2_moe", {"layer_types": [FULL, FULL, FULL, SLIDING]}),
    ],
)
def test_completions_cross_the_window_of_a_model_that_has_one(family, stated):
    config = {"num_hidden_layers": 4, "sliding_window": 4096, **stated}
    if family.startswith("qwen"):
        config["use_sliding_window"] = True
    overrides = [
        f"policy.model_name=random:{family}",
        f"policy.hf_config_overrides={json.dumps(config)}",
    ]
    resolved = ResolvedConfig.of(read_recipe("quickstart", overrides))
    tiny = ResolvedConfig.of(tiny_recipe(resolved, Layout(1)))
    windows = tiny.model.options.windows
    assert 0 < max(windows, default=0) < tiny.longest_completion
    assert all(windows) == all(resolved.model.options.windows)
