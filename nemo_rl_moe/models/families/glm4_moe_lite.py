"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list of which layers are dense."""

from dataclasses import replace

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.errors import UnsupportedModel
from nemo_rl_moe.models.families import deepseek_v3
from nemo_rl_moe.models.model import Config, HfConfig, Model

# Transformers reads only the list of the layers' kinds, and vLLM only the count of dense ones.
_KINDS, _DENSE_COUNT = "mlp_layer_types", "first_k_dense_replace"


def describe(hf: HfConfig) -> Model:
    hf.values[_KINDS] = _kinds(hf.size(_DENSE_COUNT, 1, least=0), hf.layers)
    hf.assume(**{_DENSE_COUNT: 1})
    return deepseek_v3.describe(hf)


def _kinds(dense: int, layers: int) -> list[str]:
    return ["dense" if layer < dense else "sparse" for layer in range(layers)]


def respell(file: Config) -> Config:
    """Convert the list of the layers' kinds to the count of leading dense layers."""
    config = dict(file)
    if (kinds := config.pop(_KINDS, None)) is None:
        return config
    if not isinstance(kinds, list) or kinds != _kinds(kinds.count("dense"), len(kinds)):
        raise UnsupportedModel(f"its {_KINDS} are not dense layers and then sparse ones, as built")
    return config | {_DENSE_COUNT: kinds.count("dense")}


def as_trained(config: Config, fields: BackendFields) -> Config:
    kinds = _kinds(config[_DENSE_COUNT], fields.num_layers)
    return deepseek_v3.as_trained({**config, _KINDS: kinds}, fields)


FAMILY = replace(
    deepseek_v3.FAMILY,
    describe=describe,
    defaults={
        "n_shared_experts": 1,
        "q_lora_rank": 768,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
    },
    respell=respell,
    as_trained=as_trained,
)
