"""Llama, and models published in its form, such as SmolLM2."""

from nemo_rl_moe.models.model import Family, decoder

FAMILY = Family(lambda hf: decoder(hf, {}))
