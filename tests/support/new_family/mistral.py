"""Mistral: the worked example in docs/architecture.md."""

from nemo_rl_moe.models.layers import Options
from nemo_rl_moe.models.model import Family, HfConfig, Model, decoder
from nemo_rl_moe.models.reading import window_everywhere


def describe(hf: HfConfig) -> Model:
    return decoder(hf, {}, Options(windows=window_everywhere(hf)))


FAMILY = Family(
    describe,
    defaults={"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
)
