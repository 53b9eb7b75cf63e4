"""A tiny Kimi K2.5, in each form in which its files are found."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from nemo_rl_moe.chat.tokenizer import digit_tokenizer

IMAGE = 34
GROUP = 8
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
VISION |= {"num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4, "patch_size": 2}


def quantisation(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": True}
    scheme = {"targets": ["Linear"], "weights": weights | {"group_size": GROUP} | changes}
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return method | {"config_groups": {"group_0": scheme}}


def packed(name, weight):
    """A matrix's three INT4 tensors, and the values that they stand for."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    steps = (groups / scales).round().clamp(-8, 7)
    words = ((steps.long() + 8).view(len(weight), -1, 8) << torch.arange(0, 32, 4)).sum(-1)
    stored = {"packed": words.int(), "scale": scales[..., 0], "shape": torch.tensor(weight.shape)}
    return {f"{name}_{part}": each for part, each in stored.items()}, (steps * scales).flatten(1)


def saved(tiny, own_names=False):
    """As Transformers saves it: by default, or under the names of the loaded model."""
    folder, text = tiny.root / f"kimi-{own_names}", tiny.model("deepseek_v3")
    if not folder.exists():
        config = AutoConfig.for_model(
            "kimi_k25",
            text_config=text.config.to_dict() | {"num_nextn_predict_layers": 0},
            vision_config=dict(VISION),
            projection_hidden_size=16,
            tie_word_embeddings=False,
            image_token_id=IMAGE,
        )
        whole = AutoModelForImageTextToText.from_config(config)
        generator = torch.Generator().manual_seed(0)
        for tensor in whole.state_dict().values():
            tensor.normal_(std=0.3, generator=generator)
        whole.model.language_model.load_state_dict(text.model.state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
        whole.save_pretrained(folder, save_original_format=not own_names)
        digit_tokenizer().save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def published(tiny):
    """As Moonshot stores it, with INT4 experts; and a folder of the same model, dequantised."""
    folder, plain = tiny.root / "kimi-int4", tiny.root / "kimi-dequantised"
    if folder.exists():
        return folder, plain
    quantised, values = {}, {}
    for name, tensor in load_file(saved(tiny) / "model.safetensors").items():
        name = name.replace("model.blocks.", "model.layers.").replace("model.mm_", "mm_")
        name = name.replace("encoder.patch_embed", "patch_embed")
        stored, values[name] = (
            packed(name, tensor) if ".experts." in name else ({name: tensor}, tensor)
        )
        quantised |= stored
    for each, tensors in (folder, quantised), (plain, values):
        save_file(tensors, shutil.copytree(saved(tiny), each) / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    remote = {"auto_map": {"AutoConfig": "remote.Config"}}
    config["text_config"] |= remote | {"model_type": "kimi_k2"}
    config["text_config"]["quantization_config"] = quantisation()
    config |= remote | {"architectures": ["KimiK25ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return folder, plain
