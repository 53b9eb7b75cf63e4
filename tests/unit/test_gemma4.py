"""Gemma 4's config, its refusals, and what `plan` and `rehearse` make of it."""

import json

import pytest
from transformers import AutoConfig

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.as_trained import config_as_trained
from nemo_rl_moe.models.source import describe, find_model
from nemo_rl_moe.rehearse.shrink import as_overrides, shrunk
from nemo_rl_moe.spec.layout import Layout
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.families import family
from tests.support.rig import cfg, findings, laid_out

SIZES = ["E2B", "E4B", "26B-A4B", "31B"]


def published(size):
    return f"google/gemma-4-{size}-it"


def resolved_with(*overrides):
    return ResolvedConfig.of(read_recipe("quickstart", list(overrides)))


@pytest.mark.parametrize("size", SIZES)
def test_the_config_that_transformers_saves_is_the_publishers(size):
    source = find_model(published(size))
    text = {**source.config, "model_type": "gemma4_text"}
    saved = json.loads(AutoConfig.for_model("gemma4", text_config=text).to_json_string())
    assert saved["text_config"]["per_layer_config"]
    assert describe(saved).model == source.model


def test_an_override_changes_one_kinds_rope_and_an_unknown_part_is_reported():
    stated = {"full_attention": {"rope_theta": 5.0, "beta": 1}}
    before = find_model("random:gemma4").model.ropes
    source = find_model("random:gemma4", {"rope_parameters": stated})
    after = describe(source.config).model.ropes
    assert after["sliding_attention"] == before["sliding_attention"]
    expected = {**before["full_attention"].parameters, "rope_theta": 5.0}
    assert after["full_attention"].parameters == expected
    assert source.unread_overrides == ("rope_parameters.full_attention.beta",)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"rope_theta": 5.0}, "rope_theta names no kind of layer"),
        ({"rope_parameters": {"full_attention": {"factor": 2}}}, "factor on proportional"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"attention_bias": True}, "attention_bias"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"num_kv_shared_layers": 1}, "no full_attention layer to compute"),
        ({"num_global_key_value_heads": 3}, "3 key-value heads of its full-attention"),
    ],
)
def test_what_is_not_built_is_refused_by_name(stated, message):
    with pytest.raises(InputError, match=message):
        find_model("random:gemma4", stated)


def test_a_recipe_may_cut_it_only_where_its_config_can_follow():
    alternating = family("gemma4", layer_types=["sliding_attention", "full_attention"] * 2)
    for stated, depth, message in (
        (alternating, 3, "last layer must have full attention"),
        (family("small_gemma4"), 2, "share per-layer embeddings"),
    ):
        cut = cfg(model_overrides__num_layers=depth)
        (refusal,) = findings("quickstart", *stated, *laid_out(Layout(1)), *cut)
        assert message in refusal.message
    resolved = resolved_with(*alternating, *cfg(model_overrides__num_layers=2))
    config, unstated = config_as_trained(resolved.source.config, resolved.fields)
    assert not unstated
    assert describe(config).model.layers(resolved.fields) == resolved.layers


def test_tp_must_suit_the_kv_heads_of_both_kinds_of_layer():
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "num_global_key_value_heads": 3}
    (refusal,) = findings("quickstart", *family("gemma4", **sizes), *laid_out(Layout(2, tp=2)))
    assert "3 KV heads" in refusal.message


@pytest.mark.parametrize("size", SIZES)
def test_a_rehearsal_keeps_the_kinds_of_layer(size):
    def kinds(resolved):
        return {
            (layer.is_moe, layer.mixer.kind, layer.mixer.projections, bool(layer.sandwich.inputs))
            for layer in resolved.layers
        }

    stated = [f"policy.model_name={published(size)}", *laid_out(Layout(1))]
    real = resolved_with(*stated)
    overrides = [*stated, *as_overrides(shrunk(real))]
    assert kinds(resolved_with(*overrides)) == kinds(real)
    assert not findings("quickstart", *overrides)
