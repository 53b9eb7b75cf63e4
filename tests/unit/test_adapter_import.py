"""An adapter that is named as the model becomes PEFT's unmerged model, or is refused."""

import copy
import json
import shutil

import peft
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl_moe.checkpoint import layerwise
from nemo_rl_moe.checkpoint.adapter_import import import_adapter
from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.source import find_model
from tests.support.adapters import adapted, logits
from tests.support.tiny_models import CONFIGS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = ["q_proj", "v_proj", "o_proj"]
WEIGHTS = "adapter_model.safetensors"


def lora(**options):
    return LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ATTENTION} | options)


def assert_imports_as(model, base, folder):
    """Transformers loads the result, and gives the logits of `model`, which are not the base's."""
    import_adapter(folder / "adapter", base, folder / "merged")
    merged, report = AutoModelForCausalLM.from_pretrained(
        folder / "merged", output_loading_info=True
    )
    assert not any(report.values()), report
    expected = logits(model)
    assert (expected - logits(AutoModelForCausalLM.from_pretrained(base))).abs().max() > 0.01
    # A delta net magnifies the merge's rounding, by how much depends on the CPU.
    has_delta_net = any("linear_attn" in name for name, _ in merged.named_modules())
    torch.testing.assert_close(
        logits(merged), expected, atol=1e-4 if has_delta_net else 2e-5, rtol=0
    )


def refusal(base, folder):
    with pytest.raises(InputError) as raised:
        import_adapter(folder / "adapter", base, folder / "merged")
    assert [path.name for path in folder.iterdir()] == ["adapter"]
    return str(raised.value)


def rewrite(folder, change):
    save_file(change(load_file(folder / "adapter" / WEIGHTS)), folder / "adapter" / WEIGHTS)


