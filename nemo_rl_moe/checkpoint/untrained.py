"""The parts of a published model that never train, and that an export copies from the base.

They are a multimodal model's towers, and the multi-token-prediction (MTP) layers.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl_moe.checkpoint.base import from_packed_fp4
from nemo_rl_moe.checkpoint.int4 import dequantise as from_int4
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import int4
from nemo_rl_moe.models.families import families
from nemo_rl_moe.models.fp8 import BLOCK, SCALES, fused_name
from nemo_rl_moe.models.model import Config
from nemo_rl_moe.models.mtp import MTP_COUNTS
from nemo_rl_moe.models.naming import Renames
from nemo_rl_moe.models.source import mtp_layers, read_json_object
from nemo_rl_moe.models.stored import PACKED_FP4, Stored, StoredWeights, reading

logger = logging.getLogger(__name__)

_LAYER = re.compile(r"(?:model\.|backbone\.|language_model\.)+layers\.(\d+)\.")
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.|lm_head\.|mtp\.")
# Not chat_template.json, which a processor would prefer to the template that training used.
_PROCESSOR = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_OUTDATED = "quantization_config", "auto_map", "torch_dtype"
_ROPE_MAPPINGS = "rope_parameters", "rope_scaling"


@dataclass(frozen=True)
class UntrainedParts:
    """A base model's untrained tensors, and what config.json says of them. It may have none."""

    base: StoredWeights | None = None
    stored: Mapping[str, Stored] = field(default_factory=dict)
    mtp_keys: Config = field(default_factory=dict)
    wrapper: Config = field(default_factory=dict)  # the config.json of a multimodal base

    @classmethod
    def of(cls, base: StoredWeights, depth: int) -> "UntrainedParts":
        """Find the parts that belong beside a text model of `depth` layers."""
        file = read_json_object(base.folder / "config.json")
        section = families()[base.model.family].text_section
        text = file.get(section or "", file)
        towers = [name for name in base.tensors if text is not file and not _TEXT_MODEL.match(name)]
        mtp = _mtp_tensors(base, text, depth)
        keys = {key: text[key] for key in text if key in MTP_COUNTS or key.startswith("mtp_")}
        stored = {name: base.tensors[name] for name in (*towers, *mtp)}
        return cls(base, stored, keys if mtp else {}, file if towers else {})

    @property
    def renames(self) -> Renames:
        """How the text model's published names change beside these parts."""
        return self.base.model.naming.multimodal if self.base and self.wrapper else ()

    def tensors(self, dtype: torch.dtype, in_fp8: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor as it is stored, but dequantise to `dtype` what the export cannot hold.

        `in_fp8` says that the export is in block-wise FP8.
        """
        scaled = {name: x for name in self.stored if self.base and (x := self.base.scales_of(name))}
        scales = {each.name for each in scaled.values()}
        for name, stored in self.stored.items():
            weight = name.rpartition("_")[0]
            if weight + int4.PACKED in self.stored:
                if name.endswith(int4.PACKED):
                    yield weight, self._unpacked(weight).to(dtype)
            elif self._keeps_blocks(in_fp8):
                yield name, _read(stored)
            elif name in scaled:
                yield name, self._dequantised(stored).to(dtype)
            elif name not in scales:
                yield name, _read(stored)

    def unquantised_modules(self) -> list[str]:
        """The modules that an FP8 export must list, so that a loader expects no scales for them."""
        modules = []
        for name, stored in self.stored.items():
            is_quantised = self._keeps_blocks(in_fp8=True) and name + SCALES in self.stored
            if len(stored.shape) > 1 and not is_quantised and not name.endswith(SCALES):
                module = re.sub(rf"\.weight({int4.PACKED}|{int4.SCALES})?$", "", name)
                modules += [module, fused_name(module)]
        return list(dict.fromkeys(modules))

    def config(self, text: Config) -> dict[str, Any]:
        """Return the whole model's config.json, given that of its text model alone."""
        result = {**text, **self.mtp_keys}
        if not (self.base and self.wrapper):
            return result
        section = families()[self.base.model.family].text_section
        assert section is not None
        # How an image's positions share the rotary dimensions, which text alone does not need.
        ropes = (self.wrapper[section].get(key) or {} for key in _ROPE_MAPPINGS)
        mrope = {key: rope[key] for rope in ropes for key in rope if key.startswith("mrope_")}
        result |= {key: result[key] | mrope for key in _ROPE_MAPPINGS if result.get(key)}
        outer = {key: value for key, value in self.wrapper.items() if key not in _OUTDATED}
        outer |= {key: result[key] for key in ("tie_word_embeddings", "dtype")}
        if quantisation := result.pop("quantization_config", None):
            outer["quantization_config"] = quantisation
        result.pop("architectures", None)
        return outer | {section: result}

    def copy_processor(self, folder: Path) -> None:
        for path in (self.base.folder / name for name in _PROCESSOR) if self.base else ():
            if self.wrapper and path.is_file():
                with reading(path):
                    content = path.read_bytes()
                (folder / path.name).write_bytes(content)

    def _keeps_blocks(self, in_fp8: bool) -> bool:
        return in_fp8 and self.base is not None and self.base.model.fp8_block == (BLOCK, BLOCK)

    def _unpacked(self, weight: str) -> Tensor:
        assert self.base is not None
        if not (shape := self.stored.get(weight + int4.SHAPE)):
            raise InputError(f"The weights in {self.base.folder} lack {weight}{int4.SHAPE}.")
        rows, columns = _read(shape).tolist()
        at = self.base.locate(weight, (rows, columns))
        assert at.scales and at.int4_group
        return from_int4(_read(at.tensor), _read(at.scales), at.int4_group, columns)

    def _dequantised(self, stored: Stored) -> Tensor:
        assert self.base is not None
        if stored.dtype == PACKED_FP4:
            at = self.base.locate(stored.name, (stored.shape[0], 2 * stored.shape[-1]))
            assert at.scales is not None
            return from_packed_fp4(_read(stored), _read(at.scales))
        at, values = self.base.locate(stored.name, stored.shape), _read(stored).float()
        if not (at.scales and (block := self.base.model.fp8_block)):
            return values
        rows, columns = (torch.arange(stored.shape[dim]) // block[dim] for dim in (-2, -1))
        return values * _read(at.scales).float()[..., rows, :][..., columns]


def _mtp_tensors(base: StoredWeights, text: Config, depth: int) -> list[str]:
    """List the MTP layers' tensors, which are under `mtp.` or numbered after the last layer."""
    layers = {name: int(match[1]) for name in base.tensors if (match := _LAYER.match(name))}
    own_depth = text.get("num_hidden_layers") or max(layers.values()) + 1
    after_the_last = range(own_depth, own_depth + mtp_layers(text))
    names = [
        name
        for name in base.tensors
        if name.startswith("mtp.") or layers.get(name, -1) in after_the_last
    ]
    if names and depth != own_depth:
        logger.info(
            f"The multi-token-prediction layer is left out: it reads the output of all {own_depth} "
            f"layers, and the recipe kept {depth}."
        )
        return []
    return names


def _read(stored: Stored) -> Tensor:
    with reading(stored.file), safe_open(stored.file, "pt") as opened:
        return opened.get_tensor(stored.name).clone()
