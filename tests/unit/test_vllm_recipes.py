"""What a recipe asks of vLLM, and what `check` says about that."""

import json
import re

import pytest

from nemo_rl_moe.config import load_recipe
from nemo_rl_moe.config.inactive import ENGINE, RESOURCES, VLLM_CFG, VLLM_KWARGS
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.engines.vllm import install as vllm_install
from nemo_rl_moe.engines.vllm import spec as vllm_spec
from nemo_rl_moe.engines.vllm.spec import VllmLayout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.commands import document, run
from tests.support.rig import cfg, findings

HF = "policy.hf_config_overrides"
VLLM = ["policy.generation.backend=vllm", f"{HF}.head_dim=32"]
CUDA, REPLAY = "cluster.device=cuda", "policy.router_replay.enabled=true"
DENSE = ["policy.model_name=random:llama", *cfg(expert_model_parallel_size=1)]


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    monkeypatch.setattr(vllm_spec, "why_no_vllm", lambda _device: None)
    monkeypatch.setattr(vllm_install, "_packages_of", lambda _python: {"vllm": "0.32.0"})


def under(section, **values):
    return [f"{section}.{name}={json.dumps(value)}" for name, value in values.items()]


def sized(ranks, tp=1, pp=1, ep=1):
    """vLLM's sizes, beside a policy that fits any number of ranks."""
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "expert_parallel_size": ep}
    policy = [f"cluster.gpus_per_node={ranks}", *cfg(expert_model_parallel_size=1)]
    return [*policy, *under(VLLM_CFG, **sizes)]


def plan_of(*overrides):
    return ResolvedConfig.of(read_recipe("quickstart", [*VLLM, *overrides]))


def test_the_built_in_engine_takes_anything_in_the_keys_that_it_does_not_read():
    junk = {
        VLLM_CFG: {"precision": "fp4", "tensor_parallel_size": "many", "no_such_key": [1]},
        VLLM_KWARGS: {"model": 1},
        RESOURCES: {"num_nodes": -1, "cpus": 2},
        "policy.refit_buffer_size_gb": "large",
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in junk.items()]
    found = document("check", "quickstart", *overrides)["findings"]
    assert {each["key"]: each["level"] for each in found} == dict.fromkeys(junk, "note")
    assert (
        load_recipe("quickstart", overrides)["policy"]["generation"]["vllm_cfg"] == junk[VLLM_CFG]
    )
    assert document("plan", "quickstart", *overrides) == document("plan", "quickstart")


def test_with_vllm_each_key_is_validated_at_its_line(write):
    lines = [
        "defaults: grpo-qwen3-30ba3b-4n8g-vllm",
        "policy:",
        "  refit_buffer_size_gb: large",
        "  generation:",
        "    vllm_cfg:",
        "      tensor_paralel_size: 2",
        "      gpu_memory_utilization: 60",
        "      precision: fp4",
        "    vllm_kwargs:",
        "      dtype: half",
    ]
    found = findings(write("a.yaml", "\n".join(lines)))
    said = {int(each.source.rpartition(":")[2]): each.message for each in found}
    assert said.keys() == {3, 6, 7, 8, 10}
    assert "Did you mean tensor_parallel_size?" in said[6]
    assert "less than or equal to 1" in said[7]


def test_the_spec_has_the_recipes_values_in_their_types():
    resolved = plan_of(
        CUDA,
        *sized(8, tp="2", pp=2.0, ep=4),
        *under(VLLM_CFG, gpu_memory_utilization="0.5", enforce_eager="TRUE", precision="float16"),
        *under(VLLM_CFG, max_model_len=4000, stall_timeout_seconds=5, enable_prefix_caching=False),
        *under(VLLM_CFG, env_vars={"A": True, "B": 2, "GONE": None}),
        *under(VLLM_KWARGS, max_num_seqs="8", compilation_config={"mode": 0}, quantization=None),
        "policy.refit_buffer_size_gb=0.25",
    )
    vllm = resolved.engine
    assert (vllm.layout, vllm.dtype, vllm.stall_seconds) == (VllmLayout(8, 2, 2, 4), "float16", 5)
    assert (vllm.max_model_len, resolved.bucket_bytes) == (512, 268_435_456)
    assert vllm.env_vars == {"A": "1", "B": "2"}
    assert vllm.arguments == {
        "gpu_memory_utilization": 0.5,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "max_num_seqs": 8,
        "compilation_config": {"mode": 0},
    }


def test_the_defaults_on_each_device():
    on_gpu, on_cpu = plan_of(CUDA, "policy.precision=bfloat16").engine, plan_of().engine
    assert on_gpu.arguments == {"gpu_memory_utilization": 0.6, "enforce_eager": False}
    assert on_cpu.arguments == {"enforce_eager": True}
    assert (on_gpu.dtype, on_cpu.dtype, on_cpu.stall_seconds) == ("bfloat16", "float32", 20)
    assert on_gpu.stall_seconds == 300  # any step there may compile a kernel


