"""What `check`, `plan` and `rehearse` make of the keys of multi-token prediction (MTP)."""

import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.parameters import model_counts
from nemo_rl_moe.rehearse.shrink import tiny_recipe
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.families import family
from tests.support.rig import cfg, findings

DEEPSEEK = "policy.model_name=random:deepseek_v3"
ON = cfg(mtp_num_layers=1)
SPECULATION = "policy.generation.vllm_kwargs.speculative_config"
DRAFTS = (
    "policy.generation.backend=vllm",
    f"{SPECULATION}={{method: mtp, num_speculative_tokens: 2}}",
)


def resolved(*overrides):
    return ResolvedConfig.of(read_recipe("quickstart", overrides))


@pytest.mark.parametrize(
    ("stated", "level", "words"),
    [
        (cfg(mtp_num_layers=2), "error", "mtp_use_repeated_layer=true"),
        (cfg(peft__enabled=True), "unsupported", "LoRA"),
        (cfg(model_overrides={"num_layers": 1}), "unsupported", "all the published layers"),
        (family("kimi_k2", num_nextn_predict_layers=0), "unsupported", "has no multi-token"),
        (["policy.model_name=random:deepseek_v4"], "unsupported", "Transformers does not define"),
        (cfg(mtp_loss_scaling_factor=0), "warning", "has no effect"),
    ],
)
def test_what_cannot_train_is_named(stated, level, words):
    assert not findings("quickstart", DEEPSEEK, *ON)
    found = findings("quickstart", DEEPSEEK, *ON, *stated, level=level)
    assert [each for each in found if each.key.endswith("mtp_num_layers") and words in each.message]


@pytest.mark.parametrize(
    "stated",
    [
        "policy.router_replay.enabled=true",
        "policy.generation.vllm_cfg.precision=fp8",
        "policy.generation.vllm_cfg.pipeline_parallel_size=2",
        "policy.hf_config_overrides.num_nextn_predict_layers=2",
    ],
)
def test_a_drafter_that_no_update_would_reach_is_left_out_with_a_warning(stated):
    assert "speculative_config" in resolved(DEEPSEEK, *DRAFTS).engine.arguments
    assert "speculative_config" not in resolved(DEEPSEEK, *DRAFTS, stated).engine.arguments
    found = findings("quickstart", DEEPSEEK, *DRAFTS, stated, level="warning")
    assert [each for each in found if each.key == SPECULATION]


def test_the_other_keys_have_no_effect_without_a_depth():
    stated = DEEPSEEK, *cfg(mtp_detach_heads=True)
    (note,) = findings("quickstart", *stated, level="note")
    assert "mtp_detach_heads has no effect: mtp_num_layers is 0" in note.message
    assert not findings("quickstart", *stated, *ON, level="note")


@pytest.mark.parametrize(("length", "is_refused"), [("null", True), (0, True), (1, False)])
def test_drafts_need_a_length(length, is_refused):
    stated = f"{SPECULATION}.num_speculative_tokens={length}"
    found = findings("quickstart", DEEPSEEK, *DRAFTS, stated, level="error")
    assert (SPECULATION in [each.key for each in found]) == is_refused


def test_drafts_that_are_accepted_unverified_are_refused():
    synthetic = f"{SPECULATION}.rejection_sample_method=synthetic"
    found = findings("quickstart", DEEPSEEK, *DRAFTS, synthetic, level="unsupported")
    assert SPECULATION in [each.key for each in found]


def test_plan_counts_deepseeks_layer():
    """It is 11.5B for a layer of experts, and 0.1B for the projection before that."""
    model = "policy.model_name=deepseek-ai/DeepSeek-V3", *cfg(freeze_moe_router=False)
    plain, trained, drafting = (
        model_counts(Case.of(resolved(*model, *more))) for more in ((), ON, DRAFTS)
    )
    assert round((trained.trained - plain.trained) / 1e9, 1) == 11.6
    assert (drafting.held, drafting.trained) == (trained.held, plain.trained)


@pytest.mark.parametrize(
    "model", ["nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", "Qwen/Qwen3.5-35B-A3B"]
)
def test_a_rehearsal_keeps_the_loss(model):
    stated = cfg(mtp_num_layers=5, mtp_use_repeated_layer=True, mtp_detach_heads=True)
    real = resolved(f"policy.model_name={model}", *stated)
    tiny = ResolvedConfig.of(tiny_recipe(real, Layout(1)))
    assert tiny.fields.mtp == real.fields.mtp and tiny.why_no_mtp is None
