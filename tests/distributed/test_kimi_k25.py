"""Kimi K2.5: its wrapper's three sets of tensor names, its INT4 experts, and its exports."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, LoraConfig
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from nemo_rl_moe.checkpoint.base import BaseWeights
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.source import find_model
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_export import assert_gives, export, load
from tests.distributed.test_model_files import with_key
from tests.distributed.test_parity import LONG, assert_matches
from tests.distributed.test_warm_start import LORA, assets, grpo, sft  # noqa: F401
from tests.distributed.test_whole_export import (
    MTP,
    STILL,
    assert_unchanged,
    config_of,
    load_whole,
    tensors_in,
    with_a_drafter,
)
from tests.support import kimi
from tests.support.adapters import adapted
from tests.support.rig import cfg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = cfg(peft__target_modules=["linear_proj"])


@torch.no_grad()
def logits_after_an_image(model):
    return model(
        input_ids=torch.tensor([[1, *[kimi.IMAGE] * 6, 2, 3]]),
        pixel_values=torch.randn(24, 3, 2, 2, generator=torch.Generator().manual_seed(0)),
        image_grid_thw=torch.tensor([[1, 4, 6]]),
    ).logits


def assert_sees_as(expected, folder):
    found = logits_after_an_image(load_whole(folder))
    torch.testing.assert_close(found, logits_after_an_image(expected), atol=1e-4, rtol=0)


def test_the_published_form_trains_and_exports_in_its_own_class(tiny):
    base, plain = kimi.published(tiny)
    expected = grpo(base, *STILL)
    assert_gives(load_whole(plain), expected)
    export("rl/checkpoints", "out")
    assert_sees_as(load_whole(plain), "out")
    assert tensors_in("out").keys() == tensors_in(plain).keys()
    assert_unchanged(base, "out", "vision_tower.", "mm_projector.")
    assert config_of("out")["architectures"] == config_of(base)["architectures"]
    written = Path("out/config.json").read_text()
    assert "quantization_config" not in written and "auto_map" not in written
    assert Path("out/preprocessor_config.json").is_file()
    export("rl/checkpoints", "text", "--text-only")
    assert_gives(load("text"), expected)


@pytest.mark.rotating
def test_ranks_read_their_slices_of_packed_experts(rig, tiny, caplog):
    base, plain = kimi.published(tiny)
    with caplog.at_level(logging.INFO, "nemo_rl_moe"):
        policy = rig.policy(f"policy.model_name={base}", *LONG, layout=Layout(2, tp=2, etp=2))
    assert_matches(policy, load_whole(plain, image_token_id=-1))
    (left,) = (line for line in caplog.text.splitlines() if "Not trained" in line)
    assert "vision_tower" in left and "language_model" not in left


@pytest.mark.rotating
@pytest.mark.parametrize("own_names", [False, True])
def test_what_transformers_saves_trains_and_keeps_its_sight(tiny, own_names):
    base = kimi.saved(tiny, own_names)
    assert_gives(tiny.model("deepseek_v3"), grpo(base, *STILL))
    export("rl/checkpoints", "out")
    assert_sees_as(load_whole(base), "out")


@pytest.mark.rotating
@pytest.mark.parametrize("start", ["published", "checkpoint"])
def test_lora_exports_merged_and_as_an_adapter_of_the_wrapper(tiny, start):
    int4, plain = kimi.published(tiny)
    base = plain if start == "published" else sft(int4)
    expected = grpo(base, *LORA, *ATTENTION)
    export("rl/checkpoints", "out")
    assert_gives(load_whole("out"), expected)
    export("rl/checkpoints", "adapter", "--adapter")
    assert_gives(AutoPeftModel.from_pretrained("adapter"), expected)


@pytest.mark.rotating
def test_an_adapter_of_the_wrapper_is_merged_into_the_int4_base(tiny):
    int4, plain = kimi.published(tiny)
    lora = LoraConfig(r=2, target_modules=["o_proj"])
    model = adapted(plain, lora, "adapter", auto=AutoModelForImageTextToText)
    file = Path("adapter/adapter_config.json")
    file.write_text(file.read_text().replace(str(plain), str(int4)))
    assert_gives(model, grpo("adapter", *STILL))
    export("rl/checkpoints", "out")
    assert_sees_as(model, "out")


@pytest.mark.rotating
def test_an_fp8_export_loads_in_the_wrapper(tiny):
    base, plain = kimi.published(tiny)
    grpo(base, *STILL)
    export("rl/checkpoints", "out", "--dtype", "fp8")
    found = load_whole("out", dtype=torch.float32).state_dict()
    for name, exact in load_whole(plain).state_dict().items():
        error = (found[name] - exact).norm() / exact.norm()
        assert error < 0.04 and (error == 0 or "language_model" in name or "head" in name), name


def test_a_head_under_the_wrappers_name_is_not_silently_tied_away(tiny):
    with_key(shutil.copytree(kimi.saved(tiny), Path("base")), tie_word_embeddings=True)
    with pytest.raises(InputError, match="differs from its embedding"):
        grpo("base")


@pytest.mark.rotating
def test_an_int4_drafter_is_dequantised_into_the_export(tiny):
    with_a_drafter(tiny)
    tensors, name = tensors_in("base"), f"{MTP}mlp.experts.0.down_proj.weight"
    stored, values = kimi.packed(name, tensors.pop(name))
    save_file(tensors | stored, "base/model.safetensors")
    with_key(Path("base"), quantization_config=kimi.quantisation())
    grpo("base", *STILL)
    export("rl/checkpoints", "out")
    found = tensors_in("out")
    assert torch.equal(found[name], values) and not found.keys() & stored.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"quantization_config": kimi.quantisation(num_bits=8)}, "its num_bits is 8"),
        ({"quantization_config": kimi.quantisation(symmetric=False)}, "its symmetric is False"),
        ({"quantization_config": kimi.quantisation(actorder="group")}, "its actorder is 'group'"),
        ({"quantization_config": kimi.quantisation(group_size=None)}, "one whole number"),
        ({"quantization_config": kimi.quantisation() | {"format": "dense"}}, "format is 'dense'"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "lacks config_groups"),
        ({"model_type": "kimi_linear"}, "has the model_type kimi_linear"),
    ],
)
def test_another_scheme_or_text_model_is_refused_by_name(tiny, tmp_path, text, message):
    config = config_of(kimi.saved(tiny))
    config["text_config"] |= text
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        find_model(str(tmp_path))


def test_a_group_size_that_the_scales_do_not_have_is_refused(tiny):
    base, _ = kimi.published(tiny)
    model = find_model(str(base), {"quantization_config": kimi.quantisation(group_size=4)}).model
    with pytest.raises(InputError, match=r"up_proj.weight_scale has the shape \[24, 6\]"):
        BaseWeights(model, model.own_fields, base, 0).read(
            "model.layers.1.mlp.experts.0.up_proj.weight"
        )
