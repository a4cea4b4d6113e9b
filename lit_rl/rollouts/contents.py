"""What a tool or an environment returns, as a message's content: text, or parts among which are pictures.

It is read at once and where the call ran, since the next call may draw on the same image. Text is never taken for a
path or an address, because the model may have chosen it.
"""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lit_rl.errors import UsageError, require
from lit_rl.text.media import IMAGE_PARTS, is_picture
from lit_rl.text.messages import read_messages

Content = str | list[dict[str, Any]]

DEEPEST = 6  # levels of lists and dicts in which images are looked for
_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff")
# A dict with any other key, such as a search result that names an image, is data.
_PART_KEYS = {"type", "image", "image_url", "url", "path", "bytes", "base64", "data", "source", "detail", "text"}
_PART_KEYS |= {"mimeType", "mime_type", "annotations", "_meta"}


class BadImage(UsageError):
    """An image that was returned cannot be read."""


def as_text(result: Any) -> str:
    """Text that a tokenizer can read, which half of a surrogate pair is not. TRL's tools may return content parts."""
    if isinstance(result, list) and result and all(isinstance(x, dict) and x.get("type") == "text" for x in result):
        result = "".join(part["text"] for part in result)
    return str(result).encode(errors="replace").decode()


def is_image(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(kind := value.get("type"), str) and kind in IMAGE_PARTS and value.keys() <= _PART_KEYS
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES)
    return is_picture(value) or hasattr(type(value), "getpalette")


def has_image(value: Any, depth: int = DEEPEST) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return is_image(value) or (depth > 0 and any(has_image(item, depth - 1) for item in items))


def are_parts(value: Any) -> bool:
    """Whether it is an image, or a list of texts and images."""
    return is_image(value) or (
        isinstance(value, list | tuple) and all(is_image(x) or _text_in(x) is not None for x in value)
    )


def as_content(result: Any) -> Content:
    """Other data is written as Python writes it, with each image in its place."""
    if not has_image(result):
        return as_text(result)
    pieces = [result] if is_image(result) else result if are_parts(result) else _around_images(result)
    return [_image_part(x) if is_image(x) else {"type": "text", "text": as_text(_text_in(x))} for x in pieces]


def as_observation(given: Any) -> Any:
    """What `reset` or `step` gave, with its images read. Whether it is an observation at all is checked later."""
    if not has_image(given):
        return given
    if are_parts(given):
        return as_content(given)
    if not isinstance(given, list):
        return given
    return [
        x | {"content": as_content(x["content"])} if isinstance(x, dict) and are_parts(x.get("content")) else x
        for x in given
    ]


def joined(*contents: Content) -> Content:
    if all(isinstance(content, str) for content in contents):
        return "".join(map(str, contents))
    lists = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents if x)
    return [part for parts in lists for part in parts]


def read_sent(source: Any) -> Any:
    """The `Picture` of what is itself an image, decoded once to be sure of it."""
    from lit_rl.text.pictures import picture_of, read_held, unwrapped

    source = unwrapped(source)
    is_held = source.startswith("data:") if isinstance(source, str) else isinstance(source, bytes) or is_image(source)
    if not is_held or isinstance(source, Mapping):  # A dict inside a dict could name a file.
        raise UsageError(
            f"The image is given as {source!r:.100}, but in an episode no file is read and no address is fetched. "
            "Give a data URI or, from a tool or an environment, a Pillow image or bytes."
        )
    picture = read_held(source)
    with suppress(LookupError):  # An agent sends its whole history each time, which is then held and checked once.
        picture = picture_of(picture.id).held()
    _ = picture.size
    return picture


def _image_part(image: Any) -> dict[str, Any]:
    part = image if isinstance(image, dict) else {"type": "image", "image": image}
    try:
        (read,) = read_messages([{"role": "user", "content": [part]}], "the result", read_sent)[0]["content"]
        require("image" in read, "An image part is empty. Put the image under its key `image`.")
    except UsageError as error:
        raise BadImage(str(error)) from None
    return read


def _text_in(value: Any) -> str | None:
    text = value.get("text") if isinstance(value, dict) and value.get("type") == "text" else value
    return text if isinstance(text, str) else None


def _around_images(data: Any) -> list[Any]:
    """The text of some data, divided where it has images."""
    mark, images = uuid.uuid4().hex, []

    def marked(value: Any, depth: int) -> Any:
        if is_image(value):
            images.append(value)
            return mark
        if not has_image(value, depth):
            return value
        if isinstance(value, Mapping):
            return {key: marked(item, depth - 1) for key, item in value.items()}
        return [marked(item, depth - 1) for item in value]

    first, *rest = str(marked(data, DEEPEST)).split(repr(mark))
    return [first, *(piece for pair in zip(images, rest, strict=True) for piece in pair)]
