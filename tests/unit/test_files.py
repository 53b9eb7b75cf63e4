"""A file as people save it reads the same as a clean one, or is refused with its row and cause."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_moe.config.datasets import sources
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.data import json_rows
from nemo_rl_moe.data.files import FileRows
from nemo_rl_moe.data.sources import Examples
from nemo_rl_moe.errors import InputError
from nemo_rl_moe.metrics.terminal import collected_warnings

PAIRS = [('Café, "{x}"; or\nnot?', "2.50"), ("12", "007")]
OBJECTS = [{"input": question, "output": answer} for question, answer in PAIRS]
LINES = '{"input": "Café, \\"{x}\\"; or\\nnot?", "output": 2.50}\n{"input": 12, "output": "007"}\n'


def table(rows=PAIRS, header=("input", "output"), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def examples(path, *overrides):
    recipe = read_recipe(
        "quickstart", ["data.train=null", f"data.train.data_path={path}", *overrides]
    )
    return Examples(sources(recipe, "train")[0])


def pairs(*arguments, warn=print):
    with collected_warnings() as warnings:
        found = examples(*arguments)
    for warning in warnings:
        warn(warning)
    return [(found[index].question, found[index].answer) for index in range(len(found))]


FORMS = {
    "json lines": LINES,
    "blank lines and a comment": f"// made by hand\n\n{LINES}\n\n",
    "json array": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "array with a last comma": f"[{LINES.replace(chr(10), ',' + chr(10))}]",
    "objects over several lines": "".join(json.dumps(row, indent=1) for row in OBJECTS),
    "wrapped": json.dumps({"version": 1, "tags": ["a"], "data": OBJECTS}),
    "by column": json.dumps(
        {name: {str(i): row[name] for i, row in enumerate(OBJECTS)} for name in OBJECTS[0]}
    ),
    "lists by column": json.dumps({name: [row[name] for row in OBJECTS] for name in OBJECTS[0]}),
    "by index": json.dumps(dict(enumerate(OBJECTS))),
    "split": json.dumps({"columns": ["input", "output"], "index": [0, 1], "data": PAIRS}),
    "fenced json": f"```json\n{LINES}```\n",
    "csv": table(),
    "fenced csv": f"```csv\n{table()}```\n",
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "semicolons": table(delimiter=";"),
    "excel's hint": "sep=;\n" + table(delimiter=";"),
    "tsv": table(delimiter="\t"),
    "pipes": table(delimiter="|"),
    "titles and blank rows": "Input,\n[draft] Exported today, by me\n\n"
    + table([(), PAIRS[0], ("", ""), PAIRS[1]])
    + ",\n",
    "an index, spare commas, other order": table(
        [(i, a, q, "") for i, (q, a) in enumerate(PAIRS)], ("", "output", "input", "")
    ),
    "spaces": table([PAIRS[0]], ("input ", " output")) + '12 , "007"\n',
    "guarded zeros": table([PAIRS[0]]) + '12,="007"\n',
    "joined files": table(PAIRS[:1]) + table(PAIRS[1:]),
}
SAVINGS = [
    str.encode,
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: text.replace("input", "Input").replace("output", "OUTPUT").rstrip("\n").encode(),
    lambda text: gzip.compress(text.encode()),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_however_it_was_saved(write, form):
    for number, save in enumerate(SAVINGS):
        assert pairs(write("rows.txt", save(FORMS[form]))) == PAIRS, number


def test_parquet_gives_texts_numbers_and_messages(write):
    assert pairs(write("a.parquet", parquet([*OBJECTS, {}]))) == PAIRS
    assert pairs(write("a.parquet", parquet([{"input": 1, "output": x} for x in (72.0, 0.1)]))) == [
        ("1", "72"),
        ("1", "0.1"),
    ]
    chat = write(
        "a.parquet",
        parquet([{"prompt": [{"role": "user", "content": "6"}], "reward": {"truth": 7}}]),
    )
    for key in ("prompt", "'prompt[0].content'", "prompt.0.content"):
        assert pairs(chat, f"data.train.input_key={key}", "data.train.output_key=reward.truth") == [
            ("6", "7")
        ]


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_messages_in_a_cell_are_messages(write, written):
    messages = [{"role": "system", "content": "It's"}, {"role": "user", "content": "6"}]
    assert examples(write("a.csv", table([(written(messages), "7")])))[0].messages == messages


def test_quotation_marks_are_text_in_a_tsv_file_without_quoting_and_commas_in_a_single_column(
    write,
):
    assert pairs(write("a.tsv", 'input\toutput\n"Hi" is 5" long\t1\n')) == [
        ('"Hi" is 5" long', "1")
    ]
    single = write("a.csv", 'input\none, two\n"three, four"\n')
    assert pairs(single, "data.default.env_name=mine:score") == [
        ("one, two", ""),
        ("three, four", ""),
    ]


CELL = st.text(st.sampled_from('ab0 ,;\t|"\n{[#é\\'), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", "json", "jsonl"]),
)
def test_whatever_a_library_writes_comes_back(tmp_path_factory, rows, kind):
    objects = [{"input": question, "output": answer} for question, answer in rows]
    texts = {"json": json.dumps(objects, indent=1), "jsonl": "\n".join(map(json.dumps, objects))}
    (path := tmp_path_factory.getbasetemp() / "rows").write_text(
        texts.get(kind) or table(rows, delimiter=kind), "utf-8"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", 7)
        found = FileRows([path], ("input", "output"), lambda *_: None)
    assert [found[index][0] for index in range(len(found))] == objects


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{LINES}\n{{"input": "1",', r":4: this row is not JSON"),
        (
            f'{LINES}\n{{"input": "1", "output": 007}}\n{LINES}',
            r":4: this row is not JSON.*line 4, near '07",
        ),
        (f"{LINES}\n[1]", r":4: this row is not an object"),
        (json.dumps(OBJECTS)[:-1], r":1: the array is not closed"),
        (
            f'{LINES}\n{{"inputs": "1", "output": 1}}',
            r":4: .*no column input.*Did you mean inputs.*train\.input_key",
        ),
        (f'{LINES}\n{{"input": "1", "output": null}}', r":4: output is empty"),
        (
            f'{LINES}\n{{"input": [1], "output": 1}}',
            r":4: input must be a text, or a list of messages",
        ),
        (
            json.dumps({"data": [*OBJECTS, {"input": "1"}]}),
            r", row 3: this row has no column output",
        ),
        (table() + "How many?,1,200\n", r":5: this row has 3 cells, and the header 2"),
        (table() + "How many?\n", r":5: output is empty"),
        (table() + '"5" long,1\n', r":5: this row's quotation marks do not pair up"),
        (table() + '"open,1\n2,3\n', r":5: this row's quotation marks do not pair up"),
        (
            "My title\n" + table(header=("question", "answer")),
            r":2: no header names the column input; .*question, answer",
        ),
        ("Input,INPUT,output\n1,2,3\n", r":1: two columns are called input"),
        ("input,output\n", "has no rows"),
        ("", "has no rows"),
        (b"input,output\na\0,1\n", ":2 has a NUL byte"),
        (b"PK\x03\x04", "Save its rows as CSV"),
        (b"input,output\n\x81,1\n", "is not UTF-8, UTF-16 or Windows-1252"),
        (parquet(OBJECTS)[:-9], "is not a whole Parquet file"),
        (parquet([{"input": "1", "output": float("nan")}]), ", row 1: output is empty"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_at_once_with_its_row(write, content, message):
    with pytest.raises(InputError, match=message):
        examples(write("rows", content))


@pytest.mark.parametrize(
    ("content", "expected", "warning"),
    [
        ("input;output\na;1\nb;2,5\nc;3,5\n", "2,5", ":3: 2,5 is kept as typed"),
        (
            "input,output\na,1\nb,é\n".encode("cp1252"),
            "é",
            ":3 is not UTF-8, so it is read as Windows-1252",
        ),
    ],
)
def test_what_could_be_meant_otherwise_gets_one_warning(write, content, expected, warning):
    assert pairs(write("a.csv", content), warn=(warnings := []).append)[1][1] == expected
    assert [warning in each for each in warnings] == [True]


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_memory_does_not_grow_with_the_files_text(write, kind):
    rows = [(f"{number} " + "word " * 1000, "1") for number in range(6000)]
    path = write(
        "big",
        table(rows) if kind == "csv" else json.dumps([{"input": q, "output": a} for q, a in rows]),
    )
    tracemalloc.start()
    found = examples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[5999].question.startswith("5999 word")
    assert peak < 8e6  # of 30 MB
