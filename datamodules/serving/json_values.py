"""A row's values as JSON and back, each with the type that it had. No code is stored or run."""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from importlib import import_module
from typing import Any
from uuid import UUID

_TAG = "\0"  # The one key of an object that stands for a value which JSON lacks.


class Opaque(TypeError):
    """A value that cannot be written down in full."""


def _pack_items(items: Any) -> list[Any]:
    return [pack(item) for item in items]


# Each type's name -> how to write a value, and how to read it.
_TYPES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "builtins.bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "builtins.tuple": (_pack_items, tuple),
    "builtins.dict": (lambda value: [_pack_items(pair) for pair in value.items()], dict),
    "datetime.date": (str, date.fromisoformat),
    "datetime.datetime": (str, datetime.fromisoformat),
    "datetime.time": (str, time.fromisoformat),
    "datetime.timedelta": (lambda value: [value.days, value.seconds, value.microseconds], lambda v: timedelta(*v)),
    "decimal.Decimal": (str, Decimal),
    "uuid.UUID": (str, UUID),
    "pandas.Timestamp": (str, lambda value: import_module("pandas").Timestamp(value)),
    "lit_rl.Picture": (
        lambda value: [value.id, pack(value.stored)],
        lambda value: import_module("lit_rl.text.pictures").Picture(*value),
    ),
}


def pack(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return _pack_items(value)
    if kind is dict and all(type(key) is str and key != _TAG for key in value):
        return {key: pack(item) for key, item in value.items()}
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if name not in _TYPES:
        raise Opaque(name)
    return {_TAG: [name, _TYPES[name][0](value)]}


def unpack(value: dict[str, Any]) -> Any:
    """The `object_hook` that reads what `pack` wrote."""
    if _TAG not in value:
        return value
    name, written = value[_TAG]
    return _TYPES[name][1](written)
