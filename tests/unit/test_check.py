"""What `check` finds, and that it reports all of it at once."""

import re
import threading

import huggingface_hub
import pytest

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.config.keys import all_keys
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models import source
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import document, run
from tests.support.distillation import top_k
from tests.support.dtensor import DTENSOR
from tests.support.rig import CFG, cfg, findings, laid_out

HF = "policy.hf_config_overrides"
FIVE_LAYERS = [f"{HF}.num_hidden_layers=5", *laid_out(Layout(2, pp=2))]

ENGINE = "policy.generation.mcore_generation_config"
VLLM = ["policy.generation.backend=vllm", f"{HF}.head_dim=32"]
ERRORS = {
    "expert grid": (
        laid_out(Layout(2, pp=2, ep=2)),
        r"pipeline 2 x expert 2 x expert-tensor 1 = 4 ranks, .* has 2 \(1 node x 2\)",
    ),
    "dense grid": (laid_out(Layout(2, tp=2, cp=2)), "tensor 2 x context 2 x pipeline 1 = 4 ranks"),
    "experts": (laid_out(Layout(3, ep=3)), "8 experts.*expert_model_parallel_size=2"),
    "expert width": (laid_out(Layout(3, etp=3)), "64 hidden units an expert"),
    "heads": (laid_out(Layout(8, tp=8)), "4 attention heads"),
    "kv heads": ([f"{HF}.num_attention_heads=6", *laid_out(Layout(3, tp=3))], "2 KV heads"),
    "dense width": (
        [
            "policy.model_name=random:llama",
            f"{HF}.intermediate_size=65",
            *laid_out(Layout(2, tp=2)),
        ],
        "65 hidden",
    ),
    "ep on dense": (["policy.model_name=random:llama"], "is dense"),
    "uneven": (
        FIVE_LAYERS,
        "5 layers over 2 .*first_pipeline_stage=3 and num_layers_in_last_pipeline_stage=2",
    ),
    "too many stages": (laid_out(Layout(4, pp=4)), "more than the model's 2 layers"),
    "stage size without stages": (
        cfg(num_layers_in_last_pipeline_stage=1),
        "last_pipeline_stage=null",
    ),
    "sp without tp": (cfg(sequence_parallel=True), "needs tensor_model_parallel_size above 1"),
    "experts without sp": (cfg(tensor_model_parallel_size=2), "sequence_parallel=true"),
    "batch": (["policy.train_global_batch_size=100"], "16 prompts x 16 generations = 256"),
    "on policy": (
        ["policy.train_global_batch_size=128", "loss_fn.force_on_policy_ratio=true"],
        "one optimizer step",
    ),
    "microbatch": (["policy.sequence_packing.train_mb_tokens=8"], "cannot hold a sequence"),
    "positions": (["policy.max_total_sequence_length=5000"], "4096 positions"),
    "cache": (["policy.generation.mcore_generation_config.buffer_size_gb=1e-6"], "512 bytes"),
    "stop token": (["policy.generation.stop_token_ids=[13]"], "13 tokens"),
    "gspo": (
        ["loss_fn.sequence_level_importance_ratios=true"],
        "conflicts with loss_fn.token_level_loss",
    ),
    "tis": (
        [
            "loss_fn.truncated_importance_sampling_type=tis",
            "loss_fn.truncated_importance_sampling_ratio=2",
        ],
        "correction=true",
    ),
    "no lr": (cfg(optimizer__lr=None), "must be stated"),
    "min lr": (cfg(optimizer__min_lr=1.0, scheduler__lr_decay_style="cosine"), "above lr"),
    "sgd": (cfg(optimizer__optimizer="sgd"), "use_distributed_optimizer=false"),
    "softmax bias": (cfg(moe_router_enable_expert_bias=True), "sigmoid"),
    "top-k": (cfg(model_overrides={"moe_router_topk": 9}), "the 8 experts"),
    "recompute": (
        cfg(
            activation_checkpointing=True,
            recompute_granularity="selective",
            recompute_modules=["mla_up_proj"],
        ),
        "needs multi_latent",
    ),
    "lora target": (
        cfg(peft__enabled=True, peft__target_modules=["q_proj"]),
        "matches no projection.*linear_qkv",
    ),
    "lora stage": (
        [*cfg(peft__enabled=True, peft__target_modules=["*.0.*"]), *laid_out(Layout(2, pp=2))],
        "nothing to train",
    ),
    "doubled override": (cfg(model_overrides={"expert_model_parallel_size": 1}), "doubles a key"),
    "data file": (
        ["data.train.dataset_name=gsm8k", "data.train.data_path=no/such.jsonl"],
        "is not a file",
    ),
    "model folder": (["policy.model_name=/no/such"], "neither a folder nor a hub name"),
}
UNSUPPORTED = {
    "policy.megatron_cfg.enabled=false": "Set it to true, or enable dtensor_cfg",
    f"{ENGINE}.fp8_cfg.enabled=true": "fp8_cfg.enabled=false",
    f"{ENGINE}.moe_router_group_topk=2": "differs from the policy's",
    "policy.generation.bad_words=[darn]": "barred",
    f"{CFG}.mtp_num_layers=1": "no multi-token-prediction layer",
    f"{CFG}.model_overrides.window_size=4": "not a field that can be overridden",
    "data.train.dataset_name=gsm8": "Did you mean gsm8k",
    f"{HF}.model_type=jamba": "jamba",
    f"{HF}.quantization_config.quant_method=awq": "awq",
    f"{HF}.rope_scaling.rope_type=longrope": "longrope",
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_give_the_arithmetic_or_the_fix(name):
    overrides, message = ERRORS[name]
    (finding,) = findings("quickstart", *overrides)
    assert finding.level == "error"
    assert re.search(message, finding.message, re.DOTALL), finding.message


@pytest.mark.parametrize("override", UNSUPPORTED)
def test_unsupported_settings_say_what_to_do(override):
    (finding,) = findings("quickstart", override)
    assert finding.level == "unsupported"
    assert "command line" in str(finding)
    assert UNSUPPORTED[override] in finding.message


def test_the_two_grids_are_independent():
    assert findings("quickstart", *laid_out(Layout(4, tp=2, ep=4, etp=1))) == []


@pytest.mark.parametrize(("layers", "stages"), [(5, 2), (61, 16), (61, 7), (94, 8), (7, 6), (9, 4)])
def test_the_suggested_split_passes(layers, stages):
    overrides = [f"{HF}.num_hidden_layers={layers}", *laid_out(Layout(stages, pp=stages))]
    (finding,) = findings("quickstart", *overrides)
    assert (
        findings(
            "quickstart",
            *overrides,
            *(f"{CFG}.{fix}" for fix in re.findall(r"num_layers\w+=\w+", finding.message)),
        )
        == []
    )


def test_a_suggested_size_also_suits_the_model():
    (finding,) = findings("grpo-deepseek-v3-32n8g", "cluster.num_nodes=24")
    fixes = re.findall(r"\w+_size=\d+", finding.message)
    assert fixes == ["pipeline_model_parallel_size=6", "expert_model_parallel_size=4"]
    assert all(
        findings("grpo-deepseek-v3-32n8g", "cluster.num_nodes=24", f"{CFG}.{fix}") == []
        for fix in fixes
    )


def test_every_finding_comes_at_once_with_its_line(write):
    lines = [
        "defaults: grpo-qwen3-30ba3b-4n8g",
        "grpo: {sed: 1}",
        "loss_fn: {ratio_clip_max: wide}",
        "policy:",
        "  train_global_batch_size: 7",
        "  generation: {bad_words: [x]}",
        "  megatron_cfg: {expert_model_parallel_size: 3}",
    ]
    found = findings(write("a.yaml", "\n".join(lines)))
    assert sorted(int(finding.source.rpartition("a.yaml:")[2]) for finding in found) == [
        2,
        3,
        5,
        6,
        7,
        7,
    ]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (cfg(apply_rope_fusion=True), "our own fused kernels"),
        (cfg(peft__dim=4), "peft.enabled is false"),
        (cfg(moe_aux_loss_coeff=0.1), "moe_router_load_balancing_type is none"),
        (cfg(moe_permute_fusion=True), "switched off"),
        (cfg(virtual_pipeline_model_parallel_size=1), "1F1B"),
        (["policy.generation.refit_transport=nixl"], "nothing is transferred"),
        (cfg(track_moe_metrics=True), "always logged"),
        (["env.should_mask_flagged_samples=false"], "NeMo Gym"),
        ([f"{ENGINE}.expert_model_parallel_size=2"], "the policy's own model"),
        ([f"{ENGINE}.transformer_impl=inference_optimized"], "the policy's own model"),
        (["grpo.batch_multiplier=2"], "use_dynamic_sampling is off"),
        ([f"{HF}.router_aux_loss_coef=0.001"], "does not read it"),
    ],
)
def test_a_key_without_effect_is_noted(overrides, reason):
    (note,) = findings("quickstart", *overrides, level="note")
    assert reason in note.message
    assert note.key == overrides[0].partition("=")[0]


