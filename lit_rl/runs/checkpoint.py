"""What lit_rl adds to a Lightning checkpoint, and what it leaves out."""

import os
import pickle
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from lit_rl.errors import UsageError, require
from lit_rl.misnamed import arguments_of
from lit_rl.models.adapters import cover_experts_as_saved, is_adapted, with_lora
from lit_rl.models.deferred import load_deferred, unread_state
from lit_rl.models.load import blank_model, load_tokenizer
from lit_rl.models.towers import tower_weights
from lit_rl.models.tying import untie_if_apart
from lit_rl.runs.export import token_config
from lit_rl.runs.manifest import check_format, describe, plain
from lit_rl.runs.module import Module
from lit_rl.runs.processor import load_processor
from lit_rl.runs.saving import write
from lit_rl.runs.stored_reference import MARK, PREFIX, has_other_reference, name_of, restore_reference

KEY = "lit_rl"
M = TypeVar("M", bound=Module)
# In earlier checkpoints the default adapter also covers the parts of a model that see or hear.
_OUTSIDE_TEXT = re.compile(r"(vision|visual|audio|multi_modal).*\.lora_")


def _trained(module: Module) -> set[str]:
    return {name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad}


def reloadable_keys(module: Module) -> set[str]:
    """The frozen weights that come from the model's named source, and so need not be saved."""
    keys = set(unread_state(module))
    others = {key for key in keys if key.startswith(PREFIX)} if has_other_reference(module) else set()
    named = others if name_of(module.reference) else set()
    if module.network.source is None:
        return named
    trained = _trained(module)
    prefixes = (f"{module.network_argument}.", PREFIX)
    # A reference's copy of an adapter is small, and a fresh adapter is random rather than in the source.
    if is_adapted(module.network.model):
        trained |= {name.replace(prefixes[0], prefixes[1], 1) for name in trained}
    return ({key for key in keys if key.startswith(prefixes)} - trained - others) | named


def add_to_checkpoint(module: Module, checkpoint: dict[str, Any]) -> None:
    entry, network = describe(module), module.network
    reloadable = reloadable_keys(module)
    checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k not in reloadable}
    checkpoint["hyper_parameters"] = dict(module.hparams)
    if network.source is None:
        entry["model_files"] = _pack(network.core.config, token_config(network.core))
        entry["adapter"] = plain(network.adapter_config)
    if module.tokenizer_source is None or network.source is None:
        entry["tokenizer_files"] = _pack(module.tokenizer)
    if network.processing and (network.source is None or not isinstance(network.processing.source, str)):
        with suppress(UsageError):  # A run on text does not need a processor that cannot be loaded.
            entry["processor_files"] = _pack(network.processing.processor)
    if module.reference and "reference" in entry:
        checkpoint["state_dict"][MARK] = torch.ones(())
        if not name_of(module.reference):
            entry["reference_files"] = _pack(module.reference.core.config, token_config(module.reference.core))
    checkpoint[KEY] = entry


def restore_from_checkpoint(module: Module, checkpoint: dict[str, Any]) -> None:
    """Check that the checkpoint belongs to this model, and refill what it left out."""
    require(KEY in checkpoint, "This checkpoint was not written by lit_rl.")
    entry, network = check_format(checkpoint[KEY], "This checkpoint"), module.network
    require(
        None in (entry["fingerprint"], network.fingerprint) or entry["fingerprint"] == network.fingerprint,
        f"This checkpoint was trained from {entry['source']!r}, but the base model now given, "
        f"{network.source!r}, has other weights (its fingerprint differs). Give the original model.",
    )
    module.restore_state(entry["state"])
    saved = dict(checkpoint["state_dict"])
    unpack(entry.get("reference_files", {}), partial(restore_reference, module, entry.get("reference"), saved))
    untie_if_apart(network, saved, f"{module.network_argument}.")
    for adapted in filter(None, (network, module.reference if getattr(module.reference, "is_start", False) else None)):
        cover_experts_as_saved(adapted.model, saved)
    live = unread_state(module)
    trained = _trained(module)
    if "vision" not in entry["settings"]:
        _drop_idle_weights(module, checkpoint, saved, live)
    require(
        entry["settings"].get("vision") != "trained" or module.hparams.get("vision") == "trained",
        "This checkpoint trained its vision part, which is now frozen. Set vision='trained', or export it and give "
        "the export as the model.",
    )
    prefixes = (PREFIX, f"{module.network_argument}.") if entry["source"] else (PREFIX,)
    missing = [k for k in live if k not in saved and (k in trained or not k.startswith(prefixes))]
    misfits = missing + [k for k, value in saved.items() if k not in live or live[k].shape != value.shape]
    if misfits:
        problem = f"This checkpoint, of {entry['class']}, does not fit this {type(module).__name__}: they differ in "
        problem += ", ".join(misfits[:3])
        require(
            not module.strict_loading,
            f"{problem}. Use the class, `lora` and `freeze_encoder` that it was trained with, or export it and give "
            "the export as the model.",
        )
        warnings.warn(f"{problem}. In all, {len(misfits)} tensors were not loaded.", stacklevel=1)
        saved = {key: value for key, value in saved.items() if key not in misfits}
    # A quantised layer lists its scales in its state, but does not take them back.
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    checkpoint["state_dict"] = {
        k: v for k, v in (live | saved).items() if k.rpartition(".weight.")[0] + ".weight" not in parameters
    }


