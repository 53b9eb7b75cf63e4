"""Gemma 4 as published, with a vision tower, and its soft cap on every reader of logits."""

import shutil

import pytest
import torch
from peft import AutoPeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from nemo_rl_moe.chat.tokenizer import digit_tokenizer
from nemo_rl_moe.types import Sampling
from tests.distributed.test_export import assert_gives, export, load
from tests.distributed.test_parity import PROMPT
from tests.distributed.test_warm_start import LORA, assets, grpo  # noqa: F401
from tests.distributed.test_whole_export import assert_unchanged, config_of, load_whole
from tests.support.rig import cfg
from tests.support.tiny_models import hf_logprobs

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.rotating]


def with_a_tower(text, folder):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
    vision["use_clipped_linears"] = True  # whose bounds are tensors without a dimension
    config = AutoConfig.for_model("gemma4", text_config=text.config.to_dict(), vision_config=vision)
    config.text_config.pad_token_id = 0  # which the wrapper needs
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    digit_tokenizer().save_pretrained(folder)


def test_an_export_loads_in_the_bases_class_or_as_text_alone(tiny):
    with_a_tower(tiny.model("gemma4"), "base")
    expected = grpo("base", *cfg(optimizer__lr=0.01))
    export("rl/checkpoints", "out")
    assert_gives(load_whole("out"), expected)
    assert_unchanged("base", "out", "model.vision_tower.encoder.layers.0.input", "model.embed_vis")
    assert config_of("out")["architectures"] == config_of("base")["architectures"]
    shutil.rmtree("base")
    export("rl/checkpoints", "text", "--text-only")
    assert_gives(load("text"), expected)


def test_an_adapter_has_the_wrappers_names_and_can_start_a_run(tiny):
    with_a_tower(tiny.model("gemma4_small"), "base")
    expected = grpo("base", *LORA)
    export("rl/checkpoints", "adapter", "--adapter")
    assert_gives(AutoPeftModel.from_pretrained("adapter"), expected)
    grpo("adapter", *cfg(optimizer__lr=1e-12), folder="again")
    export("again/checkpoints", "out")
    assert_gives(load_whole("out"), expected)


def test_the_cap_comes_before_the_temperature(rig, tiny):
    long = "policy.max_total_sequence_length=64", "policy.sequence_packing.train_mb_tokens=64"
    policy = rig.policy(tiny.override("gemma4"), *long)
    ((episode,),) = policy.generate([PROMPT], 1, Sampling(temperature=0.5))
    with torch.no_grad():
        expected = hf_logprobs(tiny.model("gemma4"), PROMPT, episode.tokens.tolist(), 0.5)
    assert episode.logprobs == pytest.approx(expected.numpy(), abs=1e-4)
