"""Rows in verl's layout keep their answers, with no column named."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.chats import PLAIN, on_rows, with_chat_tokenizer
from tests.support.commands import document

REWARD = "def compute_score(solution_str, ground_truth): return float(solution_str == ground_truth)"


def scored(tmp_path, write, answers, status=0, **source):
    rows = [
        {"data_source": "quiz", "prompt": [{"role": "user", "content": "Hi"}], "reward_model": each}
        for each in answers
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    reward = f"{write('mine.py', REWARD)}:compute_score"
    source = {"data_path": str(tmp_path / "rows.parquet"), "env_name": reward, **source}
    stated = ["data=null", f"data={json.dumps({'train': source})}", *with_chat_tokenizer(tmp_path)]
    return document("data", "quickstart", *stated, "--score", "72", status=status)


@pytest.mark.parametrize("source", [{}, {"input_key": "prompt"}, {"env_name": "exact_match"}])
def test_the_answer_is_the_reward_models_ground_truth(tmp_path, write, source):
    answers = [{"style": "rule", "ground_truth": text} for text in ("72", "10")]
    found = scored(tmp_path, write, answers, **source)
    assert [sample["reward"] for sample in found["samples"]] == [1, 0]


def test_a_message_is_never_dropped_for_its_role(tmp_path):
    template = PLAIN.replace("in messages", "in messages if m.role == 'user'")

    def shown(role, status):
        row = {"input": [{"role": role, "content": "Hi"}], "output": "1"}
        stated = [*on_rows(tmp_path, [row]), *with_chat_tokenizer(tmp_path, template)]
        return document("data", "quickstart", *stated, status=status)

    assert "Hi" in shown(" USER ", 0)["samples"][0]["prompt"]
    assert "leaves out the message" in shown("customer", 2)["findings"][0]["message"]


@pytest.mark.parametrize("answer", [{"style": "rule"}, {"ground_truth": ""}])
def test_with_no_answer_anywhere_it_is_refused(tmp_path, write, answer):
    (finding,) = scored(tmp_path, write, [answer] * 2, status=2)["findings"]
    assert "row 1" in finding["message"] and "takes it as ground_truth" in finding["message"]
