"""Preference pairs: their published forms, the rows that are refused, and their tokens."""

import csv
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data.pairs import shared_length
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.planner.case import Case
from nemo_rl_moe.spec.resolved import ResolvedConfig
from nemo_rl_moe.trainer.chat_setup import open_chat_format, open_data
from tests.support.chats import on_rows, with_chat_tokenizer
from tests.support.commands import document, run
from tests.support.rig import findings


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def ranked(*ranks, texts=("Blue.", "Green.")):
    return [{"rank": r, "completion": [assistant(t)]} for r, t in zip(ranks, texts, strict=False)]


def helpsteer3(preference, first, second):
    votes = [{"score": preference, "reasoning": "...", "feedback1": "...", "feedback2": "..."}]
    return {
        "domain": "general",
        "language": "english",
        "context": [user("Sky?")],
        "response1": first,
        "response2": second,
        "overall_preference": preference,
        "individual_preference": votes,
    }


TEXTS = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."}
WHOLE = {
    "chosen": [user("Sky?"), assistant("Blue.")],
    "rejected": [user("Sky?"), assistant("Green.")],
}
FORMS = {
    "texts": TEXTS,
    "a chat and texts": TEXTS | {"prompt": [user("Sky?")]},
    "chats": {
        "prompt": [user("Sky?")],
        "chosen": [assistant("Blue.")],
        "rejected": [assistant("Green.")],
    },
    "whole chats": WHOLE,
    "tulu3": {"id": "a", "source": "b", "prompt": "Sky?"} | WHOLE,
    "the prompt's chat twice": {"prompt": [user("Sky?")]} | WHOLE,
    "ranked": {"context": [user("Sky?")], "completions": ranked(0, 1)},
    "ranked, best last": {
        "context": [user("Sky?")],
        "completions": ranked(3, 1, texts=("Green.", "Blue.")),
    },
    "helpsteer3, first": helpsteer3(-2, "Blue.", "Green."),
    "helpsteer3, second": helpsteer3(1, "Green.", "Blue."),
    "sharegpt": {
        "prompt": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Green."},
    },
}
OPENING = "<s>user\nSky?</s>\n<s>assistant\n"
EXPECTED = [(OPENING, "Blue.</s>\n"), (OPENING, "Green.</s>\n")]


def streams(folder, stated, recipe="quickstart-dpo"):
    resolved = ResolvedConfig.of(read_recipe(recipe, [*with_chat_tokenizer(folder), *stated]))
    chat_format = open_chat_format(resolved)
    return open_data(resolved, chat_format).streams(chat_format)


