"""What the trainer knows about a model, and the reading of `config.json` that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_moe.errors import InputError

_REQUIRED: Any = object()
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}

# RL must not add a term to the objective, or move a router's bias, unless the recipe asks.
MOE_DEFAULTS = {
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
    "moe_router_bias_update_rate": 0.0,
}

# The sizes of `random:FAMILY`. Thirteen tokens are the built-in digit tokenizer's.
TINY = {
    "vocab_size": 13,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


class UnsupportedModel(InputError):
    """A real model that uses something which is not built."""


@dataclass(frozen=True)
class Model:
    family: str
    fields: Mapping[str, Any]  # the family's values for Megatron's TransformerConfig
    vocab_size: int
    tied_embeddings: bool
    max_positions: int
    rope: Mapping[str, Any]
    init_std: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    fp8_block: tuple[int, int] | None = None
    stored_names: tuple[tuple[str, str], ...] = ()  # (our part of a tensor's name, what a file may have instead)


class HfConfig:
    """A `config.json` that checks what it hands out, and remembers what was asked for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.read = {"model_type"}

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        value = self.values.get(name)
        return default if value is None else value

    def size(self, name: str, default: Any = _REQUIRED, least: int = 1) -> int:
        value = self.get(name, default)
        if value is _REQUIRED:
            raise InputError(f"its config.json lacks {name}")
        if type(value) is not int or value < least:
            raise InputError(f"its {name} is {value!r}, and must be a whole number of at least {least}")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or value <= 0:
            raise InputError(f"its {name} is {value!r}, and must be a positive number")
        return float(value)

    def require(self, name: str, built: Any) -> None:
        if (value := self.get(name, built)) != built:
            raise UnsupportedModel(f"its {name} is {value!r}, and only {built!r} is built")


@dataclass(frozen=True)
class Family:
    describe: Callable[[HfConfig], Model]
    tiny: Mapping[str, Any] = field(default_factory=dict)  # its own sizes, beside TINY


def decoder(hf: HfConfig, fields: Mapping[str, Any], **more: Any) -> Model:
    """A pre-norm decoder with RMSNorm, rotary positions and SwiGLU; `fields` adds the family's own."""
    hf.require("hidden_act", "silu")
    hf.require("attention_bias", False)
    hf.require("mlp_bias", False)
    hf.require("use_sliding_window", False)
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads = hf.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"its {heads} attention heads are not a multiple of its {kv_heads} key-value heads")
    common = {
        "num_layers": hf.size("num_hidden_layers"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": kv_heads,
        "kv_channels": hf.size("head_dim", hidden // heads),
        "ffn_hidden_size": hf.size("intermediate_size"),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.number("rms_norm_eps", 1e-6),
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    return Model(
        family=hf.get("model_type"),
        fields=common | dict(fields),
        vocab_size=hf.size("vocab_size"),
        tied_embeddings=bool(hf.get("tie_word_embeddings", False)),
        max_positions=hf.size("max_position_embeddings", 2048),
        rope=rope_parameters(hf),
        init_std=hf.number("initializer_range", 0.02),
        fp8_block=_fp8_block(hf),
        **more,
    )


def rope_parameters(hf: HfConfig) -> dict[str, Any]:
    """Transformers 4 wrote `rope_scaling` and `rope_theta`; Transformers 5 writes `rope_parameters`."""
    newer, older = hf.get("rope_parameters", {}), hf.get("rope_scaling")
    if not isinstance(newer, dict) or not isinstance(older or {}, dict):
        raise InputError("its rope_scaling and rope_parameters must be mappings")
    rope = {name: value for name, value in (older or newer).items() if value is not None}
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_KEYS:
        raise UnsupportedModel(f"its rotary scaling is {kind}, and only {', '.join(_ROPE_KEYS)} are built")
    if hf.get("partial_rotary_factor", rope.get("partial_rotary_factor", 1)) != 1:
        raise UnsupportedModel("it has a partial_rotary_factor, which is not built")
    if lacking := [name for name in _ROPE_KEYS[kind] if type(rope.get(name)) not in (int, float)]:
        raise InputError(f"its {kind} rotary scaling needs a number for {', '.join(lacking)}")
    rope["rope_theta"] = (older or {}).get("rope_theta") or hf.number("rope_theta", newer.get("rope_theta", 10000.0))
    rope.setdefault("original_max_position_embeddings", hf.size("max_position_embeddings", 2048))
    return rope


def _fp8_block(hf: HfConfig) -> tuple[int, int] | None:
    quantisation = hf.get("quantization_config")
    if not quantisation:
        return None
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
    if method != "fp8" or not quantisation.get("weight_block_size"):
        raise UnsupportedModel(f"it is quantised with {method}, and only block-wise fp8 is read; use the plain weights")
    rows, columns = quantisation["weight_block_size"]
    return rows, columns
