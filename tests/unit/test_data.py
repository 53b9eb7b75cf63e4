"""Prompt files, templates and the order of prompts."""

import json
from dataclasses import replace

import datasets
import pytest
from tokenizers import processors

from nemo_rl_moe.chat.format import ChatFormat
from nemo_rl_moe.chat.tokenizer import digit_tokenizer
from nemo_rl_moe.config.datasets import DATASETS
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.prompts import Data
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.models.source import generation_config
from tests.support.commands import document, run

ROWS = '{"input": "1 café {x}", "output": 2.50}\n{"input": "2", "output": "007"}\n'


def streams(*overrides):
    recipe = read_recipe(
        "quickstart", ["data.train=null", "data.shuffle=false", "grpo.max_num_epochs=1", *overrides]
    )
    return Data.open(recipe).streams(ChatFormat(recipe, None))


def read(path, *overrides):
    return streams(f"data.train.data_path={path}", *overrides)[0].draw(99)


def test_the_prompt_file_the_system_prompt_and_the_chat_template_all_apply(write):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{{ cue if add_generation_prompt }}"
    )
    prompt, _ = read(
        write("a.jsonl", ROWS),
        f"data.default.prompt_file={write('p.txt', 'Q: {} in box{{}} or frac{a}')}",
        f"data.train.system_prompt_file={write('s.txt', 'Be brief.')}",
        f"policy.tokenizer.chat_template={write('t.jinja', template)}",
        "policy.tokenizer.chat_template_kwargs.cue=A:",
    )
    assert prompt.text == "<system>Be brief.<user>Q: 1 café {x} in box{} or frac{a}A:"


@pytest.mark.parametrize("template", ["default", "null"])
def test_there_is_one_bos_whoever_adds_it(write, tmp_path, template):
    tokenizer = digit_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "pad_token": "<eos>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 13)]
    )
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    named = [
        f"policy.tokenizer.name={tmp_path / 'tokenizer'}",
        f"policy.tokenizer.chat_template={template}",
    ]
    assert read(write("a.jsonl", ROWS), *named)[1].tokens.tolist() == [13, 2]


def test_the_models_end_tokens_are_collected(write, tmp_path):
    write("generation_config.json", '{"eos_token_id": [3, 7]}')
    configs = [{"eos_token_id": 5}, generation_config(tmp_path)]
    assert ChatFormat(read_recipe("quickstart"), None, configs).end_tokens == {3, 5, 7, 11}


def test_long_prompts_are_skipped_and_counted(write):
    prompts, _ = streams(
        f"data.train.data_path={write('a.jsonl', ROWS)}", "data.max_input_seq_length=3"
    )
    assert [prompt.text for prompt in prompts.draw(5)] == ["2"]
    assert prompts.position.too_long == 1


def test_each_epoch_has_every_training_row_once_in_a_seeded_order():
    def epochs(seed):
        split = [
            "data.train={dataset_name: DigitReversal, split_validation_size: 0.9, seed: 0}",
            "grpo.max_num_epochs=2",
        ]
        train, validation = streams(*split, "data.shuffle=true", f"grpo.seed={seed}")
        return [
            [prompt.text for prompt in drawn]
            for drawn in (train.draw(100), train.draw(999), validation.draw(999))
        ]

    first, second, held_out = epochs(1)
    assert first != second
    assert sorted(first) == sorted(second)
    assert len({*first, *held_out}) == 1000
    assert epochs(1)[0] == first != epochs(2)[0]


CHAT_ROW = {"prompt": [{"role": "user", "content": "6"}], "reward_model": {"ground_truth": "7"}}


@pytest.mark.parametrize(
    ("name", "row", "fetched"),
    [
        (
            "gsm8k",
            {"question": "6", "answer": "So 3+4.\n#### 7"},
            ("openai/gsm8k", "main", "train"),
        ),
        (
            "OpenMathInstruct-2",
            {"problem": "6", "expected_answer": "7"},
            ("nvidia/OpenMathInstruct-2", None, "train_1M"),
        ),
        ("DAPOMath17K", CHAT_ROW, ("BytedTsinghua-SIA/DAPO-Math-17k", None, "train")),
        ("DAPOMathAIME2024", CHAT_ROW, ("BytedTsinghua-SIA/AIME-2024", None, "train")),
        (
            "DeepScaler",
            {"problem": "6", "answer": "7"},
            ("agentica-org/DeepScaleR-Preview-Dataset", None, "train"),
        ),
    ],
)
def test_named_data_sets_read_alike_from_the_hub_and_from_a_copy(
    write, monkeypatch, name, row, fetched
):
    rows = {fetched: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda path, subset, split: rows[path, subset, split]
    )
    named = f"data.train.dataset_name={name}"
    for (prompt,) in (streams(named)[0].draw(1), read(write("a.jsonl", json.dumps(row)), named)):
        assert (prompt.text, prompt.answer) == ("6", "7")


