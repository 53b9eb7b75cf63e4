"""`count_ops.py` and `gpu_report.py`."""

import functools
import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from nemo_rl_moe.config.catalog import shipped_recipes
from nemo_rl_moe.config.loading import read_recipe
from tests.e2e.test_benchmarks import TOOLS, tool
from tests.support.simulated_cuda import GPUS
from tests.unit.test_recipes import CHILDREN

SETTINGS = {name: read_recipe(name).settings for name in shipped_recipes()}
# The tool does not run vLLM, and CHILDREN have their parents' switches on more nodes.
CUDA_RECIPES = [
    name
    for name, settings in SETTINGS.items()
    if settings["cluster"]["device"] == "cuda"
    and settings["policy"]["generation"]["backend"] != "vllm"
    and name not in CHILDREN
]
FLAGSHIP = "grpo-qwen3-30ba3b-4n8g"


@functools.cache
def count_ops(name):
    return tool("count_ops.py", name, "--json")


@pytest.mark.rotating(core=[FLAGSHIP])
@pytest.mark.parametrize("name", CUDA_RECIPES)
def test_no_shipped_recipe_has_a_violation(name):
    done = count_ops(name)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found.pop("violations") == []
    most_batches = SETTINGS[name]["policy"]["megatron_cfg"].get("pipeline_model_parallel_size", 1)
    for kind in ("kernels", "collectives"):
        assert found["microbatch"][kind] > found["decode"][kind] / most_batches > 0


@pytest.mark.rotating
def test_a_recipe_for_vllm_is_counted_with_the_built_in_engine():
    found, expected = (json.loads(count_ops(n).stdout) for n in (f"{FLAGSHIP}-vllm", FLAGSHIP))
    assert found["microbatch"]["collectives"] == expected["microbatch"]["collectives"]
    assert found["decode"]["kernels"] > 0


def test_the_collectives_are_those_counted_by_hand():
    """A layer exchanges its counts, then three tensors, which its backward pass sends back.

    In decoding it gathers three, and exchanges the results.
    """
    found = json.loads(count_ops(FLAGSHIP).stdout)
    agreeing_on_a_length = 1
    assert found["decode"]["collectives"] == 48 * 4 + agreeing_on_a_length
    assert found["microbatch"]["collectives"] == 2 * 48 * 4 + 48 * 3


def test_only_trainings_forward_passes_wait_for_the_device_in_a_layer():
    found = json.loads(count_ops(FLAGSHIP).stdout)
    assert found["decode"]["syncs"] <= 10
    assert found["decode"]["kernels"] <= 1800
    assert 2 * 48 < found["microbatch"]["syncs"] <= 104
    assert found["microbatch"]["kernels"] <= 5000


@pytest.mark.rotating
def test_the_bytes_of_swiglu_are_those_counted_by_hand():
    """For each of 4,096 * 8 rows it reads a gate, an up and a weight, and writes their product."""
    two_layers = "policy.hf_config_overrides.num_hidden_layers=2"
    done = tool("count_ops.py", FLAGSHIP, two_layers, "--bytes")
    found = int(re.search(r"([\d,]+)  weighted_swiglu$", done.stdout, re.M)[1].replace(",", ""))
    layers, passes = 2, 2
    assert found == layers * passes * 4096 * 8 * (3 * 768 * 2 + 8)


@pytest.mark.rotating
def test_recomputation_never_waits_for_the_device():
    found = json.loads(count_ops(FLAGSHIP).stdout)
    done = tool(
        "count_ops.py", FLAGSHIP, "policy.megatron_cfg.activation_checkpointing=true", "--json"
    )
    assert json.loads(done.stdout)["microbatch"]["syncs"] == found["microbatch"]["syncs"]


def test_count_ops_reports_a_violation():
    planted = f"""
import runpy, sys, torch
from nemo_rl_moe.engines.builtin import pipeline
plain = pipeline.sample
pipeline.sample = lambda logits, *more: plain(logits + torch.zeros(1, 1), *more)
sys.argv = ["count_ops.py", "quickstart", "--json"]
runpy.run_path({str(TOOLS / "count_ops.py")!r}, run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", planted], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    (violation,) = json.loads(done.stdout)["violations"]
    assert re.fullmatch(r"mixed devices in add.*engines/builtin/pipeline.py:\d+\)", violation)


def test_count_ops_refuses_a_recipe_that_cannot_run():
    done = tool("count_ops.py", FLAGSHIP, "cluster.num_nodes=3", "cluster.gpus_per_node=1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr


NOT_OFFLINE = {"ray", "datasets", "math_verify", "pyarrow", "matplotlib", "openai"}
# These come with torch and Transformers, which the offline machine has.
WITH_TRANSFORMERS = {"torch", "transformers", "huggingface_hub", "jinja2", "numpy", "pyyaml"}
WITH_TRANSFORMERS |= {"regex", "safetensors", "tokenizers", "typing_extensions"}


def test_offline_wheels_has_every_dependency_that_the_report_may_need():
    project = tomllib.loads((TOOLS.parent / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    lines = re.findall(r"\$\(DOWNLOAD\) (.*)", (TOOLS.parent / "Makefile").read_text())
    left = {name.replace("-", "_") for name in needed - set(" ".join(lines).split())}
    assert left - WITH_TRANSFORMERS == NOT_OFFLINE


def report(tmp_path, *options, blocked=()):
    for name in blocked:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not on this machine')")
    env = os.environ | {
        GPUS: "1",
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}",
    }
    command = [
        sys.executable,
        TOOLS / "gpu_report.py",
        "--shrunk",
        "--out",
        tmp_path / "report.md",
        *options,
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    text = (tmp_path / "report.md").read_text()
    return (
        done.returncode,
        re.findall(r"^\| .* \| (passed|FAILED|OUT OF TIME).* \| \d+ \|$", text, re.M),
        text,
    )


@pytest.mark.rotating
@pytest.mark.timeout(900)
def test_every_part_of_the_report_passes_without_the_packages_that_an_offline_machine_lacks(
    tmp_path,
):
    status, verdicts, text = report(tmp_path, "--minutes", "30", blocked=NOT_OFFLINE)
    assert (status, verdicts) == (0, ["passed"] * 8), text
    for part in (
        "it is not a GPU",
        "peak_flops_share",
        "| Whole | training |",
        "| 64, 8, 16 |",
        "x Transformers",
        " passed, ",
    ):
        assert part in text


def test_a_part_that_fails_leaves_the_others_to_run(tmp_path):
    status, verdicts, text = report(tmp_path, "--only", "quickstart", "wide", blocked=["pydantic"])
    assert (status, verdicts) == (1, ["passed", "FAILED", "FAILED"])
    assert text.count("    ImportError: pydantic is not on this machine") == 2


def test_a_part_that_outlasts_its_time_is_ended(tmp_path):
    status, verdicts, _ = report(tmp_path, "--only", "quickstart", "--minutes", "0.05")
    assert (status, verdicts) == (1, ["OUT OF TIME"] * 2)
