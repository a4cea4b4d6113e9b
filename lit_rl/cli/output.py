"""The file that `predict` writes: JSON Lines, or a table if its name says so."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_rl.errors import require
from lit_rl.runs.folder import json_line, replacing, writing

DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Text that a spreadsheet would run as a formula. A number with a sign is no formula.
FORMULA = re.compile(r"(?![+-]\d*\.?\d+\Z)(\s*[=+\-@]|[\t\r])")


def check_output(path: Path) -> None:
    """It is better to learn of a bad name or folder before the work than after it."""
    require(
        path.suffix.lower() not in (".xlsx", ".parquet", ".gz"),
        f"--output cannot write {path.suffix} files. End the name with .jsonl, .csv or .tsv.",
    )
    with writing(path):
        pass


def write_output(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    delimiter = DELIMITERS.get(path.suffix.lower())
    with replacing(path) as file:
        file.writelines([_table(list(rows), delimiter)] if delimiter else map(json_line, rows))


def _table(rows: list[dict[str, Any]], delimiter: str) -> bytes:
    text, names = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, delimiter=delimiter).writerows([_cell(value) for value in line] for line in lines)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the byte-order mark.


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
