"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention, whose keys an indexer chooses in each layer."""

from dataclasses import replace

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import InputError, UnsupportedModel
from nemo_rl_moe.models.families import deepseek_v3, glm4_moe_lite
from nemo_rl_moe.models.mixers import LatentChoice
from nemo_rl_moe.models.model import Config, HfConfig, Model

_SPARSE = "indexed_attention", "deepseek_sparse_attention"  # the second is the older name


def with_indexers(hf: HfConfig, interleaved: bool, reusing: tuple[int, ...] = ()) -> Model:
    """Describe the model. The layers in `reusing` have no indexer of their own."""
    hf.require("indexer_rope_interleave", interleaved)
    kinds = hf.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind not in _SPARSE for kind in kinds):
        raise UnsupportedModel(f"its layer_types are not all {_SPARSE[0]}, and only that is built")
    hf.size("q_lora_rank")  # the indexer reads the queries' latent
    heads, width, top = (hf.size(f"index_{name}") for name in ("n_heads", "head_dim", "topk"))
    if width < (rotary := hf.size("qk_rope_head_dim")):
        raise InputError(f"its index_head_dim is {width}, below its qk_rope_head_dim of {rotary}")
    model = glm4_moe_lite.describe(hf)
    indexer = LatentChoice(heads, width, top, interleaved=interleaved)
    return replace(model, options=replace(model.options, indexer=indexer, reusing_choice=reusing))


def describe(hf: HfConfig) -> Model:
    # By these vLLM would share choices between layers, and Transformers would not.
    hf.require("index_topk_freq", 1)
    hf.require("index_topk_pattern", None)
    return with_indexers(hf, interleaved=False)


def as_trained(config: Config, fields: BackendFields) -> Config:
    """Leave out `layer_types`, which has one value, whose name differs between Transformers."""
    kept = {name: value for name, value in config.items() if name != "layer_types"}
    return glm4_moe_lite.as_trained(kept, fields)


FAMILY = replace(
    glm4_moe_lite.FAMILY,
    describe=describe,
    tiny={**deepseek_v3.FAMILY.tiny, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 4},
    defaults={
        "n_shared_experts": 1,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "max_position_embeddings": 163840,
    },
    aliases={**deepseek_v3.FAMILY.aliases, "num_experts": "n_routed_experts"},
    as_trained=as_trained,
)
