"""Programs written for the release keep working, and the folders that it wrote keep opening.

tests/fixtures/released holds what the release accepted and gave. Anything may be added to that.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl_moe import api, config
from nemo_rl_moe.config.keys import key_at
from nemo_rl_moe.config.schema.marks import UNSET, Honoured, Unsupported
from tests.e2e.test_recorded_metrics import assert_same_steps
from tests.fixtures.released import record
from tests.support.commands import document, run
from tests.support.rig import findings
from tests.support.tiny_models import hf_logprobs

CFG = "policy.megatron_cfg"


def released(name):
    return json.loads((record.HERE / f"{name}.json").read_text())


KEYS, RECIPES, RUNS = released("keys"), released("recipes"), released("runs")
# CHANGELOG.md has the upgrade step for each.
CORRECTED = {
    "checkpointing.higher_is_better": None,
    "env.math.reasoning_delimiter": "auto",
    "policy.tokenizer.keep_special_tokens": True,
}
# Keys that the release ignored, although they would change what is learned.
NOW_REFUSED = (
    "env.math.stop_strings",
    "data.add_system_prompt",
    ".prompt_key",
    ".chosen_key",
    ".rejected_key",
)
each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Work in a copy of the release's base model and log folders."""
    shutil.copytree(record.HERE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_commands_take_the_same_arguments_and_flags_with_the_same_defaults():
    commands = record.parameters()
    for name, before in released("commands").items():
        assert commands[name]["arguments"] == before["arguments"], name
        assert commands[name]["flags"].items() >= before["flags"].items(), name
    assert run("--version").stdout.startswith("nemo-rl-moe ")


@pytest.mark.parametrize(("line", "types"), released("outputs").items(), ids=record.COMMANDS)
def test_json_output_has_every_key_with_its_type(line, types):
    assert set(types) - set(record.output_types(line)) == set()


def test_every_key_is_still_known_and_none_has_become_ignored_or_refused():
    for path, before in KEYS.items():
        key = key_at(path)
        assert key is not None, path
        if before["mark"] in ("Honoured", "Backend"):
            assert isinstance(key.mark, Honoured), path
        elif before["mark"] != "Unsupported" and not path.endswith(NOW_REFUSED):
            assert not isinstance(key.mark, Unsupported), path


def test_every_key_has_the_same_default_unless_that_was_corrected():
    backend = record.backend_values("quickstart")
    for path, before in KEYS.items():
        default = key_at(path).default
        if "default" in before and default is UNSET:  # it is now left to the backend
            default = backend[path.removeprefix(f"{CFG}.")]
        if before["mark"] in ("Honoured", "Backend"):
            assert default == CORRECTED.get(path, before.get("default", UNSET)), path


def test_every_choice_is_still_offered():
    lost = {
        (path, choice)
        for path, before in KEYS.items()
        for choice in before.get("choices", ())
        if choice not in key_at(path).choices and findings("quickstart", f"{path}={choice}")
    }
    # This never ran: it had to equal policy.precision, which refused float16.
    assert lost == {(f"{CFG}.pipeline_dtype", "float16")}


@pytest.mark.parametrize("name", RECIPES["changes"])
def test_a_shipped_recipe_has_the_same_backend_values(name):
    before, now = RECIPES["common"] | RECIPES["changes"][name], record.backend_values(name)
    assert {field: now[field] for field in before} == before


def test_the_python_calls_on_recipes():
    recipe = config.load_recipe("grpo-qwen3-30ba3b-4n8g", [f"{CFG}.moe_grouped_gemm=false"])
    assert type(recipe) is dict
    assert recipe["policy"]["megatron_cfg"]["moe_grouped_gemm"] is False
    assert "megatron_cfg" in config.PolicyConfig.__annotations__
    assert "moe_grouped_gemm" in config.MegatronConfig.__annotations__

    model_cfg = SimpleNamespace(moe_grouped_gemm=True, expert_model_parallel_size=1)
    config._apply_moe_config(model_cfg, {"megatron_cfg": {"expert_model_parallel_size": 8}})
    assert vars(model_cfg) == {"moe_grouped_gemm": True, "expert_model_parallel_size": 8}

    with pytest.raises(config.RecipeError) as refused:
        config.load_recipe("quickstart", ["grpo.no_such_key=1", "grpo.seed=many"])
    assert isinstance(refused.value, api.InputError)
    assert {finding.key for finding in refused.value.findings} == {"grpo.no_such_key", "grpo.seed"}


@pytest.mark.usefixtures("folders", "shared_cluster")
def test_the_python_calls_that_train_and_evaluate():
    settings = ["logger.log_dir=logs/api"]
    steps = api.train("run.yaml", settings, quiet=True)
    result = api.evaluate("run.yaml", settings, checkpoint="logs/api/checkpoints", quiet=True)

    logged = map(json.loads, Path("whole/metrics.jsonl").read_text().splitlines())
    trained = [{key: step[key] for key in step if key.startswith("train/")} for step in logged]
    assert_same_steps(steps, trained)
    before = RUNS["whole"]["eval"]
    assert isinstance(result, api.Evaluation)
    assert result.accuracy.value == pytest.approx(before["accuracy"]["value"])
    assert result.pass_at[1].high == pytest.approx(before["pass_at"]["1"]["high"])
    with pytest.raises(api.InputError):
        api.train("no-such-recipe")
    assert not issubclass(api.RunError, api.InputError)


@each_run
@pytest.mark.usefixtures("folders", "shared_cluster")
def test_a_run_resumes_as_it_did_in_the_release(name):
    log = Path(name, "metrics.jsonl")
    earlier = log.read_text()
    run("train", "run.yaml", *record.RUNS[name], "grpo.max_num_steps=4")
    assert log.read_text().startswith(earlier)
    steps = [json.loads(line) for line in log.read_text().removeprefix(earlier).splitlines()]
    assert_same_steps(steps, RUNS[name]["resumed"])
    assert steps[-1].keys() >= set(RUNS[name]["timings"])


@each_run
@pytest.mark.usefixtures("folders", "shared_cluster")
def test_eval_gives_the_releases_document(name):
    saved = f"{name}/checkpoints"
    found = document("eval", f"{saved}/step_2/recipe.yaml", "--checkpoint", saved, "-k", 4)
    before = dict(RUNS[name]["eval"])
    assert record.json_types(found) >= record.json_types(before)
    for k, estimate in before.pop("pass_at").items():
        assert found["pass_at"][k] == pytest.approx(estimate)
    for key, value in before.items():
        assert found[key] == pytest.approx(value), key


def assert_is_the_trained_model(model, name):
    with torch.no_grad():
        found = hf_logprobs(model, record.PROMPT, record.COMPLETION)
    np.testing.assert_allclose(found, RUNS[name]["logprobs"], atol=1e-5, rtol=0)


@each_run
@pytest.mark.usefixtures("folders")
def test_an_export_gives_the_logprobs_of_the_releases_trainer(name):
    run("export", f"{name}/checkpoints", "out", "--shard-gib", 1)
    assert_is_the_trained_model(AutoModelForCausalLM.from_pretrained("out"), name)
    assert AutoTokenizer.from_pretrained("out").get_vocab() == (
        AutoTokenizer.from_pretrained("base").get_vocab()
    )


@pytest.mark.usefixtures("folders")
def test_lora_is_merged_into_a_base_that_has_moved():
    Path("base").rename("moved")
    run("export", "yarn/checkpoints/step_2", "merged", "--base", "moved")
    assert_is_the_trained_model(AutoModelForCausalLM.from_pretrained("merged"), "yarn")


@pytest.mark.usefixtures("folders")
def test_an_adapter_is_exported_for_peft():
    run("export", "attention/checkpoints", "adapter", "--adapter")
    base = AutoModelForCausalLM.from_pretrained("base")
    assert_is_the_trained_model(PeftModel.from_pretrained(base, "adapter"), "attention")


@pytest.mark.usefixtures("folders")
def test_the_report_reads_its_log_folders():
    result = run("report", *RUNS, "-o", "runs.html")
    assert "warning" not in result.stderr
    page = Path("runs.html").read_text()
    assert "<svg" in page
    assert "rope_scaling" in page  # among the settings in which the runs differ
