"""The images of the rows that `predict` writes, as paths that lead to them from the output file."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lit_rl.cli.output import FORMULA
from lit_rl.datamodules.reading.media import Images
from lit_rl.datamodules.serving.store import writing_cache
from lit_rl.errors import UsageError
from lit_rl.runs.folder import replacing
from lit_rl.text.media import image_parts, is_empty, is_picture, map_image_parts, pictures_in
from lit_rl.text.messages import decoded, read_messages
from lit_rl.text.pictures import Picture
from lit_rl.text.placing import read_columns
from lit_rl.text.showing import format_of, replaced


@dataclass
class ImageFiles:
    """The user's own files stay where they are. Any other image is written, byte for byte, beside the output.

    Args:
        columns: The input's names for its image columns, in lower case.
    """

    output: Path
    images: Images
    columns: Collection[str]

    def read(self, row: dict[str, Any], origin: str) -> dict[str, Any]:
        """An input row with `Picture`s, since its paths start at the input's folder."""
        read = partial(self.images.read, origin)
        return {
            name: _of_column(cell, read) if name.lower() in self.columns else _of_chat(cell, read)
            for name, cell in row.items()
        }

    def without_unseen(self, row: dict[str, Any]) -> dict[str, Any]:
        """An agent may not have sent the row's image. Its column would then add that to the agent's chat."""
        shown, result = pictures_in(row["messages"]), {}
        for name, cell in row.items():
            given = cell if isinstance(cell, list) else [cell]
            is_unseen = name.lower() in self.columns and any(is_picture(x) and x not in shown for x in given)
            result[f"old_{name}" if is_unseen else name] = cell
        return result

    def written(self, value: Any) -> Any:
        """With a path in the place of each `Picture`."""
        return replaced(value, self._path)

    def _path(self, picture: Picture) -> str:
        folder = Path(os.path.abspath(self.output.parent))
        with writing_cache() as cache:  # It may be emptied at any time.
            is_own = picture.path and not Path(picture.path).is_relative_to(cache.absolute() / "images")
        if is_own:
            path = Path(str(picture.path))
        elif not (path := folder / f"{self.output.stem}_images" / f"{picture.id:x}.{format_of(picture)}").exists():
            with replacing(path) as file:
                file.write(picture.encoded())
        name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)
        return f"./{name}" if FORMULA.match(name) or name.startswith(("~", "[", "data:")) else name


def _of_column(cell: Any, read: Callable[[Any], Picture]) -> Any:
    if not is_empty(cell):
        with suppress(UsageError):  # Beside `images`, nothing has read `image`.
            pictures = read_columns({"images": cell}, read)["images"]
            return pictures if isinstance(cell, list | tuple) or len(pictures) != 1 else pictures[0]
    return cell


def _of_chat(cell: Any, read: Callable[[Any], Picture]) -> Any:
    """Only the image parts that hold something change. A table has a chat as text."""
    chat = cell
    if isinstance(cell, str) and cell.lstrip().startswith("[") and "image" in cell:
        with suppress(UsageError):
            chat = decoded(cell, "The cell")
    if not image_parts(chat):
        return cell

    def part_of(part: Any) -> Any:
        with suppress(UsageError):  # The model's own images have been checked, so this is in some other column.
            return read_messages([{"role": "user", "content": [part]}], "the chat", read)[0]["content"][0]
        return part

    return map_image_parts(chat, part_of)
