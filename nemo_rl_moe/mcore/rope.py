"""Rotary positions, taken from each token's own position rather than its row."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [token, 1, width / 2]


class Rope:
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
        elif kind == "linear":
            slowed = torch.ones_like(plain)
        else:
            slowed = torch.zeros_like(plain)
        self.frequencies = torch.lerp(plain, plain / factor, slowed).to(device)
        self.gain = _yarn_gain(parameters) if kind == "yarn" else 1.0

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None].float() * self.frequencies
        return (angles.cos() * self.gain).to(dtype), (angles.sin() * self.gain).to(dtype)


def rotate(first: Tensor, second: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair (first[i], second[i]) by its angle, and lay the two halves side by side."""
    cos, sin = rotation
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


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
