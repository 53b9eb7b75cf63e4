"""`plan`, held to published counts, to real tensors, and to `check`."""

import json
import subprocess
import sys

import numpy as np
import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.planner.activations import saved_by_head, saved_by_layers
from nemo_rl_moe.planner.answer import answer
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.planner.hardware import GIB, GPUS
from nemo_rl_moe.planner.memory import estimate
from nemo_rl_moe.policy.worker import Worker
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.launch import launch
from nemo_rl_moe.trainer.packing import share_step
from tests.support import memory_probes
from tests.support.commands import document, run
from tests.support.rig import ONE, cfg, findings, train_group

QWEN_30B, QWEN_235B, DEEPSEEK_V3 = (
    "grpo-qwen3-30ba3b-4n8g",
    "grpo-qwen3-235b-16n8g",
    "grpo-deepseek-v3-32n8g",
)
ONE_GPU = ["cluster.num_nodes=1", "cluster.gpus_per_node=1"]
BF16, LORA, FULL = (
    ["policy.precision=bfloat16"],
    cfg(peft__enabled=True),
    cfg(activation_checkpointing=True),
)
ATTENTION_LORA = [*LORA, *cfg(peft__target_modules=["linear_qkv", "linear_proj"])]
SHARD, SEQUENTIAL = cfg(moe_shard_expert_weights=True), cfg(moe_grouped_gemm=False)
UNSHARDED = cfg(optimizer__use_distributed_optimizer=False)
FP32_GRADIENTS = cfg(distributed_data_parallel_config__grad_reduce_in_fp32=True)


def model(family, **sizes):
    return [f"policy.model_name=random:{family}", f"policy.hf_config_overrides={json.dumps(sizes)}"]


def selective(*modules):
    return [*FULL, *cfg(recompute_granularity="selective", recompute_modules=modules)]


@pytest.mark.parametrize(
    ("name", "parameters", "experts"),
    [
        (QWEN_30B, 30_532_122_624, 28_991_029_248),
        (QWEN_235B, 235_093_634_560, 227_096_395_776),
        (DEEPSEEK_V3, 671_026_404_352, 653_908_770_816),
    ],
)
def test_the_published_layouts_fit_h100s_and_every_proposal_passes_check(name, parameters, experts):
    found = document("plan", name, "--gpu", "h100", "--host-memory", "1024")
    assert (found["parameters"], found["expert_parameters"], found["fits"]) == (
        parameters,
        experts,
        True,
    )
    times = [sum(each["seconds"].values()) for each in found["alternatives"]]
    assert len(times) == 4
    assert times == sorted(times)
    for each in [*found["alternatives"], found["fewest_nodes"]]:
        proposed = ResolvedConfig.of(read_recipe(name, each["overrides"]))
        assert findings(name, *each["overrides"]) == []
        assert (
            max(stage.peak for stage in estimate(Case.of(proposed)))
            == each["peak_bytes"]
            < 80 * GIB
        )
    if (fewer := found["fewest_nodes"]["nodes"] - 1) > 0:
        assert (
            document("plan", name, f"cluster.num_nodes={fewer}", "--host-memory", "1024")[
                "alternatives"
            ]
            == []
        )


def test_full_fine_tuning_does_not_fit_one_h100_and_it_says_what_would():
    overrides = [*ONE_GPU, *cfg(expert_model_parallel_size=1)]
    found = document("plan", QWEN_30B, *overrides, "--gpu", "h100")
    assert (found["fits"], found["alternatives"], found["largest_term"]["term"]) == (
        False,
        [],
        "optimizer",
    )
    assert found["peak_bytes"] > 16 * found["parameters"]
    assert 6 < found["fewest_nodes"]["nodes"] <= 8
    said = run("plan", QWEN_30B, *overrides).stdout
    assert "It does not fit" in said
    assert "It shrinks with more ranks" in said
    assert "#" * 30 + "!" in said


def test_a_layout_that_cannot_start_still_gets_proposals():
    found = document("plan", DEEPSEEK_V3, "cluster.num_nodes=24", "--gpu", "gb200")
    assert (found["fits"], len(found["cannot_start"])) == (False, 1)
    assert (
        findings(DEEPSEEK_V3, "cluster.num_nodes=24", *found["alternatives"][0]["overrides"]) == []
    )


