"""Which tokens of a supervised chat have loss, whatever its template does to history."""

import json
import re

import pytest

from tests.support import chats
from tests.support.chats import on_rows, with_chat_tokenizer
from tests.support.commands import document, run
from tests.support.published_templates import PUBLISHED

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
    output = run("data", "quickstart-sft", *stated, status=2).output
    assert "rows.jsonl:2: messages must be a chat in which the assistant answers" in output


@pytest.mark.parametrize(
    ("command", "recipe", "message"),
    [
        ("eval", "quickstart-sft", "`sft` section of quickstart-sft samples none"),
        ("eval", "quickstart-rm", "a GRPO recipe's env.reward_model.model_name"),
        ("sft", "quickstart", "has no `sft` section"),
    ],
)
def test_a_recipe_of_the_other_kind_is_refused(command, recipe, message):
    assert message in run(command, recipe, status=2).output


def published(folder, name, rows, *overrides, command="quickstart-sft", status=0, **source):
    stated = [*PUBLISHED[name].save(folder), *on_rows(folder, rows, **source), *overrides]
    stated.append("policy.max_total_sequence_length=4096")
    if status:
        return run("data", command, *stated, status=status).output
    return document("data", command, *stated)["samples"]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return said("assistant", None, tool_calls=[call])


def tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters},
    }


ASKED, ANSWERED = said("user", "Q"), said("assistant", "A")
ADDS = [ASKED, calling("add", {"a": 3, "b": "é"}), said("tool", "7"), ANSWERED]
AS_TEXT = json.dumps({"name": "add", "arguments": {"a": 3, "b": "é"}})


@pytest.mark.parametrize("template", ["qwen2_5", "deepseekv3_v5"])
def test_every_form_of_a_call_trains_as_the_object_does(tmp_path, template):
    speakers = [("human", "Q"), ("function_call", AS_TEXT), ("observation", "7"), ("gpt", "A")]
    openai = calling("add", '{"a":3,"b":"\\u00e9"}')
    forms = [
        ADDS,
        [ASKED, openai, *ADDS[2:]],
        [ASKED, said("assistant", "", tool_calls=f"[{AS_TEXT}]"), *ADDS[2:]],
        [
            ASKED,
            said("assistant", None, function_call=openai["tool_calls"][0]["function"]),
            said("function", 7),
            ANSWERED,
        ],
        [{"from": who, "value": text} for who, text in speakers],
        [
            {"Role": "User", "Content": "Q"},
            *ADDS[1:3],
            {"role": "Assistant", "text": "A", "tool_calls": []},
        ],
    ]
    samples = published(tmp_path, template, [{"messages": each} for each in forms], "--samples=9")
    assert len(samples) == len(forms) and '{"a": 3, "b": "é"}' in samples[0]["with_loss"][0]
    assert all(each["conversation"] == samples[0]["conversation"] for each in samples)


@pytest.mark.parametrize(
    ("template", "message", "reason"),
    [
        ("qwen3", said("assistant", None), "message 2 is the assistant's, and has no content"),
        ("qwen3", {"role": "assistant", "answer": "A"}, "no tool_calls, only answer"),
        ("qwen3", calling("add", "{a: 3}"), "arguments are not a JSON object in message 2"),
        ("qwen3", said("assistant", "", tool_calls=[{"arguments": {}}]), "call has no name"),
        ("qwen3", said("assistant", "A", weight=0.5), "weight = 0.5, where only 0 and 1"),
        (
            "qwen3",
            said("ipython", "7"),
            "leaves out the message whose role is 'ipython'",
        ),
        ("smollm2", said("asistant", "A"), "has the role 'asistant'"),
        ("smollm2", calling("add", {}), "leaves out its tool call"),
        ("gptoss", said("assistant", "<|channel|>final<|message|>"), "<|channel|> tags"),
        ("llama3_2", calling("add", {}) | {"content": "Let me see."}, "leaves out its text"),
    ],
)
def test_a_turn_that_would_be_lost_is_refused_with_its_line(tmp_path, template, message, reason):
    rows = [{"messages": [ASKED, ANSWERED]}] * 2500 + [
        {"messages": [ASKED, message, ASKED, ANSWERED]}
    ]
    output = published(tmp_path, template, [*rows, rows[0]], status=2)
    assert "rows.jsonl:2501: " in output and reason in output