def _drop_idle_weights(module: Module, checkpoint: dict[str, Any], saved: dict[str, Any], live: dict[str, Any]) -> None:
    """Earlier releases gave a vision part, or its adapters, to the optimiser. Text never reached them."""
    idle, trained = {key for key in saved if key not in live and _OUTSIDE_TEXT.search(key)}, _trained(module)
    weights, adapted = dict(module.named_parameters()), is_adapted(module.network.model)
    tower = set(tower_weights(module.network.core).values())
    frozen = {key for key, p in weights.items() if p in tower and (".lora_" in key or not adapted)} - trained
    frozen |= {key for key in idle if not key.startswith(PREFIX)}
    optimised = [key for key in saved if key in frozen or (key in trained and key in weights)]
    places = {place for place, key in enumerate(optimised) if key in frozen}
    for optimizer in checkpoint.get("optimizer_states", ()) if places else ():
        groups = optimizer["param_groups"]
        for group in groups if sum(len(group["params"]) for group in groups) == len(optimised) else ():
            group["params"] = [place for place in group["params"] if place not in places]
    for key in idle:
        del saved[key]


@contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UsageError(f"There is no checkpoint at {path}.") from error
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise UsageError(
            f"{path} is truncated, damaged or not a checkpoint. Use an earlier checkpoint or an export."
        ) from error


class CheckedIO(TorchCheckpointIO):
    """Lightning's own reader, which names a damaged file, and a writer that never changes a file in place."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Lightning's would copy over the old file, from which a loaded module may still have to read its weights."""
        if "://" in os.fspath(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write(checkpoint, Path(path).expanduser())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with _reading(path):
            return super().load_checkpoint(path, *args, **kwargs)


def read_checkpoint(path: str | os.PathLike) -> dict[str, Any]:
    with _reading(path):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{path} was not written by lit_rl.")
    check_format(checkpoint[KEY], path)
    return checkpoint


def _pack(*savables: Any) -> dict[str, Tensor]:
    """The files that `save_pretrained` writes, for things that have no name to be loaded by."""
    with tempfile.TemporaryDirectory() as folder:
        for savable in savables:
            if savable is not None:
                savable.save_pretrained(folder)
        files = [file for file in Path(folder).iterdir() if file.is_file()]
        return {file.name: torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files}


def unpack(files: dict[str, Tensor], read: Callable[[str], Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / Path(name).name).write_bytes(content.numpy().tobytes())
        return read(folder)


def accepted_arguments(cls: type, manifest: dict[str, Any]) -> dict[str, Any]:
    """The stored arguments for `cls`, which is the class that was saved or one of its bases."""
    if manifest["class"].rpartition(".")[2] == cls.__name__:
        return dict(manifest["arguments"])
    names = arguments_of(cls)
    return {name: value for name, value in manifest["settings"].items() if name in names}


def rebuild(cls: type[M], checkpoint: dict[str, Any], overrides: dict[str, Any], strict: bool = True) -> M:
    """A module of class `cls` with the checkpoint's weights."""
    entry = checkpoint[KEY]
    # A file must not be able to give itself permission to run code.
    trusted = overrides.get("trust_remote_code", False)
    arguments = accepted_arguments(cls, entry)
    arguments.pop("trust_remote_code", None)
    if "model_files" in entry and cls.network_argument not in overrides:
        scores = cls.network_argument == "backbone"
        arguments[cls.network_argument] = unpack(entry["model_files"], lambda f: blank_model(f, scores, trusted))
        if adapter := entry["adapter"]:  # It goes on every layer that had it, be that in a frozen vision part.
            adapted = with_lora(arguments[cls.network_argument], adapter, (), with_vision=True)
            arguments |= {cls.network_argument: adapted, "lora": adapter}
    if "tokenizer_files" in entry:
        arguments["tokenizer"] = unpack(entry["tokenizer_files"], lambda f: load_tokenizer(f, None, trusted))
    if "processor_files" in entry and "processor" not in overrides:
        arguments["processor"] = unpack(entry["processor_files"], partial(load_processor, trusted=trusted))
    module = cls(**arguments | overrides)
    module.strict_loading = module.strict_loading and strict
    module.on_load_checkpoint(checkpoint)
    load_deferred(module, checkpoint["state_dict"])
    return module
