"""Rows from CSV files and Excel workbooks: a header, and then cells that all stay text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import chain
from pathlib import Path
from typing import Any

from lit_rl.datamodules.reading.layouts import COLUMNS
from lit_rl.errors import UsageError, require

Located = Iterator[tuple[str, Any]]
Numbered = Iterator[tuple[int, list[str]]]
_ABOVE_HEADER = re.compile(r'sep=(.)\n|[ ,;\t\n"]*')  # Excel's note of the delimiter, or a blank row


def read_csv(lines: Iterator[str], path: Path, delimiter: str | None) -> Located:
    blank = 0
    while (first := next(lines, None)) is not None and (above := _ABOVE_HEADER.fullmatch(first)):
        delimiter = delimiter or above[1]
        blank += 1
    if first is None:
        return
    # The header alone says how the file was written, and only outside its quotes.
    bare = re.sub(r'"[^"]*"', "name", first).rstrip()
    delimiter = delimiter or (max("\t;,", key=bare.count) if re.search("[\t;,]", bare) else ",")
    spaced = 0 < bare.count(delimiter) == bare.count(f"{delimiter} ")  # typed as "prompt, completion"
    reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)

    def numbered() -> Numbered:
        line = blank + 1
        try:
            for cells in reader:
                yield line, cells
                line = blank + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line} cannot be read: {error}. A cell that starts with a quote must end with one, "
                "and quotes inside it must be doubled."
            ) from error

    advice = f"put quotes around text that holds {delimiter!r}, or set `delimiter`"
    yield from _under_header(numbered(), f"{path}, line", advice)


def read_workbook(path: Path, split: str) -> Located:
    """The sheet that is named after the split, or else the only one with rows. Others may hold notes."""
    try:
        import openpyxl
    except ImportError as error:
        raise UsageError(f"Reading {path} needs openpyxl. Install lit_rl[excel], or save it as CSV.") from error
    try:
        shown, typed = (openpyxl.load_workbook(path, read_only=True, data_only=only) for only in (True, False))
    except Exception as error:  # It raises whatever its ZIP and XML readers do.
        raise UsageError(f"{path} is not a whole Excel workbook ({error}). Save it again as .xlsx.") from error
    with closing(shown), closing(typed):
        for sheet in (*shown, *typed):
            sheet.reset_dimensions()  # Some programs state too few rows.
        headers = {s.title: next(filter(any, s.values), ()) for s in shown if s.sheet_state == "visible"}
        names = (
            [name for name in headers if name.lower() == split]
            or [name for name, cells in headers.items() if any(str(c).strip().lower() in COLUMNS for c in cells)]
            or [name for name, cells in headers.items() if cells]
        )
        require(
            len(names) <= 1,
            f"{path} has the sheets {', '.join(names)}. Name the one to read `{split}`, or hide the others.",
        )
        for name in names:
            place = f"{path}, row"
            width = max(map(len, shown[name].values), default=0)
            rows = enumerate(zip(*(book[name].iter_rows(max_col=width) for book in (shown, typed)), strict=True), 1)
            texts = ((n, [_cell_text(f"{place} {n}", *cell) for cell in zip(*row, strict=True)]) for n, row in rows)
            yield from _under_header(texts, place, "or give every column a name")


def _cell_text(origin: str, shown: Any, typed: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = shown.value
    if shown.data_type == "e" or (typed.data_type == "f" and shown.data_type == "n" and value is None):
        raise UsageError(
            f"{origin}: the cell {typed.coordinate}, {typed.value!r:.200}, has no value. Open the workbook, mend "
            "the formula or mark it as text with a leading apostrophe, and save it."
        )
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float):
        value = f"{value:.15g}"  # Excel's own precision, at which 0.1 + 0.2 is 0.3.
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")


def _under_header(rows: Iterable[tuple[int, list[str]]], place: str, advice: str) -> Located:
    filled = ((number, cells) for number, cells in rows if any(cell.strip() for cell in cells))
    top, header = next(filled, (0, []))
    header = [name.strip() for name in header]
    named = [name.lower() for name in header if name]
    require(len(set(named)) == len(named), f"{place} {top} repeats a column name. Rename one.")
    for number, cells in filled:
        # A first column without a name is an index.
        if any(i and cell.strip() and (i >= len(header) or not header[i]) for i, cell in enumerate(cells)):
            raise UsageError(
                f"{place} {number} has more cells than the header names ({', '.join(named)}). Remove any title "
                f"above the header, {advice}."
            )
        yield f"{place} {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