def test_vllm_gives_the_layers_left_over_to_the_stages_before_the_last():
    assert VllmLayout(4, pp=4).stages(10) == [2, 3, 3, 2]
    assert VllmLayout(3, pp=3).stages(5) == [2, 2, 1]
    assert VllmLayout(1).stages(5) == [5]


ERRORS = {
    "replicas": (sized(6, tp=4), r"tensor 4 x pipeline 1 = 4 ranks, .* has 6 \(1 node x 6\).*=2,"),
    "expert replicas": (sized(4, tp=2, ep=8), "expert 8 x pipeline 1 = 8 ranks.*expert_\\w+=4,"),
    "pipeline replicas": (sized(3, pp=2), "pipeline_parallel_size=1, or a multiple of 2"),
    "ep and tp": (sized(4, tp=4, ep=2), "not a multiple of tensor_parallel_size = 4.*1, or 4"),
    "heads": (sized(8, tp=8), r"4 attention heads \(4 = 8 x 0 \+ 4\).*tensor_parallel_size=4"),
    "kv heads": (
        [*sized(4, tp=4), *under(HF, num_attention_heads=12, num_key_value_heads=6)],
        "6 KV heads.*tensor_parallel_size=2",
    ),
    "expert width": ([*sized(2, tp=2), f"{HF}.moe_intermediate_size=33"], "33 hidden units an"),
    "dense width": ([*DENSE, *sized(2, tp=2), f"{HF}.intermediate_size=65"], "65 hidden units a"),
    "vocabulary": (
        [*sized(3, tp=3, ep=3), *under(HF, num_attention_heads=6, num_key_value_heads=3)],
        "64 tokens, as vLLM pads them",
    ),
    "tp past the experts": ([*sized(4, tp=4), f"{HF}.num_experts=2"], "model's 2 experts"),
    "ep past the experts": (sized(16, ep=16), "more than the model's 8 experts"),
    "ep on dense": ([*DENSE, *sized(2, ep=2)], "is dense"),
    "stages": (sized(4, pp=4), "more than the model's 2 layers"),
    "replay with stages": ([*sized(2, pp=2), REPLAY], "routed experts.*Use 1"),
    "head width": ([f"{HF}.head_dim=16"], "16 wide.*hf_config_overrides.head_dim=32"),
    "hidden size": ([f"{HF}.hidden_size=72"], "multiples of 32.*hidden_size=96"),
    "prompt": (under(VLLM_CFG, max_model_len=100), "511 tokens.*max_input_seq_length=99"),
    # 2 layers x 2 KV heads x (32 + 32) values x 4 bytes
    "cache": (under(VLLM_KWARGS, kv_cache_memory_bytes=524287), "512 tokens x 1024 bytes = 524288"),
    "argument's type": (under(VLLM_KWARGS, max_num_seqs="all"), "valid integer"),
    "argument's spelling": ([f"{VLLM_KWARGS}={{max-num-seqs: 2}}"], "Did you mean max_num_seqs"),
    "in process": (
        [*sized(2, tp=2), "cluster.in_process=true"],
        "cluster.gpus_per_node=1 policy.generation.vllm_cfg.tensor_parallel_size=1$",
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_give_the_arithmetic_and_the_fix(name):
    overrides, message = ERRORS[name]
    (finding,) = findings("quickstart", *VLLM, *overrides)
    assert finding.level == "error"
    assert re.search(message, finding.message, re.DOTALL), finding.message


@pytest.mark.parametrize(
    "overrides",
    [
        sized(4, tp=4),  # each KV head twice
        sized(3, ep=3),  # 3, 3 and 2 experts
        [*sized(2, pp=2), f"{HF}.num_hidden_layers=3"],
        [*sized(2, tp=2, ep=2), f"{HF}.moe_intermediate_size=33"],  # experts stay whole
        [*sized(1), "cluster.in_process=true"],
        [f"{HF}.head_dim=16", CUDA],
        ["policy.model_name=random:deepseek_v3", f"{HF}.qk_nope_head_dim=24"],
        under(VLLM_KWARGS, kv_cache_memory_bytes=524288, enable_lora=False, kv_cache_dtype="auto"),
        under(ENGINE, buffer_size_gb=1e-9, expose_http_server=True, moe_router_group_topk=2),
    ],
)
def test_what_vllm_can_run_passes(overrides):
    assert findings("quickstart", *VLLM, *overrides) == []


REFUSED = {
    f"{VLLM_CFG}.kv_cache_dtype=fp8_e4m3": "use auto",
    f"{VLLM_CFG}.logprobs_mode=raw_logprobs": "use processed_logprobs",
    f"{VLLM_CFG}.expose_http_server=true": "Set it to false",
    f"{VLLM_CFG}.env_vars.VLLM_HOST_IP=127.0.0.2": "node's address",
    f"{VLLM_CFG}.env_vars.VLLM_NO_USAGE_STATS=0": "always off",
    f"{VLLM_CFG}.env_vars.CUDA_VISIBLE_DEVICES=0": "its own GPU",
    f"{VLLM_KWARGS}.tensor_parallel_size=2": "vllm_cfg.tensor_parallel_size instead",
    f"{VLLM_KWARGS}.data_parallel_backend=ray": "one process of vLLM for each rank",
    f"{VLLM_KWARGS}.hf_overrides={{rope_theta: 1}}": "policy.hf_config_overrides",
    f"{VLLM_KWARGS}.kv_cache_dtype=fp8": "use auto",
    f"{VLLM_KWARGS}.enable_sleep_mode=false": "remove it",
    f"{VLLM_KWARGS}.trust_remote_code=true": "remove it",
    f"{VLLM_KWARGS}.speculative_config={{method: eagle3, model: a/b}}": "set it to null",
    "policy.megatron_cfg.model_overrides.softmax_scale=0.5": "sample from another model",
}


@pytest.mark.parametrize("override", REFUSED)
def test_refusals_say_what_to_do(override):
    (finding,) = findings("quickstart", *VLLM, override)
    assert (finding.level, finding.key) == ("unsupported", override.partition("=")[0])
    assert REFUSED[override] in finding.message


@pytest.mark.parametrize(
    ("overrides", "level", "message"),
    [
        (["policy.generation.refit_transport=nixl"], "warning", "so nccl_reshard runs"),
        (["policy.generation.refit_transport=vllm_zmq_sparse"], "note", "a colocated engine is"),
        (["policy.generation.refit_transport=my.Plugin"], "note", "no transport plugin"),
        (
            [*under(VLLM_CFG, max_model_len=100), "data.max_input_seq_length=99"],
            "warning",
            "before policy.max_total_sequence_length = 512",
        ),
        (
            [CUDA, *under(VLLM_CFG, enforce_eager=False), *under(VLLM_KWARGS, enforce_eager=True)],
            "warning",
            "wins over",
        ),
        (under(VLLM_CFG, gpu_memory_utilization=0.5), "note", "the device is cpu"),
        (under(VLLM_CFG, enforce_eager=False), "note", "always eager"),
        (under(VLLM_CFG, use_deep_gemm=True), "note", "FP8"),
        (under(VLLM_CFG, env_vars={"NRL_REFIT_NUM_BUFFERS": 1}), "note", "only NeMo RL"),
        (under(ENGINE, max_tokens=8, buffer_size_gb=1), "note", "max_tokens has no effect"),
        ([CUDA, *under(ENGINE, max_tokens=8, buffer_size_gb=1)], "note", "config has no effect"),
    ],
)
def test_warnings_and_notes(overrides, level, message):
    (finding,) = document("check", "quickstart", *VLLM, *overrides)["findings"]
    assert finding["level"] == level
    assert message in finding["message"]


def test_a_shorter_max_model_len_bounds_the_completion():
    overrides = [*under(VLLM_CFG, max_model_len=100), "policy.generation.max_new_tokens=null"]
    assert plan_of(*overrides).longest_completion == 99


def test_speculating_with_the_mtp_layer_is_left_out_with_a_warning():
    stated = under(VLLM_KWARGS, speculative_config={"method": "deepseek_mtp"})
    (finding,) = document("check", "quickstart", *VLLM, *stated)["findings"]
    assert (finding["level"], "one token at a time" in finding["message"]) == ("warning", True)
    assert "speculative_config" not in plan_of(*stated).engine.arguments


def test_routing_replay_on_a_gpu_turns_prefix_caching_back_on_with_a_warning():
    stated = [REPLAY, *under(VLLM_CFG, enable_prefix_caching=False)]
    (finding,) = document("check", "quickstart", *VLLM, *stated, CUDA)["findings"]
    assert (finding["level"], finding["key"]) == ("warning", f"{VLLM_CFG}.enable_prefix_caching")
    assert plan_of(*stated, CUDA).engine.arguments["enable_prefix_caching"] is True
    assert plan_of(*stated).engine.arguments["enable_prefix_caching"] is False


def test_check_names_the_engine():
    said = run("check", "quickstart", *VLLM).stdout
    assert said.endswith("can run on 2 ranks (DP2 EP2), with vLLM colocated: 2 replicas.\n")


def test_explain_shows_no_credential_among_vllms_settings():
    stated = [f"{VLLM_CFG}.env_vars.HF_TOKEN=hush-hush", f"{VLLM_KWARGS}.hf_token=hush-hush"]
    said = run("explain", "quickstart", *VLLM, *stated).stdout
    assert (said.count("${oc.env:HF_TOKEN}"), "hush" in said) == (2, False)
