import csv
import gzip
import io
import json
import random
import sys
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pytest
import torch

from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading import files
from tests import tiny
from tests.rows import save

TRICKY = [
    "None",
    "NA",
    "007",
    "1.50",
    'say "hi"',
    '"quoted"',
    "a,b;c\td",
    "two\nlines",
    "é 你好",
    " x ",
    "{y}",
    "\u2028z",
]


def turns(source, **options):
    return [example.turns for _, example in TextDataModule(**options).examples("train", source)]


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("seed", range(60))
def test_a_file_gives_the_same_rows_however_it_was_saved(seed):
    generator = random.Random(seed)
    choose = generator.choice
    rows = [[choose(TRICKY), choose(TRICKY) + choose(TRICKY)] for _ in range(generator.randint(1, 6))]
    header, end = choose([["prompt", "completion"], ["Prompt", "COMPLETION"]]), choose(["\n", "\r\n"])
    records = [dict(zip(header, row, strict=True)) | choose([{}, {"extra": 1}]) for row in rows]
    suffix, text = choose(["csv", "CSV", "tsv", "jsonl", "json", "JSON"]), io.StringIO()
    if suffix.lower().endswith("sv"):
        style = {"delimiter": "\t" if suffix == "tsv" else choose(",;\t"), "quoting": choose([0, csv.QUOTE_ALL])}
        writer, indexed = csv.writer(text, lineterminator=end, **style), choose([0, 1])
        writer.writerow([""] * indexed + header)
        for i, row in enumerate(rows):
            writer.writerows([[i] * indexed + row, *choose([[], [[]], [["", ""]]])])
    elif suffix == "JSON":
        text.write(json.dumps(records, indent=choose([None, 2])))
    else:
        text.writelines(json.dumps(record, ensure_ascii=False) + end * choose([1, 2]) for record in records)
    assert turns(write(f"my [data] 1.{suffix}", choose(["", "\ufeff"]) + text.getvalue())) == rows


def test_other_sources():
    rows, expected = [{"prompt": text} for text in TRICKY], [[text] for text in TRICKY]
    table = datasets.Dataset.from_list(rows)
    pandas.DataFrame(rows, index=range(5, 5 + 2 * len(rows), 2)).to_parquet("rows [1].parquet")
    table.save_to_disk("saved")
    datasets.DatasetDict(train=table).save_to_disk("splits")
    Path("saved").rename("my [saved] rows")
    for source in (table, pandas.DataFrame(rows), Path("rows [1].parquet"), "my [saved] rows", "splits"):
        assert turns(source) == expected
    assert turns(write("prompts.txt", "\ufeffNone\r\n\r\n007\r\n")) == [["None"], ["007"]]
    assert turns(write("typed.csv", 'prompt, completion\na, b\nc, " d"\n')) == [["a", "b"], ["c", " d"]]
    assert turns(write("one.csv", 'prompt\nit is "so"; yes\n')) == [['it is "so"; yes']]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("a/b", ("a/b", None, "train")), ("a/b:test[:5%]", ("a/b", None, "test[:5%]")), ("a/b:c:d", ("a/b", "c", "d"))],
)
def test_hub_names(monkeypatch, name, arguments):
    monkeypatch.setattr(datasets, "load_dataset", lambda path, config, split: [repr((path, config, split))])
    assert turns(name) == [[repr(arguments)]]


