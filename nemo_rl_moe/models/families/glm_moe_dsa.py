"""GLM-5 and later: DeepSeek-V3.2, but a layer may reuse the choice of the layer before it."""

from dataclasses import replace

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families import deepseek_v32
from nemo_rl_moe.models.model import Config, HfConfig, Model

# Transformers prefers the list of kinds to the pattern, and the pattern to the frequency. vLLM does
# not read the list.
_KINDS, _PATTERN, _FREQUENCY = "indexer_types", "index_topk_pattern", "index_topk_freq"
_OFFSET = "index_skip_topk_offset"
_LETTERS = {"full": "F", "shared": "S", "F": "F", "S": "S"}


def _pattern(hf: HfConfig) -> str:
    """A letter for each layer: F if it has an indexer, and S if it reuses a choice."""
    every, offset = hf.size(_FREQUENCY, 1), hf.size(_OFFSET, 2, least=0)
    stated = {key: value for key in (_PATTERN, _KINDS) if (value := hf.get(key)) is not None}
    key, kinds = stated.popitem() if stated else (_OFFSET, None)
    if kinds is None:
        kinds = ["FS"[max(layer - offset + 1, 0) % every > 0] for layer in range(hf.layers)]
    if not isinstance(kinds, list | str) or not set(map(str, kinds)) <= _LETTERS.keys():
        raise InputError(f"its {key} is {kinds!r}, and must name each layer as full or shared")
    if len(kinds) < hf.layers:
        raise InputError(f"its {key} names {len(kinds)} of its {hf.layers} layers")
    if _LETTERS[kinds[0]] == "S":
        raise InputError(f"its {key} gives the first layer no indexer, and so no choice of keys")
    return "".join(_LETTERS[kind] for kind in kinds[: hf.layers])


def describe(hf: HfConfig) -> Model:
    reusing = tuple(layer for layer, kind in enumerate(_pattern(hf)) if kind == "S")
    return deepseek_v32.with_indexers(hf, interleaved=True, reusing=reusing)


def as_trained(config: Config, fields: BackendFields) -> Config:
    """State which layers share a choice, so that Transformers and vLLM read the same."""
    pattern = _pattern(HfConfig(config))
    result = {name: value for name, value in config.items() if name not in (_KINDS, _PATTERN)}
    if result.get(_OFFSET) == 0 or _pattern(HfConfig(result)) != pattern:
        result[_PATTERN] = pattern
    result[_KINDS] = ["full" if kind == "F" else "shared" for kind in pattern]
    return deepseek_v32.as_trained(result, fields)


def tiny_like(config: Config, fields: BackendFields) -> Config:
    """If the real model shares choices, then the tiny one's second and third layers do."""
    every = 3 if "S" in _pattern(HfConfig(config)) else 1
    sharing = {_KINDS: None, _PATTERN: None, _FREQUENCY: every, _OFFSET: 1}
    return {**reading.grouped_router_tiny_like(config, fields), **sharing}


FAMILY = replace(
    deepseek_v32.FAMILY,
    describe=describe,
    defaults={
        **deepseek_v32.FAMILY.defaults,
        "q_lora_rank": 2048,
        "index_n_heads": 32,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "indexer_rope_interleave": True,  # Transformers assumes it, and vLLM must be told
    },
    as_trained=as_trained,
    tiny_like=tiny_like,
)
