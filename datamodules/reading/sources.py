"""Rows from files, a folder, a hub name, a table, a data set or a list."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.datamodules.reading.files import is_data, read_file
from lit_rl.datamodules.reading.good_or_bad import CLASS, GOOD, as_verdict
from lit_rl.datamodules.reading.tables import Located
from lit_rl.datamodules.reading.undecoded import undecoded
from lit_rl.errors import UsageError, require
from lit_rl.rewards.combined import STANDARD_INPUTS
from lit_rl.text.media import IMAGE_COLUMNS, MEDIA_COLUMNS, refuse_media

_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]+)(?=:))?(?::([\w.+%\[\]:-]+))?")
_INDEX_COLUMNS = ("unnamed: 0", "__index_level_0__")
_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_NOT_ROWS = re.compile(r"[._~]|readme|licen[cs]e|dataset_infos?\.", re.IGNORECASE)


def reusable(source: Any) -> Any:
    """A generator can be read only once, so keep what it gives."""
    if isinstance(source, Mapping):
        return {name: reusable(part) for name, part in source.items()}
    return list(source) if isinstance(source, Iterator) else source


def is_on_disk(source: Any) -> bool:
    """Whether the rows need not fit in memory."""
    parts = source.values() if isinstance(source, Mapping) else source if _is_paths(source) else [source]
    return all(isinstance(part, str | os.PathLike) or hasattr(part, "features") for part in parts)


def read_source(
    source: Any, split: str, encoding: str, delimiter: str | None, encoded: Collection[str] = ()
) -> Located:
    """Every row, with each column spelt as it was in the first row that had it.

    In the columns named in `encoded`, a data set's images stay the bytes or paths that it stores.
    """
    spellings: dict[str, str] = {}
    for origin, row in _rows(source, split, encoding, delimiter, encoded):
        if not isinstance(row, Mapping):
            yield origin, _listed(row)
            continue
        cells: dict[str, Any] = {}
        for key, value in row.items():
            name = str(key).strip()
            name = spellings.setdefault(name.lower(), name)
            if cells.get(name) is None:
                cells[name] = _listed(value)
            elif value is not None:
                raise UsageError(f"{origin} has both `{name}` and `{key}`, and names ignore case. Rename one.")
        yield origin, cells


def _listed(value: Any) -> Any:
    """pandas holds a list of turns as an array."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value


def _rows(source: Any, split: str, encoding: str, delimiter: str | None, encoded: Collection[str]) -> Located:
    if isinstance(source, Mapping):  # such as a DatasetDict
        require(
            split in source,
            f"`{split}` is a dict with the keys {', '.join(map(str, source)):.200}. If those are splits, give one "
            "of them. If they are columns, give a list of rows, or datasets.Dataset.from_dict(...).",
        )
        yield from _rows(source[split], split, encoding, delimiter, encoded)
    elif isinstance(source, str | os.PathLike):
        files = _files(os.fspath(source), split)
        for path in files:
            yield from read_file(path, split, encoding, delimiter)
        if not files:
            yield from _numbered(undecoded(_dataset(os.fspath(source), split), encoded), f"{source},")
    elif _is_paths(source):
        for part in source:
            yield from _rows(part, split, encoding, delimiter, encoded)
    else:
        yield from _numbered(_in_memory(undecoded(source, encoded), split), split)


def _numbered(rows: Iterable[Any], name: str) -> Located:
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))


def _in_memory(source: Any, split: str) -> Iterable[Any]:
    require(
        getattr(source, "batch_sampler", None) is None,
        f"`{split}` is a DataLoader, which gives batches. Give its `.dataset`, and set `batch_size` here.",
    )
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):  # a pandas table or column
        source = source.astype(object).where(source.notna(), None)
        return source.to_dict("records") if source.ndim == 2 else source.tolist()
    if hasattr(source, "to_arrow") or hasattr(source, "to_pylist"):  # Polars and Arrow iterate over columns.
        return (source.to_arrow() if hasattr(source, "to_arrow") else source).to_pylist()
    if isinstance(source, Iterable):
        return source
    require(
        hasattr(source, "__getitem__") and hasattr(source, "__len__"),
        f"`{split}` takes a file, a hub name, a Dataset or a list of rows, not a {type(source).__name__}.",
    )
    return (source[index] for index in range(len(source)))


def _is_paths(source: Any) -> bool:
    """Whether this is a list of files, globs or folders, rather than of prompts."""
    if not isinstance(source, list | tuple) or not source or not all(isinstance(s, str | os.PathLike) for s in source):
        return False
    other = next((name for name in source if not _is_path(name)), None)
    if other is not None and (file := next((n for n in map(str, source) if is_data(n) and os.path.isfile(n)), None)):
        raise UsageError(
            f"The list has the file {file} and also {other!r:.200}, which is not a data file. Give files alone, or "
            "write each prompt as {'prompt': ...}."
        )
    return other is None


