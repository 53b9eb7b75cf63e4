"""Transformers is the oracle for every model family."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.types import Sampling
from tests.support import probes
from tests.support.rig import cfg, train_group
from tests.support.tiny_models import CONFIGS, hf_greedy, hf_logprobs

RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(37, size=19).tolist()
COMPLETIONS = [RANDOM.integers(37, size=size).tolist() for size in (1, 9, 150)]
LONG = ["policy.max_total_sequence_length=256", "policy.sequence_packing.train_mb_tokens=256"]


def expected_logprobs(model):
    return torch.cat([hf_logprobs(model, PROMPT, completion) for completion in COMPLETIONS])


def assert_matches(policy, model):
    found = policy.logprobs(train_group(PROMPT, COMPLETIONS))
    np.testing.assert_allclose(found, expected_logprobs(model).detach(), atol=1e-4, rtol=0)


@pytest.mark.rotating(
    core=[
        "qwen3_moe",
        "deepseek_v3",
        "gpt_oss",
        "qwen3_next",
        "nemotron_h",
        "glm_moe_dsa",
        "gemma4",
    ]
)
@pytest.mark.parametrize("name", CONFIGS)
def test_logprobs_greedy_tokens_and_gradients_agree_with_transformers(rig, tiny, tmp_path, name):
    stated = "policy.generation.max_new_tokens=20", "loss_fn.reference_policy_kl_penalty=0"
    policy, model = rig.policy(tiny.override(name), *LONG, *stated), tiny.model(name)
    assert_matches(policy, model)
    prompts = [PROMPT, PROMPT[:3], PROMPT[5:]]
    greedy = [
        group[0].tokens.tolist() for group in policy.generate(prompts, 1, Sampling(temperature=0))
    ]
    assert greedy == [hf_greedy(model, prompt, 20, {11}) for prompt in prompts]

    # Transformers has each sequence by itself, and we share their prompt.
    advantages = [1.0, -2.0, 0.5]
    _, found = policy.train([train_group(PROMPT, COMPLETIONS, advantages)])
    expected = gradients_by_our_names(model, advantages, policy.spec, tmp_path)
    assert found.keys() == expected.keys()
    # Behind a delta net, a small element rounds as the tensor's largest does.
    share = 5e-5 if name.startswith(("qwen3_next", "qwen3_5", "qwen4")) else 0
    if name == "gemma4_small":  # Transformers' own float32 is 2.7e-5 from its float64
        share = 1e-4
    for key, gradient in expected.items():
        atol = max(1e-5, share * float(abs(gradient).max()))
        np.testing.assert_allclose(found[key], gradient, atol=atol, rtol=1e-4, err_msg=key)

    metrics, _ = policy.train(policy.rollout(prompts, 4))
    assert 1 <= metrics["token_mult_prob_error"] < 1.0001


def gradients_by_our_names(model, advantages, spec, folder):
    """Read as weights are, which the log-probabilities have shown to be right."""
    weights = torch.tensor(np.repeat(advantages, list(map(len, COMPLETIONS))))
    model.zero_grad()
    (-(expected_logprobs(model) * weights).mean()).backward()
    return read_gradients(model, spec, folder)


def read_gradients(model, spec, folder):
    """Transformers' gradients by our names. It gives an indexer none, and so must we."""
    gradients = {key: each.grad for key, each in model.named_parameters()}
    assert all((each is None) == (".indexer." in key) for key, each in gradients.items())
    gradients = {key: each.contiguous() for key, each in gradients.items() if each is not None}
    gradients |= {key: each for key, each in model.named_buffers() if "layer_scalar" in key}
    save_file(gradients, folder / "model.safetensors")
    stored = BaseWeights(spec.model, spec.fields, folder, 0)
    untrained = "correction_bias", "tid2eid", ".indexer.", "layer_scalar"
    return {key: stored.read(key) for key in stored.shapes if not any(x in key for x in untrained)}


def test_a_family_added_as_one_module_agrees_with_transformers_under_tp(rig, tiny, monkeypatch):
    monkeypatch.setitem(CONFIGS, "mistral", {"model_type": "mistral", "sliding_window": 7})
    probes.add_mistral()
    rig.cluster.call_bare(probes.add_mistral, [()] * 2)
    try:
        policy = rig.policy(tiny.override("mistral"), *LONG, layout=Layout(2, tp=2))
        assert_matches(policy, tiny.model("mistral"))
        metrics, _ = policy.train(policy.rollout([PROMPT], 4))
        assert 1 <= metrics["token_mult_prob_error"] < 1.0001
    finally:
        probes.remove_mistral()
        rig.cluster.call_bare(probes.remove_mistral, [()] * 2)


def test_each_rank_loads_its_own_part(rig, tiny):
    layout = Layout(4, tp=2, pp=2, ep=2)
    policy = rig.policy(tiny.override("granitemoe"), *LONG, layout=layout)
    assert_matches(policy, tiny.model("granitemoe"))
    last = policy.each(probes.weights)[3]
    assert {name.split(".")[2] for name in last if "layers" in name} == {"1"}
    assert {name.split(".")[5] for name in last if "experts" in name} == set("4567")
    assert last["model.layers.1.self_attn.o_proj.weight"].shape == (48, 24)