def test_options():
    name = write("rows.csv", "Question|n\ncafé|1\n".encode("cp1252"))
    assert turns(name, encoding="cp1252", delimiter="|", columns={"prompt": "question"}) == [["café"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "My data\nprompt,completion\na,b\n", "a.csv, line 2.*title above the header"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv, line 3 has more cells"),
        ("a.csv", 'prompt\na\n"b\nc\n', "a.csv, line 3 cannot be read"),
        ("a.csv", "prompt,Prompt\na,b\n", "repeats a column"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "set `encoding`"),
        ("a.txt", "hello".encode("utf-16-le"), "set `encoding`"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "a.jsonl, line 2 is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n]', "a.json, line [23] is not valid JSON"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xls", "", "one of these endings"),
        ("a.xlsx", "PK", "not a whole Excel workbook"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n"b"\n', mtime=0)[:-9], "a.jsonl.gz cannot be read"),
        ("a.json", '{"prompt": ["a", "b", "c"]}', "one JSON object, with the keys prompt"),
        ("a.json", '{"columns": ["prompt", "answer"], "data": [["a", "b"]]}', 'orient="records"'),
        ("a.jsonl", '"a"\n{"prompt": "so \\ud83d"}', "a.jsonl, line 2: .*half of a character"),
        ("a.jsonl", '"a"\n{"prompt": "a", "answer": 1, "Answer": 2}', "a.jsonl, line 2 has both `answer` and `Answer`"),
        ("a.csv", 'prompt\n"[{""role"": ""user"", ""content"": ""a"', "a.csv, line 2: .*not valid JSON"),
    ],
)
def test_a_broken_file_is_named_with_its_line(name, content, message):
    with pytest.raises(UsageError, match=message):
        turns(write(name, content))


def test_a_missing_file_and_an_oversized_row():
    with pytest.raises(UsageError, match="There is no file prompts.jsonl"):
        turns("prompts.jsonl")
    with pytest.raises(UsageError, match="line 2 is over"):
        turns(write("a.txt", "a\n" + "b" * (files.MAX_ROW_SIZE + 1)))


def test_several_files_are_one_source():
    Path("my shards").mkdir()
    names = [save("my shards/train-0.jsonl", ["a"]), save("my shards/train-1.jsonl", ["b"])]
    save("my shards/test-0.jsonl", ["held out"])
    write("my shards/README.txt", "about")
    write("b.jsonl.gz", gzip.compress(b'"b"\n'))
    for source in (names, [Path(names[0]), "b.jsonl.gz"], "my shards/train-*", "my shards", ["my shards/tr*.jsonl"]):
        assert turns(source) == [["a"], ["b"]]
    assert turns(["Open b.jsonl.gz", "1/2", "/"]) == [["Open b.jsonl.gz"], ["1/2"], ["/"]]
    save("my shards/more.jsonl", ["c"])
    for source, message in [
        (["b.jsonl.gz", "typo.jsonl"], "There is no file typo.jsonl"),
        (["b.jsonl.gz", "a prompt"], "Give files alone"),
        ("none*.jsonl", "There is no file"),
        ("my shards", "Cannot tell which files"),
    ]:
        with pytest.raises(UsageError, match=message):
            turns(source)


def test_objects_that_hold_rows():
    class MapStyle(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return rows[index % 2]

    rows = [{"prompt": "a"}, {"prompt": "b"}]
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(rows[:1]), train=datasets.Dataset.from_list(rows))
    for source in (MapStyle(), splits, pyarrow.Table.from_pylist(rows)):
        assert turns(source) == [["a"], ["b"]]
    with pytest.raises(UsageError, match="DataLoader.*`.dataset`"):
        turns(torch.utils.data.DataLoader(["a", "b"], batch_size=5))
    with pytest.raises(UsageError, match="keys prompt.*a list of rows"):
        turns({"prompt": ["a", "b"]})


@pytest.mark.parametrize("indent", [None, 2])
def test_json_documents(indent):
    rows = [{"prompt": "a", "examples": [{"x": 1}]}, {"prompt": "b"}]
    for document in ({"version": 1, "data": rows}, {"test": rows[:1], "train": rows}):
        assert turns(write("a.json", json.dumps(document, indent=indent))) == [["a"], ["b"]]
    assert turns(write("a.jsonl", "\n".join(json.dumps(row, indent=indent) for row in rows))) == [["a"], ["b"]]
    assert turns(write("a.json", json.dumps(rows[0], indent=indent))) == [["a"]]


def test_only_the_header_outside_its_quotes_says_how_a_table_was_written():
    for content in ('prompt,completion,"notes, misc"\ncat, owl,\n', "prompt;completion;a, b, c\ncat; owl;\n"):
        assert turns(write("a.csv", content)) == [["cat", " owl"]]
    assert turns(write("a.csv", "sep=|\nprompt|completion\ncat| owl\n")) == [["cat", " owl"]]


def test_a_workbook(monkeypatch):
    book = openpyxl.Workbook()
    rows = [[text, text] for text in TRICKY]
    for row in ([], ["Prompt", "completion"], *rows, [], [7, 0.1 + 0.2], ["a"]):
        book.active.append(row)
    book.create_sheet("Read me", 0).append(["These are our prompts"])
    book.create_sheet("empty")
    book.save("a.xlsx")
    assert turns("a.xlsx") == [*rows, ["7", "0.3"], ["a", ""]]
    for row in (["prompt"], ["=1+1"]):
        book["empty"].append(row)
    for title, message in [("more", "has the sheets Sheet, more"), ("Train", "a.xlsx, row 2: the cell A2")]:
        book.worksheets[2].title = title
        book.save("a.xlsx")
        with pytest.raises(UsageError, match=message):
            turns("a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UsageError, match=r"lit_rl\[excel\]"):
        turns("a.xlsx")


def test_a_column_has_one_name_in_every_row():
    rows = [{"prompts": "a", "answer": 1, "Answer": None}, {"prompts": "b", "answer": None, "Answer": 2}]
    rows.append({"prompts": "c", "ANSWER": 3})
    examples = TextDataModule(columns={"prompt": "prompts"}).examples("train", rows)
    assert [example.columns for _, example in examples] == [{"answer": 1}, {"answer": 2}, {"answer": 3}]


@pytest.mark.parametrize("name", ["finished", "Completions", "completion_ids", "prompts"])
def test_a_column_that_a_standard_input_would_hide_is_refused_until_it_is_renamed(name):
    rows = save("a.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "b", name: "mine"}])
    for algorithm, options in [("RLOO", {}), ("ILQL", {"scorer": lambda completions: [0, 1]})]:
        with pytest.raises(UsageError, match=f"a.jsonl, line 2: .*hide the column `{name}`"):
            tiny.prepared(rows, algorithm, **options)
    rows = save("a.jsonl", [{"prompt": "a", "completion": "b", name: "mine"}])
    assert tiny.prepared(rows, "SFT")[1].summary.rows == 1
    record = tiny.prepared(rows, "RLOO", columns={"note": name})[1].records[0]
    assert record["columns"] == {"completion": "b", "note": "mine"}
