"""DeepSeek-V4: compressed attention, hyper-connections, and hash routers in the first layers.

The publisher's `config.json` says by `compress_ratios`, `num_hash_layers` and `qk_rope_head_dim`
what Transformers says by lists of layer types and a `partial_rotary_factor`. We read both forms,
and write the first, as vLLM 0.32 refuses those lists.
"""

from dataclasses import replace
from typing import Any

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.mixers import CompressedAttention, Compression, KeyChoice
from nemo_rl_moe.models.mlps import SQRT_SOFTPLUS
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, VllmLimits, decoder
from nemo_rl_moe.models.naming import Naming
from nemo_rl_moe.models.rope import Rotary
from nemo_rl_moe.models.streams import SinkhornStreams

_SLIDING = "sliding_attention"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {_SLIDING: 0, _SPARSE: 4, _HEAVY: 128}
_HASHED, _LEARNED = "hash_moe", "moe"
_PARTIAL = "partial_rotary_factor"
_HEAD_WIDTH = 512
_NESTED = "main", "compress"  # the two parts of Transformers' `rope_parameters`

_IN_LAYERS = (
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".q_a_proj.", ".wq_a."),
    (".q_a_norm.", ".q_norm."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".sinks", ".attn_sink"),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".e_score_correction_bias", ".bias"),
    (".gate_proj.", ".w1."),
    (".up_proj.", ".w3."),
    (".down_proj.", ".w2."),
)
_HEAD = ("lm_head.", "head.")
NAMING = Naming(
    published=(
        *_IN_LAYERS,
        _HEAD,
        (".embed_tokens.", ".embed."),
        (".hc_head.hc_", ".hc_head_"),
        ("model.", ""),
    ),
    also_read=(
        (*_IN_LAYERS, _HEAD, (".attn.kv_norm.", ".attn.norm.")),
    ),  # as Transformers saves it
)


def describe(hf: HfConfig) -> Model:
    hf.require("num_key_value_heads", 1)
    hf.require("n_shared_experts", 1)
    hf.require("vision_n_layers", 0)
    hf.require("norm_topk_prob", True)
    hf.require("scoring_func", SQRT_SOFTPLUS)
    hf.require("topk_method", "noaux_tc")
    hf.assume(intermediate_size=hf.size("moe_intermediate_size"))
    fields = {
        **reading.experts(hf, "n_routed_experts", "moe_intermediate_size"),
        **reading.SIGMOID_ROUTER,
        "moe_router_score_function": SQRT_SOFTPLUS,
        "moe_router_topk_scaling_factor": hf.number("routed_scaling_factor", 1.5),
        "moe_shared_expert_intermediate_size": hf.size("moe_intermediate_size"),
    }
    options = Options(
        attention_of_layer=_attention(hf),
        swiglu_limit=hf.number("swiglu_limit", 10.0),
        swiglu_offset=0.0,
        hashed_tokens=tuple(hf.size("vocab_size") * (each == _HASHED) for each in _routers(hf)),
        streams=SinkhornStreams(
            hf.size("hc_mult", 4), hf.size("hc_sinkhorn_iters", 20), hf.number("hc_eps", 1e-6)
        ),
    )
    return decoder(hf, fields, options, naming=NAMING, ropes=_ropes(hf))


def _by_layer(hf: HfConfig, name: str, allowed: list[Any]) -> list[Any] | None:
    """Read a list that has one of the `allowed` values for each layer, and perhaps for more."""
    if (stated := hf.get(name)) is None:
        return None
    if not isinstance(stated, list) or len(stated) < hf.layers:
        raise InputError(f"its {name} must be a list with a value for each of {hf.layers} layers")
    if any(each not in allowed for each in stated[: hf.layers]):
        raise UnsupportedModel(f"its {name} are not all among {allowed}, which are built")
    return stated[: hf.layers]


def _layer_types(hf: HfConfig) -> list[str]:
    if stated := _by_layer(hf, "layer_types", list(_RATIOS)):
        return stated
    kinds = {ratio: kind for kind, ratio in _RATIOS.items()}
    if ratios := _by_layer(hf, "compress_ratios", list(kinds)):
        return [kinds[ratio] for ratio in ratios]
    return [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in range(hf.layers)]


def _routers(hf: HfConfig) -> list[str]:
    if stated := _by_layer(hf, "mlp_layer_types", [_HASHED, _LEARNED]):
        return stated
    hashed = hf.size("num_hash_layers", 3, least=0)
    return [_HASHED if layer < hashed else _LEARNED for layer in range(hf.layers)]


def _attention(hf: HfConfig) -> tuple[CompressedAttention, ...]:
    plain = CompressedAttention(
        heads=hf.size("num_attention_heads"),
        head_width=hf.size("head_dim", _HEAD_WIDTH),
        q_rank=hf.size("q_lora_rank", 1024),
        output_groups=hf.size("o_groups", 8),
        output_rank=hf.size("o_lora_rank", 1024),
        window=hf.size("sliding_window", 128),
    )
    if plain.heads % plain.output_groups:
        raise InputError(f"its o_groups, {plain.output_groups}, do not divide its attention heads")
    if not isinstance(stated := hf.get("compress_rates") or {}, dict):
        raise InputError("its compress_rates must be a mapping")
    if unknown := [kind for kind in stated if kind not in _RATIOS]:
        raise InputError(f"its compress_rates name {unknown[0]!r}. Use {_SPARSE} or {_HEAVY}")
    rates = HfConfig(_RATIOS | stated)
    sparse = Compression(rates.size(_SPARSE), plain.head_width, overlaps=True)
    indexer = hf.size("index_n_heads", 64), hf.size("index_head_dim", 128)
    choice = KeyChoice(*indexer, hf.size("index_topk", 512), sparse.every)
    if choice.width < _rotary_width(hf):
        raise InputError(f"its index_head_dim, {choice.width}, is less than RoPE rotates")
    kinds = {
        _SLIDING: plain,
        _SPARSE: replace(plain, compression=sparse, choice=choice),
        _HEAVY: replace(plain, compression=Compression(rates.size(_HEAVY), plain.head_width)),
    }
    return tuple(kinds[kind] for kind in _layer_types(hf))


