"""What a run on text must know of other media: where pictures would be, and which columns no model is shown.

A message with pictures has a list of parts as its `content`, each {"type": "text", "text": ...} or
{"type": "image", "image": Picture}. Every other message has a string.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

from lit_rl.errors import UsageError

FIRST_PICTURE_ID = 2**32  # Among token ids, one of at least this stands for a token of the picture that has that id.
PICTURE_TAG = "Qz7picture7zQ"  # Opens what stands for a picture in a rendered chat.
MAX_PIXELS = 64_000_000  # more than a phone's photograph has
NEEDS_CHAT = "A model reads an image inside a chat. Remove as_chat=False and prompt_template."
IMAGE_COLUMNS = ("images", "image")
IMAGE_PARTS = ("image", "image_url", "input_image")
CANNOT_SEE = (
    "There is an image, but this model cannot see. Use a vision-language model. If it is one, set vision='frozen', and "
    "pass `processor` unless one is stored with it. If the text is enough, remove the image or rename its column, as "
    "in columns={'unseen': 'image'}."
)

_KINDS = ("image", "img", "audio", "video")
_FORMS = ("url", "uri", "link", "path", "file", "filename", "file_name", "filepath", "file_path", "bytes", "base64")
_ENDINGS = ("", *(joint + form for joint in ("_", "-", " ", "") for form in _FORMS))
MEDIA_COLUMNS = frozenset(map("".join, product(_KINDS, ("", "s"), _ENDINGS, ("", "s"))))  # image, audio_paths, …


def refuse_media(row: Mapping[Any, Any], renames: bool = False) -> None:
    """Refuse a row whose text would be read without its media. A data module `renames` columns."""
    has_images = any(not is_empty(row.get(name)) for name in IMAGE_COLUMNS)
    for name, value in row.items():
        kind = str(name).strip().lower()
        if kind not in MEDIA_COLUMNS or name in IMAGE_COLUMNS or is_empty(value):
            continue
        unseen = f", as in columns={{'unseen': {name!r}}}, which rewards still receive" * renames
        if not kind.startswith("im"):
            cause = "lit_rl reads no sound or video"
        elif has_images:
            continue  # It only says where they came from.
        else:
            shown = f", as in columns={{'images': {name!r}}}" * renames
            cause = f"images are read from `image` or `images`. To show it, give it one of those names{shown}"
        raise UsageError(
            f"The model would never see the `{name}` column, because {cause}. If the text is enough without it, "
            f"remove the column or rename it{unseen}."
        )


def is_empty(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return value.strip() in ("", b"", "[]")  # A table's cell holds a list as text.
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, float) and math.isnan(value)) or getattr(value, "size", None) == 0


def is_picture(value: Any) -> bool:
    """Whether it is a `Picture`, found without loading their code."""
    return type(value).__module__ == "lit_rl.text.pictures"


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return is_picture(part) or hasattr(part, "getpalette")
    return (part.get("type") or next((key for key in IMAGE_PARTS if key in part), None)) in IMAGE_PARTS


def image_parts(turns: Any) -> list[Any]:
    """Those of a chat, in order. Anything else has none."""
    chat = turns if isinstance(turns, list) else ()
    lists = (turn["content"] for turn in chat if isinstance(turn, dict) and isinstance(turn.get("content"), list))
    return [part for parts in lists for part in parts if is_image_part(part)]


def map_image_parts(turns: Any, change: Callable[[Any], Any]) -> Any:
    """The chat with each image part changed. Anything that has none is returned as it is."""
    if not image_parts(turns):
        return turns
    return [
        turn | {"content": [change(part) if is_image_part(part) else part for part in turn["content"]]}
        if image_parts([turn])
        else turn
        for turn in turns
    ]


def holds_images(inputs: Mapping[str, list[Any]]) -> bool:
    """Whether a reward's inputs have an image column, or a chat with an image."""
    chats = (chat for name in inputs if name.lower() in ("prompts", "completions") for chat in inputs[name])
    return any(name.lower() in IMAGE_COLUMNS for name in inputs) or any(map(image_parts, chats))


def pictures_in(turns: Any) -> list[Any]:
    """The `Picture`s of a chat that has been read, in order."""
    return [part["image"] for part in image_parts(turns) if isinstance(part, dict) and is_picture(part.get("image"))]


def text_only(turns: Any, mark: str = "") -> Any:
    """A chat that has been read, with `mark` in the place of each picture, so that every content is a string."""
    if not image_parts(turns):
        return turns
    return [turn | {"content": _joined(turn["content"], mark)} if image_parts([turn]) else turn for turn in turns]


def _joined(parts: Iterable[Any], mark: str) -> str:
    return "".join(mark if is_image_part(part) else part["text"] for part in parts)


def without_pictures(ids: Iterable[int]) -> list[int]:
    """The ids that a tokenizer can decode."""
    return [token for token in ids if token < FIRST_PICTURE_ID]


def opened(values: list[Any]) -> list[Any]:
    """A column as users' code gets it, with Pillow images for `Picture`s. Equal pictures share one image."""
    images: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if is_picture(value) and value.id not in images:
            images[value.id] = value.open()
        return images[value.id] if is_picture(value) else list(map(visit, value)) if type(value) is list else value

    return list(map(visit, values))
