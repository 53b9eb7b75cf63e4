"""Fill a rank's tensors with the base weights and fresh adapters."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from nemo_rl_moe.backend.shards import Holding
from nemo_rl_moe.checkpoint.base import BaseWeights, seeded_normal
from nemo_rl_moe.models.tensors import Shape, shape_of
from nemo_rl_moe.plan.spec import PolicySpec


@torch.no_grad()
def load_weights(holdings: Iterable[Holding], spec: PolicySpec) -> None:
    base = BaseWeights(spec.model, spec.fields, spec.weights, spec.settings["grpo"]["seed"])
    for holding in holdings:
        holding.tensor.zero_()  # the vocabulary's padding belongs to no piece
        with base:  # closed after each tensor, or the mapped pages would pile up
            for piece in holding.pieces:
                if piece.name in base.shapes:
                    values = base.read(piece.name, piece.source)
                else:
                    values = _draw_adapter(piece.name, base.shapes, spec)[piece.source]
                holding.tensor[piece.local].copy_(values)


def _draw_adapter(name: str, shapes: dict[str, Shape], spec: PolicySpec) -> Tensor:
    peft = spec.settings["policy"]["megatron_cfg"]["peft"]
    shape = shape_of(name, shapes, peft["dim"])
    deviations = {"xavier": math.sqrt(2 / sum(shape)), "kaiming": (3 * shape[1]) ** -0.5, "normal": 0.2, "zero": 0.0}
    method = peft["lora_A_init_method"] if ".lora_A." in name else peft["lora_B_init_method"]
    return seeded_normal(spec.settings["grpo"]["seed"], name, shape, deviations[method])
