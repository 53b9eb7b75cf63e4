"""A run with weighted sources and resting prompts resumes bit for bit."""

import json

import pytest

from tests.support.asynchrony import ahead
from tests.support.rig import apart
from tests.support.runs import Run, assert_close

REWARD = """
import zlib
def score(prompt, completion, row):
    return 1 if int(prompt) % 2 else zlib.crc32(completion.encode()) / 2**32
"""


@pytest.mark.rotating(core=["ahead"])
@pytest.mark.parametrize(
    "more",
    [ahead(), [], [*ahead(), *apart(1), "grpo.use_dynamic_sampling=true"]],
    ids=["ahead", "synchronous", "dynamic"],
)
def test_weights_and_rests_resume_exactly(rig, write, tmp_path, more):
    def source(rows, weight):
        path = write(f"{weight}.jsonl", "".join(f'{{"input": "{n}"}}\n' for n in rows))
        return {"data_path": str(path), "weight": weight}

    data = {
        "train": [source(range(3), 2), source(range(10, 16), 1)],
        "default": {"env_name": f"{write('odd.py', REWARD)}:score"},
        "rest": {"epochs": 1},
    }
    stated = ["data=null", f"data={json.dumps(data)}", "grpo.max_num_steps=5", *more]
    unbroken = Run(rig, tmp_path / "a", *stated).train()
    run = Run(rig, tmp_path / "b", *stated).train("grpo.max_num_steps=2").train()
    assert run.metrics() == unbroken.metrics()
    assert_close(run.tensors(5), unbroken.tensors(5), atol=0)
    assert all(step["train/prompts_resting"] for step in run.metrics()[1:3])
