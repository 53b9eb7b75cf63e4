"""Granite's published weights through vLLM, cut to four layers to spare CI's time and memory."""

import json
import re
from pathlib import Path

import psutil
import pytest

from nemo_rl_moe.cluster.host import name_of
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.trainer.launch import launch
from tests.e2e.test_benchmarks import tool
from tests.support.pretrained import download_or_skip
from tests.support.runs import Interfering
from tests.support.vllm import assert_engines_agree

LAYERS = 4
BUCKET = 2**29


def characters(_prompt, completion, _row):
    return len(completion)


def resident(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def shared_bytes(worker):
    return max(entry.stop for bucket in worker.updates.updates[True].buckets for entry in bucket)


class WatchingUpdates(Interfering):
    """Notes how far the memory of the rank and of its vLLM rises in each update."""

    def __init__(self, cluster):
        self.cluster, self.rises = cluster, []

    def call(self, function, *arguments):
        if name_of(function) != "send_weights":
            return self.cluster.call(function, *arguments)
        (vllm,) = self.cluster.call(lambda worker: worker.engine.process.process.pid, [()])
        (self.shared,) = self.cluster.call(shared_bytes, [()])
        before = {pid: resident(pid, "VmRSS") for pid in (psutil.Process(vllm).ppid(), vllm)}
        for pid in before:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        result = self.cluster.call(function, *arguments)
        self.rises.append([resident(pid, "VmHWM") - size for pid, size in before.items()])
        return result


@pytest.mark.rotating
@pytest.mark.timeout(1800)
def test_three_steps_on_gsm8k_with_two_buckets_of_memory(rig, outside_data, tmp_path):
    rewards = [{"function": "math"}, {"function": f"{__name__}:characters", "weight": 0.01}]
    overrides = [
        "policy.generation.backend=vllm",
        "policy.generation.vllm_kwargs.enable_lora=false",  # so that every update is a whole one
        f"policy.hf_config_overrides.num_hidden_layers={LAYERS}",
        f"data.train.data_path={outside_data}/gsm8k/train.jsonl",
        f"data.default.rewards={json.dumps(rewards)}",
        "policy.generation.max_new_tokens=8",
        "policy.megatron_cfg.optimizer.lr=1e-3",
        "grpo.num_prompts_per_step=1",
        "grpo.max_num_steps=3",
        "checkpointing.enabled=false",
        f"logger.log_dir={tmp_path}",
    ]
    recipe = read_recipe("grpo-granite-1b-a400m-gsm8k", overrides)
    download_or_skip(recipe.settings["policy"]["model_name"])
    watching = WatchingUpdates(rig.cluster)
    assert_engines_agree(launch(recipe, watching, quiet=True))
    print(f"Rises in MiB: {[[size >> 20 for size in each] for each in watching.rises]}")
    # The bucket is shared, and counts in both processes.
    shared = watching.shared
    assert len(watching.rises) == 4
    assert all(shared <= sum(each) - shared <= 2 * BUCKET for each in watching.rises)


@pytest.mark.rotating
def test_the_benchmark_times_both_engines():
    download_or_skip("ibm-granite/granite-3.1-1b-a400m-instruct")
    brief = ["--precision", "float32", "--tokens", 2, "--rounds", 1, "--preload", "iomp", "--json"]
    done = tool("bench_vs_vllm.py", *brief, "policy.hf_config_overrides.num_hidden_layers=1")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    speeds = found["tokens_per_second"]
    assert found["speed_ups"] == [pytest.approx(speeds["ours"] / speeds["vllm"])]
    assert found["share_of_bandwidth"] > 0
