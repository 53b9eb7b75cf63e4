"""Absurd input is refused with its limit."""

import gzip
import json
import resource
import subprocess
import sys

import pytest

from tests.support.commands import run
from tests.unit.test_files import parquet

HF = "policy.hf_config_overrides"
HUGE = 200 << 20


def under_a_memory_cap(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))

    command = [sys.executable, "-m", "nemo_rl_moe", *arguments]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, timeout=120)


def data(path):
    return ["data", "quickstart", "data.train=null", f"data.train.data_path={path}"]


def test_a_row_of_200_mb_is_refused_within_3_gb(write):
    path = write("rows.gz", gzip.compress(b'{"input": "' + b"1" * HUGE + b'", "output": "1"}', 1))
    result = under_a_memory_cap(*data(path))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "rows.gz:1: this row is past the limit of 64 MiB" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda: "input,output\n1,2\n" + "1" * 70_000_000 + ",2\n",
            ":3: this row is past the limit of 64 MiB",
        ),
        (
            lambda: '[{"input": "1", "output": "2"},\n{"input": "' + "1" * 70_000_000 + '"}]',
            ":2: this object is past",
        ),
        (
            lambda: parquet([{"input": "1", "output": "2", "x": "1" * n} for n in (1, 70_000_000)]),
            "row 2: this row is",
        ),
        (
            lambda: json.dumps({"input": "1" * 9_000_000, "output": "2"}),
            "limit of 8,388,608 characters",
        ),
        (
            lambda: '{"input": "1", "output": "2", "x": ' + "[" * 700 + "]" * 700 + "}",
            "limit of 100 levels",
        ),
        (
            lambda: '{"input": "1", "output": "2", "x": ' + '{"a":' * 9000 + "1" + "}" * 9001,
            "limit of 100 levels",
        ),
    ],
    ids=["csv", "json array", "parquet", "prompt", "700 levels", "9000 levels"],
)
def test_a_row_past_a_limit_is_named(write, content, message):
    assert message in run(*data(write("rows", content())), status=2).output


@pytest.mark.parametrize(
    ("command", "overrides", "limit"),
    [
        ("check", ["data.train.repeat=1000000000"], "1,000,000"),
        ("data", ["data.train.repeat=1000000"], "50,000,000"),
        ("plan", [f"{HF}.num_hidden_layers=100000"], "1,024"),
        ("plan", [f"{HF}.num_experts=1000000000"], "8,192"),
        ("plan", [f"{HF}.num_experts=8000", f"{HF}.num_hidden_layers=1000"], "524,288"),
        ("plan", [f"{HF}.hidden_size=1000000000000"], "16,777,216"),
        ("plan", ["cluster.num_nodes=1000000"], "65,536"),
        ("check", ["cluster.num_nodes=60000", "cluster.gpus_per_node=8"], "262,144 ranks"),
        ("train", ["cluster.num_nodes=1000"], "256"),
        ("train", ["grpo.num_prompts_per_step=1000000"], "4,194,304 sequences"),
        (
            "train",
            ["grpo.use_dynamic_sampling=true", "grpo.batch_multiplier=1e12"],
            "4,194,304 sequences",
        ),
    ],
)
def test_a_number_past_its_limit_is_refused(command, overrides, limit):
    assert f"limit of {limit}" in run(command, "quickstart", *overrides, status=2).output


def test_a_models_config_that_is_nested_too_deeply_is_refused(write, tmp_path):
    write("config.json", '{"model_type": "llama", "x": ' + "[" * 700 + "]" * 700 + "}")
    assert (
        "limit of 100 levels"
        in run("check", "quickstart", f"policy.model_name={tmp_path}", status=2).output
    )