def test_too_little_host_memory_is_named_and_a_hopeless_device_ends_the_search():
    found = document("plan", QWEN_235B, "--gpu", "141GiB", "--host-memory", "64")
    assert (found["fits"], found["largest_term"]["where"]) == (False, "host")
    assert document("plan", QWEN_30B, "--gpu", "4.01")["fewest_nodes"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h10"], "Did you mean h100? Use a100, h100, h200, b200, gb200, or a size"),
        (["--gpu", "-8"], "is not known"),
        (["--host-memory", "much"], "is not a size"),
        (["policy.hf_config_overrides.model_type=mamba"], "qwen3_moe"),
        (["policy.is_vlm=true"], "Only text models"),
    ],
)
def test_refusals(arguments, message):
    assert message in document("plan", QWEN_30B, *arguments, status=2)["findings"][0]["message"]


def test_it_needs_no_heavy_library():
    script = (
        "import sys; from nemo_rl_moe.cli import app; "
        f"app(['plan', '{QWEN_30B}'], standalone_mode=False); "
        "sys.exit(len({'torch', 'ray', 'megatron', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("overrides", "phase", "term", "factor"),
    [
        (FULL, "training", "activations", 0.03),
        (selective("moe_act"), "training", "activations", 0.91),
        (["policy.sequence_packing.train_mb_tokens=8192"], "training", "activations", 2),
        (cfg(context_parallel_size=2), "training", "logits", 0.5),
        (["policy.logprob_chunk_size=896"], "training", "logits", 0.27),
        (["policy.precision=float32"], "training", "weights", 2),
        (FP32_GRADIENTS, "training", "gradients", 2),
        (ATTENTION_LORA, "training", "gradients", 0),
        (SHARD, "saving", "weights", 0.47),
        (UNSHARDED, "update", "optimizer", 5.4),
        (cfg(optimizer__optimizer_cpu_offload=True), "training", "optimizer", 1 / 3),
        (
            ["policy.generation.mcore_generation_config.buffer_size_gb=20"],
            "generation",
            "KV cache",
            2,
        ),
    ],
)
def test_a_setting_moves_its_term(overrides, phase, term, factor):
    before, after = (
        estimate(Case.of(ResolvedConfig.of(read_recipe(QWEN_30B, each))))[0].device[phase][term]
        for each in ([], overrides)
    )
    assert after / before == pytest.approx(factor, rel=0.05, abs=0.02)


def test_gathered_experts_take_only_what_generation_leaves_below_the_peak():
    stated = [*SHARD, *FULL, "policy.generation.mcore_generation_config.buffer_size_gb=2"]
    (stage,) = estimate(Case.of(ResolvedConfig.of(read_recipe(QWEN_30B, stated))))
    layer, terms = 16 * 3 * 2048 * 768 * 2, stage.device["generation"]
    assert 0 < stage.gathered_layers < 48
    assert terms["gathered experts"] == stage.gathered_layers * layer
    assert 0 < stage.peak - sum(terms.values()) < layer


def test_the_host_holds_the_reference_the_offloaded_moments_and_a_checkpoint():
    stated = [*cfg(optimizer__optimizer_cpu_offload=True), "checkpointing.enabled=true"]
    (stage,), (plain,) = (
        estimate(Case.of(ResolvedConfig.of(read_recipe(QWEN_30B, each)))) for each in (stated, [])
    )
    host, optimizer = stage.host["saving"], plain.device["saving"]["optimizer"]
    assert (host["reference"], host["checkpoint"]) == (2 * stage.trained, optimizer)
    assert host["optimizer"] + stage.device["saving"]["optimizer"] == pytest.approx(optimizer)


def test_earlier_stages_hold_more_microbatches_and_uneven_routing_costs_more():
    resolved = ResolvedConfig.of(read_recipe(QWEN_30B, cfg(pipeline_model_parallel_size=4)))
    even, uneven = (
        [s.device["training"]["activations"] for s in estimate(Case.of(resolved, imbalance=x))]
        for x in (1, 2)
    )
    assert np.divide(even, even[-1]) == pytest.approx([4, 3, 2, 1])
    assert uneven[0] > 1.3 * even[0]
    assert answer(resolved, GPUS["h100"], None)["seconds"]["bubble"] > 0