OPTIONS = {
    "rslora": ("llama", lora(use_rslora=True)),
    "patterns": (
        "llama",
        lora(rank_pattern={"q_proj": 4}, alpha_pattern={"1.self_attn.v_proj": 9}),
    ),
    "one-layer": ("llama", lora(layers_to_transform=[1], lora_dropout=0.5)),
    "dora": ("llama", lora(use_dora=True)),
    "pissa": ("llama", lora(init_lora_weights="pissa")),
    "olora": ("llama", lora(init_lora_weights="olora")),
    "biases": ("llama_with_biases", lora(bias="all")),
    "lora-bias": ("llama_with_biases", lora(lora_bias=True)),
    "saved-modules": ("llama", lora(modules_to_save=["lm_head", "input_layernorm", "mlp"])),
    "saved-tied-head": ("qwen2", lora(modules_to_save=["lm_head"])),
    "tied-embedding": ("qwen2", lora(target_modules=["embed_tokens"])),
    "tied-head": ("qwen2", lora(target_modules=["lm_head"])),
    "tied-tokens": ("qwen2", lora(trainable_token_indices=[1, 4])),
    "experts": ("qwen3_moe", lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    "interleaved-experts": ("gpt_oss", lora(target_parameters=["experts.gate_up_proj"])),
    "saved-router": ("qwen3_moe", lora(modules_to_save=["gate"])),
    "ia3": ("llama", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
    "loha": ("llama", peft.LoHaConfig(r=2, target_modules=ATTENTION)),
}


@pytest.mark.rotating(core=["rslora", "tied-head", "experts"])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_of_pefts_options(tiny, tmp_path, option):
    name, config = OPTIONS[option]
    model = adapted(tiny.folder(name), copy.deepcopy(config), tmp_path / "adapter")
    assert_imports_as(model, tiny.folder(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_all_linear_layers_of_every_family(tiny, tmp_path, name):
    excluded = ["out_proj"] if name.startswith("nemotron") else None  # PEFT refuses it in Mamba
    if name == "deepseek_v4":
        excluded = ["o_a_proj"]  # PEFT's own forward pass fails on a grouped projection
    config = lora(target_modules="all-linear", exclude_modules=excluded)
    model = adapted(tiny.folder(name), config, tmp_path / "adapter")
    assert_imports_as(model, tiny.folder(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "targets", "auto"),
    [
        ("qwen3_5", "all-linear", AutoModelForImageTextToText),
        (
            "qwen3_5_moe",
            r"model\.language_model\..*\.(q_proj|in_proj_z)",
            AutoModelForImageTextToText,
        ),
        ("qwen3_5", ATTENTION, AutoModelForCausalLM),
    ],
)
def test_a_base_with_a_vision_tower(tiny, tmp_path, name, targets, auto):
    base = tiny.multimodal(name)
    model = adapted(base, lora(target_modules=targets), tmp_path / "adapter", auto)
    assert_imports_as(model, base, tmp_path)


def test_an_adapter_of_the_vision_tower_alone_is_refused(tiny, tmp_path):
    base = tiny.multimodal("qwen3_5")
    config = lora(target_modules=["qkv"])
    adapted(base, config, tmp_path / "own/adapter", AutoModelForImageTextToText)
    assert "no tensor for the text model" in refusal(base, tmp_path / "own")


def test_an_adapter_with_a_module_for_each_expert_as_transformers_4_had_them(tiny, tmp_path):
    torch.manual_seed(0)
    model, tensors = copy.deepcopy(tiny.model("qwen3_moe")), {}
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for expert, (gate_up, down) in enumerate(
            zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)
        ):
            for kind, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                a, b = torch.randn(2, weight.shape[1]) / 9, torch.randn(len(weight), 2) / 9
                weight += 5 / 2 * b @ a
                module = f"base_model.model.model.layers.{index}.mlp.experts.{expert}.{kind}_proj"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    lora(target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter" / WEIGHTS)
    assert_imports_as(model, tiny.folder("qwen3_moe"), tmp_path)


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


STRAY = "base_model.model.model.layers.7.self_attn.q_proj.lora_A.weight"
FAULTS = {
    "no-prefix": (renaming("base_model.model.", ""), "12 of its tensors match nothing"),
    "wrapped-twice": (renaming("base_model.", "base_model.model.base_model."), "match nothing"),
    "headless": (renaming("model.model.", "model."), "12 of its tensors match nothing"),
    "tower-names": (renaming(".layers.", ".language_model.layers."), "match nothing"),
    "stray": (lambda tensors: tensors | {STRAY: torch.ones(2, 48)}, f"such as {STRAY}"),
    "incomplete": (lambda tensors: dict(list(tensors.items())[1:]), "it lacks 1 tensors"),
    "misshapen": (lambda tensors: {n: t[:1].clone() for n, t in tensors.items()}, "size mismatch"),
    "not-finite": (lambda tensors: {n: t * torch.nan for n, t in tensors.items()}, "NaN"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_tensors_that_peft_would_not_apply_are_refused(tiny, tmp_path, fault):
    change, said = FAULTS[fault]
    adapted(tiny.folder("llama"), lora(), tmp_path / "adapter")
    rewrite(tmp_path, change)
    assert said in refusal(tiny.folder("llama"), tmp_path)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "virtual tokens"),
        (lora(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[30]), "alora_invocation_tokens"),
        (lora(lora_bias=True), "base layer has no bias"),
    ],
    ids=["prompt", "replication", "alora", "bias"],
)
def test_what_no_weights_can_hold_is_refused(tiny, tmp_path, config, said):
    adapted(tiny.folder("llama"), config, tmp_path / "adapter")
    assert said in refusal(tiny.folder("llama"), tmp_path)


def test_the_comparison_catches_a_merge_that_is_slightly_wrong(tiny, tmp_path, monkeypatch):
    adapted(tiny.folder("llama"), lora(layers_to_transform=[1]), tmp_path / "adapter")
    linear = peft.tuners.lora.Linear
    delta = linear.get_delta_weight
    monkeypatch.setattr(linear, "get_delta_weight", lambda *given: delta(*given) * 1.01)
    said = refusal(tiny.folder("llama"), tmp_path)
    assert "is not PEFT's unmerged model" in said
    assert "at layer 1" in said


def test_only_one_layers_matrices_are_in_memory_at_a_time(tiny, tmp_path, monkeypatch):
    adapted(tiny.folder("deepseek_v3"), lora(target_modules=["o_proj"]), tmp_path / "adapter")
    held, read = [], layerwise.LayerwiseModel.read

    def counting(model, name):
        real = (
            each.split(".")[2]
            for each, slot in model.slots.items()
            if ".layers." in each and slot.tensor.dim() > 1
            if slot.tensor.untyped_storage().nbytes() >= slot.tensor.nbytes
        )
        held.append(len(set(real)))
        return read(model, name)

    monkeypatch.setattr(layerwise.LayerwiseModel, "read", counting)
    import_adapter(tmp_path / "adapter", tiny.folder("deepseek_v3"), tmp_path / "merged")
    assert max(held) == 1


def test_a_bfloat16_run_keeps_a_change_that_is_far_below_the_weights_last_bit(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 13}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).bfloat16()
    base.save_pretrained(tmp_path / "base")
    model = adapted(tmp_path / "base", lora(), tmp_path / "adapter", deviation=1e-4)
    import_adapter(tmp_path / "adapter", tmp_path / "base", tmp_path / "merged")

    name, layer = "model.layers.0.self_attn.q_proj.weight", model.model.model.layers[0]
    before = base.state_dict()[name].float()
    change = layer.self_attn.q_proj.get_delta_weight("default")
    described = find_model(str(tmp_path / "merged")).model
    weights = BaseWeights(described, described.own_fields, tmp_path / "merged", 0)

    def share_kept(after):
        return float(((after.float() - before) * change).sum() / change.square().sum())

    assert share_kept((before + change).bfloat16()) < 0.5
    assert share_kept(weights.read(name)) == pytest.approx(1, abs=1e-4)
    rounded = weights.read_as(name, torch.bfloat16)
    assert share_kept(rounded) == pytest.approx(1, abs=0.02)
    part = slice(100, 300), slice(256, 512)
    assert torch.equal(weights.read_as(name, torch.bfloat16, part), rounded[part])


def test_a_base_under_a_name_that_transformers_lacks(tiny, tmp_path):
    model = adapted(
        tiny.folder("deepseek_v3"), lora(target_modules=["o_proj"]), tmp_path / "adapter"
    )
    base = shutil.copytree(tiny.folder("deepseek_v3"), tmp_path / "kimi")
    config = json.loads((base / "config.json").read_text()) | {"model_type": "kimi_k2"}
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (base / "config.json").write_text(json.dumps(config))
    (base / "remote.py").write_text("raise SystemExit('remote code ran')")
    import_adapter(tmp_path / "adapter", base, tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=2e-5, rtol=0)


def test_a_quantised_base_is_adapted_as_transformers_dequantises_it(tiny, tmp_path):
    base, plain = (shutil.copytree(tiny.folder("gpt_oss"), tmp_path / name) for name in "ab")
    packed = load_file(tiny.folder("gpt_oss") / "model.safetensors")
    unpacked = dict(packed)
    torch.manual_seed(0)
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.full(blocks.shape[:-1], 122, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    save_file(packed, base / "model.safetensors")
    save_file(unpacked, plain / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (base / "config.json").write_text(json.dumps(config))

    model = adapted(plain, lora(target_parameters=["experts.down_proj"]), tmp_path / "adapter")
    import_adapter(tmp_path / "adapter", base, tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=2e-5, rtol=0)
