"""Granite-MoE, which scales its embeddings, attention, residuals and logits by constants."""

from dataclasses import replace

from nemo_rl_moe.config.backend import BackendFields
from nemo_rl_moe.models import reading
from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Config, Family, HfConfig, Model, decoder
from nemo_rl_moe.models.naming import Naming

_BLOCK = (".mlp.", ".block_sparse_moe.")
NAMING = Naming(
    published=(
        ("mlp.gate.weight", "mlp.router.layer.weight"),
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        _BLOCK,
    ),
    in_transformers=(("mlp.gate.", "mlp.router."), _BLOCK),
    in_vllm=(_BLOCK,),
    experts="stacked",
)


def describe(hf: HfConfig) -> Model:
    fields = reading.experts(hf, "num_local_experts", "intermediate_size")
    return scaled_decoder(hf, fields, Options(), NAMING)


def scaled_decoder(hf: HfConfig, fields: Config, options: Options, naming: Naming) -> Model:
    """Describe a decoder with Granite's constants and attention biases. Granite 4 uses this too."""
    attention = {"softmax_scale": hf.number("attention_multiplier", 1.0), **reading.qkv_bias(hf)}
    return decoder(
        hf,
        {**attention, **fields},
        replace(options, out_bias=hf.flag("attention_bias")),
        embedding_scale=hf.number("embedding_multiplier", 1.0),
        residual_scale=hf.number("residual_multiplier", 1.0),
        logit_scale=1 / hf.number("logits_scaling", 1.0),
        naming=naming,
    )


def as_trained(config: Config, fields: BackendFields) -> Config:
    return {**config, "attention_multiplier": fields.softmax_scale}


FAMILY = Family(
    describe,
    {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    as_trained=as_trained,
    vllm_assumes={"attention_bias": False},
)
