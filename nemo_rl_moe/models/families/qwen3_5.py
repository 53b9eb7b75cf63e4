"""Dense Qwen3.5: Qwen3-Next's mixers. Only the text model is built."""

from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.families.qwen3_next import DEFAULTS, MTP_NAMES, TINY_MIXERS, mixers
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, VllmLimits, decoder
from nemo_rl_moe.models.mtp import Mtp
from nemo_rl_moe.models.naming import Naming

MULTIMODAL_RENAMES = (("model.", "model.language_model."),)
TEXT_SECTION = "text_config"
MTP_COUNT = "mtp_num_hidden_layers"


def describe(hf: HfConfig) -> Model:
    fields, options = mixers(hf, fused_inputs=False)
    return decoder(hf, fields, options, naming=Naming(multimodal=MULTIMODAL_RENAMES), mtp=mtp(hf))


def mtp(hf: HfConfig) -> Mtp | None:
    """Read the MTP layer. Its names leave room for only one."""
    is_single = reading.mtp_count(hf, [MTP_COUNT], 0) == 1
    return Mtp(1, MTP_NAMES, {MTP_COUNT: 1}) if is_single else None


def text_model(file: Config) -> Config:
    """Extract the text model's config, without the keys of the vision tower."""
    text = file.get(TEXT_SECTION, file)
    if not isinstance(text, dict):
        raise InputError("its text_config must be a mapping")
    shared = ("tie_word_embeddings", "quantization_config", "dtype")
    return {name: file[name] for name in shared if name in file} | text


VLLM_LIMITS = VllmLimits(
    none_on_cpu="vLLM's Qwen3.5 imports torchvision, which its CPU build comes without"
)
FAMILY = Family(
    describe,
    TINY_MIXERS | {MTP_COUNT: 1},
    defaults=DEFAULTS | {"num_key_value_heads": 4},
    respell=text_model,
    text_section=TEXT_SECTION,
    has_untrained_parts=True,
    exported_type="qwen3_5_text",
    vllm_assumes={"attention_bias": False},
    vllm_limits=VLLM_LIMITS,
)
