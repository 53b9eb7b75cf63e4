"""RoPE with an explicit position for each token, rather than its row in the batch."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_rl_moe.gpu import fused
from nemo_rl_moe.mcore.heads import normed_and_rotated

# Cosines [token, 1, 1, width / 2], and negated and plain sines [token, 1, 2, width / 2].
Rotation = tuple[Tensor, Tensor]


class Rope:
    """A model's RoPE frequencies, with linear, YaRN, Llama 3 or proportional scaling."""

    def __init__(self, parameters: Mapping[str, Any], width: int, device: torch.device) -> None:
        kind, factor = parameters["rope_type"], parameters.get("factor", 1)
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        plain = 1.0 / parameters["rope_theta"] ** exponents
        # Every scaling slows some frequencies by `factor`; they differ in which.
        if kind == "yarn":
            slowed = _yarn_ramp(parameters, width)
        elif kind == "llama3":
            turns = plain * parameters["original_max_position_embeddings"] / (2 * math.pi)
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            slowed = ((high - turns) / (high - low)).clamp(0, 1)
        elif kind == "proportional":  # the frequencies of a whole head, but only the first turn
            plain[int(parameters.get("partial_rotary_factor", 1) * width // 2) :] = 0
            slowed = torch.ones_like(plain)
        elif kind == "linear":
            slowed = torch.ones_like(plain)
        else:
            slowed = torch.zeros_like(plain)
        self.frequencies = torch.lerp(plain, plain / factor, slowed).to(device)
        self.gain = _yarn_gain(parameters) if kind == "yarn" else 1.0

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None, None].float() * self.frequencies
        cos, sin = (angles.cos() * self.gain).to(dtype), (angles.sin() * self.gain).to(dtype)
        return cos, torch.cat([-sin, sin], dim=2)


def rotate(pairs: Tensor, rotation: Rotation) -> Tensor:
    """Rotate each pair by its angle. [token, head, 2, width / 2] -> [token, head, width]."""
    if pairs.is_cuda and fused.is_on():
        return normed_and_rotated(pairs.flatten(2)[:, :, None], rotation=rotation)[0]
    turn = _Rotate.apply if pairs.requires_grad else _rotated
    return turn(pairs, *rotation).flatten(2)


def _rotated(pairs: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    return (pairs * cos).addcmul_(pairs.flip(2), sin, value=direction)


class _Rotate(torch.autograd.Function):
    """RoPE whose backward is the inverse rotation, in half the kernels that autograd would use."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(pairs, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


def _yarn_ramp(parameters: Mapping[str, Any], width: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / times
        return width / 2 * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    start = pair_that_turns(parameters.get("beta_fast") or 32)
    stop = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, width - 1)
    return ((torch.arange(width // 2) - start) / (stop - start or 1e-3)).clamp(0, 1)


def _yarn_gain(parameters: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    if "attention_factor" in parameters:
        return parameters["attention_factor"]
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
