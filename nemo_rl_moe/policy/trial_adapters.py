"""Random LoRA adapters, with which a new engine proves that it applies the ones that it is sent."""

import contextlib
from collections.abc import Iterator

from nemo_rl_moe.checkpoint.base import seeded_normal
from nemo_rl_moe.mcore.model import PolicyModel
from nemo_rl_moe.transfer.buckets import adapter_shapes

# The size of an adapter's output over that of its input. It moves log-probabilities by many times
# what rounding to 16 bits does.
_STRENGTH = 0.25


@contextlib.contextmanager
def trial_adapters(model: PolicyModel) -> Iterator[None]:
    """Replace the adapters that the engine takes unmerged during the block, alike in any layout."""
    shapes = adapter_shapes(model.spec)
    params = [p for p in model.sharded_params if any(part.name in shapes for part in p.slices)]
    kept = [param.tensor.detach().clone() for param in params]
    for param in params:
        for part in param.slices:
            shape = shapes[part.name]
            size = _STRENGTH / model.adapters[0].scale if ".lora_B." in part.name else 1
            drawn = seeded_normal(0, part.name, shape, size * shape[1] ** -0.5)
            param.tensor.detach()[part.local].copy_(drawn[part.source])
    yield
    for param, values in zip(params, kept, strict=True):
        param.tensor.detach().copy_(values)
