"""Columns of images, sound and video, which no model here is shown."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

from lit_rl.errors import UsageError

_KINDS = ("image", "img", "audio", "video")
_FORMS = ("url", "uri", "link", "path", "file", "filename", "file_name", "filepath", "file_path", "bytes", "base64")
_ENDINGS = ("", *(joint + form for joint in ("_", "-", " ", "") for form in _FORMS))
MEDIA_COLUMNS = frozenset(map("".join, product(_KINDS, ("", "s"), _ENDINGS, ("", "s"))))  # image, audio_paths, …


def refuse_media(row: Mapping[Any, Any], mend: str = "") -> None:
    """Refuse a row whose text would be read without its picture. `mend` says how to rename the column `{name}`."""
    for name, value in row.items():
        if str(name).strip().lower() in MEDIA_COLUMNS and not _is_empty(value):
            raise UsageError(
                f"The model would never see the `{name}` column, because lit_rl reads only text, and no images, sound "
                f"or video. If the text is enough without it, remove the column or rename it{mend.format(name=name)}."
            )


def _is_empty(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return value.strip() in ("", b"", "[]")  # A table's cell holds a list as text.
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, float) and math.isnan(value)) or getattr(value, "size", None) == 0