@pytest.mark.parametrize(
    ("override", "instead"),
    [
        (f"{CFG}.moe_enable_deepep=true", "all-to-all"),
        (f"{CFG}.moe_token_dispatcher_type=flex", "alltoall runs"),
        (f"{CFG}.model_overrides.moe_token_dispatcher_type=flex", "alltoall runs"),
        (f"{ENGINE}.tensor_model_parallel_size=2", "tensor_model_parallel_size = 1"),
        (f"{CFG}.moe_flex_dispatcher_backend=hybridep", "alltoall runs"),
        ("data_plane.enabled=true", "Ray's object store"),
        (f"{CFG}.fine_grained_activation_offloading=true", "stay on the device"),
        (f"{CFG}.virtual_pipeline_model_parallel_size=2", "1F1B"),
        (f"{CFG}.pipeline_model_parallel_layout=Et|tL", "as evenly as possible"),
        (f"{CFG}.distributed_data_parallel_config.use_custom_fsdp=true", "DDP runs"),
        (f"{ENGINE}.num_speculative_tokens=2", "one at a time"),
    ],
)
def test_another_way_to_the_same_numbers_runs_with_a_warning(override, instead):
    assert findings("quickstart", override) == []
    (warning,) = findings("quickstart", override, level="warning")
    assert instead in warning.message


