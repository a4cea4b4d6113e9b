"""The plain-data description of a module that checkpoints and exports both carry."""

import dataclasses
import enum
import json
import os
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch.utilities.parsing import collect_init_args
from transformers.utils import cached_file

from lit_rl import __version__
from lit_rl.errors import require
from lit_rl.models.load import reading, resolve_name
from lit_rl.runs.module import Module
from lit_rl.runs.stored_reference import describe_reference
from lit_rl.text.framing import Framing
from lit_rl.text.served import without_defaults

FORMAT_VERSION = 1
MANIFEST_FILE = "lit_rl.json"


def plain(value: Any) -> Any:
    """`value` as JSON types, which load without pickle. Functions, models and the like raise TypeError."""
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike | torch.dtype):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(value.to_dict() if hasattr(value, "to_dict") else vars(value))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, float) or getattr(value, "ndim", None) == 0:
        return plain(value.item())
    raise TypeError(type(value))


def constructor_arguments(frame: FrameType, cls: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain arguments of the outermost `__init__` under way, and the settings that they came to."""
    levels = []
    for level in collect_init_args(frame, [], classes=(cls,)):
        kept = {}
        for name, value in level.items():
            is_model = isinstance(value, str | os.PathLike | torch.nn.Module)
            if name in ("policy", "backbone", "tokenizer", "processor") or (
                name in ("reference", "teacher") and is_model
            ):
                kept[name] = resolve_name(value) if isinstance(value, str | os.PathLike) else None
                continue
            try:
                kept[name] = plain(value)
            except TypeError:
                continue
        levels.append(kept)
    return levels[-1], {name: value for level in reversed(levels) for name, value in level.items()}


def describe(module: Module) -> dict[str, Any]:
    cls = type(module)
    builtin = next(base for base in cls.__mro__ if base.__module__.startswith("lit_rl."))
    return {
        "format_version": FORMAT_VERSION,
        "lit_rl_version": __version__,
        "algorithm": builtin.__name__,
        "class": f"{cls.__module__}.{cls.__qualname__}",
        "arguments": module.arguments,
        "settings": dict(module.hparams),
        "state": plain(module.saved_state()),
        "source": module.network.source,
        "fingerprint": module.network.fingerprint,
    } | plain(describe_reference(module))


def check_format(manifest: dict[str, Any], path: object) -> dict[str, Any]:
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"{path} has format {manifest['format_version']}, from a newer lit_rl. This one ({__version__}) reads "
        f"up to format {FORMAT_VERSION}. Upgrade lit_rl.",
    )
    return manifest


def read_manifest(name: str) -> dict[str, Any] | None:
    """The manifest of an export, in a folder or on the hub. Other models have none."""
    try:
        file = cached_file(name, MANIFEST_FILE)
    except OSError:
        return None
    if not file:
        return None
    with reading(file):
        return check_format(json.loads(Path(file).read_text(encoding="utf-8")), name)


def inherited(source: Any, tokenizer: Any) -> tuple[Any, Framing, dict[str, Any]]:
    """What a model takes over from the export that it comes from, if any: a tokenizer, a framing and a saved state."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", "")
    manifest = (read_manifest(resolve_name(name)) if name else None) or {"settings": {}, "state": {}}
    tokenizer, defaults = without_defaults(tokenizer)
    framing = Framing().with_variables(manifest["settings"].get("chat_template_kwargs"))
    return tokenizer, framing.restored(defaults | manifest["state"]), manifest["state"]
