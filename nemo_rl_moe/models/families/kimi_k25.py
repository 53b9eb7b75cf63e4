"""Kimi K2.5 and later: a DeepSeek-V3 beside a vision tower. Only the text model is built."""

from dataclasses import replace

from nemo_rl_moe.errors import UnsupportedModel
from nemo_rl_moe.models.families import deepseek_v3, qwen3_5
from nemo_rl_moe.models.model import Config, HfConfig, Model
from nemo_rl_moe.models.naming import Naming

_PUBLISHED = (("model.", "language_model.model."), ("lm_head.", "language_model.lm_head."))
NAMING = Naming(
    multimodal=_PUBLISHED,
    in_wrapper=(("model.", "model.language_model."),),
    # Transformers' save_pretrained gives the text model's layers the name of the tower's.
    also_read=((*_PUBLISHED, (".layers.", ".blocks.")),),
)
_TEXT_MODELS = "kimi_k2", "deepseek_v3"


def describe(hf: HfConfig) -> Model:
    return replace(deepseek_v3.describe(hf), naming=NAMING, mtp=None)


def text_model(file: Config) -> Config:
    """Extract the text model's config. The wrapper has the head, and says whether it is tied."""
    config = qwen3_5.text_model(file)
    if qwen3_5.TEXT_SECTION not in file:
        return config
    if (kind := config.get("model_type", _TEXT_MODELS[0])) not in _TEXT_MODELS:
        raise UnsupportedModel(
            f"its text_config has the model_type {kind}, and only {' or '.join(_TEXT_MODELS)} is "
            "built there"
        )
    return {**config, **{key: file[key] for key in ("tie_word_embeddings",) if key in file}}


FAMILY = replace(
    deepseek_v3.FAMILY,
    describe=describe,
    respell=text_model,
    text_section=qwen3_5.TEXT_SECTION,
    has_untrained_parts=True,
    exported_type="deepseek_v3",
)