def split_by_loss(stream, index=0):
    """The text without loss and the text with it, of a pair's chosen and its rejected chat."""
    decode = stream.chat_format.hf.decode
    return [
        (decode(chat.tokens[~chat.loss_mask]), decode(chat.tokens[chat.loss_mask]))
        for chat in stream[index].chats
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair_from_json_csv_and_parquet(tmp_path, form):
    row = FORMS[form]
    stated = on_rows(tmp_path, [row])
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
        csv.writer(file).writerows([row, cells])
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    for kind in ("jsonl", "csv", "parquet"):
        train, _ = streams(tmp_path, [*stated, f"data.train.data_path={tmp_path}/rows.{kind}"])
        assert split_by_loss(train) == EXPECTED, kind


def test_columns_can_be_named(tmp_path):
    row = {"system": "", "question": "Sky?", "good": "Blue.", "bad": {"text": "Green."}}
    keys = {"prompt_key": "question", "chosen_key": "good", "rejected_key": "bad.text"}
    stated = on_rows(tmp_path, [row], dataset_name="BinaryPreferenceDataset", **keys)
    assert findings("quickstart-dpo", *stated) == []
    assert split_by_loss(streams(tmp_path, stated)[0]) == EXPECTED


def test_only_the_turns_after_the_prompt_have_loss(tmp_path):
    before = [user("Hi"), assistant("Hello"), user("Sky?")]
    longer = [assistant("Wait."), user("Well?"), assistant("Blue.")]
    row = {"chosen": before + longer, "rejected": [*before, assistant("Green.")]}
    chosen, rejected = split_by_loss(streams(tmp_path, on_rows(tmp_path, [row]))[0])
    assert chosen[1] == "Wait.</s>\nBlue.</s>\n"
    assert rejected == (f"<s>user\nHi</s>\n<s>assistant\nHello</s>\n{OPENING}", "Green.</s>\n")


def test_two_whole_texts_take_no_chat_template(tmp_path):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    found = split_by_loss(streams(tmp_path, on_rows(tmp_path, [row]))[0])
    assert found == [("The sky is ", "blue.</s>"), ("The sky is ", "green.</s>")]


def test_a_reward_model_reads_the_templates_text_up_to_its_padding(tmp_path):
    stated = on_rows(tmp_path, [TEXTS])
    train, _ = streams(tmp_path, stated, "quickstart-rm")
    hf = train.chat_format.hf
    expected = [hf.apply_chat_template(chat, return_dict=False) for chat in WHOLE.values()]
    assert [chat.tokens.tolist() for chat in train[0].chats] == expected
    train, _ = streams(tmp_path, [*stated, "policy.tokenizer.chat_template=null"], "quickstart-rm")
    assert [hf.decode(chat.tokens) for chat in train[0].chats] == ["Sky?Blue.", "Sky?Green."]


BAD_ROWS = {
    "no column rejected": {"prompt": "Sky?", "chosen": "Blue."},
    "no column prompt": {"chosen": "It is blue.", "rejected": "It is green."},
    "prompt_key=question": {"question": "Sky?", "chosen": "It is blue.", "rejected": "It is red."},
    "prompt_key=conversations": {
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Green."},
    },
    "chosen is empty": TEXTS | {"chosen": " "},
    "prompt is empty": TEXTS | {"prompt": None},
    "responses are the same": TEXTS | {"rejected": "Blue."},
    "rejected must be a text": TEXTS | {"rejected": [1, 2]},
    "rejected must end with the assistant": WHOLE | {"rejected": [*WHOLE["rejected"], user("?")]},
    "with rejected: message 2 is the assistant's": WHOLE
    | {"rejected": [user("Sky?"), assistant("")]},
    "the same prompt": WHOLE | {"rejected": [user("Sea?"), assistant("Green.")]},
    "must begin with the same": {"chosen": [assistant("Blue.")], "rejected": [assistant("Red.")]},
    "the same rank": {"context": "Sky?", "completions": ranked(1, 1)},
    "must list two objects": {"context": "Sky?", "completions": ranked(0, 1, 2, texts="abc")},
    "rank must be a number": {"context": "Sky?", "completions": ranked("best", 1)},
    "no column completions.1.completion": {
        "context": "Sky?",
        "completions": [*ranked(0), {"rank": 1}],
    },
}


@pytest.mark.parametrize("reason", BAD_ROWS)
def test_a_bad_row_is_refused_with_its_line(tmp_path, reason):
    with pytest.raises(InputError, match=rf"rows\.jsonl:2\b.*{reason}"):
        streams(tmp_path, on_rows(tmp_path, [TEXTS, BAD_ROWS[reason], TEXTS]))


def test_ties_and_long_pairs_are_skipped_and_counted(tmp_path):
    rows = [helpsteer3(0, "A", "B"), helpsteer3(-1, "A", "B" * 40), helpsteer3(3, "A", "B")]
    stated = [*on_rows(tmp_path, rows, dataset_name="HelpSteer3"), "dpo.max_num_epochs=1"]
    train, _ = streams(tmp_path, [*stated, "policy.max_total_sequence_length=40"])
    assert [pair.answer for pair in train.draw(3)] == ["B"]
    assert train.skipped == "1 over 40 tokens and 1 with an empty column or a tie"


@pytest.mark.parametrize(
    ("name", "asked", "form"),
    [
        ("HelpSteer3", ("nvidia/HelpSteer3", "preference"), "helpsteer3, first"),
        ("Tulu3Preference", ("allenai/llama-3.1-tulu-3-8b-preference-mixture", None), "tulu3"),
    ],
)
def test_the_hub_sets_that_nemo_rl_names(tmp_path, monkeypatch, name, asked, form):
    published = {(*asked, "train"): datasets.Dataset.from_list([FORMS[form]])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: published[*names, split])
    stated = ["data=null", f"data.train.dataset_name={name}"]
    assert split_by_loss(streams(tmp_path, stated)[0]) == EXPECTED


def test_a_prompts_pairs_are_held_out_together(tmp_path):
    rows = [{"prompt": f"Q{n % 5}", "chosen": f"A{n}", "rejected": "B"} for n in range(20)]
    train, held_out = streams(tmp_path, on_rows(tmp_path, rows, split_validation_size=0.2))
    trained, validated = (
        {each[n].question for n in range(len(each))} for each in (train, held_out)
    )
    assert (len(trained), len(validated), trained & validated) == (4, 1, set())


def test_data_previews_both_chats(tmp_path):
    stated = ["data", "quickstart-dpo", *with_chat_tokenizer(tmp_path), *on_rows(tmp_path, [TEXTS])]
    (sample,) = document(*stated)["samples"]
    assert (sample["with_loss"], sample["rejected"]["with_loss"]) == (
        ["Blue.</s>\n"],
        ["Green.</s>\n"],
    )
    said = run(*stated).stdout
    assert (
        said.index("--- chosen")
        < said.index("Blue.")
        < said.index("--- rejected")
        < said.index("Green.")
    )


@pytest.mark.parametrize(
    ("recipe", "stated", "advice"),
    [
        ("quickstart-dpo", "data.train.dataset_name=gsm8k", "has no preference pairs"),
        ("quickstart-dpo", "data.train.input_key=question", "prompt_key"),
        ("quickstart-dpo", "dpo.preference_loss_weight=0", "nothing is learned"),
        ("quickstart-dpo", "policy.reward_model_cfg.enabled=true", "an `rm` section"),
        ("quickstart-rm", "policy.reward_model_cfg.reward_model_type=regression", "bradley_terry"),
        ("quickstart-rm", "rm.max_num_steps=0", "rm.max_num_steps"),
        ("quickstart-sft", "data.train.chosen_key=good", "input_key and output_key"),
    ],
)
def test_check_refuses_what_cannot_train(recipe, stated, advice):
    (finding,) = findings(recipe, stated)
    assert advice in finding.message


@pytest.mark.parametrize("shared", [True, False])
def test_plan_holds_a_whole_pair_in_a_microbatch(shared):
    stated = ["policy.sequence_packing.train_mb_tokens=512", f"policy.share_prompts={shared}"]
    batch = Case.of(ResolvedConfig.of(read_recipe("quickstart-dpo", stated)), prompt=100).microbatch
    assert (batch.tokens, batch.count) == (2 * 511 - 100 * shared, 32)


@given(st.text("ab", max_size=6), st.text("ab", max_size=6))
def test_the_shared_length_is_the_longest_common_prefixs(first, second):
    length = shared_length(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]