@pytest.mark.parametrize("template", ["qwen2_5", "qwen2_5_training", "glm4_7"])
@pytest.mark.parametrize("flag", [{"weight": 0}, {"step_loss_mask": 0}, {"train": False}])
def test_a_turn_marked_to_be_left_out_has_no_loss(tmp_path, template, flag):
    kept, left = said("assistant", "kept", weight=1.0), said("assistant", "left", **flag)
    rows = [{"messages": [ASKED, a, ASKED, b]} for a, b in [(left, kept), (kept, left)]]
    for sample in published(tmp_path, template, rows):
        (turn,) = sample["with_loss"]
        assert turn.startswith("kept") and "left" in sample["prompt"]


@pytest.mark.parametrize("recipe", ["quickstart-sft", "quickstart"])
def test_a_rows_template_variables_come_before_the_recipes(tmp_path, recipe):
    stated = [{"enable_thinking": False}, '{"enable_thinking": false}', None]
    rows = [{"input": "Q", "output": "A", "chat_template_kwargs": each} for each in stated]
    own = "policy.tokenizer.chat_template_kwargs={enable_thinking: true}"
    source = {"env_name": "exact_match"} if recipe == "quickstart" else {}
    samples = published(tmp_path, "glm4moe", rows, own, command=recipe, **source)
    assert ["Q/nothink" in each["prompt"] for each in samples] == [True, True, False]


def test_sft_begins_as_train_does_unless_the_recipe_asks_for_bos(tmp_path):
    name, rows = "ibm-granite-granite-3.3-2B-Instruct", [{"input": "Q", "output": "A"}]
    (prompt,) = published(tmp_path, name, rows, command="quickstart", env_name="exact_match")
    (whole,) = published(tmp_path, name, rows)
    (stated,) = published(tmp_path, name, rows, "data.add_bos=true")
    assert whole["prompt"].startswith(prompt["prompt"])
    assert stated["prompt"] == "<|end_of_text|>" + whole["prompt"]


def test_a_result_gets_the_id_that_kimi_writes_for_its_call(tmp_path):
    turn = calling("add", {"a": 3})
    turn["tool_calls"] = [turn["tool_calls"][0] | {"id": name} for name in ("call_x", "call_y")]
    results = [said("tool", "Y", tool_call_id="call_y"), said("tool", "X", tool_call_id="call_x")]
    (sample,) = published(
        tmp_path, "moonshotai-Kimi-K2", [{"messages": [ASKED, turn, *results, ANSWERED]}]
    )
    assert re.findall(r"Return of (\S+)\\n(\w)", sample["prompt"]) == [
        ("functions.add:0", "X"),
        ("functions.add:1", "Y"),
    ]


MIXED = [
    {
        "messages": [
            ASKED,
            calling(schema["function"]["name"], arguments),
            said("tool", "7"),
            last,
        ],
        "tools": [schema],
    }
    | more
    for schema, arguments, last, more in [
        (tool("add", a="number", b="integer"), {"a": 3, "b": 4}, ANSWERED, {}),
        (
            tool("scale", by="string", a="number"),
            {"by": "x", "a": 2.5},
            said("assistant", "A", reasoning_content="R"),
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (tool("flip", b="integer", a="number"), {"b": 1, "a": 2}, ANSWERED, {}),
        (tool("find", where="object"), {"where": {"city": "Oslo"}}, ANSWERED | {"weight": 0}, {}),
    ]
]


@pytest.mark.parametrize(
    "form", ["pyarrow", "from_list", "from_json", "from_json_parquet", "to_json"]
)
def test_a_chat_trains_the_same_from_every_kind_of_file(tmp_path, form):
    import datasets
    import pyarrow.parquet

    expected = published(tmp_path, "qwen3", MIXED)
    path, padded = tmp_path / "rows", [{"chat_template_kwargs": None} | row for row in MIXED]
    if form == "pyarrow":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(padded), path)
    elif form == "to_json":
        datasets.Dataset.from_list(padded[:1] + padded[3:]).to_json(path)
        expected = expected[:1] + expected[3:]
    elif form == "from_list":
        datasets.Dataset.from_list(padded).save_to_disk(path)
    else:
        read = datasets.Dataset.from_json(
            str(tmp_path / "rows.jsonl"), cache_dir=tmp_path / "cache"
        )
        (read.to_parquet if form.endswith("parquet") else read.save_to_disk)(str(path))
    found = published(tmp_path, "qwen3", MIXED, f"data.train.data_path={path}")
    assert [each["conversation"] for each in found] == [each["conversation"] for each in expected]


