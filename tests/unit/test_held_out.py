"""No validation prompt is a training prompt, and a resumed run keeps the rows that it held out."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from nemo_rl_moe.checkpoint.manifest import HELD_OUT, Checkpoint, Manifest
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.named_rows import NamedRows
from nemo_rl_moe.data.prompts import Data
from nemo_rl_moe.trainer import resume
from nemo_rl_moe.trainer.prepare import prepare
from tests.fixtures.released_54a6740 import record

REPEATED = [number % 50 for number in range(500)]


def rows_of(numbers):
    return [{"input": f"{number}=", "output": str(at)} for at, number in enumerate(numbers)]


@pytest.fixture
def source(write):
    def written(rows, share=0.1, name="rows.jsonl", **more):
        path = write(name, "".join(json.dumps(row) + "\n" for row in rows))
        return {"data_path": str(path), "split_validation_size": share, "seed": 3, **more}

    return written


def recipe_on(*sources, name="quickstart"):
    return read_recipe(name, ["data.train=null", f"data.train={json.dumps(sources)}"])


def sides(data):
    """The questions of the training rows, and of the held-out rows in their order."""
    trained, held_out = [], []
    for examples, rows in zip(data.train, data.held_out, strict=True):
        trained += [examples[row].question for row in np.delete(range(len(examples)), rows)]
        held_out += [examples[row].question for row in rows]
    return trained, held_out


def by_seed(count, wanted):
    return np.random.default_rng(3).permutation(count)[:wanted].tolist()


def test_a_prompts_rows_go_to_one_side_and_validation_begins_with_distinct_prompts(source):
    trained, held_out = sides(Data.open(recipe_on(source(rows_of(REPEATED)))))
    assert set(trained).isdisjoint(held_out)
    assert (len(trained), len(held_out), len(set(held_out[:5]))) == (450, 50, 5)


@pytest.mark.parametrize("numbers", [range(500), [7] * 500], ids=["distinct", "one prompt"])
def test_distinct_prompts_and_a_single_one_are_split_by_row(source, numbers):
    (rows,) = Data.open(recipe_on(source(rows_of(numbers)))).held_out
    assert rows.tolist() == by_seed(500, 50)


@pytest.mark.parametrize(
    ("numbers", "expected"), [([1] * 98 + [2, 3], {"2=", "3="}), ([1] * 60 + [2] * 40, {"2="})]
)
def test_a_frequent_prompt_does_not_take_the_training_rows_with_it(source, numbers, expected):
    assert set(sides(Data.open(recipe_on(source(rows_of(numbers)))))[1]) == expected


def test_a_prompt_is_held_out_of_every_source_and_its_keys_choose_the_same_rows(source):
    data = Data.open(
        recipe_on(
            source(rows_of(range(60)), 0, "whole.jsonl"),
            source(rows_of(REPEATED)),
            source(rows_of(range(100)), 0.3, "wide.jsonl", seed=4),
            source(rows_of([777] * 20), 0.1, "single.jsonl"),
        )
    )
    trained, held_out = sides(data)
    assert set(trained) & set(held_out) == {"777="}
    again = data.holding_out(data.held_out_keys())
    assert list(map(list, again.held_out)) == list(map(list, data.held_out))


def test_supervised_chats_with_other_answers_share_their_prompt(source):
    chats = [
        [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
        for row in rows_of(REPEATED)
    ]
    stated = source([{"messages": chat} for chat in chats])
    trained, held_out = sides(Data.open(recipe_on(stated, name="quickstart-sft")))
    assert set(trained).isdisjoint(held_out)
    assert len(held_out) == 50


def test_a_hub_data_set_is_read_in_batches_and_split_as_its_file_is(source, monkeypatch):
    rows = [
        {"prompt": [{"role": "user", "content": row["input"]}], "a": {"b": row["output"]}, "c": 0.5}
        for row in rows_of(REPEATED)
    ]
    stated = source(rows, input_key="prompt", output_key="a.b")
    of_the_file = Data.open(recipe_on(stated))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(rows))
    fetched, fetch = [], NamedRows.__getitem__
    monkeypatch.setattr(NamedRows, "__getitem__", lambda *at: fetched.append(at) or fetch(*at))
    of_the_hub = Data.open(recipe_on(stated | {"data_path": "somebody/rows"}))
    assert of_the_hub.held_out[0].tolist() == of_the_file.held_out[0].tolist()
    assert len(fetched) == 1


@pytest.mark.parametrize("stored", ["no keys", "by row", "by prompt"])
def test_a_resumed_run_keeps_its_rows_however_it_chose_them(source, tmp_path, stored):
    run = prepare(
        recipe_on(source(rows_of(REPEATED))).with_overrides(["checkpointing.enabled=true"])
    )
    began = run.data if stored == "by prompt" else run.data.split_by_row()
    folder = Path(shutil.copytree(record.HERE / "whole/checkpoints/step_2", tmp_path / "step_2"))
    resume.HeldOut(began.held_out_keys(), began.by_prompt).write(folder)
    files = {} if stored == "no keys" else {HELD_OUT: ""}
    manifest = Manifest(**vars(Manifest.read(folder)) | {"inputs": run.inputs, "files": files})

    resumed = resume.with_same_held_out(run, Checkpoint(folder, manifest))
    expected = run.data.held_out[0].tolist() if stored == "by prompt" else by_seed(500, 50)
    assert [int(prompt.answer) for prompt in resumed.validation] == expected
    assert resumed.prompts.parts[0].rows.tolist() == sorted({*range(500)} - {*expected})
    assert resumed.data.by_prompt == began.by_prompt


def test_the_keys_are_those_that_the_release_stored(monkeypatch):
    monkeypatch.chdir(record.HERE)
    for name, recipe in (("whole", "run.yaml"), ("sft", "sft.yaml")):
        stored = json.loads(Path(name, "checkpoints/step_2", HELD_OUT).read_text())
        assert Data.open(read_recipe(recipe)).held_out_keys() == stored["prompts"]
