"""Puts a row's images where they belong in its chat, whichever layout it has."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lit_rl.errors import require
from lit_rl.text.example import Example
from lit_rl.text.media import IMAGE_COLUMNS, image_parts, is_empty, map_image_parts, pictures_in
from lit_rl.text.messages import Message, decoded, read_messages
from lit_rl.text.pictures import Picture, read_held

MARKER = "<image>"  # as verl, LlamaFactory and LLaVA write it, whatever the model
Read = Callable[[Any], Picture]


def read_columns(row: Mapping[str, Any], read: Read = read_held) -> dict[str, Any]:
    """The row with `Picture`s in a list under `images`, which wins over `image`. A lone one is under `image` too."""
    name = next((name for name in IMAGE_COLUMNS if not is_empty(row.get(name))), None)
    if name is None:
        return dict(row)
    cell = row[name]
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        cell = decoded(cell, f"`{name}`")
    is_several = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 4
    pictures = [read(source) for source in (cell if is_several else [cell]) if not is_empty(source)]
    single = {"image": pictures[0] if len(pictures) == 1 else pictures} if "image" in row else {}
    return {**row, "images": pictures, **single}


def with_images(example: Example, images: Any = None, read: Read = read_held) -> Example:
    """The example as a chat whose image parts all hold `Picture`s, which its `images` column then lists.

    The column's images fill the empty image parts. If there are no image parts they replace the markers, and if
    there are no markers they open the first user message. `images` are the row's, for an example that has none.
    """
    example = replace(example, columns=read_columns(example.columns, read))
    has_parts = bool(image_parts(example.turns) or image_parts(example.rejected))
    own = example.columns.get("images")
    given: Any = own if not is_empty(own) else [] if has_parts or is_empty(images) else images
    if not has_parts and not given:
        markers = sum(str(turn).count(MARKER) for turn in _prompt_texts(example))
        require(
            not markers,
            f"The text has {markers} {MARKER}, but the row's image column is empty. Add the images or, if that is "
            "only text, make the cell null, as JSON Lines can and a table cannot.",
        )
        return example
    example = example if example.is_chat else example.as_chat()
    others = example.rejected if isinstance(example.rejected, list) else []
    chat = read_messages([*example.turns, *others], "the chat", read)
    chat = _filled(chat, given) if has_parts else _at_markers(chat, given)
    turns, rejected = chat[: len(example.turns)], chat[len(example.turns) :] or example.rejected
    columns = {name: _without_images(value) for name, value in example.columns.items()}
    columns["images"] = given if set(given) == set(pictures_in(chat)) else pictures_in(chat)
    return replace(example, turns=turns, rejected=rejected, columns=columns)


def _prompt_texts(example: Example) -> list[Any]:
    if example.is_chat:
        return [turn.get("content") for turn in example.turns if turn["role"] != "assistant"]
    return example.turns[::2]


def _filled(chat: list[Message], given: list[Picture]) -> list[Message]:
    """A part may say by its `index` which of the images it takes."""
    empty = [part for part in image_parts(chat) if "image" not in part]
    if not empty and set(given) <= set(pictures_in(chat)):
        return chat
    places = [part.pop("index", None) for part in empty]
    if set(places) != set(range(len(given))):
        places = list(range(len(empty)))
        require(
            len(empty) == len(given),
            f"The messages have {len(empty)} image parts to fill, but the row has {len(given)} images. Give each "
            "image one {'type': 'image'} part.",
        )
    for part, place in zip(empty, places, strict=True):
        part["image"] = given[place]
    return chat


def _at_markers(chat: list[Message], given: list[Picture]) -> list[Message]:
    counts = [message["content"].count(MARKER) * (message["role"] != "assistant") for message in chat]
    if not any(counts):
        require(
            sum(message["content"].count(MARKER) for message in chat) != len(given),
            f"The {MARKER} stands in a reply, but a model can only read images. Move it to the prompt.",
        )
        first = next((place for place, message in enumerate(chat) if message["role"] == "user"), None)
        require(first is not None, "There are images, but no user message to put them in. Add one.")
        counts = [len(given) * (place == first) for place in range(len(chat))]
        chat = [m | {"content": MARKER * count + m["content"]} for m, count in zip(chat, counts, strict=True)]
    require(
        sum(counts) == len(given),
        f"The text has {sum(counts)} {MARKER}, but the row has {len(given)} images. Give each image one marker. To "
        "keep that spelling as text, place the images with {'type': 'image'} parts.",
    )
    each = iter(given)
    return [m | {"content": _parts(m["content"], each)} if count else m for m, count in zip(chat, counts, strict=True)]


def _parts(text: str, pictures: Iterator[Picture]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for place, piece in enumerate(text.split(MARKER)):
        parts += [{"type": "image", "image": next(pictures)}] if place else []
        parts += [{"type": "text", "text": piece}] if piece else []
    return parts


def _without_images(cell: Any) -> Any:
    """A column that holds the chat itself would keep every image a second time."""
    return map_image_parts(cell, lambda _: {"type": "image"})
