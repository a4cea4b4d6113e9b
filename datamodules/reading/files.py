"""Rows from users' files, each with the place that it came from. Text stays exactly as it was typed."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lit_rl.datamodules.reading.layouts import COLUMNS
from lit_rl.datamodules.reading.tables import Located, read_csv, read_workbook
from lit_rl.errors import UsageError, require

# Characters. A row of a million tokens is about a quarter of this.
MAX_ROW_SIZE = 2**24
PARQUET_BYTES = 2**23  # About so many are read at a time, since a row may hold images.
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx")
_ENDINGS = (*SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES))
_ROW_LISTS = ("data", "rows", "records", "examples", "items")
_SPACE = re.compile(r"\s*")


def is_data(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def read_file(path: Path, split: str, encoding: str, delimiter: str | None) -> Located:
    require(
        is_data(path.name),
        f"Cannot read {path}. Save it with one of these endings: {', '.join(SUFFIXES)}. Text files may add .gz.",
    )
    suffix = "." + path.name.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if suffix in (".parquet", ".xlsx"):
            yield from _parquet(path) if suffix == ".parquet" else read_workbook(path, split)
            return
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding=encoding) as file:
            lines = _lines(file, path)
            if suffix == ".txt":
                yield from ((f"{path}, line {n}", line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())
            elif suffix in (".csv", ".tsv"):
                csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
                yield from read_csv(lines, path, delimiter or ("\t" if suffix == ".tsv" else None))
            elif _is_json_lines(file, suffix):
                yield from _json_lines(lines, path)
            else:
                yield from _json_document(file.read().removeprefix("\ufeff"), path, split)
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or set `encoding`, for example to "
            "cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise UsageError(f"{error}. Set `encoding` to a name such as utf-8, cp1252 or utf-16.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read ({error}). Check that it is whole, and yours to read.") from error


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise UsageError(f"{path}, line {number} is over {MAX_ROW_SIZE:,} characters. Split it.")
        if "\0" in line:
            raise UsageError(f"{path}, line {number} holds NUL bytes. If it is UTF-16, set `encoding`.")
        yield line.removeprefix("\ufeff")


def _is_json_lines(file: IO[str], suffix: str) -> bool:
    """Whether each line is a row, judging by the first two. If not, the file is read whole."""
    head = list(islice(filter(None, (line.strip("\ufeff \t\n") for line in file)), 2))
    file.seek(0)
    if not head or "\0" in head[0]:
        return True
    if len(head) == 1 and (suffix == ".json" or head[0].startswith("[")):
        return False
    try:
        json.loads(head[0])
    except json.JSONDecodeError:
        return False
    return True


def _json_lines(lines: Iterator[str], path: Path) -> Located:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise _invalid_json(path, number, error) from error


def _json_document(text: str, path: Path, split: str) -> Located:
    """An array of rows, an object that holds one, or rows that each take several lines."""
    values, position, decoder = [], 0, json.JSONDecoder()
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    except json.JSONDecodeError as error:
        raise _invalid_json(path, error.lineno, error) from error
    rows = _rows_within(values[0], path, split) if len(values) == 1 else values
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _rows_within(value: Any, path: Path, split: str) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = [name for name in (split, *_ROW_LISTS) if isinstance(value.get(name), list)]
    # With "columns", pandas has written each row as a list of cells, which would pass for a dialogue.
    if lists and not {name.lower() for name in value} & {"columns", *COLUMNS}:
        return value[lists[0]]
    firsts = [item[0] for item in value.values() if isinstance(item, list) and item]
    has_turns = "dialogue" in value or any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in firsts)
    require(
        has_turns or not all(isinstance(item, list | dict) for item in value.values()),
        f"{path} is one JSON object, with the keys {', '.join(value):.200}. Write an array of rows, alone or under "
        f'"data" or "{split}". In pandas, that is to_json(orient="records").',
    )
    return [value]


def _invalid_json(path: Path, line: int, error: json.JSONDecodeError) -> UsageError:
    return UsageError(
        f"{path}, line {line} is not valid JSON: {error.msg} at column {error.colno}. "
        "Write one whole JSON object per line, or one array of them."
    )


def _parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            batches = table.iter_batches(min(PARQUET_BYTES // (widest + 1) + 1, 1024))
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Write it again.") from error
