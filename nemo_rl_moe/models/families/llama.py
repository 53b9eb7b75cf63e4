"""Llama, and models published in its form, such as SmolLM2."""

from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.reading import qkv_bias


def describe(hf: HfConfig) -> Model:
    options = Options(out_bias=hf.flag("attention_bias"), mlp_bias=hf.flag("mlp_bias"))
    return decoder(hf, qkv_bias(hf), options)


FAMILY = Family(describe)
