"""Mistral, without a sliding window: the worked example in docs/architecture.md."""

from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder


def describe(hf: HfConfig) -> Model:
    hf.require("sliding_window", None)
    return decoder(hf, {})


FAMILY = Family(
    describe,
    tiny={"sliding_window": None},
    defaults={"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
)
