"""What an export descends from: a model on the Hub, and perhaps an earlier export that it has to carry along."""

import os
import shutil
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from lit_rl.errors import require
from lit_rl.models.adapters import BASE_FOLDER
from lit_rl.models.load import fingerprint_of
from lit_rl.models.network import Network
from lit_rl.runs.manifest import read_manifest


def parent_of(network: Network) -> str:
    """The name or folder of the weights under an adapter, or of those that a whole model started from."""
    adapter = network.adapter_config
    return (adapter and adapter.base_model_name_or_path) or network.source or network.core.name_or_path


def hub_ancestor(name: str) -> str | None:
    """The nearest model on the Hub that `name` is or was trained from, if that is known."""
    if not os.path.isdir(name):
        try:  # Whatever was loaded from the Hub is in its cache. A folder that has gone is not.
            return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
        except HFValidationError:
            return None
    export = export_around(Path(name))
    manifest = (export and read_manifest(str(export))) or {}
    ancestor = manifest.get("base_model", manifest.get("source"))  # Earlier releases wrote only the latter.
    return ancestor if ancestor and not os.path.isabs(ancestor) else None


def export_around(model: Path) -> Path | None:
    """The local export that is this model, or that carries it as its adapter's base."""
    places = [model, model.parent] if model.name == BASE_FOLDER else [model]
    return next((place for place in places if model.is_dir() and read_manifest(str(place))), None)


def carry_base(network: Network, base: Path, folder: Path) -> None:
    """Put the local export under an adapter into `folder`, without its heads, its card or files that a user added."""
    require(
        fingerprint_of(str(base)) == str(network.fingerprint).partition("+")[0],
        f"The adapter was trained on {base}, which has other weights now. Put the original back, and export again. "
        "Nothing that was trained has been changed.",
    )
    manifest = read_manifest(str(base))
    folder.mkdir()
    for file in base.iterdir():
        listed = manifest is None or file.name in manifest["files"]
        if listed and file.is_file() and file.name not in ("README.md", "heads.safetensors"):
            (_share if file.suffix == ".safetensors" else shutil.copyfile)(file.resolve(), folder / file.name)


def _share(file: Path, new: Path) -> None:
    """A hard link takes no room. It is safe because an export's files are replaced, and never written over."""
    try:
        os.link(file, new)
    except OSError:
        shutil.copyfile(file, new)
