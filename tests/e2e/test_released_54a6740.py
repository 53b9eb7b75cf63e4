"""The checkpoints and log folders that the release 54a6740 wrote keep opening."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.e2e.test_recorded_metrics import assert_same_steps
from tests.fixtures.released_54a6740 import record
from tests.support.commands import run
from tests.support.tiny_models import hf_logprobs

RUNS = json.loads((record.HERE / "runs.json").read_text())
each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Work in a copy of the release's folders, without the assets cache that it had."""
    shutil.copytree(record.HERE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))


@each_run
@pytest.mark.usefixtures("shared_cluster")
def test_a_run_resumes_as_it_did_in_the_release(name):
    log = Path(name, "metrics.jsonl")
    earlier = log.read_text()
    if name == "sft":
        run("sft", *record.RUNS[name], "sft.max_num_steps=4")
    else:
        run("train", *record.RUNS[name], "grpo.max_num_steps=4")
    assert log.read_text().startswith(earlier)
    steps = [json.loads(line) for line in log.read_text().removeprefix(earlier).splitlines()]
    assert_same_steps(steps, RUNS[name]["resumed"])


@each_run
def test_an_export_gives_the_logprobs_of_the_releases_trainer(name):
    run("export", f"{name}/checkpoints", "out")
    model = AutoModelForCausalLM.from_pretrained("out")
    with torch.no_grad():
        found = hf_logprobs(model, record.PROMPT, record.COMPLETION)
    np.testing.assert_allclose(found, RUNS[name]["logprobs"], atol=1e-5, rtol=0)


def test_the_report_reads_its_log_folders():
    assert "warning" not in run("report", *RUNS, "-o", "runs.html").stderr
    assert "<svg" in Path("runs.html").read_text()
