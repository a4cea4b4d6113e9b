"""A `datasets` data set whose images stay the bytes or paths that it stores, since decoding them all takes long."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any


def undecoded(source: Any, names: Collection[str]) -> Any:
    """The source's rows, with the images of these columns left as they are stored. Any other source is returned."""
    features = getattr(source, "features", None)
    if not isinstance(features, dict) or not hasattr(source, "cast_column"):
        return source
    found = {name: plain for name, kind in features.items() if name.lower() in names and (plain := _plain(kind))}
    if not found:
        return source
    if hasattr(source, "set_epoch"):  # a stream
        stream = source
        for name, kind in found.items():
            stream = stream.cast_column(name, kind)
        stream.set_epoch(source.epoch)
        return stream
    # A format or a transform must be given what it expects.
    return _from_arrow(source, list(found)) if source.format["type"] is None else source


def _plain(kind: Any) -> Any:
    """The feature of an image or of a list of them, without decoding. None for any other."""
    if type(kind).__name__ == "Image":
        return replace(kind, decode=False)
    inner = _plain(kind.feature) if hasattr(kind, "feature") else None
    return inner and type(kind)(inner)


def _from_arrow(dataset: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    """Casting a list of images would copy the whole table."""
    tables = dataset.select_columns(names).with_format("arrow").iter(16)
    others = iter(dataset.remove_columns(names) if len(dataset.column_names) > len(names) else ())
    return (next(others, {}) | images for table in tables for images in table.to_pylist())
