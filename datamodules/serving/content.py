"""A row as text that depends on all that it holds, and on nothing else.

For plain values that is their `repr`, by which checkpoints know their data. An object's `repr` may show its address,
leave values out, or list them in an order that differs between processes.
"""

import copy
import inspect
import re
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
import xxhash

from lit_rl.text.media import is_picture
from lit_rl.types import Example

_PLAIN = (str, int, type(None), Number, bytes, date, time, timedelta, UUID, PurePath, Enum, range, np.generic)
Seen = dict[int, tuple[Any, Any]]  # Each object's id -> the object, so that the id stays its own, and its stand-in.


class _Shown(str):
    """Stands in for an object inside a `repr`."""

    __repr__ = str.__str__


def content_of(value: Any) -> str:
    return repr(_stable(value, {}))


def _stable(value: Any, seen: Seen) -> Any:
    """The value, with a stand-in for each object inside it."""
    kind = type(value)
    if kind is dict:
        return {_stable(key, seen): _stable(item, seen) for key, item in value.items()}
    if kind in (list, tuple):
        return kind([_stable(item, seen) for item in value])
    if isinstance(value, _PLAIN) or is_picture(value):  # A picture shows the hash of its bytes.
        return value
    if isinstance(value, Example):
        value = copy.copy(value)
        vars(value).update(_stable(vars(value), seen))
        return value
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        seen[id(value)] = value, _Shown(_spell(value, seen))
    return seen[id(value)][1]


def _spell(value: Any, seen: Seen) -> str:
    name = type(value).__qualname__
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(repr(_stable(item, seen)) for item in value)) + "}"
    if is_dataclass(value):
        held = {field.name: getattr(value, field.name, None) for field in fields(value)}
        return f"{name}({', '.join(f'{key}={_stable(item, seen)!r}' for key, item in held.items())})"
    return f"{name}({xxhash.xxh3_128_hexdigest(ascii(_stable(_parts(value), seen)).encode())})"


def _parts(value: Any) -> Any:
    """What an object is made of."""
    digest = xxhash.xxh3_128_hexdigest
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), digest(flat.view(torch.uint8).numpy().tobytes())
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else digest(value.tobytes())
    if hasattr(type(value), "getpalette"):  # A Pillow image, whose other state says how far it has been decoded.
        return value.mode, value.size, digest(value.tobytes()), value.getpalette()
    if isinstance(value, re.Pattern):
        return value.pattern, int(value.flags)
    if inspect.iscode(value):
        return value.co_code, value.co_names, value.co_consts
    if inspect.isfunction(value):
        return value.__qualname__, value.__code__, value.__defaults__, inspect.getclosurevars(value).nonlocals
    if inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    try:  # The parts that `copy` would rebuild it from. Nothing is rebuilt.
        parts = value.__reduce_ex__(4)
    except Exception:  # A lock, a connection or the like holds no data, and each refuses in its own way.
        return getattr(value, "__dict__", None)
    return parts if isinstance(parts, str) else [parts[1:3], [list(items or ()) for items in parts[3:5]]]