def _is_path(name: Any) -> bool:
    if not isinstance(name, str):
        return True
    if is_data(name) and not re.search(r"\s", name):
        return True  # Even if it is missing: a mistyped name must not become a prompt.
    return (is_data(name) or os.sep in name.lstrip(os.sep)) and bool(_matches(name))


def _matches(name: str) -> list[Path]:
    name = os.path.expanduser(name)
    found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    return [Path(path) for path in found]


def _files(name: str, split: str) -> list[Path]:
    """The files that a path, a glob or a folder of shards stands for, and none for what `datasets` loads."""
    paths = _matches(name)
    if len(paths) != 1 or not paths[0].is_dir():
        return [file for path in paths for file in (_shards(path, split) if path.is_dir() else [path])]
    saved = any((paths[0] / marker).exists() for marker in ("state.json", "dataset_dict.json"))
    return [] if saved else _shards(paths[0], split)


def _shards(folder: Path, split: str) -> list[Path]:
    """A folder's files, if they are all of one kind. Where they name several splits, those of this split."""
    kinds: dict[tuple[str | None, Path, str], list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        if path.is_file() and is_data(path.name) and not any(map(_NOT_ROWS.match, inner.parts)):
            named = next((_SPLITS[word] for word in re.findall("[a-z]+", str(inner).lower()) if word in _SPLITS), None)
            kinds.setdefault((named, path.parent, path.suffix.lower()), []).append(path)
    require(kinds, f"The folder {folder} holds no data files, and was not written by `save_to_disk`. Check the path.")
    wanted = [kind for kind in kinds if len(kinds) == 1 or kind[0] in (split, None)]
    require(
        len(wanted) == 1 and (len(kinds) == 1 or wanted[0][0] == split),
        f"Cannot tell which files in {folder} are the {split} rows: it has "
        f"{', '.join(str(paths[0].relative_to(folder)) for paths in kinds.values()):.400}. Give a file or a glob.",
    )
    return kinds[wanted[0]]


def _dataset(name: str, split: str) -> Any:
    path, hub = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    require(
        os.path.isdir(path) or (hub and not is_data(name)),
        f"There is no file {name} (looked from {Path.cwd()}). Check the path. Rows typed in place go in a list, "
        "with a prompt that looks like a file's name as {'prompt': ...}.",
    )
    import datasets

    try:
        if not path.is_dir() and hub:
            return datasets.load_dataset(hub[1], hub[2], split=hub[3] or split)
        saved = datasets.load_from_disk(str(path))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the data set {name!r}. Give a file, a folder, or a hub name "
            f"such as stanfordnlp/imdb:train. ({cause})"
        ) from error
    if isinstance(saved, Mapping):
        require(
            split in saved, f"{name} has the splits {', '.join(saved)}. Name one, as in {name}/{next(iter(saved))}."
        )
        return saved[split]
    return saved


def tidy(row: Any, renames: Mapping[str, str], known: Iterable[str], sources_differ: bool = False) -> Any:
    """A copy of the row with our names for its columns, or None if it is blank. Case does not matter.

    Where `sources_differ`, `renames` may name columns that only the other sources have.
    """
    if not isinstance(row, Mapping):
        return row
    cells = {key: value for key, value in row.items() if key.lower() not in _INDEX_COLUMNS}
    if all(value is None for value in cells.values()):
        return None
    lowered = {key.lower(): value for key, value in cells.items()}
    ours = {*known, *renames, *IMAGE_COLUMNS}
    renames = {name: theirs for name, theirs in renames.items() if theirs.lower() in lowered or not sources_differ}
    tidied = {key.lower() if key.lower() in ours else key: value for key, value in cells.items()}
    for name, theirs in renames.items():
        require(
            theirs.lower() in lowered,
            f"`columns` names {theirs!r}, but the columns here are {', '.join(cells)}. If those are not column "
            "names, make the header the file's first line.",
        )
        tidied[name] = lowered[theirs.lower()]
    if GOOD in renames:
        tidied["label"] = as_verdict(tidied[GOOD])
    # A column that has been given a new role gives up its old one.
    spent = {theirs.lower() for theirs in renames.values()} & {*known, *STANDARD_INPUTS, *MEDIA_COLUMNS}
    spent |= {renames[name].lower() for name in IMAGE_COLUMNS if name in renames}
    spent -= {*renames, "reward", *(["label"] if GOOD in renames or CLASS not in renames else [])}
    tidied = {key: value for key, value in tidied.items() if key.lower() not in spent}
    refuse_media(tidied, renames=True)
    return tidied
