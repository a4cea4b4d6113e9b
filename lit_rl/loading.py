"""`load`: from a checkpoint, a run folder or an export to the module that wrote it."""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from lit_rl import algorithms
from lit_rl.algorithms.base import Algorithm
from lit_rl.errors import UsageError, require
from lit_rl.models.load import reading
from lit_rl.runs.checkpoint import KEY, accepted_arguments, read_checkpoint, rebuild
from lit_rl.runs.export import HEADS_FILE, head_state
from lit_rl.runs.manifest import MANIFEST_FILE, read_manifest
from lit_rl.runs.stored_reference import import_reference
from lit_rl.runs.stored_start import generates

__all__ = ["load"]


def load(path: str | os.PathLike, **overrides: Any) -> Any:
    """The module that wrote `path`, on the CPU and ready to generate.

    Functions are not stored, so pass `reward` again to validate or train. A subclass comes back as itself
    if it is already imported or is in the working directory, and otherwise as the algorithm that it extends.

    Args:
        path: A checkpoint, a run folder or an export.
        **overrides: Constructor arguments that replace the stored ones.
    """
    found = locate(path)
    if found.is_file():
        checkpoint = read_checkpoint(found)
        return rebuild(_class_of(checkpoint[KEY]), checkpoint, overrides)

    cls, manifest = stored_class(found)
    if HEADS_FILE in manifest["files"]:
        require((found / HEADS_FILE).exists(), f"The export {found} lacks {HEADS_FILE}. Copy all of it again.")
    arguments = accepted_arguments(cls, manifest)
    for spent in (
        "tokenizer",
        "processor",
        "lora",
        "trust_remote_code",
        *([] if manifest["adapter"] else ["quantize"]),
    ):
        arguments.pop(spent, None)
    arguments[cls.network_argument] = found
    module = cls(**arguments | overrides)
    module.restore_state(manifest["state"])
    if generates(module):
        import_reference(module, manifest, found)
    with reading(found / HEADS_FILE):
        heads = load_file(found / HEADS_FILE) if HEADS_FILE in manifest["files"] else {}
    require(
        heads.keys() == head_state(module).keys(),
        f"The heads in {found} are those of {manifest['class']}. Import that class before loading.",
    )
    module.load_state_dict(heads, strict=False)
    return module


def locate(path: str | os.PathLike) -> Path:
    """The checkpoint file or export folder that `path` stands for. A run's checkpoint is its newest state."""
    path = Path(path).expanduser()
    for candidate in (path, path / "checkpoints" / "last.ckpt", path / "last.ckpt", path / "export"):
        if candidate.is_file() or (candidate / MANIFEST_FILE).is_file():
            return candidate
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a checkpoint, a run folder or an export.")
    raise UsageError(
        f"{path} holds no checkpoint and is not a lit_rl export. To use a plain model, pass it as `policy`."
    )


def stored_class(found: Path) -> tuple[type[Algorithm], dict[str, Any]]:
    """The class that `load` would make of a checkpoint file or an export folder, and its manifest."""
    manifest = read_checkpoint(found)[KEY] if found.is_file() else read_manifest(str(found))
    assert manifest is not None
    return _class_of(manifest), manifest


def _class_of(manifest: dict[str, Any]) -> type[Algorithm]:
    name = manifest["algorithm"]
    require(name in algorithms.__all__, f"This was written by {name}, which this lit_rl lacks. Upgrade it.")
    builtin = getattr(algorithms, name)
    home, _, class_name = manifest["class"].rpartition(".")
    # A file may name any module, so import only what the user has put in the working directory.
    if home not in sys.modules and PathFinder.find_spec(home.partition(".")[0], [os.getcwd()]):
        sys.path.append(os.getcwd())
        try:
            importlib.import_module(home)
        except ImportError:
            pass
        finally:
            sys.path.pop()
    cls: Any = getattr(sys.modules.get(home), class_name, None)
    usable = isinstance(cls, type) and issubclass(cls, builtin) and builtin.network_argument in manifest["arguments"]
    return cls if usable else builtin
