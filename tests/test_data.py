"""Prompt files, templates and the order of prompts."""

import json

import datasets
import pytest
from tokenizers import processors

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.prompts import open_prompts
from nemo_rl_moe.data.tokenizer import ChatTokenizer, digit_tokenizer
from nemo_rl_moe.errors import InputError

ROWS = '{"input": "1 café {x}", "output": 2.50}\n{"input": "2", "output": "007"}\n'


def streams(*overrides):
    recipe = read_recipe("quickstart", ["data.train=null", "data.shuffle=false", "grpo.max_num_epochs=1", *overrides])
    return open_prompts(recipe, ChatTokenizer(recipe, None))


def read(path, *overrides):
    return streams(f"data.train.data_path={path}", *overrides)[0].draw(99)


@pytest.mark.parametrize(
    "saved",
    [
        ROWS.encode(),
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.encode("cp1252"),
        ROWS.replace("\n", "\r\n\r\n").encode(),
        ROWS.replace("\n", "\r").encode(),
        ROWS.replace("input", "Input").strip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(write, saved):
    assert [(p.text, p.answer) for p in read(write("a.jsonl", saved))] == [("1 café {x}", "2.50"), ("2", "007")]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"input": "1",', r"a\.jsonl:4: this line is not JSON"),
        ("[1]", r"a\.jsonl:4: this line is not an object"),
        ('{"inputs": "1", "output": 1}', r"a\.jsonl:4: .*no column input.*Did you mean inputs.*data\.train\.input_key"),
        ('{"input": "1", "output": null}', r"a\.jsonl:4: output is empty"),
        ('{"input": [1], "output": 1}', r"a\.jsonl:4: input must be a text, or a list of messages"),
    ],
)
def test_a_bad_row_is_refused_at_once_with_its_line(write, last, message):
    with pytest.raises(InputError, match=message):
        streams(f"data.train.data_path={write('a.jsonl', f'{ROWS}{chr(10)}{last}')}")


def test_the_prompt_file_the_system_prompt_and_the_chat_template_all_apply(write):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ cue if add_generation_prompt }}"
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
    named = [f"policy.tokenizer.name={tmp_path / 'tokenizer'}", f"policy.tokenizer.chat_template={template}"]
    assert read(write("a.jsonl", ROWS), *named)[1].tokens.tolist() == [13, 2]


def test_the_models_end_tokens_are_collected(write, tmp_path):
    write("generation_config.json", '{"eos_token_id": [3, 7]}')
    assert ChatTokenizer(read_recipe("quickstart"), None).end_tokens({"eos_token_id": 5}, tmp_path) == {3, 5, 7, 11}


def test_long_prompts_are_skipped_and_counted(write):
    prompts, _ = streams(f"data.train.data_path={write('a.jsonl', ROWS)}", "data.max_input_seq_length=3")
    assert [prompt.text for prompt in prompts.draw(5)] == ["2"]
    assert prompts.position.too_long == 1


def test_each_epoch_has_every_training_row_once_in_a_seeded_order():
    def epochs(seed):
        split = [
            "data.train={dataset_name: DigitReversal, split_validation_size: 0.9, seed: 0}",
            "grpo.max_num_epochs=2",
        ]
        train, validation = streams(*split, "data.shuffle=true", f"grpo.seed={seed}")
        return [[prompt.text for prompt in drawn] for drawn in (train.draw(100), train.draw(999), validation.draw(999))]

    first, second, held_out = epochs(1)
    assert first != second
    assert sorted(first) == sorted(second)
    assert len({*first, *held_out}) == 1000
    assert epochs(1)[0] == first != epochs(2)[0]


CHAT_ROW = {"prompt": [{"role": "user", "content": "6"}], "reward_model": {"ground_truth": "7"}}


@pytest.mark.parametrize(
    ("name", "row", "fetched"),
    [
        ("gsm8k", {"question": "6", "answer": "So 3+4.\n#### 7"}, ("openai/gsm8k", "main", "train")),
        (
            "OpenMathInstruct-2",
            {"problem": "6", "expected_answer": "7"},
            ("nvidia/OpenMathInstruct-2", None, "train_1M"),
        ),
        ("DAPOMath17K", CHAT_ROW, ("BytedTsinghua-SIA/DAPO-Math-17k", None, "train")),
        ("DAPOMathAIME2024", CHAT_ROW, ("BytedTsinghua-SIA/AIME-2024", None, "train")),
        ("DeepScaler", {"problem": "6", "answer": "7"}, ("agentica-org/DeepScaleR-Preview-Dataset", None, "train")),
    ],
)
def test_named_data_sets_read_alike_from_the_hub_and_from_a_copy(write, monkeypatch, name, row, fetched):
    rows = {fetched: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, subset, split: rows[path, subset, split])
    named = f"data.train.dataset_name={name}"
    for (prompt,) in (streams(named)[0].draw(1), read(write("a.jsonl", json.dumps(row)), named)):
        assert (prompt.text, prompt.answer) == ("6", "7")


def test_an_unreachable_hub_points_to_a_local_copy(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(InputError, match=r"(?s)out of reach.*data\.train\.data_path"):
        streams("data.train.dataset_name=gsm8k")
