"""A picture as its file or its encoded bytes. Pixels are decoded when they are needed, and never kept."""

import base64
import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from lit_rl.errors import UsageError, require
from lit_rl.text.media import FIRST_PICTURE_ID, MAX_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow reads some others by running a program.
_ORIENTATION = 0x0112  # the EXIF tag, whose values from 5 up lay a picture on its side
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # of a JPEG, a PNG, a GIF and a WebP

# Each id's live pictures. They hold their own entry, so it lasts as long as the last of them.
_live: WeakValueDictionary[int, WeakValueDictionary[int, "Picture"]] = WeakValueDictionary()
_lock = threading.RLock()


class Picture:
    """Two pictures are equal if their encoded bytes are. Make one with `read`.

    Args:
        id: Made from a hash of those bytes. It stands for the picture among token ids.
        stored: The bytes, or the absolute path of the file that has them.
    """

    def __init__(self, id: int, stored: bytes | str) -> None:
        self.id, self.stored = id, stored
        with _lock:
            self._twins = _live.setdefault(id, WeakValueDictionary())
            self._twins[object.__hash__(self)] = self

    @classmethod
    def read(cls, source: Any, folder: str | os.PathLike | None = None, max_pixels: int = MAX_PIXELS) -> "Picture":
        """From a Pillow image, an array, bytes, a data URI, a `datasets` image, or a path that may start in `folder`.

        Only the header is decoded. A web address is refused.
        """
        if isinstance(source, Picture):
            return source
        stored = _stored(source, folder, max_pixels)
        with _opened(stored) as image:
            _check_pixels(image.size, max_pixels, _name(stored))
            _check_levels(image, _name(stored))
        return cls(_id_of(_bytes(stored)), stored)

    @property
    def path(self) -> str | None:
        return self.stored if isinstance(self.stored, str) else None

    def held(self) -> "Picture":
        """The same picture in memory, for a file that may be written again or deleted."""
        return self if isinstance(self.stored, bytes) else Picture(self.id, self.encoded())

    def encoded(self) -> bytes:
        data = _bytes(self.stored)
        require(
            isinstance(self.stored, bytes) or _id_of(data) == self.id,
            f"{_name(self.stored)} has changed since it was first read. Put it back, or start the run again.",
        )
        return data

    @cached_property
    def size(self) -> tuple[int, int]:
        """The upright width and height. Finding them shows whether the whole file can be decoded."""
        with _opened(self.stored) as image:
            if image.format not in ("JPEG", "MPO"):
                return self.open().size
            width, height = image.size
            image.draft(None, (1, 1))  # At an eighth of its size a JPEG decodes several times as fast.
            image.load()
            return (height, width) if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else (width, height)

    def open(self) -> "Image":
        """A new image, upright and in RGB. What was transparent is white."""
        with _opened(self.stored, self.encoded()) as image:
            from PIL import Image, ImageOps

            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits. Converting would turn every level above 255 white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"Picture({self.id:x})"

    def __reduce__(self) -> tuple[type, tuple[int, bytes | str]]:
        return Picture, (self.id, self.stored)  # So another process registers it too.


def read_held(source: Any) -> Picture:
    """For an image that arrives while a run is under way, whose file may soon hold the next one."""
    return source if isinstance(source, Picture) else Picture.read(source).held()


def picture_of(id: int) -> Picture:
    """The picture that this id stands for. Something must still hold it, as `Rows.pictures` does."""
    with _lock:
        twins = list(_live.get(id, {}).values())
    if not twins:
        raise LookupError(f"The token ids have the picture {id:x}, but nothing holds it. Keep it in `Rows.pictures`.")
    return next((twin for twin in twins if isinstance(twin.stored, bytes)), twins[-1])


def pictures_among(ids: Iterable[int]) -> tuple[Picture, ...]:
    """Each picture that these token ids have, once, in order."""
    return tuple(map(picture_of, dict.fromkeys(token for token in ids if token >= FIRST_PICTURE_ID)))


def is_address(source: Any) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def unwrapped(source: Any) -> Any:
    """What a `datasets` image or OpenAI's `image_url` holds."""
    if not isinstance(source, Mapping):
        return source
    return next((source[key] for key in ("bytes", "path", "url", "image") if source.get(key) is not None), source)


