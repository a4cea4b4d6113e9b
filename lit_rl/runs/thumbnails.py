"""Small copies of the pictures in a run's samples, of which its folder holds only so many."""

import os
import re
from pathlib import Path
from typing import Any

from lit_rl.runs.folder import THUMBNAILS, writing
from lit_rl.text.media import is_picture
from lit_rl.text.pictures import Picture
from lit_rl.text.showing import data_uri, replaced, small_jpeg
from lit_rl.types import Sample

_NAME = re.compile(r"[0-9a-f]+\.jpg")


def with_thumbnails(samples: list[Sample], run: Path, most: int) -> list[Sample]:
    """The samples with a file's name in the place of each picture."""
    pictures: list[Picture] = []

    def named(picture: Picture) -> str:
        pictures.append(picture)
        return name_of(picture)

    samples = replaced(samples, named)
    _keep(pictures, run, most)
    return samples


def name_of(picture: Picture) -> str:
    """Its file, from the run folder. The name tells pictures apart even when the file is gone."""
    return f"{THUMBNAILS}/{picture.id:x}.jpg"


def _keep(pictures: list[Picture], run: Path, most: int) -> None:
    """Above `most` files the earliest and the latest stay, since those are what a report sets side by side."""
    new = [picture for picture in dict.fromkeys(pictures) if not (run / name_of(picture)).exists()][: most - most // 2]
    if not new:
        return
    with writing(run / name_of(new[0])):
        files = [file for file in os.scandir(run / THUMBNAILS) if _NAME.fullmatch(file.name)]
        if (excess := len(files) + len(new) - most) > 0:
            wanted = {Path(name_of(picture)).name for picture in pictures}
            later = sorted(files, key=lambda file: file.stat().st_mtime_ns)[most // 2 :]
            for file in sorted(later, key=lambda file: file.name in wanted)[:excess]:
                os.unlink(file)
        for picture in new:
            (unfinished := run / THUMBNAILS / ".partial").write_bytes(small_jpeg(picture))
            unfinished.replace(run / name_of(picture))


def embedded(picture: Any, run: Path | None = None) -> str | None:
    """A data URI for a `Picture`, or for a name in a run's samples. None if the run has no such thumbnail."""
    if is_picture(picture):
        return data_uri(small_jpeg(picture), "jpeg")
    folder, _, name = str(picture).partition("/")
    if run is None or folder != THUMBNAILS or not _NAME.fullmatch(name) or not (run / folder / name).is_file():
        return None
    return data_uri((run / folder / name).read_bytes(), "jpeg")