# The sizes are large enough that the padding of Megatron's buffers stays under the 1%.
WIDE = {"hidden_size": 128, "vocab_size": 101}
QWEN, DEEPSEEK = model("qwen3_moe", **WIDE), model("deepseek_v3", **WIDE, num_hidden_layers=3)
GRANITE = model("granitemoe", **WIDE, tie_word_embeddings=True)
RESTING = {
    "qwen3-moe": (QWEN, ONE),
    "bf16-ep-dp": ([*QWEN, *BF16], Layout(4, ep=2)),
    "bf16-fp32-gradients-unsharded": (
        [*QWEN, *BF16, *FP32_GRADIENTS, *UNSHARDED],
        Layout(2, tp=2, etp=2),
    ),
    "tp-past-kv-heads-frozen-router": (
        [*QWEN, *cfg(freeze_moe_router=True)],
        Layout(4, tp=4, ep=2),
    ),
    "sgd-sequential": (
        [*QWEN, *SEQUENTIAL, *UNSHARDED, *cfg(optimizer__optimizer="sgd")],
        Layout(2, ep=2),
    ),
    "sharded-experts": ([*QWEN, *SHARD, *BF16], Layout(3)),
    "granite-tied-pp": (GRANITE, Layout(4, pp=2, cp=2)),
    "granite-lora-sharded": ([*GRANITE, *LORA, *SHARD, *cfg(peft__dim=32)], Layout(4, tp=2, etp=2)),
    "deepseek": (
        [*DEEPSEEK, *cfg(num_layers_in_last_pipeline_stage=1)],
        Layout(4, tp=2, pp=2, ep=2),
    ),
    "glm-5-frozen-indexers": (model("glm_moe_dsa", **WIDE), Layout(2, tp=2, ep=2)),
    "moonlight-lora": (
        [*model("deepseek_v3", **WIDE, q_lora_rank=None), *LORA, *cfg(peft__dim=32)],
        Layout(2, tp=2),
    ),
    "qwen2": (model("qwen2", **WIDE), Layout(2, tp=2)),
    "qwen3": (model("qwen3", **WIDE), Layout(2, pp=2)),
    "llama": ([*model("llama", **WIDE, tie_word_embeddings=True), *BF16], Layout(2)),
    "gpt-oss": (model("gpt_oss", **WIDE), Layout(2, tp=2, etp=2)),
    "qwen3-next": (model("qwen3_next", **WIDE), Layout(2, tp=2, ep=2)),
    "qwen4": (model("qwen4_moe", **WIDE), Layout(4, tp=2, pp=2, ep=2)),
    "nemotron": (model("nemotron_h", **WIDE, moe_latent_size=32), Layout(4, tp=2, pp=2)),
}


