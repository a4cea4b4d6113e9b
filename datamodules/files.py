"""Rows from users' files, each with the place that it came from. Text stays exactly as it was typed."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from lit_rl.errors import UsageError, require

# Characters. A row of a million tokens is about a quarter of this.
MAX_ROW_SIZE = 2**24
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
Located = Iterator[tuple[str, Any]]


def read_file(path: Path, encoding: str, delimiter: str | None) -> Located:
    suffix = path.suffix.lower()
    require(suffix in SUFFIXES, f"Cannot read {path}. Save it with one of these endings: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    try:
        with path.open(encoding=encoding, newline=None) as file:
            lines = _lines(file, path)
            if suffix == ".txt":
                yield from ((f"{path}, line {n}", line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())
            elif suffix in (".csv", ".tsv"):
                yield from _table(lines, path, delimiter or ("\t" if suffix == ".tsv" else None))
            else:
                yield from _json(file, lines, path)
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or set `encoding`, for example to "
            "cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise UsageError(f"{error}. Set `encoding` to a name such as utf-8, cp1252 or utf-16.") from error


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        require(len(line) <= MAX_ROW_SIZE, f"{path}, line {number} is over {MAX_ROW_SIZE:,} characters. Split it.")
        require("\0" not in line, f"{path}, line {number} holds NUL bytes. If it is UTF-16, set `encoding`.")
        yield line.removeprefix("\ufeff")


def _json(file: IO[str], lines: Iterator[str], path: Path) -> Located:
    while (start := file.read(1)) and (start.isspace() or start == "\ufeff"):
        pass
    file.seek(0)
    if start == "[":
        text = file.read().removeprefix("\ufeff")
        try:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(json.loads(text), 1))
            return
        except json.JSONDecodeError as error:
            # Anything after a whole array means JSON Lines whose rows are arrays.
            require(error.msg == "Extra data", f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Mend it.")
        file.seek(0)
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {number} is not valid JSON: {error.msg} at column {error.colno}. "
                "Write one whole JSON object per line, or one array of them."
            ) from error


def _table(lines: Iterator[str], path: Path, delimiter: str | None) -> Located:
    blank = 0
    while (first := next(lines, None)) is not None and not first.strip(' ,;\t\n"'):
        blank += 1
    if first is None:
        return
    if delimiter is None:
        try:  # The header alone, because quotes in prose mislead the sniffer.
            delimiter = csv.Sniffer().sniff(first, delimiters=",;\t").delimiter
        except csv.Error:
            delimiter = ","
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    spaced = f"{delimiter} " in first  # A header typed as "prompt, completion" has rows typed the same way.
    reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = blank + 1
    try:
        header = [name.strip() for name in next(reader)]
        named = [name.lower() for name in header if name]
        require(len(set(named)) == len(named), f"{path}, line {line} repeats a column name. Rename one.")
        line = blank + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                stray = [c for i, c in enumerate(cells) if i and c.strip() and (i >= len(header) or not header[i])]
                require(
                    not stray,
                    f"{path}, line {line} has more cells than the header on line {blank + 1} names "
                    f"({', '.join(named)}). Remove any title above the header, put quotes around text that "
                    f"holds {delimiter!r}, or set `delimiter`.",
                )
                yield (f"{path}, line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name})
            line = blank + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line} cannot be read: {error}. A cell that starts with a quote must end with one, "
            "and quotes inside it must be doubled."
        ) from error


def _parquet(path: Path) -> Located:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            rows = (row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Write it again.") from error
