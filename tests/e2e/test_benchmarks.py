"""The benchmarks run, and their contenders agree. Nothing here is timed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretrained import download_or_skip

TOOLS = Path(__file__).parents[2] / "tools"


def tool(name, *arguments):
    return subprocess.run(
        [sys.executable, TOOLS / name, *map(str, arguments)], capture_output=True, text=True
    )


def test_every_form_of_the_layer_agrees_under_skew(tmp_path):
    shape = ["--preset", "tiny", "--seq_len", 200, "--skew", 0.6, "--repeats", 1]
    done = tool("bench_moe_layer.py", *shape, "--json", "--profile", tmp_path / "trace.json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert list(found["ms"]) == ["ours", "megatron", "transformers", "padded", "limit"]
    assert 0 < max(found["differences"].values()) < 1e-5
    assert 0.5 < found["busiest_expert_share"] < 0.7
    assert found["peak_bytes"]["padded"] > 2 * found["peak_bytes"]["ours"] > 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.rotating
def test_each_product_is_timed_by_both_kernels():
    done = tool("bench_products.py", "--width", 32, "--rows", 4, "--repeats", 1, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [(line["default"], *line["ms"]) for line in found] == [("ours", "ours", "torch")] * 4


@pytest.mark.rotating
def test_both_recurrent_mixers_agree_with_transformers_in_linear_memory():
    done = tool("bench_mixer.py", "--tokens", 256, 1024, "--repeats", 1, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for short, long in zip(found[::2], found[1::2], strict=True):
        assert 0 < long["difference"] < 1e-4
        assert 2 < long["peak_bytes"]["ours"] / short["peak_bytes"]["ours"] <= 4


@pytest.mark.slow
def test_the_drafting_benchmark_gets_the_same_tokens(outside_data):
    download_or_skip("ibm-granite/granite-3.1-1b-a400m-instruct")
    brief = ["--tokens", 12, "--rounds", 1, "policy.hf_config_overrides.num_hidden_layers=1"]
    done = tool("bench_drafting.py", *brief)
    assert (done.returncode, done.stdout.count("the same tokens")) == (0, 3), done.stderr


@pytest.mark.rotating
def test_a_shape_that_cannot_fit_is_refused():
    done = tool("bench_moe_layer.py", "--preset", "llama4", "--local_batch_size", 10**6)
    assert done.returncode == 2
    assert "this shape needs about" in done.stderr


@pytest.mark.slow
def test_both_trainers_take_the_tiny_workload():
    done = tool("bench_vs_trl.py", "--workload", "tiny", "--steps", 2, "--json")
    assert done.returncode == 0, done.stderr
    for side in ("ours", "trl"):
        found = json.loads(done.stdout)[side]
        assert 256 < found["completion_tokens"] <= 3 * 256
        assert found["step_seconds"] > found["decode_seconds"] > 0
        assert found["peak_bytes"] > 1e8
    trials = re.findall(r"(\w+), (\d+) a microbatch: (\S+) s", done.stderr)
    seconds = {(experts, int(size)): float(time) for experts, size, time in trials}
    settings = json.loads(done.stdout)["settings"]
    assert {experts for experts, _ in seconds} == {"auto", "grouped_mm", "eager", "batched_mm"}
    assert seconds[settings["trl_experts"], settings["trl_microbatch"]] == min(seconds.values())


@pytest.mark.slow
def test_the_benchmark_of_turns_tells_the_driver_from_the_engine():
    done = tool("bench_turns.py", "--turns", 2, 3, "--steps", 1, "--prompts", 1, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert list(found) == ["2", "3"]
    assert all(figure > 0 for each in found.values() for figure in each.values())


@pytest.mark.slow
def test_the_benchmark_of_prefixes_gets_one_gradient_from_fewer_tokens():
    brief = ["--model", "random:qwen3_next", "--unit", 2, "--repeats", 1, "--json"]
    done = tool("bench_prefixes.py", *brief)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert list(found) == ["linear", "retries", "rewrites", "delegates"]
    for separate, shared in map(dict.values, found.values()):
        assert shared["tokens"] < separate["tokens"]
        assert shared["grad_norm"] == pytest.approx(separate["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_both_dpo_trainers_take_the_same_tokens(tmp_path, tiny):
    model = shutil.copytree(tiny.folder("granitemoe"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    )
    rows = [{"question": f"{n}=", "answer": "12345"[: 1 + n % 4]} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = ["--model", model, "--gsm8k", tmp_path / "rows.jsonl", "--pairs", 2, "--steps", 1]
    done = tool("bench_dpo.py", *small, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["ours"]["tokens"] == found["trl"]["tokens"] == 4 * (3 + 1) + 1 + 2 + 3 + 4


@pytest.mark.slow
def test_the_asynchronous_benchmark_times_both_runs():
    done = tool("bench_async.py", "--steps", 1, "--tokens", 8, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    in_step = found["sync"]
    assert in_step["step_seconds"] > in_step["generation_seconds"] + in_step["training_seconds"]
    assert found["speedup"] == in_step["step_seconds"] / found["async"]["step_seconds"]


@pytest.mark.rotating
def test_the_endpoint_benchmark_has_every_episode_under_way_and_loses_none():
    done = tool("bench_endpoint.py", "--prompts", 4, "--generations", 3, "--turns", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert [(each["at_once"], each["lost"]) for each in json.loads(done.stdout)] == [(12, 0)] * 2
