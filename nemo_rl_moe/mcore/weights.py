"""Fill a rank's tensors with the base weights and fresh adapters."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from nemo_rl_moe.checkpoint.base import BaseWeights, seeded_normal
from nemo_rl_moe.mcore.shards import ShardedParam
from nemo_rl_moe.models.tensors import Shape, shape_of
from nemo_rl_moe.spec.policy_spec import PolicySpec


@torch.no_grad()
def load_weights(sharded_params: Iterable[ShardedParam], spec: PolicySpec) -> None:
    base = BaseWeights(
        spec.model, spec.fields, spec.weights, spec.algorithm.seed, spec.held_mtp_layers
    )
    for param in sharded_params:
        param.tensor.zero_()  # the vocabulary's padding belongs to no slice
        if spec.awaits_weights:
            continue  # a weight update fills it
        with base:  # closed after each tensor, or the mapped pages would pile up
            for shard_slice in param.slices:
                if shard_slice.name in base.shapes:
                    values = base.read_as(shard_slice.name, param.tensor.dtype, shard_slice.source)
                else:
                    values = _initial_lora_matrix(shard_slice.name, base.shapes, spec)[
                        shard_slice.source
                    ]
                param.tensor[shard_slice.local].copy_(values)


def _initial_lora_matrix(name: str, shapes: dict[str, Shape], spec: PolicySpec) -> Tensor:
    """Initialise a whole LoRA matrix, seeded by its name so that the layout does not matter."""
    peft = spec.settings["policy"]["megatron_cfg"]["peft"]
    shape = shape_of(name, shapes, peft["dim"])
    deviations = {
        "xavier": math.sqrt(2 / sum(shape)),
        "kaiming": (3 * shape[1]) ** -0.5,
        "normal": 0.2,
        "zero": 0.0,
    }
    method = peft["lora_A_init_method"] if ".lora_A." in name else peft["lora_B_init_method"]
    return seeded_normal(spec.algorithm.seed, name, shape, deviations[method])
