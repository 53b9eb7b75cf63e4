"""Which tokens of a supervised chat have loss, whatever its template does to history."""

import pytest

from tests.support import chats
from tests.support.chats import on_rows, with_chat_tokenizer
from tests.support.commands import document, run

TURNS = [("user", "Hi"), ("assistant", "Hm</think>Yes"), ("user", "Yes"), ("assistant", "No")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
TEMPLATES = ("PLAIN", "DROPS_REASONING", "CLOSES_ONLY_THE_LAST", "MARKS_TURNS")


def shown(folder, row, *overrides, template=chats.PLAIN, **source):
    stated = [*with_chat_tokenizer(folder, template), *on_rows(folder, [row], **source)]
    return document("data", "quickstart-sft", *stated, *overrides)["samples"][0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_assistant_turn_has_loss_as_the_model_must_write_it(tmp_path, name):
    sample = shown(tmp_path, {"messages": CHAT}, template=getattr(chats, name))
    assert sample["with_loss"] == ["Hm</think>Yes</s>\n", "No</s>\n"]
    assert sample["prompt"] == "".join(f"<s>{role}\n{text}</s>\n" for role, text in TURNS)


@pytest.mark.parametrize("name", ["PLAIN", "MARKS_TURNS"])
def test_only_unmask_final(tmp_path, name):
    stated = "sft.only_unmask_final=true"
    sample = shown(tmp_path, {"messages": CHAT}, stated, template=getattr(chats, name))
    assert sample["with_loss"] == ["No</s>\n"]


@pytest.mark.parametrize(
    ("row", "source"),
    [
        ({"input": "Yes", "output": "No"}, {}),
        ({"messages": CHAT[2:]}, {"dataset_name": "openai_format"}),
        ({"messages": [*CHAT[2:], CHAT[0]]}, {}),
        ({"talk": CHAT[2:]}, {"chat_key": "talk"}),
        (
            {"conversations": [{"from": "human", "value": "Yes"}, {"from": "gpt", "value": "No"}]},
            {},
        ),
    ],
)
def test_the_forms_of_a_chat(tmp_path, row, source):
    sample = shown(tmp_path, row, **source)
    assert sample["prompt"] == "<s>user\nYes</s>\n<s>assistant\nNo</s>\n"
    assert sample["with_loss"] == ["No</s>\n"]


def test_a_system_prompt_and_tools_reach_the_template(tmp_path):
    row = {"messages": CHAT[2:], "tools": [{"type": "function", "function": {"name": "add"}}]}
    text = shown(tmp_path, row, system_prompt="Be brief")["prompt"]
    assert text.startswith("<s>system\nadd ") and "<s>system\nBe brief</s>" in text


@pytest.mark.parametrize(("add_eos", "expected"), [(True, "No</s>"), (False, "No")])
def test_without_a_template_add_eos_closes_the_chat(tmp_path, add_eos, expected):
    sample = shown(tmp_path, {"messages": CHAT[2:]}, f"data.add_eos={add_eos}", template=None)
    assert (sample["prompt"], sample["with_loss"]) == (f"Yes{expected}", [expected])


def test_a_chat_without_an_answer_is_refused_with_its_line(tmp_path):
    stated = on_rows(tmp_path, [{"messages": CHAT}, {"messages": CHAT[:1]}])
    said = run("data", "quickstart-sft", *stated, status=2).output
    assert "rows.jsonl:2: messages must be a chat in which the assistant answers" in said


@pytest.mark.parametrize(
    ("command", "recipe", "message"),
    [
        ("train", "quickstart-sft", "Run it with `sft`"),
        ("eval", "quickstart-sft", "Run it with `sft`"),
        ("sft", "quickstart", "has no `sft` section"),
    ],
)
def test_a_recipe_of_the_other_kind_is_refused(command, recipe, message):
    assert message in run(command, recipe, status=2).output
