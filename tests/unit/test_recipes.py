"""The shipped recipes, and the files generated from them and from the schema."""

import json

import jsonschema
import pytest
import yaml

from nemo_rl_moe.checks.explain import differences
from nemo_rl_moe.config import apply, load_recipe
from nemo_rl_moe.config.catalog import SHIPPED, shipped_recipes
from nemo_rl_moe.config.keys import all_keys
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.config.schema.marks import Backend
from nemo_rl_moe.spec.recurrent_kernels import Kernel
from nemo_rl_moe.spec.resolved import ResolvedConfig
from tests.support.rig import findings
from tools import generate

ROOTS = [
    "grpo-qwen3-30ba3b-4n4g",
    "grpo-qwen3-30ba3b-4n8g",
    "grpo-qwen3-30ba3b-4n8g-40K",
    "grpo-qwen3-235b-16n8g",
    "grpo-deepseek-v3-32n8g",
    "dapo-deepseek-v3-64n8g",
]
CHILDREN = [
    "grpo-qwen3-235b-16n4g",
    "grpo-qwen3-235b-32n4g",
    "grpo-deepseek-v3-32n4g",
    "grpo-deepseek-v3-64n8g",
]


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_pass_without_a_warning(monkeypatch, name):
    monkeypatch.setattr(Kernel, "is_installed", lambda _: True)
    found = findings(name) + findings(name, level="warning")
    # One on this machine's vLLM is no fault of the recipe.
    assert [each for each in found if "cannot train from this machine" not in each.message] == []


def test_the_roots_state_grouped_gemm_and_their_children_inherit_it():
    stating = {
        path.stem for path in SHIPPED.rglob("*.yaml") if "moe_grouped_gemm: " in path.read_text()
    }
    assert stating == set(ROOTS)
    for name in ROOTS + CHILDREN:
        setting = ResolvedConfig.of(read_recipe(name)).backend["moe_grouped_gemm"]
        assert (setting.value, setting.origin) == (True, "recipe")
    assert load_recipe("dapo-deepseek-v3-64n8g")["data"]["train"]["dataset_name"] == "DAPOMath17K"


@pytest.mark.parametrize("name", ROOTS)
def test_a_roots_vllm_child_changes_only_the_engine_and_the_log_folder(name):
    root, child = (ResolvedConfig.of(read_recipe(each)) for each in (name, f"{name}-vllm"))
    changed = differences(root, child)
    assert changed["policy.generation.backend"] == ("megatron", "vllm")
    assert {key for key in changed if ".vllm_" not in key} == {
        "policy.generation.backend",
        "logger.log_dir",
    }


@pytest.mark.parametrize("path", generate.FILES)
def test_generated_files_are_current(path):
    committed = (generate.ROOT / path).read_text().splitlines()
    assert committed == generate.FILES[path]().splitlines(), (
        "Run `make generated`, and read the diff."
    )


def test_the_snapshot_shows_each_recipe_that_a_default_would_change(monkeypatch):
    correct = apply._apply_moe_config

    def with_the_bug(model_cfg, config):
        correct(model_cfg, config)
        model_cfg.moe_grouped_gemm = config["megatron_cfg"].get("moe_grouped_gemm", False)

    monkeypatch.setattr(apply, "_apply_moe_config", with_the_bug)
    committed = (generate.ROOT / "tests/backend_snapshot.txt").read_text().splitlines()
    assert set(generate.backend_snapshot().splitlines()) - set(committed) == {
        f"{name} moe_grouped_gemm false"
        for name in shipped_recipes()
        if "moe_grouped_gemm" not in load_recipe(name)["policy"]["megatron_cfg"]
        and f"{name} moe_grouped_gemm true" in committed
    }


def test_every_key_is_classified_and_no_backend_key_has_a_default():
    for path, key in all_keys():
        assert key.mark is not None or key.children, path
        assert not isinstance(key.mark, Backend) or key.default is ..., path


def test_the_json_schema_takes_our_recipes_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(generate.json_schema()))
    for path in SHIPPED.rglob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    assert validator.is_valid({"grpo": {"seed": "${.val_period}"}})
    assert not validator.is_valid({"policy": {"megatron_cfg": {"moe_grouped_gem": True}}})
    assert not validator.is_valid({"cluster": {"num_nodes": 0}})
