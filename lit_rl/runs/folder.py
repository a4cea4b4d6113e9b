"""The files of a run folder, and ways to write and read them that survive a kill at any moment."""

import csv
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lit_rl.errors import UsageError

CONFIG = "config.yaml"
METRICS = "metrics.csv"
SAMPLES = "samples.jsonl"
WARNINGS = "warnings.jsonl"
LAST = "checkpoints/last.ckpt"
BEST = "checkpoints/best.ckpt"
EXPORT = "export"
THUMBNAILS = "thumbnails"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and turn a failure to write there into a message."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and report the system's errors as text in their own types.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        raise UsageError(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. What was saved earlier is whole. "
            "Free some space, or choose a folder that you can write to."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def json_line(row: dict[str, Any]) -> bytes:
    # A lone surrogate, which UTF-8 cannot hold, becomes the JSON escape for it.
    return (json.dumps(row, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def append_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with writing(path), path.open("ab") as file:
        file.writelines(map(json_line, rows))


def whole_lines(path: Path) -> Iterator[bytes]:
    """Without a last line that a live or killed run has only begun."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, whole_lines(path))


def rewind_rows(path: Path, step: int) -> None:
    """Forget the rows after `step`."""
    size = 0
    for line in whole_lines(path):
        if json.loads(line)["step"] > step:
            break
        size += len(line)
    if path.exists():
        with writing(path):
            os.truncate(path, size)


def read_metrics(path: Path) -> list[dict[str, float]]:
    rows = csv.DictReader(line.decode() for line in whole_lines(path))
    return [{k: int(v) if k == "step" else float(v) for k, v in row.items() if v} for row in rows]
