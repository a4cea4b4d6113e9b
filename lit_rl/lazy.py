"""Packages that import each name on first use, so that a run loads only the code that it needs."""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def on_first_use(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, for the names that it imports under `if TYPE_CHECKING`."""
    [block] = [node for node in ast.parse(inspect.getsource(sys.modules[package])).body if isinstance(node, ast.If)]
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    @cache  # The command line's parser asks for the same absent names hundreds of times.
    def is_module(name: str) -> bool:
        return name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}") is not None

    def get(name: str) -> Any:
        if name in homes:
            return getattr(import_module(homes[name]), name)
        if is_module(name):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return sorted(homes), get, lambda: sorted(homes)
