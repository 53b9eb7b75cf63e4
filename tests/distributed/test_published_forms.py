"""Models as their publishers store them: quantised, under another type, or beside other parts."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_export import assert_gives, export, load, trained
from tests.distributed.test_model_files import with_key
from tests.distributed.test_parity import LONG, assert_matches, rewritten
from tests.support.rig import cfg, findings


def exported_config(rig, tmp_path, model):
    """After holding the export to the trained policy."""
    run, expected = trained(rig, tmp_path / "run", model)
    export(run.checkpoints, tmp_path / "out")
    assert_gives(load(tmp_path / "out"), expected)
    return json.loads((tmp_path / "out/config.json").read_text())


def test_mxfp4_experts_are_dequantised_as_transformers_does(rig, tiny, tmp_path):
    plain, generator = {}, torch.Generator().manual_seed(0)

    def quantise(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(key).shape
            count = experts, rows, columns // 32
            blocks = torch.randint(256, (*count, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 125, count, generator=generator, dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            plain[key] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
        return tensors

    quantised = rewritten(tiny, "gpt_oss", tmp_path / "mxfp4", quantise)
    with_key(tmp_path / "mxfp4", quantization_config={"quant_method": "mxfp4"})
    rewritten(tiny, "gpt_oss", tmp_path / "plain", lambda tensors: tensors | plain)
    assert len(plain) == 4
    policy = rig.policy(quantised, *LONG, layout=Layout(2, tp=2, etp=2))
    assert_matches(policy, load(tmp_path / "plain"))
    assert "quantization_config" not in exported_config(rig, tmp_path, quantised)


def test_kimi_k2_is_read_and_exported_without_its_remote_code(rig, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder("moonlight"), tmp_path / "kimi")
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    with_key(folder, model_type="kimi_k2", auto_map=remote)
    model = f"policy.model_name={folder}"
    assert_matches(rig.policy(model, *LONG), tiny.model("moonlight"))
    config = exported_config(rig, tmp_path, model)
    assert (config["model_type"], "auto_map" in config) == ("deepseek_v3", False)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_comes_out_of_a_checkpoint_with_a_vision_tower(rig, tiny, caplog, name):
    folder = tiny.multimodal(name)
    towers = sum(".visual." in key for key in load_file(folder / "model.safetensors"))
    model = f"policy.model_name={folder}"
    with caplog.at_level(logging.INFO, "nemo_rl_moe"):
        assert_matches(rig.policy(model, *LONG), tiny.model(name))
    assert caplog.text.count(f"Not trained: model.visual ({towers} tensors), mtp (1 ") == 1
    assert not findings("quickstart", model, *cfg(mtp_num_layers=1), level="unsupported")