def _rotary_width(hf: HfConfig) -> int:
    return int(hf.size("head_dim", _HEAD_WIDTH) * hf.get("rope_parameters")[_PARTIAL])


def _ropes(hf: HfConfig) -> dict[str, Rotary]:
    """Only the layers that compress have the RoPE scaling, with a base of their own and no gain."""
    stated = hf.get("rope_parameters")
    plain = {"rope_type": "default"} | {key: stated[key] for key in ("rope_theta", _PARTIAL)}
    scaled = stated | {"rope_theta": hf.number("compress_rope_theta", 160000.0)}
    if scaled["rope_type"] == "yarn":
        scaled.setdefault("attention_factor", 1.0)
    width = _rotary_width(hf)
    return {CompressedAttention.ROPE: Rotary(plain, width), Compression.ROPE: Rotary(scaled, width)}


def respell(config: Config) -> Config:
    """Give RoPE the publisher's flat keys, and its width and the rates Transformers' keys."""
    result = dict(config)
    for key in ("rope_parameters", "rope_scaling"):
        rope = result.get(key)
        if isinstance(rope, dict) and all(isinstance(rope.get(k), dict) for k in _NESTED):
            result |= _flat_rope(key, *(rope[kind] for kind in _NESTED))
        elif isinstance(rope, dict):  # Transformers takes these two from the top level alone
            result[key] = {k: v for k, v in rope.items() if k not in ("rope_theta", _PARTIAL)}
    sizes = HfConfig(config)
    if result.pop("qk_rope_head_dim", None) and result.get(_PARTIAL) is None:
        result[_PARTIAL] = sizes.size("qk_rope_head_dim") / sizes.size("head_dim", _HEAD_WIDTH)
    for key, kind in (("compress_rate_csa", _SPARSE), ("compress_rate_hca", _HEAVY)):
        if rate := result.pop(key, None):
            result["compress_rates"] = {**(result.get("compress_rates") or {}), kind: rate}
    return result


def _flat_rope(key: str, main: Config, compress: Config) -> Config:
    share = main.get(_PARTIAL, 1.0)
    if main.get("rope_type", "default") != "default" or compress.get(_PARTIAL, 1.0) != share:
        raise UnsupportedModel(f"its {key} scale `main`, or give it another width than `compress`")
    if compress.get("rope_type") == "yarn" and "attention_factor" not in compress:
        raise UnsupportedModel(f"its {key} lack the attention_factor of `compress`. State it")
    return {
        key: {k: v for k, v in compress.items() if k not in ("rope_theta", _PARTIAL)},
        "rope_theta": main.get("rope_theta"),
        "compress_rope_theta": compress.get("rope_theta"),
        _PARTIAL: share,
    }


def as_trained(config: Config, fields: BackendFields) -> Config:
    hf, outdated = HfConfig(config), ["intermediate_size", "expert_dtype", "layer_types"]
    kinds, routers = _layer_types(hf), _routers(hf)
    if _LEARNED not in routers[: routers.count(_HASHED)]:  # a count then says the same
        outdated.append("mlp_layer_types")
    else:
        config = {**config, "mlp_layer_types": routers}
    drafters = [0] * hf.size("num_nextn_predict_layers", 0, least=0)
    return {name: value for name, value in config.items() if name not in outdated} | {
        "compress_ratios": [_RATIOS[kind] for kind in kinds] + drafters,
        "num_hash_layers": routers.count(_HASHED),
        "qk_rope_head_dim": _rotary_width(hf),
        "routed_scaling_factor": fields.moe_router_topk_scaling_factor or 1.0,
        "num_nextn_predict_layers": 0,
    }


FAMILY = Family(
    describe,
    {
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "head_dim": 16,
        _PARTIAL: 0.5,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 24,
        "sliding_window": 3,
        "compress_ratios": [0, 4, 128, 4, 128, 4, 128, 4],
        "compress_rates": {_SPARSE: 2, _HEAVY: 4},
        "index_n_heads": 16,
        "index_head_dim": 8,
        "index_topk": 2,
        "mlp_layer_types": None,
        "num_hash_layers": 3,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "num_nextn_predict_layers": 0,
    },
    vllm_limits=VllmLimits(
        no_tiny_model="vLLM's kernels for DeepSeek-V4 take no tiny model",
        no_fp8_weights="vLLM takes deepseek_v4 in an FP8 format that we do not write",
        merges_adapters=True,  # its kernels read several weights directly
        has_fp8_cache=True,
    ),
    # vLLM needs most of these stated.
    defaults={
        "head_dim": _HEAD_WIDTH,
        _PARTIAL: 64 / _HEAD_WIDTH,
        "num_key_value_heads": 1,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000.0,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "swiglu_limit": 10.0,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
    },
    aliases={"num_local_experts": "n_routed_experts", "intermediate_size": "moe_intermediate_size"},
    respell=respell,
    has_untrained_parts=True,
    as_trained=as_trained,
    why_no_mtp="Transformers does not define its multi-token-prediction layer, so we lack it",
    for_vllm={"scoring_func": SQRT_SOFTPLUS, "topk_method": "noaux_tc"},
    vllm_assumes={"compress_rates": None, "mlp_layer_types": None},
)