def _stored(source: Any, folder: str | os.PathLike | None, max_pixels: int) -> bytes | str:
    source = unwrapped(source)
    if isinstance(source, Picture):
        return source.stored
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((), (3,), (4,)):
        source = _pillow().fromarray(source)
    if hasattr(source, "getpalette"):
        return _from_pillow(source, max_pixels)
    require(
        isinstance(source, str | os.PathLike),
        f"An image must be a Pillow image, bytes, a path or a data URI, but this one is {source!r:.200}.",
    )
    name = os.fspath(source)
    require(
        not is_address(name),
        f"The image {name:.200} is a web address, which is not fetched unless you ask. Give a file, bytes or a data "
        "URI, or, for the rows of a data module, set fetch_images=True.",
    )
    if name.startswith("data:"):
        return _from_uri(name)
    if len(name) > 64 and name.startswith(_BASE64_STARTS):
        return _from_uri(f";base64,{name}")
    path = Path(unquote(urlsplit(name).path) if name.startswith("file://") else name)
    places = dict.fromkeys(os.path.abspath(Path(start, os.path.expanduser(path))) for start in (folder or "", ""))
    found = next(filter(os.path.isfile, places), None)
    if found is None:
        tried = " or ".join(f"{place:.300}" for place in places)
        raise UsageError(f"There is no image file {tried}. Check the path, which may start at the data file's folder.")
    return found


def _from_uri(uri: str) -> bytes:
    head, _, body = uri.partition(",")
    try:
        return base64.b64decode(unquote(body) + "==") if head.endswith(";base64") else unquote_to_bytes(body)
    except ValueError as error:
        raise UsageError(f"The image's data URI, {uri:.60}…, is not valid base64 ({error}). Mend it.") from None


def _from_pillow(image: Any, max_pixels: int) -> bytes | str:
    """An image that Pillow has only opened is still its file. Decoding it would fill the user's own object."""
    _check_pixels(image.size, max_pixels, "The image")
    if getattr(image, "tile", None) and image.format in FORMATS and not image.tell() and not image.decoderconfig:
        if isinstance(image.fp, io.BytesIO):
            return image.fp.getvalue()
        if os.path.isfile(image.filename):
            return os.path.abspath(image.filename)
    _check_levels(image, "The image")
    buffer = io.BytesIO()
    try:
        exif = _pillow().Exif()
        exif[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
        fits = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
        kept = image if fits else image.convert("I;16" if image.mode == "I" else "RGBA")
        kept.save(buffer, "PNG", compress_level=1, exif=exif)
    except Exception as error:
        raise _broken("The image", error) from error
    return buffer.getvalue()


def _check_pixels(size: tuple[int, int], limit: int, name: str) -> None:
    require(
        size[0] * size[1] <= limit,
        f"{name} has {size[0]} by {size[1]} pixels, and the limit is {limit:,}. Make it smaller or, for the rows of "
        "a data module, raise max_image_pixels.",
    )


def _check_levels(image: Any, name: str) -> None:
    """Pillow would clip them, to a picture that is all black or all white. It holds a PPM of 16 bits in 32."""
    require(
        image.mode != "F" and (image.mode != "I" or image.format == "PPM"),
        f"{name} has levels of 32 bits, which do not say what is black and what is white. Scale it to 8 or 16 bits.",
    )


@contextmanager
def _opened(stored: bytes | str, data: bytes | None = None) -> Iterator[Any]:
    pillow, source = _pillow(), data or stored
    pillow.init()
    formats = [name for name in FORMATS if name in pillow.OPEN]
    try:
        with pillow.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats) as image:
            yield image
    except UsageError:
        raise
    except pillow.UnidentifiedImageError:
        raise UsageError(f"{_name(stored)} is damaged, or is none of {', '.join(formats)}. Replace it.") from None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise UsageError(f"{_name(stored)} has too many pixels. Make it smaller. ({error})") from None
    except Exception as error:  # Each decoder fails in its own way.
        raise _broken(_name(stored), error) from error


def _bytes(stored: bytes | str) -> bytes:
    try:
        return stored if isinstance(stored, bytes) else Path(stored).read_bytes()
    except OSError as error:
        raise _broken(_name(stored), error) from error


def _broken(name: str, error: Exception) -> UsageError:
    return UsageError(f"{name} cannot be read: {str(error).rstrip('.')}. Replace it, or remove its row.")


def _name(stored: bytes | str) -> str:
    return "The image" if isinstance(stored, bytes) else f"The image {stored}"


def _id_of(data: bytes) -> int:
    return FIRST_PICTURE_ID + (xxhash.xxh3_64_intdigest(data) >> 2)


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("Images need Pillow. Install it with pip install 'lit-rl[images]'.") from None
    return Image
