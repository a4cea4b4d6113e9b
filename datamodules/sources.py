"""Rows from a file, a folder, a hub name, a `datasets.Dataset` or a list."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lit_rl.datamodules.files import SUFFIXES, Located, read_file
from lit_rl.errors import UsageError, require

_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]+)(?=:))?(?::([\w.+%\[\]:-]+))?")
_INDEX_COLUMNS = ("unnamed: 0", "__index_level_0__")


def reusable(source: Any) -> Any:
    """A generator can be read only once, so keep what it gives."""
    if isinstance(source, Mapping):
        return {name: reusable(part) for name, part in source.items()}
    return list(source) if isinstance(source, Iterator) else source


def read_source(source: Any, split: str, encoding: str, delimiter: str | None) -> Located:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return read_file(path, encoding, delimiter)
        return _numbered(_dataset(os.fspath(source), path, split), f"{source},")
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):  # a pandas table or column
        source = source.astype(object).where(source.notna(), None)
        source = source.to_dict("records") if source.ndim == 2 else source.tolist()
    require(
        isinstance(source, Iterable) and not isinstance(source, Mapping),
        f"`{split}` takes a file, a hub name, a Dataset or a list of rows, not a {type(source).__name__}.",
    )
    return _numbered(source, split)


def _numbered(rows: Iterable[Any], name: str) -> Located:
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))


def _dataset(name: str, path: Path, split: str) -> Any:
    hub = _HUB_NAME.fullmatch(name)
    require(
        path.is_dir() or (hub and path.suffix.lower() not in SUFFIXES),
        f"There is no file {name} (looked from {Path.cwd()}). Check the path. Rows typed in place go in a list.",
    )
    import datasets

    try:
        if not path.is_dir() and hub:
            return datasets.load_dataset(hub[1], hub[2], split=hub[3] or split)
        saved = datasets.load_from_disk(str(path))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the data set {name!r}. Give a file, a folder written by `save_to_disk`, or a hub name "
            f"such as stanfordnlp/imdb:train. ({cause})"
        ) from error
    if isinstance(saved, Mapping):
        require(
            split in saved, f"{name} has the splits {', '.join(saved)}. Name one, as in {name}/{next(iter(saved))}."
        )
        return saved[split]
    return saved


def tidy(row: Any, renames: Mapping[str, str], known: Iterable[str]) -> Any:
    """A copy of the row with our names for its columns, or None if it is blank. Case does not matter."""
    if not isinstance(row, Mapping):
        return row
    cells = {str(key).strip(): value for key, value in row.items() if str(key).lower() not in _INDEX_COLUMNS}
    if all(value is None for value in cells.values()):
        return None
    lowered = {key.lower(): value for key, value in cells.items()}
    ours = {*known, *renames}
    tidied = {key.lower() if key.lower() in ours else key: value for key, value in cells.items()}
    for name, theirs in renames.items():
        require(
            theirs.lower() in lowered,
            f"`columns` names {theirs!r}, but the columns here are {', '.join(cells)}. If those are not column "
            "names, make the header the file's first line.",
        )
        tidied[name] = lowered[theirs.lower()]
    # A column that has been given a new role gives up its old one.
    spent = {theirs.lower() for theirs in renames.values()} & set(known) - set(renames) - {"label", "reward"}
    return {key: value for key, value in tidied.items() if key not in spent}
