"""Tiny models with a multi-token-prediction (MTP) layer, and Transformers' loss for it."""

import copy
import json
import re
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.trees import paths

_QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"
_NEMOTRON = "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"


def with_mtp(tiny, name, folder, layers=1):
    """Copy a tiny model, and add MTP layers under the publisher's names. All are disturbed."""
    folder = shutil.copytree(tiny.folder(name), Path(folder))
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    hidden, depth = config["hidden_size"], len(tiny.model(name).model.layers)

    def like(layer, prefix):
        found = (re.fullmatch(rf"\w+\.layers\.{layer}\.(.*)", key) for key in tensors)
        return {prefix + match[1]: tensors[match[0]].shape for match in found if match}

    def around(*modules):
        *norms, projection = (f"{module}.weight" for module in modules)
        return dict.fromkeys(norms, (hidden,)) | {projection: (hidden, 2 * hidden)}

    if name.startswith("qwen"):
        attends = [kind != "linear_attention" for kind in config["layer_types"]]
        shapes = like(attends.index(True), "mtp.layers.0.")
        if name == "qwen3_next":  # its attention is in its one dense layer
            shapes = {key: shape for key, shape in shapes.items() if ".mlp." not in key}
            shapes |= {k: v for k, v in like(0, "mtp.layers.0.").items() if ".mlp." in k}
        shapes |= around(*_QWEN)
        if name.startswith("qwen4"):
            del shapes["mtp.norm.weight"], shapes["mtp.fc.weight"]
            shapes |= {f"mtp.fc_{x}.weight": (hidden, hidden) for x in ("embedding", "hidden")}
            shapes["mtp.pre_fc_norm_hidden.weight"] = (config["hc_count"] * hidden,)
            merge = (key for key in tensors if key.startswith("model.hyper_connection_mixer."))
            shapes |= {key.replace("model.", "mtp."): tensors[key].shape for key in merge}
        config["mtp_num_hidden_layers"] = 1
    elif name.startswith("nemotron"):
        shapes = like(0, "mtp.layers.0.") | like(2, "mtp.layers.1.")
        shapes |= around(*_NEMOTRON, "mtp.layers.0.eh_proj")
        config["num_nextn_predict_layers"] = 1
    else:
        shapes, template = {}, 1 if name == "glm_moe_dsa" else depth - 1  # with an indexer
        for prefix in (f"model.layers.{depth + layer}." for layer in range(layers)):
            modules = "enorm", "hnorm", "shared_head.norm", "eh_proj"
            shapes |= like(template, prefix) | around(*(prefix + each for each in modules))
        config["num_nextn_predict_layers"] = layers
        config.pop("num_mtp_layers", None)
    generator = torch.Generator().manual_seed(0)
    for key, shape in shapes.items():
        tensors[key] = torch.randn(shape, generator=generator) * 0.15 + ("norm" in key)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class _NemotronMtp(torch.nn.Module):
    """`MtpModel` has no layer of two blocks, so these are a Nemotron-H model of two layers."""

    num_mtp_layers = 1

    def __init__(self, model):
        super().__init__()
        stored = load_file(Path(model.config.name_or_path, "model.safetensors"))
        own = {name: stored.pop(f"mtp.layers.0.{name}.weight") for name in ("enorm", "hnorm")}
        own["eh_proj"] = stored.pop("mtp.layers.0.eh_proj.weight")
        self.own = torch.nn.ParameterDict(own)
        inner = {key: tensor for key, tensor in stored.items() if ".layers." not in key}
        inner["backbone.norm_f.weight"] = stored.pop("mtp.layers.1.final_layernorm.weight")
        inner |= {k.replace("mtp.", "backbone."): v for k, v in stored.items() if "mtp." in k}
        config = copy.deepcopy(model.config)
        config.layers_block_type = config.mtp_layers_block_type
        self.inner = type(model).from_pretrained(None, config=config, state_dict=inner).model
        self.inner.embeddings, self.eps = model.model.embeddings, config.layer_norm_epsilon

    def forward_layer(self, _layer, hidden, _positions, _cache, input_ids):
        parts = {"enorm": self.inner.embeddings(input_ids), "hnorm": hidden}
        normed = [F.rms_norm(x, x.shape[2:], self.own[n], self.eps) for n, x in parts.items()]
        joined = F.linear(torch.cat(normed, dim=2), self.own["eh_proj"])
        return self.inner(inputs_embeds=joined, use_cache=False).last_hidden_state


