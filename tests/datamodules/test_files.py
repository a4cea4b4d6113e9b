import csv
import io
import json
import random
from pathlib import Path

import datasets
import pandas
import pytest

from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule, files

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
        ("a.xlsx", "", "one of these endings"),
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
