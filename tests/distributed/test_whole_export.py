"""An export is the whole published model: with the base's vision tower and its drafter (MTP)."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel

from nemo_rl_moe.checkpoint.fp8 import dequantise, quantise
from tests.distributed.test_export import PROMPT, assert_gives, export, load
from tests.distributed.test_model_files import with_key
from tests.distributed.test_warm_start import LORA, assets, grpo, said, sft  # noqa: F401
from tests.support.adapters import adapted
from tests.support.rig import cfg
from tests.support.tiny_models import IMAGE_TOKENS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STILL = cfg(optimizer__lr=1e-12)
MTP = "model.layers.3."


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_unchanged(base, out, *prefixes):
    before, after = (
        {name: tensor for name, tensor in tensors_in(folder).items() if name.startswith(prefixes)}
        for folder in (base, out)
    )
    assert before and before.keys() == after.keys()
    for name, tensor in before.items():
        assert torch.equal(after[name].view(torch.uint8), tensor.view(torch.uint8)), name


def load_whole(folder, **more):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, **more
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits_after_an_image(model):
    start, image, end = IMAGE_TOKENS.values()
    tokens = torch.tensor([[1, start, *[image] * 6, end, 2, 3]])
    return model(
        input_ids=tokens,
        mm_token_type_ids=(tokens == image).int(),
        pixel_values=torch.randn(24, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(0)),
        image_grid_thw=torch.tensor([[1, 4, 6]]),
    ).logits


def assert_sees_as(base, out, **more):
    found, expected = (
        logits_after_an_image(load_whole(out)),
        logits_after_an_image(load_whole(base, **more)),
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert_unchanged(base, out, "model.visual.", "mtp.")
    assert config_of(out)["architectures"] == config_of(base)["architectures"]
    processor = "preprocessor_config.json"
    assert Path(out, processor).read_bytes() == Path(base, processor).read_bytes()


@pytest.mark.rotating(core=["qwen3_5_moe-whole"])
@pytest.mark.parametrize("lora", [[], LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen4_moe", "qwen4_exp"])
def test_a_model_that_training_left_unchanged_sees_an_image_as_its_base(tiny, name, lora):
    base = tiny.multimodal(name)
    grpo(base, *lora, *STILL)
    export("rl/checkpoints", "out", "--shard-gib", 1e-4)
    assert_sees_as(base, "out")
    assert config_of("out")["text_config"]["mtp_num_hidden_layers"] == 1


def test_both_forms_are_the_trained_model_and_only_the_whole_needs_the_base(tiny):
    shutil.copytree(tiny.multimodal("qwen3_5"), "base")
    expected = grpo("base", *cfg(optimizer__lr=0.01))
    Path("base").rename("moved")
    refusal = said(export("rl/checkpoints", "out", status=2))
    assert "needs base, but" in refusal and "--base" in refusal and "--text-only" in refusal

    export("rl/checkpoints", "text", "--text-only")
    assert_gives(load("text"), expected)
    assert not [key for key in config_of("text") if "vision" in key or "mtp" in key]
    assert not Path("text/preprocessor_config.json").exists()
    export("rl/checkpoints", "out", "--base", "moved")
    assert_gives(load_whole("out"), expected)
    assert_gives(load("out"), expected)


@pytest.mark.rotating
def test_the_recipes_rope_and_depth_reach_the_text_section(tiny):
    base, yarn = tiny.multimodal("qwen3_5"), {"rope_type": "yarn", "factor": 4.0}
    grpo(base, *STILL, f"policy.hf_config_overrides.rope_scaling={json.dumps(yarn)}")
    export("rl/checkpoints", "out")
    meant = AutoConfig.from_pretrained(base)
    meant.text_config.rope_parameters |= yarn | {"original_max_position_embeddings": 1024}
    assert_sees_as(base, "out", config=meant)

    shutil.copytree(base, "base")
    expected = grpo("base", *cfg(model_overrides__num_layers=1), folder="cut")
    assert "multi-token-prediction layer is left out" in said(export("cut/checkpoints", "short"))
    assert_unchanged(base, "short", "model.visual.")
    assert not [name for name in tensors_in("short") if "mtp" in name]
    whole = load_whole("short")
    assert_gives(lambda tokens: whole(tokens, use_cache=False), expected)


@pytest.mark.rotating(core=["checkpoint"])
@pytest.mark.parametrize("start", ["checkpoint", "export", "adapter"])
def test_the_tower_outlasts_a_second_run(tiny, start):
    base = tiny.multimodal("qwen3_5")
    if start == "adapter":
        adapted(base, LoraConfig(r=2, target_modules=["q_proj"]), source := "adapter", deviation=0)
    else:
        source = sft(base, *STILL)
    if start == "export":
        export(source, source := "tuned")
    expected = grpo(source, *LORA, *STILL)
    export("rl/checkpoints", "out")
    assert_sees_as(base, "out")
    export("rl/checkpoints", "lora", "--adapter")
    assert_gives(AutoPeftModelForCausalLM.from_pretrained("lora"), expected)
    assert_sees_as(base, "tuned" if start == "export" else "lora/base")


@pytest.mark.rotating
def test_a_warm_start_goes_on_without_the_first_base_and_can_get_its_tower_back(tiny, assets):  # noqa: F811
    shutil.copytree(tiny.multimodal("qwen3_5"), "base")
    source = sft("base", *STILL)
    Path("base").rename("away")
    grpo(source, *STILL)
    assert "warning: the export is the text model alone" in said(export("rl/checkpoints", "text"))
    Path("away").rename("base")
    shutil.rmtree(assets)
    export("rl/checkpoints", "out")
    assert_sees_as("base", "out")


@pytest.mark.rotating
def test_an_fp8_export_lists_the_tower_as_unquantised(tiny):
    base = tiny.multimodal("qwen3_5")
    grpo(base, *STILL)
    export("rl/checkpoints", "out", "--dtype", "fp8")
    assert_unchanged(base, "out", "model.visual.", "mtp.")
    tensors, quantisation = tensors_in("out"), config_of("out")["quantization_config"]
    for name in (name for name, tensor in tensors.items() if tensor.dim() > 1):
        if name.endswith(".weight") and "embed_tokens" not in name:
            is_listed = name.removesuffix(".weight") in quantisation["modules_to_not_convert"]
            assert is_listed != (f"{name}_scale_inv" in tensors), name
    found = load_whole("out", dtype=torch.float32).state_dict()
    for name, exact in load_whole(base).state_dict().items():
        error = (found[name] - exact).norm() / exact.norm()
        assert error < 0.04 and (error == 0) == (".visual." in name), name


def with_a_drafter(tiny, family="deepseek_v3"):
    """A DeepSeek-V3 with an MTP layer after its last, as it is published."""
    base = shutil.copytree(tiny.folder(family), Path("base"))
    tensors, generator = tensors_in(base), torch.Generator().manual_seed(0)
    last = "model.layers.2."
    shapes = {name.removeprefix(last): each.shape for name, each in tensors.items() if last in name}
    shapes |= dict.fromkeys(["enorm.weight", "hnorm.weight", "shared_head.norm.weight"], (48,))
    for name, shape in (shapes | {"eh_proj.weight": (48, 96)}).items():
        tensors[MTP + name] = torch.randn(shape, generator=generator) * 0.15 + ("norm" in name)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with_key(base, num_nextn_predict_layers=1)
    return base


@torch.no_grad()
def drafted_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # it knows only layer 61
    tokens = torch.tensor([PROMPT])
    hidden = model.model(tokens[:, :-1]).last_hidden_state
    positions = torch.arange(1, len(PROMPT))[None]
    return MtpModel.from_pretrained(model).eval()(tokens[:, 1:], hidden, None, positions, None)[1]


def test_deepseeks_drafter_drafts_as_the_bases(tiny):
    base = with_a_drafter(tiny)
    expected = grpo(base, *STILL)
    export("rl/checkpoints", "out")
    assert_unchanged(base, "out", MTP)
    torch.testing.assert_close(drafted_logits("out"), drafted_logits(base), atol=1e-5, rtol=0)
    export("rl/checkpoints", "text", "--text-only")
    assert_gives(load("text"), expected)
    assert [config_of(each)["num_nextn_predict_layers"] for each in ("out", "text")] == [1, 0]


@pytest.mark.rotating
def test_indexers_and_a_sparse_drafter_are_exported_as_they_were_loaded(tiny):
    base = with_a_drafter(tiny, "deepseek_v32")
    expected = grpo(base)
    export("rl/checkpoints", "out")
    indexers = (f"model.layers.{layer}.self_attn.indexer." for layer in range(3))
    assert_unchanged(base, "out", MTP, *indexers)
    export("rl/checkpoints", "text", "--text-only")
    assert_gives(load("text"), expected)


@pytest.mark.rotating
def test_a_model_that_the_recipe_cut_has_neither_the_later_layers_nor_the_drafter(tiny):
    expected = grpo(with_a_drafter(tiny), "policy.hf_config_overrides.num_hidden_layers=2")
    export("rl/checkpoints", "out")
    assert_gives(load("out"), expected)
    assert config_of("out")["num_nextn_predict_layers"] == 0


@pytest.mark.rotating
def test_a_quantised_drafter_is_dequantised_unless_the_export_is_fp8_too(tiny):
    base = with_a_drafter(tiny)
    tensors, plain = tensors_in(base), {}
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        values, scales = quantise(tensors[name])
        tensors |= {name: values.contiguous(), f"{name}_scale_inv": scales}
        plain[name] = dequantise(values, scales)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with_key(base, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    grpo(base, *STILL)

    export("rl/checkpoints", "plain")
    found = {name: tensor for name, tensor in tensors_in("plain").items() if MTP in name}
    assert found.keys() == {name for name in tensors if MTP in name and "scale_inv" not in name}
    assert all(torch.equal(found[name], (tensors | plain)[name]) for name in found)
    export("rl/checkpoints", "fp8", "--dtype", "fp8")
    assert_unchanged(base, "fp8", MTP)
    listed = config_of("fp8")["quantization_config"]["modules_to_not_convert"]
    assert {name for name in listed if MTP in name} == {f"{MTP}eh_proj", f"{MTP}mlp.gate"}


@pytest.mark.parametrize("options", [[], ["--adapter"]], ids=["merged", "adapter"])
def test_a_base_that_cannot_be_read_is_named_and_not_the_output(tiny, options):
    shutil.copytree(tiny.folder("llama"), "base", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.model("llama").save_pretrained("base", max_shard_size=30_000)
    grpo("base", *LORA)
    shard = max(Path("base").glob("*.safetensors"))
    shard.unlink()
    shard.mkdir()
    refusal = "".join(export("rl/checkpoints", "out", *options, "--base", "base", status=2).split())
    assert f"{shard.name}cannotberead" in refusal and "cannotbewritten" not in refusal
