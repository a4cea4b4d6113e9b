"""Notices the rows that have images. The code for those is loaded when the first one comes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_rl.text.media import IMAGE_COLUMNS, image_parts, is_empty
from lit_rl.types import Example

HELD_BYTES = 2**25  # of a source's encoded images. Any more are kept in the cache's folder.


@dataclass(frozen=True)
class Images:
    """A data module's settings for images."""

    max_pixels: int
    fetches: bool

    def example_of(self, row: Any, origin: str, parse: Callable[[Any], Example | None]) -> Example | None:
        """What `parse` makes of the row, whose image columns it gets as `Picture`s, with those put in its chat."""
        read, images = partial(self.read, origin), None
        if isinstance(row, Mapping) and _has_column(row):
            from lit_rl.text.placing import read_columns

            row = read_columns(row, read)
            images = None if is_empty(row.get("images")) else row["images"]
        example = parse(row)
        if example and (
            images or _has_column(example.columns) or any(map(image_parts, (example.turns, example.rejected)))
        ):
            from lit_rl.text.placing import with_images

            return with_images(example, images, read)
        return example

    def read(self, origin: str, source: Any) -> Any:
        from lit_rl.datamodules.reading.images import read_image

        return read_image(source, origin, self.max_pixels, self.fetches)


def _has_column(row: Mapping[str, Any]) -> bool:
    return row.get("images") is not None or row.get("image") is not None


def image_columns(renames: Mapping[str, str]) -> set[str]:
    """The source's own names for the columns that the model is shown, in lower case."""
    taken = {theirs.lower() for theirs in renames.values()}
    return (set(IMAGE_COLUMNS) - taken) | {renames[name].lower() for name in IMAGE_COLUMNS if name in renames}


def within_memory(examples: Callable[[], Iterable[tuple[str, Example]]]) -> Iterator[tuple[str, Example]]:
    """The examples, whose images move to files once they add up to `HELD_BYTES`."""
    held = 0
    for origin, example in examples():
        for picture in example.pictures:
            if picture.path is None and (held := held + len(picture.stored)) > HELD_BYTES:
                from lit_rl.datamodules.reading.images import move_to_cache

                move_to_cache(picture)
        yield origin, example
