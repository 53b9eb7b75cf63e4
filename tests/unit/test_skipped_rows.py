"""Rows that are too long: how many may be skipped, and what the schedule counts."""

import json

import pytest

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.errors import RecipeError
from nemo_rl_moe.trainer.prepare import prepare


def rows(write, name, fit, too_long):
    texts = [f"{n}=" for n in range(fit)] + [f"{n:040}=" for n in range(too_long)]
    lines = (json.dumps({"input": text, "output": "1"}) + "\n" for text in texts)
    return {"data_path": write(name, "".join(lines))}


def prepared(data, *more):
    stated = ["data=null", f"data={json.dumps(data)}", "policy.max_total_sequence_length=16"]
    stated += ["policy.train_global_batch_size=4", "sft.max_num_epochs=1", "sft.max_num_steps=999"]
    return prepare(read_recipe("quickstart-sft", [*stated, *more]))


@pytest.mark.parametrize("role", ["train", "validation"])
def test_a_source_that_is_mostly_skipped_is_refused(write, role):
    good, bad = rows(write, "good.jsonl", 400, 0), rows(write, "bad.jsonl", 10, 190)
    data = {"train": [good], role: [good, bad]}
    with pytest.raises(RecipeError, match=rf"data\.{role}\.1 would skip 95%.*190 are over 16 tok"):
        prepared(data)
    prepared(data, "data.max_skipped_share=0.95")


@pytest.mark.parametrize(("fit", "too_long"), [(200, 200), (396, 4), (400, 0)])
def test_the_schedule_counts_the_rows_that_train(write, fit, too_long):
    run = prepared({"train": rows(write, "rows.jsonl", fit, too_long)})
    assert len(run.prompts.draw(999)) == fit
    assert run.spec.schedule.length == fit // 4
