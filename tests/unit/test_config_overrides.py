"""`hf_config_overrides` in a publisher's form give one model, however often its config is read."""

import json

import pytest

from nemo_rl_moe.checks.check import check
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.models.as_trained import differences
from nemo_rl_moe.models.source import describe, find_model
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.dtensor import DTENSOR

KEY = "policy.hf_config_overrides"
QWEN = "Qwen/Qwen3.5-35B-A3B-Base"


def plan_with(text_config, *more):
    stated = [f"policy.model_name={QWEN}", f"{KEY}.text_config={json.dumps(text_config)}", *more]
    return ResolvedConfig.of(read_recipe("grpo-qwen3-30ba3b-4n4g", stated))


def test_a_recipe_for_automodel_passes_with_its_text_config():
    findings = check(plan_with({"router_aux_loss_coef": 0.0}, *DTENSOR))
    assert not any(each.blocks for each in findings)
    (unread,) = (each for each in findings if each.key.startswith(KEY))
    assert (unread.key, unread.level) == (f"{KEY}.text_config.router_aux_loss_coef", "note")


@pytest.mark.parametrize("name", [QWEN, "Qwen/Qwen3.5-9B"])
def test_text_config_changes_the_keys_that_it_names(name):
    values = {"num_hidden_layers": 8, "rope_parameters": {"rope_theta": 5e5}}
    nested = find_model(name, {"num_hidden_layers": 12, "text_config": values})
    assert nested == find_model(name, values)
    assert (nested.model.fields["num_layers"], nested.model.rope["rope_theta"]) == (8, 5e5)


@pytest.mark.parametrize(
    ("name", "overrides", "unread"),
    [
        (QWEN, {"text_config": {"num_exprets": 4}}, ("text_config.num_exprets",)),
        (QWEN, {"text_config": None}, ()),
        ("random:minimax_m2", {"rotary_dim": 4}, ("rotary_dim",)),
        ("random:nemotron_h", {"layers_block_type": ["moe", "mamba"]}, ("layers_block_type",)),
    ],
)
def test_the_stored_config_describes_the_model_that_trains(name, overrides, unread):
    source = find_model(name, overrides)
    assert source.unread_overrides == unread
    assert differences(source.model, describe(source.config).model) == {}
    assert not overrides.keys() & source.config.keys()


def test_a_text_config_that_is_no_mapping_is_named():
    (finding,) = plan_with([1]).findings
    assert KEY in finding.message
    assert "text_config must be a mapping" in finding.message


def test_a_secret_in_text_config_stays_out_of_the_stored_config(monkeypatch):
    monkeypatch.setenv("NRM_NOTE", "for-nobody-else")
    source = plan_with({"note": "${oc.env:NRM_NOTE}", "num_hidden_layers": 8}).source
    assert "note" not in source.config
    assert source.config["num_hidden_layers"] == 8