def rewritten(tiny, name, folder, change):
    shutil.copytree(tiny.folder(name), folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return f"policy.model_name={folder}"


@pytest.mark.parametrize("grouped", [True, False])
def test_fused_and_per_expert_files_load_alike_and_a_missing_tensor_is_named(
    rig, tiny, tmp_path, grouped
):
    model = tiny.model("qwen3_moe")
    fused = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    separate = {key: tensor for key, tensor in fused.items() if ".experts." not in key}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        for index in range(8):
            parts = [
                *fused[f"{prefix}.gate_up_proj"][index].chunk(2),
                fused[f"{prefix}.down_proj"][index],
            ]
            for kind, part in zip(["gate", "up", "down"], parts, strict=True):
                separate[f"{prefix}.{index}.{kind}_proj.weight"] = part.clone()
    for form, tensors, lost in [
        ("fused", fused, "down_proj"),
        ("separate", separate, "5.up_proj.weight"),
    ]:
        whole = rewritten(tiny, "qwen3_moe", tmp_path / form, lambda _, tensors=tensors: tensors)
        assert_matches(
            rig.policy(whole, *LONG, *cfg(moe_grouped_gemm=grouped), layout=Layout(2, tp=2, etp=2)),
            model,
        )
        del tensors[f"model.layers.1.mlp.experts.{lost}"]
        with pytest.raises(InputError, match=rf"model\.layers\.1\.mlp\.experts\.{lost}"):
            rig.policy(
                rewritten(
                    tiny, "qwen3_moe", tmp_path / f"{form}-less", lambda _, tensors=tensors: tensors
                )
            )


def test_a_wrong_shape_is_refused(rig, tiny):
    with pytest.raises(InputError, match=r"has the shape \[40, 48\].*gives \[44, 48\]"):
        rig.policy(tiny.override("llama"), "policy.hf_config_overrides.intermediate_size=44")


def test_block_fp8_is_dequantised_on_load(rig, tiny, tmp_path):
    plain = {}

    def quantise(tensors):
        for key in [key for key in tensors if "proj" in key]:
            weight = tensors[key]
            scales = torch.rand(-(-weight.shape[0] // 16), -(-weight.shape[1] // 32)) * 0.01 + 0.005
            spread = torch.kron(scales, torch.ones(16, 32))[: weight.shape[0], : weight.shape[1]]
            tensors[key], tensors[f"{key}_scale_inv"] = (
                (weight / spread).to(torch.float8_e4m3fn),
                scales,
            )
            plain[key] = tensors[key].float() * spread
        return tensors

    quantised = rewritten(tiny, "deepseek_v3", tmp_path / "fp8", quantise)
    with pytest.raises(InputError, match="F8_E4M3"):
        rig.policy(quantised)
    config = json.loads((tmp_path / "fp8/config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [16, 32],
    }
    (tmp_path / "fp8/config.json").write_text(json.dumps(config))
    rewritten(tiny, "deepseek_v3", tmp_path / "plain", lambda tensors: tensors | plain)
    oracle = type(tiny.model("deepseek_v3")).from_pretrained(tmp_path / "plain")
    assert_matches(rig.policy(quantised, *LONG, layout=Layout(2, tp=2, etp=2)), oracle)


def test_lora_equals_merged_weights_and_its_reference_is_the_base(rig, tiny):
    peft = cfg(peft__enabled=True, peft__lora_B_init_method="xavier", peft__dim=3, peft__alpha=1.5)
    policy, base = rig.policy(tiny.override("llama"), *LONG, *peft), tiny.model("llama")
    held, merged = policy.each(probes.whole_weights)[0], copy.deepcopy(base)
    for key, weight in merged.state_dict().items():
        if "proj" in key:
            module = key.removesuffix(".weight")
            first = (
                module.replace("k_proj", "q_proj")
                .replace("v_proj", "q_proj")
                .replace("up_proj", "gate_proj")
            )
            weight += 0.5 * torch.tensor(
                held[f"{module}.lora_B.weight"] @ held[f"{first}.lora_A.weight"]
            )
    assert_matches(policy, merged)
    metrics, gradients = policy.train([train_group(PROMPT, COMPLETIONS)])
    gap = (expected_logprobs(base) - expected_logprobs(merged)).detach()
    assert metrics["kl"] == pytest.approx(
        float((gap.exp() - 1 - gap).clamp(max=10).mean()), rel=1e-4
    )
    assert all(".lora_" in name for name in gradients)
    assert policy.each(probes.structure)[0]["reference_elements"] == 0


def test_bfloat16_stays_near_float32_and_trains(rig, tiny):
    policy = rig.policy(tiny.override("llama"), *LONG, "policy.precision=bfloat16")
    found = policy.logprobs(train_group(PROMPT, COMPLETIONS))
    error = np.abs(found - expected_logprobs(tiny.model("llama")).detach().numpy())
    assert 1e-4 < error.mean() < 0.03
    metrics = rig.trace(
        "policy.precision=bfloat16", layout=Layout(min(rig.ranks, 2), ep=min(rig.ranks, 2))
    ).metrics
    assert all(
        m["train/grad_norm"] > 0 and m["train/token_mult_prob_error"] < 1.05 for m in metrics
    )
    assert metrics[0]["train/kl"] == 0 < metrics[-1]["train/kl"]
