"""DeepSeek-V4 as its publisher stores it, and what it refuses."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.families.deepseek_v4 import NAMING
from nemo_rl_moe.models.naming import renamed
from nemo_rl_moe.spec.layout import Layout
from tests.distributed.test_export import assert_gives, export, load, trained
from tests.distributed.test_parity import LONG, assert_matches, rewritten
from tests.support.families import family
from tests.support.rig import findings, laid_out

BLOCK = 8
PUBLISHERS_KEYS = {
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "rope_theta": 50.0,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
}
TRANSFORMERS_KEYS = "layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"


def quantised(name, weight):
    """A matrix and its E8M0 scales: an expert's in packed FP4, and any other in FP8 blocks."""
    rows, columns = weight.shape
    values, grid = (weight * 64).to(torch.float8_e4m3fn), (rows // BLOCK, columns // BLOCK)
    if ".experts." in name:
        values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        grid = rows, columns // 32
    return values, torch.randint(120, 123, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def publish(tiny, folder):
    """Write the tiny model in the published form, with an MTP layer, and dequantised beside it."""
    torch.manual_seed(0)
    saved = load_file(tiny.folder("deepseek_v4") / "model.safetensors")
    plain = {
        renamed(name, NAMING.published).replace("attn.norm", "attn.kv_norm"): tensor
        for name, tensor in saved.items()
    }
    plain |= {x.replace("layers.2.", "mtp.0."): plain[x].clone() for x in plain if "s.2." in x}
    stored = dict(plain)
    for name, weight in plain.items():
        if ".w" in name.removesuffix(".weight") and "compressor" not in name:
            stored[name], stored[f"{name[:-7]}.scale"] = pair = quantised(name, weight)
            plain[name] = Fp8Dequantize(None)._dequantize_one(*pair, torch.float32)
    config = json.loads((tiny.folder("deepseek_v4") / "config.json").read_text())
    config = {key: config[key] for key in config if key not in TRANSFORMERS_KEYS} | PUBLISHERS_KEYS
    fp8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [BLOCK, BLOCK]}
    forms = {"plain": (plain, {}), "stored": (stored, {"quantization_config": fp8})}
    for form, (tensors, more) in forms.items():
        shutil.copytree(tiny.folder("deepseek_v4"), folder / form)
        save_file(tensors, folder / form / "model.safetensors", {"format": "pt"})
        (folder / form / "config.json").write_text(json.dumps(config | more))
    return plain


@pytest.mark.rotating
def test_the_published_form_loads_and_is_exported_whole(rig, tiny, tmp_path):
    plain, model = publish(tiny, tmp_path), f"policy.model_name={tmp_path / 'stored'}"
    policy = rig.policy(model, *LONG, layout=Layout(2, tp=2, etp=2))
    assert_matches(policy, load(tmp_path / "plain"))

    run, expected = trained(rig, tmp_path / "run", model)
    export(run.checkpoints, tmp_path / "out")
    assert_gives(load(tmp_path / "out"), expected)
    exported = load_file(tmp_path / "out/model.safetensors")
    assert {x: exported[x].dtype for x in exported} == {x: plain[x].dtype for x in plain}
    untrained = [x for x in plain if x.startswith("mtp.") or ".indexer." in x or "tid2eid" in x]
    assert all(torch.equal(exported[name], plain[name]) for name in untrained)
    config = json.loads((tmp_path / "out/config.json").read_text())
    for key in ("compress_ratios", "num_hash_layers", "num_nextn_predict_layers"):
        assert config[key] == PUBLISHERS_KEYS[key]
    refusal = export(run.checkpoints, tmp_path / "fp8", "--dtype", "fp8", status=2)
    assert "FP8 format of its own" in refusal


@pytest.mark.rotating
def test_a_table_that_repeats_an_expert_is_refused(rig, tiny, tmp_path):
    def zeroed(tensors):
        return {name: each * ("tid2eid" not in name) for name, each in tensors.items()}

    with pytest.raises(InputError, match="tid2eid must give each token 3 different experts"):
        rig.policy(rewritten(tiny, "deepseek_v4", tmp_path / "zeros", zeroed))


VLLM = "policy.generation.backend=vllm"
REFUSED = {
    "2 groups of attention's output": laid_out(Layout(4, tp=4)),
    "scoring_func is 'softmax'": family("deepseek_v4", scoring_func="softmax"),
    "compress_ratios are not all among": family("deepseek_v4", compress_ratios=[0, 4, 8, 4]),
    "compress_rates name 'csa'": family("deepseek_v4", compress_rates={"csa": 4}),
    "DeepSeek-V4 on cpu": [VLLM],
    "which vLLM ignores": [VLLM, "cluster.device=cuda"],
    "heads of 512": [VLLM, "cluster.device=cuda"],
    "an FP8 format": [VLLM, "cluster.device=cuda", "policy.generation.vllm_cfg.precision=fp8"],
}


@pytest.mark.parametrize("message", REFUSED)
def test_check_refuses(message):
    found = findings("quickstart", *family("deepseek_v4"), *REFUSED[message])
    assert any(message in each.message for each in found), found