class Oracle(torch.nn.Module):
    """A folder's model and its MTP layers, as Transformers loads and runs them."""

    def __init__(self, folder):
        super().__init__()
        self.streams = []
        self.model = model = AutoModelForCausalLM.from_pretrained(folder)
        config, stated = model.config, json.loads(Path(folder, "config.json").read_text())
        if config.model_type == "nemotron_h":
            self.mtp = _NemotronMtp(model)
            return
        # Transformers knows these facts only of some families, and only at the published depth.
        count = config.num_mtp_layers = stated.get("num_nextn_predict_layers", 1)
        kinds = [kind for kind in stated.get("layer_types", ()) if kind != "linear_attention"]
        config.mtp_layer_types, config.mtp_mlp_layer_types = kinds[:1] * count, ["sparse"] * count
        config.mlp_only_layers = []
        after = range(config.num_hidden_layers, config.num_hidden_layers + count)
        model._keys_to_ignore_on_load_unexpected = ["^mtp", *(rf"layers\.{n}\." for n in after)]
        layers = model.model.layers  # it takes the class of its norms from the last layer
        model.model.layers = torch.nn.ModuleList(x for x in layers if hasattr(x, "self_attn"))
        self.mtp = MtpModel.from_pretrained(model).eval()
        model.model.layers = layers
        if config.model_type == "glm_moe_dsa":  # its block returns its choice of keys too
            self.mtp.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])
        # With several streams each depth reads them unmerged, as in vLLM.
        for owner in (model.model, *self.mtp.layers):
            if merge := getattr(owner, "hyper_connection_mixer", None):
                merge.register_forward_pre_hook(lambda _, inputs: self.streams.append(inputs[0]))

    def losses(self, groups, depths):
        """For each depth, the mean loss and the share of likeliest tokens, row by separate row."""
        losses, hits = ([[] for _ in range(depths)] for _ in range(2))
        for tokens, mask in _rows(groups):
            hidden = self.model.model(tokens[None, :-1], use_cache=False).last_hidden_state
            for depth in range(1, min(depths + 1, len(tokens) - 1)):
                positions = torch.arange(depth, len(tokens) - 1)[None]
                hidden = self.streams.pop() if self.streams else hidden
                layer = min(depth, self.mtp.num_mtp_layers) - 1
                hidden = self.mtp.forward_layer(
                    layer, hidden[:, :-1], positions, None, input_ids=tokens[None, depth:-1]
                )
                counted = mask[depth + 1 :]
                logits, targets = (
                    self.model.lm_head(hidden[0])[counted],
                    tokens[depth + 1 :][counted],
                )
                losses[depth - 1].append(F.cross_entropy(logits, targets, reduction="none"))
                hits[depth - 1].append((logits.argmax(1) == targets).float())
        return [[torch.cat(each).mean() for each in values] for values in (losses, hits)]


def _rows(groups):
    """Each path of each episode as a whole sequence, with a mask of its own loss tokens."""
    for group in groups:
        for episode in group.episodes:
            if episode.branches:
                for path, mask in paths(episode):
                    yield torch.tensor(episode.tokens[path]).long(), torch.tensor(mask)
            else:
                tokens = torch.tensor([*group.prompt, *episode.tokens]).long()
                yield tokens, torch.tensor([False] * len(group.prompt) + episode.loss_mask.tolist())