def test_data_marks_what_has_loss_in_a_chat_and_in_a_sample_episode(tmp_path):
    tokenizer = with_chat_tokenizer(tmp_path)
    shown = run("data", "quickstart-sft", *tokenizer, *on_rows(tmp_path, [{"messages": CHAT[2:]}]))
    assert "<s>user\nYes</s>\n<s>assistant\n⟦No</s>\n⟧" in shown.output

    agents = "tests.support.agents"
    source = {"tools": [f"{agents}:add"], "environment": f"{agents}:Guess"}
    shown = run("data", "quickstart", *tokenizer, *on_rows(tmp_path, [{"input": "Hi"}], **source))
    call = '{"name": "add", "arguments": {"a": "...", "b": "..."}}'
    assert (
        "<s>user\nHi\n\n(the first observation)</s>\n"
        f"<s>assistant\n⟦<tool_call>\n{call}\n</tool_call></s>⟧\n<s>tool\n(the tool's result)</s>\n"
        "<s>assistant\n⟦(an action)</s>⟧\n<s>user\n(the next observation)</s>\n"
        "<s>assistant\n⟦(the answer)</s>⟧"
    ) in shown.output


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("c | tojson", '{"name": "add", "arguments": {"a": 3}}'),
        ("c.name ~ c.arguments | tojson", 'add{"a": 3}'),
        ("c.function.name ~ c.function.arguments", 'add{"a": 3}'),
    ],
)
def test_your_own_template_gets_a_call_as_the_data_has_it(tmp_path, printed, expected):
    calls = "{% for c in m.tool_calls %}{{ " + printed + " }}{% endfor %}</s>"
    template = chats.PLAIN.replace("}}</s>", "}}" + calls)
    turn = said("assistant", "", tool_calls=[{"name": "add", "arguments": {"a": 3}}])
    assert shown(tmp_path, {"messages": [ASKED, turn]}, template=template)["with_loss"] == [
        f"{expected}</s>\n"
    ]


RESULT = {"ok": True, "n": None}
WRAPPED = "<tool_response>\n7\n</tool_response>"


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            "gptoss",
            [*ADDS[:2], said("tool", RESULT), ANSWERED],
            '<|message|>{"ok": true, "n": null}<',
        ),
        ("qwen3", [*ADDS[:2], said("tool", RESULT), ANSWERED], '\n{"ok": true, "n": null}\n'),
        ("qwen3", [*ADDS[:2], said("tool", WRAPPED), ANSWERED], f"user\n{WRAPPED}<|im_end|>"),
        ("qwen3", [*ADDS[:2], said("tool_response", "7"), ANSWERED], WRAPPED),
        ("qwen3", [said("developer", "D"), ASKED, ANSWERED], "<|im_start|>system\nD"),
        ("qwen3", {"conversations": [ASKED, ANSWERED], "system": "S"}, "<|im_start|>system\nS"),
        ("qwen2_5", {"input": [ASKED, ANSWERED, ASKED], "output": [ANSWERED]}, "assistant\nA<|im"),
        ("glm4_7", [ASKED, said("assistant", "So"), ADDS[1]], "⟦So<tool_call>add<arg_key>"),
        ("glm4_7", ADDS[:2], "</tool_call><|observation|>⟧"),
        ("gptoss", [ASKED, said("assistant", "<think>R</think>A")], "analysis<|message|>R<|end|>"),
    ],
)
def test_the_shapes_of_public_data_sets(tmp_path, template, row, expected):
    (sample,) = published(tmp_path, template, [row if isinstance(row, dict) else {"messages": row}])
    pieces = sample["conversation"]
    assert expected in "".join(f"⟦{p['text']}⟧" if p["loss"] else p["text"] for p in pieces)


def test_a_turn_that_glm_cannot_close_is_refused(tmp_path):
    rows = [{"messages": [ASKED, ANSWERED, ANSWERED]}]
    assert "cannot end an assistant's turn" in published(tmp_path, "glm4_7", rows, status=2)


def test_tools_that_the_template_does_not_show_get_a_warning(tmp_path):
    rows = [
        {"messages": [ASKED, ANSWERED]},
        {"messages": [ASKED, ANSWERED], "tools": [{"name": "f"}]},
    ]
    stated = [*PUBLISHED["smollm2"].save(tmp_path), *on_rows(tmp_path, rows)]
    warning = document("data", "quickstart-sft", *stated)["warnings"][-1]
    assert "rows.jsonl:2: the chat template does not show this row's tools" in warning