@pytest.mark.parametrize("name", ["tulu3_sft_mixture", "Nemotron-Cascade-2-SFT-Math"])
def test_a_known_set_of_chats_is_read_whole(monkeypatch, name):
    chat = [{"role": "user", "content": "6"}, {"role": "assistant", "content": "7"}]
    rows = datasets.Dataset.from_list([{"id": "a", "messages": chat}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    recipe = read_recipe("quickstart-sft", ["data.train=null", f"data.train.dataset_name={name}"])
    assert Data.open(recipe).train[0][0].messages == chat


def test_max_samples_draws_so_many_rows_by_the_seed_and_the_split_takes_its_share():
    def drawn(seed):
        source = {"max_samples": 50, "split_validation_size": 0.2, "seed": seed}
        stated = json.dumps({"dataset_name": "DigitReversal", **source})
        return [{each.text for each in part.draw(999)} for part in streams(f"data.train={stated}")]

    train, validation = drawn(1)
    assert (len(train), len(validation), train & validation) == (40, 10, set())
    assert max(train) > "500="
    assert drawn(1) == [train, validation] != drawn(2)


def test_a_processor_that_would_change_the_prompt_is_refused():
    found = document("check", "quickstart", "data.default.processor=multichoice_qa", status=2)
    assert found["findings"][0]["key"] == "data.default.processor"


def test_an_unreachable_hub_points_to_a_local_copy(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(InputError, match=r"(?s)out of reach.*data\.train\.data_path"):
        streams("data.train.dataset_name=gsm8k")


def test_a_hub_row_without_an_answer_is_skipped_and_counted(monkeypatch):
    rows = datasets.Dataset.from_dict({"problem": ["1", "2", "3"], "answer": ["", "7", None]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    prompts, _ = streams("data.train.dataset_name=DeepScaler")
    assert [prompt.text for prompt in prompts.draw(9)] == ["2"]
    assert prompts.skipped == "2 with an empty column"


def test_the_real_hub_loader_reads_a_data_sets_folder(write, tmp_path, monkeypatch):
    """A folder stands in for the hub. Everything after the download is the library's own code."""
    datasets.Dataset.from_list([CHAT_ROW]).to_parquet(tmp_path / "repository/data/train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setitem(
        DATASETS,
        "DAPOMath17K",
        replace(DATASETS["DAPOMath17K"], hub_name=str(tmp_path / "repository")),
    )
    assert [
        (p.text, p.answer) for p in streams("data.train.dataset_name=DAPOMath17K")[0].draw(9)
    ] == [("6", "7")]


def test_data_previews_several_sources_their_lengths_and_what_is_dropped(write):
    rest = "".join(f"{number},6\n" for number in range(11, 20))
    first, second = write("a.jsonl", ROWS), write("b.csv", "q,a\n3\x1b[2J,4\n" + rest)
    train = [
        {"data_path": first},
        {"data_path": second, "input_key": "q", "output_key": "a", "split_validation_size": 0.2},
    ]
    stated = ["quickstart", f"data.train={json.dumps(train)}", "data.max_input_seq_length=6"]
    found = document("data", *stated)
    assert (found["rows"], found["train"]["rows"], found["validation"]["rows"]) == (12, 10, 2)
    assert [(s["prompt"], s["answer"]) for s in found["samples"][:2]] == [
        ("2", "007"),
        ("3\x1b[2J", "4"),
    ]
    assert (found["train"]["too_long"], found["train"]["tokens"]["most"]) == (1, 10)
    said = run("data", *stated).stdout
    assert "a.jsonl:1: 10 tokens" in said
    assert "3\\x1b[2J" in said
    assert (
        "is not a file"
        in document("data", *stated, "data.train=null", "data.train.data_path=no.csv", status=2)[
            "findings"
        ][0]["message"]
    )
