"""Pictures in a terminal: their tokens in brief, and their pixels in coloured blocks."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from lit_rl.terminal import show
from lit_rl.text.media import FIRST_PICTURE_ID

COLUMNS = 32  # A character shows two pixels, one above the other.


def decoded(ids: Iterable[int], tokenizer: Any) -> str:
    """The text of these ids, with each run of a picture's tokens as their number."""
    pieces = []
    for picture, run in groupby(ids, lambda token: token if token >= FIRST_PICTURE_ID else None):
        own = list(run)
        pieces.append(f"⟨image × {len(own)}⟩" if picture else tokenizer.decode(own, clean_up_tokenization_spaces=False))
    return "".join(pieces)


def show_pictures(ids: list[int]) -> None:
    """A line about each picture among these ids and, where the terminal has colours, the picture."""
    if max(ids, default=0) < FIRST_PICTURE_ID:
        return
    from lit_rl.text.pictures import pictures_among
    from lit_rl.text.showing import small

    for number, picture in enumerate(pictures_among(ids), 1):
        (width, height), where = picture.size, f", {picture.path}" if picture.path else ""
        show(f"Image {number}: {width} by {height} pixels, {ids.count(picture.id)} tokens{where}")
        if (console := Console()).color_system in ("256", "truecolor") and not console.no_color:
            show(_blocks(small(picture, COLUMNS)))


def _blocks(image: Any) -> Text:
    def colour(x: int, y: int) -> str:
        return "rgb({},{},{})".format(*image.getpixel((x, y))) if y < image.height else "default"

    lines = (
        Text.assemble(*(("▀", f"{colour(x, y)} on {colour(x, y + 1)}") for x in range(image.width)))
        for y in range(0, image.height, 2)
    )
    return Text("\n").join(lines)
