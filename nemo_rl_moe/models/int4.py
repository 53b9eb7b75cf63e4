"""The packed INT4 weights of the `compressed-tensors` library, in which Kimi's experts are stored.

A matrix `X.weight` is stored as three tensors. `X.weight_packed` has eight values of a row in each
int32, `X.weight_scale` has a scale for each group of a row's values, and `X.weight_shape` repeats
the shape.
"""

from typing import Any

from nemo_rl_moe.errors import InputError, UnsupportedModel

METHOD = "compressed-tensors"
PACKED, SCALES, SHAPE = "_packed", "_scale", "_shape"
VALUES_PER_WORD = 8
_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": True}
# Activation ordering of the other kind permutes the columns between the groups.
_ORDERS_THAT_KEEP_GROUPS = None, False, "weight", "static"


def group_size(quantisation: Any) -> int | None:
    """Return how many values share a scale, or None if a `quantization_config` has another method.

    Any other scheme of that library is refused.
    """
    if not isinstance(quantisation, dict) or quantisation.get("quant_method") != METHOD:
        return None
    groups = quantisation.get("config_groups")
    schemes = list(groups.values()) if isinstance(groups, dict) else []
    if not schemes or not all(
        isinstance(scheme, dict) and isinstance(scheme.get("weights"), dict) for scheme in schemes
    ):
        raise InputError("its quantization_config lacks config_groups that describe the weights")
    for name in ("sparsity_config", "transform_config"):
        _require(name, quantisation.get(name) or None, None)
    for scheme in schemes:
        _require("format", scheme.get("format") or quantisation.get("format"), "pack-quantized")
        for name, built in _WEIGHTS.items():
            _require(name, scheme["weights"].get(name, built if name != "num_bits" else 8), built)
        _require("actorder", scheme["weights"].get("actorder"), *_ORDERS_THAT_KEEP_GROUPS)
    size, *others = (scheme["weights"].get("group_size") for scheme in schemes)
    if type(size) is not int or size < 1 or any(other != size for other in others):
        raise InputError(f"its group_size is {[size, *others]}, and must be one whole number")
    return size


def _require(name: str, value: Any, *built: Any) -> None:
    if value not in built:
        raise UnsupportedModel(
            f"it is quantised with {METHOD} and its {name} is {value!r:.60}. Only packed symmetric "
            "INT4 in groups is read; use the plain weights"
        )
