"""Keeps a reference that is not the policy's own start: by name and fingerprint if it has them, or else whole."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, load_model, save_model
from torch import Tensor

from lit_rl.errors import require
from lit_rl.internals import has_trainer
from lit_rl.models import deferred
from lit_rl.models.adapters import is_adapted, with_lora
from lit_rl.models.load import blank_model
from lit_rl.models.network import Network
from lit_rl.models.policy import Policy
from lit_rl.models.reference import Reference
from lit_rl.models.tying import untie_if_apart
from lit_rl.runs.module import Module, trusts_code
from lit_rl.runs.stored_start import GenerativeModule, export_start, generates, import_start

PREFIX = "reference."
# A release that would take the policy's start in its place finds this key, and refuses the checkpoint.
MARK = f"{PREFIX}is_another_model"
FOLDER, WEIGHTS = "reference", "weights.safetensors"
_MEND = "Give the original model. To go on with another, export the policy and train from the export."


def has_other_reference(module: Module) -> bool:
    """False if it has none, or one that the policy's source and adapter give again."""
    reference, policy = module.reference, module.network
    if reference is None or isinstance(reference, Reference):
        return reference is not None
    if reference.is_exported_start:
        return False
    # Any copy of an adapted policy differs from it only in the adapter, which is always saved.
    given_again = reference.is_start or (is_adapted(policy.model) and _shapes(reference) == _shapes(policy))
    return reference.fingerprint != policy.fingerprint or not given_again


def name_of(reference: Policy | None) -> str | None:
    """What it can be loaded by. A model that was put in place by hand may have been trained since it was loaded."""
    return reference.source if isinstance(reference, Reference) else None


def describe_reference(module: Module) -> dict[str, Any]:
    """The manifest's entry, if it needs one."""
    if (model := module.reference) is None or not has_other_reference(module):
        return {}
    if isinstance(model, Reference) and model.source:
        return {"reference": {"source": model.source, "fingerprint": model.fingerprint, "quantize": model.quantize}}
    return {"reference": {"source": None, "adapter": model.adapter_config}}


def restore_reference(module: Module, stored: dict[str, Any] | None, saved: dict[str, Tensor], folder: str) -> None:
    """Settle the reference of a module that takes a checkpoint's weights. One that the module was given stays.

    Args:
        stored: The checkpoint's description of its reference, unless that was the policy's start.
        saved: The checkpoint's weights. The reference's are removed, unless they are still to be loaded.
        folder: Holds the configs of a reference that is stored whole.
    """
    given = module.reference if has_other_reference(module) else None
    if stored is None and not given and module.reference is not None:
        untie_if_apart(module.reference, saved, PREFIX)
        return
    weights = {key.removeprefix(PREFIX): saved.pop(key) for key in list(saved) if key.startswith(PREFIX)}
    weights.pop(MARK.removeprefix(PREFIX), None)
    if given and not ((stored and _has_fingerprint(given, stored)) or _has_weights(given, weights)):
        problem = "The teacher or reference may not be the one that this checkpoint was trained with."
        require(
            not (has_trainer(module) and module.trainer.state.fn == "fit"),
            f"{problem} Leave it out, and the checkpoint's own is used. To go on with another, export the policy and "
            "train from the export.",
        )
        warnings.warn(f"{problem} Metrics compare the policy with the one that is given now.", stacklevel=1)
    elif stored and not given and generates(module) and _takes_reference(module):
        restored = _put_back(module, stored, folder)
        if stored["source"] is None:
            require(
                _shapes(restored) == {key: value.shape for key, value in weights.items()},
                "The stored teacher or reference cannot be rebuilt from its config, as with a model that was "
                "quantised beforehand. Pass it again as `teacher` or `reference`.",
            )
            untie_if_apart(restored, weights)
            deferred.load_deferred(restored, weights)


def export_reference(module: Module, manifest: dict[str, Any], folder: Path, destination: Path) -> None:
    if module.reference and "reference" in manifest and not name_of(module.reference):
        module.reference.core.config.save_pretrained(folder / FOLDER)
        module.reference.core.generation_config.save_pretrained(folder / FOLDER)
        save_model(module.reference, str(folder / FOLDER / WEIGHTS))
    elif "reference" not in manifest and generates(module) and module.needs_reference:
        export_start(module, manifest, folder, destination)


def import_reference(module: GenerativeModule, manifest: dict[str, Any], folder: Path) -> None:
    """Give a module that was loaded from an export its reference, unless the caller has replaced or removed it."""
    stored = manifest.get("reference")
    if module.needs_reference:
        import_start(module, manifest, folder)
    if stored is None or not _takes_reference(module):
        return
    if module.reference is not None:
        if stored["source"] and stored["source"] == name_of(module.reference):
            _has_fingerprint(module.reference, stored)
    elif stored["source"] is None:
        restored = _put_back(module, stored, str(folder / FOLDER))
        untie_if_apart(restored, load_file(folder / FOLDER / WEIGHTS))
        load_model(restored, folder / FOLDER / WEIGHTS)
    elif stored["source"] not in manifest["arguments"].values():
        _put_back(module, stored, "")


def _takes_reference(module: GenerativeModule) -> bool:
    """An online algorithm logs its KL from another model even where `kl_coef` is 0."""
    return module.needs_reference or "reference" in module.hparams


def _put_back(module: GenerativeModule, stored: dict[str, Any], folder: str) -> Policy:
    """Load a named reference, or make a blank one for the stored weights to fill."""
    trusted, source = trusts_code(module), stored["source"]
    if source is None:
        source = blank_model(folder, False, trusted)
        source = with_lora(source, stored["adapter"], (), with_vision=True) if stored["adapter"] else source
    module.reference = Reference(source, module.policy, stored.get("quantize"), trusted).beside(module.policy)
    _has_fingerprint(module.reference, stored)
    return module.reference


def _has_fingerprint(reference: Policy, stored: dict[str, Any]) -> bool:
    """Whether both are named. It is an error if their weights then differ."""
    named = bool(stored["source"] and name_of(reference))
    require(
        not named or stored["fingerprint"] == reference.fingerprint,
        f"This was trained with the teacher or reference {stored['source']!r}, but the one now found, "
        f"{name_of(reference)!r}, has other weights (its fingerprint differs). {_MEND}",
    )
    return named


def _has_weights(reference: Policy, weights: dict[str, Tensor]) -> bool:
    live = deferred.unread_state(reference)
    pairs = ((deferred.stored(live[key]).to(live[key].dtype), saved) for key, saved in weights.items())
    return live.keys() == weights.keys() and all(torch.equal(ours, saved.to(ours)) for ours, saved in pairs)


def _shapes(network: Network) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in deferred.unread_state(network).items()}
