"""Shards, folders, chats, and quotation marks that could merge rows."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.errors import InputError
from tests.support.commands import document, run
from tests.unit.test_files import examples, pairs, parquet, table

ROWS = [{"input": f"q{n}", "output": f"00{n}"} for n in range(6)]
PLAIN = [(row["input"], row["output"]) for row in ROWS]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def forms(write, tmp_path):
    for number in range(3):
        part = ROWS[2 * number : 2 * number + 2]
        write(f"shards/part-{number}.parquet", parquet(part))
        write(f"repository/data/train-0000{number}-of-00003.parquet", parquet(part))
        write(f"texts/{number}/rows.csv", table(PLAIN[2 * number : 2 * number + 2]))
    write("shards/_SUCCESS", "")
    write("repository/data/test-00000-of-00001.parquet", parquet(ROWS[:1]))
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(test=whole.select([0]), train=whole).save_to_disk(
        tmp_path / "saved-splits"
    )
    return tmp_path


def test_every_form_gives_the_rows_of_the_plain_file(forms):
    for form in (
        "shards",
        "shards/*.parquet",
        "repository",
        "texts/**/*.csv",
        "texts",
        "saved",
        "saved-splits",
    ):
        warnings = []
        assert (pairs(forms / form, warn=warnings.append), warnings) == (PLAIN, []), form
        run("check", "quickstart", "data.train=null", f"data.train.data_path={forms / form}")
    assert pairs(forms / "saved/*.arrow") == PLAIN
    assert examples(forms / "shards")[3].place.endswith("part-1.parquet, row 2")


@pytest.mark.parametrize("folder", ["repository", "saved-splits"])
def test_a_folders_splits_are_never_mixed_or_guessed(forms, folder):
    assert pairs(forms / folder, "data.train.split=test") == PLAIN[:1]
    with pytest.raises(InputError, match=r"has the splits .*Set data\.train\.split"):
        pairs(forms / folder, "data.train.split=validation")
    output = run(
        "data", "quickstart", f"data.validation.data_path={forms / folder}", status=2
    ).output
    assert "Set data.validation.split" in output


def test_what_a_folder_or_a_glob_does_not_give_is_said(forms, write):
    assert (
        "matches no file"
        in run("check", "quickstart", f"data.validation.data_path={forms}/*.csv", status=2).output
    )
    write("empty/README.md", "")
    with pytest.raises(InputError, match="cannot be read as a data set"):
        pairs(forms / "empty")
    write("repository/data/extra.parquet", parquet(ROWS))
    write("repository/data/more.parquet", parquet(ROWS))
    with pytest.raises(InputError, match=r"extra\.parquet and 1 more in no split.*split=train"):
        pairs(forms / "repository")
    warnings = []
    assert pairs(forms / "repository", "data.train.split=train", warn=warnings.append) == PLAIN
    assert "extra.parquet is in no split" in warnings[0]


@pytest.mark.parametrize("kind", [pyarrow.float16(), pyarrow.float32(), pyarrow.float64()], ids=str)
def test_a_float_is_the_number_that_was_written(tmp_path, kind):
    numbers = pyarrow.array([0.1, 72.0, 0.00001, -2.35]).cast(kind)
    pyarrow.parquet.write_table(
        pyarrow.table({"input": ["1"] * 4, "output": numbers}), tmp_path / "rows.parquet"
    )
    assert [answer for _, answer in pairs(tmp_path / "rows.parquet")] == [
        "0.1",
        "72",
        "0.00001",
        "-2.35",
    ]


def test_float32_inside_a_column_and_from_the_hub(tmp_path, monkeypatch):
    kind = pyarrow.struct({"truth": pyarrow.float32(), "all": pyarrow.list_(pyarrow.float32())})
    rows = pyarrow.table(
        {"input": ["1"], "meta": pyarrow.array([{"truth": 0.1, "all": [0.3, None]}], kind)}
    )
    pyarrow.parquet.write_table(rows, tmp_path / "rows.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset(rows))
    for path in (tmp_path / "rows.parquet", "somebody/rows"):
        example = examples(
            path, "data.train.output_key=meta.truth", "data.train.env_name=mine:score"
        )[0]
        assert (example.answer, example.row["meta"]["all"]) == ("0.1", [0.3, None])


CELL = st.builds("".join, st.tuples(*(st.sampled_from(each) for each in (["", '"'], ["a", "b c"]))))


@given(
    st.lists(
        st.tuples(CELL | CELL.map(lambda cell: cell[::-1]), st.sampled_from(["1", '2"', '"3'])),
        min_size=2,
    )
)
def test_quotation_marks_in_an_unquoted_tsv_file_never_merge_rows_in_silence(
    tmp_path_factory, rows
):
    path, warnings = tmp_path_factory.getbasetemp() / "rows.tsv", []
    path.write_text("".join("\t".join(row) + "\n" for row in [("input", "output"), *rows]))
    assert pairs(path, warn=warnings.append) == rows


def test_a_merge_names_its_line_and_real_quoting_still_works(write):
    warnings = []
    assert (
        len(
            pairs(write("a.tsv", 'input\toutput\n0\t0\n"a\t1\nb\t2\nc"\t3\n'), warn=warnings.append)
        )
        == 4
    )
    assert len(pairs(write("a.csv", 'input,output\n0,0\n"a,1\nc",3\n'), warn=warnings.append)) == 2
    assert [line.partition(": ")[0][-7:] for line in warnings] == ["a.tsv:3", "a.csv:3"]
    code = [("def f():\n\treturn 1\n\nf()", "1")]
    assert (
        pairs(write("b.tsv", table(code, delimiter="\t")), warn=warnings.append),
        len(warnings),
    ) == (
        code,
        2,
    )


def test_a_quotation_mark_that_merges_three_rows_is_refused_unless_the_file_quotes(write):
    merged, pair = '"a,1\nb,2\nc",3\n', '"Hi, you\nadd these",3\n'
    for before, line in (("", 2), (pair, 4)):
        with pytest.raises(InputError, match=rf"a\.csv:{line}: .* up to line {line + 2},"):
            pairs(write("a.csv", f"input,output\n{before}{merged}"))
    real = '"two\nlines",4\n'
    for rows in (real + merged, merged + real):
        assert ("a,1\nb,2\nc", "3") in pairs(write("a.csv", f"input,output\n{rows}"))
    one_column = write("a.csv", 'input\n"a\nb\nc"\n')
    assert pairs(one_column, "data.train.env_name=mine:score") == [("a\nb\nc", "")]


@pytest.mark.parametrize("reward", ["math", "last_number"])
def test_a_decimal_comma_is_refused_in_an_answer_that_is_read_as_a_number(write, reward):
    named = f"data.train.env_name={reward}"
    with pytest.raises(InputError, match=r"a\.csv:3: the answer -2,5 .* Write -2\.5"):
        pairs(write("a.csv", "input;Output\n1,5;3\nhalf of -5;-2,5\n"), named)
    assert pairs(write("a.csv", "input;output\n1,5;2, 5\n"), named) == [("1,5", "2, 5")]


def test_a_json_folders_metadata_is_not_a_lost_file(write, tmp_path):
    write("rows/train.json", lines(ROWS))
    write("rows/dataset_infos.json", "{}")
    assert pairs(tmp_path / "rows") == PLAIN


def shown(write, chats, *overrides, as_parquet=False):
    path = write("chats", parquet(chats) if as_parquet else lines(chats))
    stated = [
        "data.train=null",
        f"data.train.data_path={path}",
        f"policy.tokenizer.chat_template={json.dumps(TEMPLATE)}",
    ]
    found = document(
        "data", "quickstart", "grpo.val_period=0", "grpo.val_at_end=false", *stated, *overrides
    )
    return [(sample["prompt"], sample["answer"]) for sample in found["samples"]], found["warnings"]


@pytest.mark.parametrize("as_parquet", [False, True])
def test_a_tool_call_without_content_is_read(write, as_parquet):
    chat = [
        {"role": "user", "content": "q"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"arguments": {"x": 2.5}}}],
        },
        {"role": "tool", "content": "5"},
    ]
    wrapped = f"data.train.prompt_file={write('prompt.txt', 'Do {}')}"
    expected = (
        '<user>Do q</><assistant>[{"function": {"arguments": {"x": 2.5}}}]</><tool>5</><assistant>'
    )
    assert shown(write, [{"input": chat, "output": "5"}], wrapped, as_parquet=as_parquet) == (
        [(expected, "5")],
        [],
    )


@pytest.mark.parametrize(
    "chat",
    [
        [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}],
        [{"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}],
        '[{"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}]',
        [
            {
                "role": "user",
                "content": [{"type": "text", "text": "1+"}, {"type": "text", "text": "1"}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": "2"}]},
        ],
    ],
    ids=["plain", "ShareGPT", "in a cell", "parts"],
)
def test_a_last_assistant_turn_is_the_answer_or_is_continued(write, chat):
    rows, prompt = [{"input": chat}, {"input": chat, "output": "two"}], "<user>1+1</><assistant>"
    samples, (warning,) = shown(write, rows)
    assert samples == [(prompt, "2"), (prompt, "two")]
    assert "last_assistant_turn" in warning
    assert shown(write, rows, "data.train.last_assistant_turn=answer") == (samples, [])
    assert shown(write, rows[1:], "data.train.last_assistant_turn=prefill") == (
        [(prompt + "2", "two")],
        [],
    )


def test_a_part_that_is_no_text_is_refused_by_name(write):
    chat = [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]
    with pytest.raises(InputError, match=r"rows:1: input has a part of type image"):
        pairs(write("rows", lines([{"input": chat, "output": "1"}])))
