"""Qwen4's first release, such as Qwen3.8-Flash-Next. Only the text model is built.

It has Qwen3.5's layers, with block-sparse attention, gated residual streams and n-gram embeddings.
"""

from dataclasses import replace

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families.qwen2_moe import NAMING
from nemo_rl_moe.models.families.qwen3_5 import (
    MTP_COUNT,
    MULTIMODAL_RENAMES,
    TEXT_SECTION,
    text_model,
)
from nemo_rl_moe.models.families.qwen3_next import (
    DEFAULTS,
    MTP_NAMES,
    TINY_EXPERTS,
    TINY_MIXERS,
    mixers,
)
from nemo_rl_moe.models.layers import ATTENTION, RECURRENCE
from nemo_rl_moe.models.mixers import GatedDeltaNet, KeyChoice
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, VllmLimits, decoder
from nemo_rl_moe.models.mtp import StreamsMtp
from nemo_rl_moe.models.ngrams import NgramEmbedding
from nemo_rl_moe.models.streams import GatedStreams

# Transformers' names, now and before 5.18, for what the published files call full_attention.
_SPARSE = "indexed_attention", "qwen_sparse_attention"
_TINY = {
    MTP_COUNT: 1,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,  # with few, ReLU would often tie the scores at zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "ple_layer_ids": [1],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 3,
    "eos_token_id": 11,  # the digit tokenizer's
}


def describe(hf: HfConfig) -> Model:
    if isinstance(kinds := hf.get("layer_types"), list):
        hf.values["layer_types"] = ["full_attention" if k in _SPARSE else k for k in kinds]
    hf.assume(intermediate_size=hf.size("moe_intermediate_size"))  # no layer is dense
    fields, options = mixers(hf, fused_inputs=False)
    fields |= reading.experts(hf, "num_experts", "moe_intermediate_size")
    fields |= reading.softmax_router(hf) | reading.gated_shared_expert(hf)
    if (gate := hf.get("output_gate_type", "silu")) not in ("silu", "sigmoid"):
        raise UnsupportedModel(f"its output_gate_type is {gate!r}, and must be silu or sigmoid")
    assert isinstance(options.recurrent, GatedDeltaNet)
    streams = GatedStreams(hf.size("hc_count", 4, least=2, most=64), hf.size("hc_lowrank", 320))
    options = replace(
        options,
        recurrent=replace(options.recurrent, sigmoid_gate=gate == "sigmoid"),
        streams=streams,
        block_choice=_block_choice(hf) if ATTENTION in options.pattern else None,
        ngrams=_ngrams(hf, options.pattern, streams.count),
    )
    model = decoder(hf, fields, options, naming=replace(NAMING, multimodal=MULTIMODAL_RENAMES))
    if options.block_choice and options.block_choice.width < model.rotary_width:
        raise InputError(f"its indexer_head_dim is below the {model.rotary_width} rotated values")
    return replace(model, mtp=_mtp(hf, streams) if options.block_choice else None)


def _mtp(hf: HfConfig, streams: GatedStreams) -> StreamsMtp | None:
    """Read the MTP layer, which is built where there is one, with sparse attention."""
    section = hf.get("mtp")
    kinds = hf.get("mtp_layer_types") or (isinstance(section, dict) and section.get("layer_types"))
    is_sparse = not kinds or kinds in ([kind] for kind in ("full_attention", *_SPARSE))
    if reading.mtp_count(hf, ("num_mtp_layers", MTP_COUNT), 0) != 1 or not is_sparse:
        return None
    return StreamsMtp(1, MTP_NAMES, {MTP_COUNT: 1}, streams=streams)


def _block_choice(hf: HfConfig) -> KeyChoice:
    hf.require("indexer_kv_heads", 1)
    hf.assume(indexer_kv_heads=1)
    budget, block = hf.size("indexer_budget"), hf.size("indexer_compress_ratio")
    if budget % block:
        raise InputError("its indexer_budget is not a multiple of indexer_compress_ratio")
    heads, width = hf.size("indexer_n_heads"), hf.size("indexer_head_dim")
    return KeyChoice(heads, width, budget // block, block)


def _ngrams(hf: HfConfig, pattern: str, streams: int) -> tuple[NgramEmbedding | None, ...]:
    """Return each layer's n-gram embedding. `ple_layer_ids` counts the layers from 1."""
    stated = hf.get("ple_layer_ids", [])
    allowed = [index + 1 for index, kind in enumerate(pattern) if kind == RECURRENCE]
    if not isinstance(stated, list) or any(each not in allowed for each in stated):
        raise InputError(
            f"its ple_layer_ids are {stated!r}, and must list linear_attention layers, "
            "counted from 1"
        )
    if not stated:
        return ()
    eos = hf.get("eos_token_id")
    if type(eos := eos[0] if isinstance(eos, list) and eos else eos) is not int:
        raise InputError("its n-grams end at eos_token_id, which its config.json must state")
    first = NgramEmbedding(
        ordinal=0,
        streams=streams,
        longest=hf.size("ngram_size", 3, least=2, most=16),
        heads_each=hf.size("heads_per_ngram", 8, most=64),
        width=hf.size("ple_embed_dim", hf.size("hidden_size")),
        least_rows=hf.size("ngram_vocab_size_base", 20_000_000, most=1 << 31),
        row_multiple=hf.size("make_ngram_vocab_size_divisible_by", 128),
        shards=hf.size("split_ngram_parts", 512, most=1 << 14),
        kernel=hf.size("ple_conv_kernel_size", 4, least=2),
        vocab_size=hf.size("vocab_size"),
        eos=eos,
        seed=hf.size("seed", 1234, least=0, most=1 << 64),
    )
    if first.width % first.heads:
        raise InputError(f"its ple_embed_dim is not a multiple of its {first.heads} n-gram heads")
    by_layer = {layer: replace(first, ordinal=n) for n, layer in enumerate(sorted(set(stated)))}
    return tuple(by_layer.get(index + 1) for index in range(len(pattern)))


def _as_trained(config: Config, fields: BackendFields) -> Config:
    """Keep the n-gram embeddings of the layers that trained, and state no MTP layers."""
    kept = [layer for layer in config.get("ple_layer_ids") or () if layer <= fields.num_layers]
    result = {**reading.softmax_router_as_trained(config, fields), "ple_layer_ids": kept}
    # The table is no longer quantised.
    return {k: v for k, v in result.items() if k not in ("num_mtp_layers", "ple_embedding_dtype")}


def _tiny_like(config: Config, fields: BackendFields) -> Config:
    changes = dict(reading.softmax_router_tiny_like(config, fields))
    return changes if config.get("ple_layer_ids") else changes | {"ple_layer_ids": []}


FAMILY = Family(
    describe,
    TINY_MIXERS | TINY_EXPERTS | _TINY,
    defaults=DEFAULTS | {"partial_rotary_factor": 1.0, "norm_topk_prob": True},
    respell=text_model,
    text_section=TEXT_SECTION,
    has_untrained_parts=True,
    exported_type="qwen4_exp_text",
    as_trained=_as_trained,
    tiny_like=_tiny_like,
    vllm_assumes={"attention_bias": False},
    vllm_limits=VllmLimits(none_on_cpu="vLLM has Qwen4's kernels only for GPUs"),
)