@pytest.mark.rotating(core=["qwen3-moe", "bf16-ep-dp", "granite-tied-pp", "moonlight-lora"])
@pytest.mark.parametrize("name", RESTING)
def test_parameters_equal_the_built_models_and_resting_bytes_are_within_one_percent(rig, name):
    overrides, layout = RESTING[name]
    policy, stages = (
        rig.policy(*overrides, layout=layout),
        estimate(Case.of(ResolvedConfig.of(rig.recipe(*overrides, layout=layout)))),
    )
    for _ in range(2):
        policy.train([train_group([1, 2], [[3, 4], [5]], [1.0, -1.0])])
    errors, per_stage = [], layout.ranks // layout.pp
    for rank, built in enumerate(policy.each(Worker.describe)):
        assert (built.parameters, built.trainable) == (
            stages[rank // per_stage].parameters,
            stages[rank // per_stage].trained,
        )
    for rank, real in enumerate(policy.each(memory_probes.resting_bytes)):
        errors += [
            stages[rank // per_stage].device["saving"][term] / size - 1
            for term, size in real.items()
        ]
    print(f"resting {name}: {max(errors, key=abs):+.2%}")
    assert max(map(abs, errors)) < 0.01


BIG = {
    "hidden_size": 256,
    "vocab_size": 1000,
    "head_dim": 32,
    "num_attention_heads": 8,
    "intermediate_size": 384,
}
MOE = model("qwen3_moe", **BIG, moe_intermediate_size=96, num_experts_per_tok=4)
LATENT = model(
    "deepseek_v3",
    **BIG,
    num_key_value_heads=8,
    q_lora_rank=96,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    v_head_dim=32,
)
DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MAMBA = {"mamba_head_dim": 64, "ssm_state_size": 64, "n_groups": 2}
# name: overrides, layout, and the tokens of a prompt and of a completion
SAVED = {
    "moe": (MOE, ONE, 16, 40),
    "long-prompts": (MOE, ONE, 100, 4),
    "unshared-prompts": ([*MOE, "policy.share_prompts=false"], ONE, 30, 10),
    "narrow": (model("qwen3_moe"), ONE, 16, 40),
    "long-completions": (model("qwen3_moe"), ONE, 50, 400),
    "latent-long": (model("deepseek_v3"), ONE, 150, 200),
    "large-vocabulary": (model("qwen3_moe", vocab_size=20000), ONE, 8, 30),
    "chunked": (
        [*model("qwen3_moe", vocab_size=20000), "policy.logprob_chunk_size=16"],
        ONE,
        8,
        30,
    ),
    "top-p": ([*model("qwen3_moe", vocab_size=5000), "policy.generation.top_p=0.9"], ONE, 8, 30),
    "bf16": ([*MOE, *BF16], ONE, 8, 8),
    "sequential": ([*MOE, *SEQUENTIAL], ONE, 16, 40),
    "lora": ([*MOE, *LORA], ONE, 16, 40),
    "granite-attention-lora": (
        [*model("granitemoe", **BIG, num_hidden_layers=6), *ATTENTION_LORA],
        ONE,
        16,
        40,
    ),
    "full": ([*MOE, *FULL], ONE, 16, 40),
    "block": ([*MOE, *FULL, *cfg(model_overrides__recompute_method="block")], ONE, 16, 40),
    "core-attn-moe-act": ([*MOE, *selective("core_attn", "moe_act")], ONE, 16, 40),
    "moe-layernorm": ([*MOE, *selective("moe", "layernorm")], ONE, 16, 40),
    "latent": (LATENT, ONE, 16, 40),
    "sparse-latent": (
        [
            *LATENT,
            "policy.model_name=random:glm_moe_dsa",
            "policy.hf_config_overrides.index_topk=16",
        ],
        ONE,
        50,
        200,
    ),
    "latent-recomputed": (
        [*LATENT, *selective("mla_up_proj", "shared_experts", "mlp")],
        ONE,
        16,
        40,
    ),
    "dense": (model("llama", **BIG), ONE, 16, 40),
    "windows-and-sinks": (model("gpt_oss", **BIG, sliding_window=128), ONE, 50, 400),
    "all-heads-norm": (model("olmoe", **BIG), ONE, 16, 40),
    "delta-net": (model("qwen3_5_moe", **BIG, **DELTA_NET), ONE, 64, 192),
    "delta-net-recomputed": (
        [*model("qwen3_5", **BIG, **DELTA_NET), *selective("core_attn")],
        ONE,
        64,
        192,
    ),
    "qwen4": (model("qwen4_moe", **BIG, **DELTA_NET, indexer_head_dim=32), ONE, 64, 192),
    "mamba": (model("nemotron_h", **BIG, **MAMBA, moe_latent_size=64), ONE, 64, 192),
    "tp-ep": (MOE, Layout(2, tp=2, ep=2), 16, 40),
    "tp-etp-2d": (
        [*MOE, *cfg(moe_token_dispatcher_type="alltoall_2d")],
        Layout(2, tp=2, etp=2),
        16,
        40,
    ),
    "cp-allgather": (
        [*MOE, *cfg(moe_token_dispatcher_type="allgather")],
        Layout(2, cp=2, ep=2),
        16,
        40,
    ),
    "sharded-experts": ([*MOE, *SHARD], Layout(2, cp=2), 16, 40),
}


@pytest.mark.rotating(core=["moe", "bf16", "lora", "full", "latent", "delta-net", "mamba", "tp-ep"])
@pytest.mark.parametrize("name", SAVED)
def test_activation_bytes_are_within_fifteen_percent_of_what_autograd_saves(rig, name):
    overrides, layout, prompt, completion = SAVED[name]
    workload = [
        "grpo.num_prompts_per_step=2",
        "grpo.num_generations_per_prompt=4",
        "policy.generation.max_new_tokens=400",
    ]
    overrides = [
        *overrides,
        *workload,
        "policy.max_total_sequence_length=512",
        "policy.sequence_packing.train_mb_tokens=4096",
    ]
    policy, draw = rig.policy(*overrides, layout=layout), np.random.default_rng(0).integers
    (share,) = share_step(
        [train_group(draw(13, size=prompt), draw(13, size=(4, completion))) for _ in range(2)],
        policy.spec,
    )
    saved = policy.each(memory_probes.saved_bytes, *share.trained, share.totals)
    real = np.mean([sum(size for size, _ in rank) for rank in saved])
    case = Case.of(
        ResolvedConfig.of(rig.recipe(*overrides, layout=layout)), prompt, completion, imbalance=1
    )
    error = (saved_by_layers(case, 0)[0] + saved_by_head(case)[0]) / real - 1
    print(f"activations {name}: {error:+.1%}")
    assert abs(error) < 0.15, saved[0][:40]


def test_train_warns_before_it_builds_and_then_prints_the_estimate_beside_the_peak(
    rig, tmp_path, capsys
):
    class Small:
        def start(self, spec, heed_memory):
            heed_memory(GIB // 2)
            assert (
                "warning: a rank may need 0.7 GiB, and has 0.5. The largest term"
                in capsys.readouterr().out
            )
            return rig.cluster.start(spec, heed_memory)

    launch(rig.recipe(f"logger.log_dir={tmp_path}"), Small())
    said = capsys.readouterr().out
    assert said.count("GiB at the peak so far, 0.70 estimated.") == 1
    assert "warning" not in said
