"""Gemma 4, with or without experts. Only the text model is built."""

from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families.qwen3_5 import MULTIMODAL_RENAMES, TEXT_SECTION, text_model
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.mixers import QKV
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, decoder
from nemo_rl_moe.models.naming import Naming
from nemo_rl_moe.models.rope import Rotary, rope_config_by_kind
from nemo_rl_moe.models.sandwich import NormedAttention, PerLayerInputs, Sandwich

SLIDING, FULL = "sliding_attention", "full_attention"
_RENAMES = (
    (".mlp.gate.", ".router.proj."),
    (".mlp.experts.", ".experts."),
    (".mlp.shared_experts.", ".mlp."),
)
_NAMING = Naming(
    _RENAMES,
    _RENAMES,
    multimodal=MULTIMODAL_RENAMES,
    in_wrapper=MULTIMODAL_RENAMES,
    experts="stacked",
)


def describe(hf: HfConfig) -> Model:
    hf.require("hidden_activation", "gelu_pytorch_tanh")
    if hf.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        hf.require("use_bidirectional_attention", None)
    attention = _attention(hf)
    width, doubles = hf.size("intermediate_size"), hf.flag("use_double_wide_mlp")
    widths = tuple(width * (2 if doubles and each.borrows else 1) for each in attention)
    fields: dict[str, Any] = {"softmax_scale": 1.0, "qk_layernorm": True}
    if hf.flag("enable_moe_block"):
        if len(set(widths)) > 1:
            raise UnsupportedModel("it has use_double_wide_mlp beside experts, which is not built")
        fields |= reading.experts(hf, "num_experts", "moe_intermediate_size", "top_k_experts")
        fields |= {"moe_shared_expert_intermediate_size": width, "moe_router_dtype": "fp32"}
    options = Options(
        attention_of_layer=attention,
        dense_widths=widths,
        gelu=True,
        sandwich=Sandwich(_per_layer_inputs(hf)),
    )
    is_capped = hf.get("final_logit_softcapping") is not None
    return decoder(
        hf,
        fields,
        options,
        ropes={each.kind: _rotary(hf, each) for each in sorted(attention, key=_is_global)},
        embedding_scale=hf.size("hidden_size") ** 0.5,
        rounds_embedding_scale=True,
        logit_cap=hf.number("final_logit_softcapping", 0) if is_capped else None,
        naming=_NAMING,
    )


def _is_global(attention: NormedAttention) -> bool:
    return attention.kind == FULL


def _layer_kinds(hf: HfConfig) -> list[str]:
    """Each layer's kind of attention. Transformers makes the last one full in any case."""
    slides = reading.layers_of_type(hf, SLIDING, lambda layer: (layer + 1) % 6 != 0)
    return [SLIDING if each else FULL for each in slides[:-1]] + [FULL]


def _attention(hf: HfConfig) -> tuple[NormedAttention, ...]:
    kinds, heads = _layer_kinds(hf), hf.size("num_attention_heads")
    kv_heads = dict.fromkeys(kinds, hf.size("num_key_value_heads", heads))
    if keys_are_values := hf.flag("attention_k_eq_v"):
        kv_heads[FULL] = hf.size("num_global_key_value_heads", kv_heads[FULL])
    if heads % kv_heads[FULL]:
        raise InputError(
            f"its {heads} attention heads are not a multiple of the {kv_heads[FULL]} key-value "
            "heads of its full-attention layers"
        )
    borrowers = hf.size("num_kv_shared_layers", 0, least=0, most=len(kinds))
    first = len(kinds) - borrowers
    lenders = {kind: index for index, kind in enumerate(kinds[:first]) if kind in kinds[first:]}
    if missing := set(kinds[first:]) - lenders.keys():
        raise InputError(
            f"its num_kv_shared_layers is {borrowers}, which leaves no {min(missing)} layer to "
            "compute keys and values"
        )

    def of_layer(index: int, kind: str) -> NormedAttention:
        own = QKV[:2] if keys_are_values and kind == FULL else QKV
        return NormedAttention(
            heads,
            kv_heads[kind],
            hf.size("global_head_dim" if kind == FULL else "head_dim"),
            qk_norm=True,
            window=0 if kind == FULL else hf.size("sliding_window"),
            kind=kind,
            projections=own if index < first else QKV[:1],
            lends=lenders.get(kind) == index,
        )

    return tuple(of_layer(index, kind) for index, kind in enumerate(kinds))