def test_the_most_even_split_stands_in_for_a_pipeline_layout_and_reaches_the_ranks():
    layout = cfg(pipeline_model_parallel_layout="Et|ttttL")
    resolved = ResolvedConfig.of(read_recipe("quickstart", [*FIVE_LAYERS, *layout]))
    assert [finding for finding in check(resolved) if finding.blocks] == []
    assert resolved.stages == [3, 2]
    assert list(resolved.model_overrides.values()) == [3, 2]
    stated = cfg(num_layers_in_first_pipeline_stage=1)
    assert ResolvedConfig.of(
        read_recipe("quickstart", [*FIVE_LAYERS, *layout, *stated])
    ).stages == [1, 4]


@pytest.mark.parametrize(
    "path", [path for path, key in all_keys() if key.choices and "data." not in path]
)
def test_a_wrong_choice_lists_only_the_values_that_run(path):
    value = "[wrong]" if path.endswith("_modules") else "wrong"
    engine = VLLM if ".vllm_cfg." in path else DTENSOR if ".dtensor_cfg." in path else []
    if path.startswith("policy.optimizer.kwargs."):
        fused_adam = "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"
        engine = [*DTENSOR, f"policy.optimizer.name={fused_adam}"]
    engine = top_k("random:llama") if path == "loss_fn.kl_type" else engine
    (error,) = [
        finding
        for finding in findings("quickstart", *engine, f"{path}={value}")
        if "wrong" in finding.message
    ]
    for choice in re.split(", | or ", error.message.partition("it must be ")[2].rstrip(".")):
        tried = read_recipe("quickstart", [*engine, f"{path}={value.replace('wrong', choice)}"])
        assert not any(finding.blocks for finding in tried.findings)
        assert [
            finding for finding in check(ResolvedConfig.of(tried)) if finding.level == "unsupported"
        ] == []


def test_a_misplaced_data_key_names_what_would_be_used():
    (finding,) = findings("quickstart", "data.dataset_name=gsm8k", level="error")
    assert re.search(
        r"data\.train\.dataset_name = DigitReversal \(.*quickstart\.yaml:\d+\)", finding.message
    )


def test_a_silent_hub_skips_the_shape_rules_and_says_so(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: released.wait(60))
    monkeypatch.setattr(source, "HUB_DEADLINE_SECONDS", 0.1)
    overrides = ["policy.model_name=nobody/nothing", *laid_out(Layout(2, pp=2, ep=2))]
    (warning,) = findings("quickstart", *overrides, level="warning")
    assert "did not answer" in warning.message
    assert "Skipped the rules on experts" in warning.message
    assert len(findings("quickstart", *overrides)) == 1
    said = run("check", "quickstart", overrides[0]).output
    assert "can run" not in said
    assert "only partly checked" in said
    assert "LoRA targets" in document("check", "quickstart", overrides[0])["unchecked"]
    released.set()


@pytest.mark.parametrize(
    ("key", "suggested"),
    [
        ("data.train.planner", None),
        ("grpo.HF_TOKEN", None),
        ("policy.critic_head", None),
        ("grpo.sede", "seed"),
        ("grpo.max_steps", "max_num_steps"),
        ("policy.precison", "precision"),
    ],
)
def test_a_suggestion_for_an_unknown_key_is_plausible_or_absent(key, suggested):
    (finding,) = [each for each in findings("quickstart", f"{key}=1") if each.key == key]
    assert (f"Did you mean {suggested}?" if suggested else "lists every key") in finding.message


def test_that_a_recipe_cannot_run_at_all_comes_first():
    found = findings("quickstart", *cfg(tensor_model_parallel_size=3, mtp_num_layers=1))
    assert [(each.level, each.key) for each in found[:1]] == [
        ("unsupported", f"{CFG}.mtp_num_layers")
    ]
    assert found[1].level == "error"
