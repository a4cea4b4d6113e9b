"""A picture in the forms that others take: a file's bytes, a data URI, or a small copy to look at."""

import base64
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_rl.text.pictures import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

SMALL = 192  # pixels on the longer side


def replaced(value: Any, change: Callable[[Picture], Any]) -> Any:
    """A copy of some lists and dicts, with each `Picture` changed."""
    if isinstance(value, dict):
        return {key: replaced(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, change) for item in value]
    return change(value) if isinstance(value, Picture) else value


def format_of(picture: Picture) -> str:
    """Such as "png" or "jpeg"."""
    from PIL import Image

    with Image.open(io.BytesIO(picture.encoded())) as image:
        return str(image.format).lower().replace("mpo", "jpeg")


def data_uri(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def openai_part(picture: Picture, as_seen: bool = False) -> dict[str, Any]:
    """Its own bytes or, `as_seen`, a PNG that is upright and opaque, since other servers may not see to that."""
    data, kind = picture.encoded(), format_of(picture)
    if as_seen and not _is_plain(data):
        data, kind = _saved(picture.open(), "png"), "png"
    return {"type": "image_url", "image_url": {"url": data_uri(data, kind)}}


def small(picture: Picture, side: int = SMALL) -> "Image":
    image = picture.open()
    image.thumbnail((side, side))
    return image


def small_jpeg(picture: Picture) -> bytes:
    return _saved(small(picture), "jpeg")


def _is_plain(data: bytes) -> bool:
    from PIL import ExifTags, Image

    with Image.open(io.BytesIO(data)) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return (
            image.format in ("PNG", "JPEG") and image.mode == "RGB" and is_upright and not image.has_transparency_data
        )


def _saved(image: "Image", kind: str) -> bytes:
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()