def _rotary(hf: HfConfig, attention: NormedAttention) -> Rotary:
    rope = hf.get("rope_parameters")[attention.kind]
    # Transformers and vLLM disagree on these.
    name = "factor" if rope["rope_type"] == "proportional" else "partial_rotary_factor"
    if rope.get(name, 1) != 1:
        raise UnsupportedModel(
            f"its {attention.kind} layers have a {name} on {rope['rope_type']} rotary scaling, "
            "which is not built"
        )
    return Rotary(rope, attention.head_width)


def _per_layer_inputs(hf: HfConfig) -> PerLayerInputs | None:
    width, tokens = hf.size("hidden_size_per_layer_input", 0, least=0), hf.size("vocab_size")
    rows = hf.size("vocab_size_per_layer_input", tokens, least=tokens if width else 0)
    return PerLayerInputs(rows, hf.layers, width) if width else None


def _respell(file: Config) -> Config:
    """Extract the text model's config, and state its full-attention layers as its publisher does.

    Transformers saves their sizes in `per_layer_config`. One that says anything else is refused.
    """
    outer = {key: file[key] for key in ("tie_word_embeddings", "eos_token_id") if key in file}
    config = {**text_model(file), **outer}
    config.pop("hidden_act", None)  # which Transformers ignores here
    if "num_hidden_layers" not in config or not isinstance(config.get("per_layer_config"), dict):
        return config
    hf = HfConfig(_DEFAULTS | config)
    by_layer = {str(at).lstrip("0") or "0": own for at, own in hf.get("per_layer_config").items()}
    sizes = by_layer.get(str(hf.layers - 1), {})
    full = [str(at) for at, kind in enumerate(_layer_kinds(hf)) if kind == FULL and sizes]
    names = {"head_dim", "num_key_value_heads"} if hf.flag("attention_k_eq_v") else {"head_dim"}
    if (
        by_layer != dict.fromkeys(full, sizes)
        or not isinstance(sizes, dict)
        or sizes.keys() - names
    ):
        return config
    del config["per_layer_config"]
    return config | {
        "global_head_dim": sizes.get("head_dim", hf.get("head_dim")),
        "num_global_key_value_heads": sizes.get("num_key_value_heads"),
    }


def _as_trained(config: Config, fields: BackendFields) -> Config:
    routing: dict[str, Any] = {"top_k_experts": fields.moe_router_topk}
    if not fields.num_moe_experts:  # vLLM builds experts wherever their number is stated
        routing = {"num_experts": None} if config.get("num_experts") else {}
    return {**config, "layer_types": _layer_kinds(HfConfig(config)), **routing}


def _tiny_like(config: Config, fields: BackendFields) -> Config:
    """Make a tiny model keep the real one's kinds of layer."""
    # A narrower input is often near zero, where the norm after it magnifies rounding.
    sizes = {"hidden_size_per_layer_input": 64, "num_kv_shared_layers": 2}
    sizes["final_logit_softcapping"] = _TINY["final_logit_softcapping"]
    return {
        **{name: size if config.get(name) else config.get(name) for name, size in sizes.items()},
        **{name: bool(config.get(name)) for name in ("enable_moe_block", "attention_k_eq_v")},
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING],
        "global_head_dim": 64,  # the narrowest that vLLM takes on any device
    }


_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_TINY: dict[str, Any] = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 4,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": None,
    "final_logit_softcapping": 3.0,
}
FAMILY = Family(
    describe,
    _TINY,
    defaults=_DEFAULTS,
    respell=_respell,
    read_rope=rope_config_by_kind,
    text_section=TEXT_SECTION,
    has_untrained_parts=True,
    exported_type="gemma4_text",
    as_trained=_as_trained,
    tiny_like=_tiny_like,
)
