"""Keeps in an export the start of its run, so that validating the export measures what the run measured.

A start that has a name is kept by that and its fingerprint. Its weights are stored only where no name gives them.
"""

import copy
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeGuard

from safetensors.torch import load_file, save_file
from torch import Tensor

from lit_rl.errors import UsageError, require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.load import load_model, reading
from lit_rl.models.policy import Policy
from lit_rl.runs.module import Module, trusts_code
from lit_rl.text.codec import Codec

FILE = "start/weights.safetensors"  # In a folder, as some servers load every weight file beside the config.


class GenerativeModule(Module, Protocol):
    policy: Policy
    codec: Codec
    exported_start: "ExportedStart | None"

    @property
    def needs_reference(self) -> bool: ...


def generates(module: Module) -> TypeGuard[GenerativeModule]:
    return isinstance(module.network, Policy)


@dataclass
class ExportedStart:
    """Makes no model until `reference` is read.

    Args:
        module: What was loaded from the export.
        record: The manifest's entry. Exports of earlier releases have none.
        weights: Those that the start's name does not give.
    """

    module: GenerativeModule
    record: dict[str, Any] | None
    weights: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def reference(self) -> Policy | None:
        """The start, or None if it cannot be had."""
        try:
            start = self._rebuilt()
        except UsageError as error:
            warnings.warn(
                f"Metrics that compare this export with its run's reference are left out. {error}", stacklevel=1
            )
            return None
        start.is_exported_start = True
        return start

    def _rebuilt(self) -> Policy:
        record, policy = self.record, self.module.policy
        if record is None:
            raise UsageError("The export does not say what that was. Validate the run's checkpoint instead.")
        if record["same_base"] or not (record["source"] or record["adapter"]):
            start = policy.frozen_copy()
        else:
            loaded = load_model(
                record["source"] or copy.deepcopy(policy.model),
                lora=record["adapter"],
                quantize=record["quantize"],
                dtype=policy.frozen_dtype,
                trust_remote_code=trusts_code(self.module),
                frozen=True,
                vision=self.module.hparams.get("vision"),
            )
            require(
                not record["source"] or loaded.fingerprint == record["fingerprint"],
                f"{record['source']!r} has other weights now (its fingerprint differs).",
            )
            if not record["adapter"]:
                loaded.model.requires_grad_(False)
            start = Policy(loaded, policy.frozen_dtype).frozen_copy()
            start.processing = policy.processing
        shared = set(map(id, policy.parameters()))
        own = {name: p for name, p in start.named_parameters() if id(p) not in shared}
        require(
            bool(self.weights) == record["stored"]
            and all(name in own and own[name].shape == weight.shape for name, weight in self.weights.items()),
            f"{FILE} is missing from the export, or does not fit this model.",
        )
        for name, weight in self.weights.items():
            own[name].data.copy_(weight)
        return start.beside(policy)


def import_start(module: GenerativeModule, manifest: dict[str, Any], folder: Path) -> None:
    with reading(folder / FILE):  # It is mapped rather than read, and outlasts a later export to the same folder.
        weights = load_file(folder / FILE) if (folder / FILE).exists() else {}
    module.exported_start = ExportedStart(module, manifest.get("start"), weights)


def leave_exported_start(module: GenerativeModule) -> None:
    """Further training is a new stage, which starts from the export itself."""
    if module.reference and module.reference.is_exported_start:
        module.reference = None
    module.exported_start = None


def export_start(module: GenerativeModule, manifest: dict[str, Any], folder: Path, destination: Path) -> None:
    """Write to `folder`, which will replace `destination`. If that is where the start came from, it has no name."""
    policy, earlier = module.policy, module.exported_start
    start = module.reference or policy
    if earlier is None or (start is not policy and not start.is_exported_start):
        adapter = policy.adapter_config
        source = None if policy.source == str(destination) else policy.source
        record = {"source": source, "fingerprint": policy.fingerprint, "adapter": adapter}
        record["quantize"] = module.hparams.get("quantize")
        trained = {name for name, p in policy.named_parameters() if p.requires_grad and (adapter or not source)}
        weights: dict[str, Tensor] = {name: p for name, p in start.named_parameters() if name in trained}
    elif earlier.record is None:
        return
    else:
        record, weights = earlier.record, earlier.weights
    if is_adapted(policy.model) and not manifest["adapter"] and not record["source"]:  # Merging loses the base.
        weights = dict(policy.named_parameters()) | weights
    manifest["start"] = record | {"stored": bool(weights), "same_base": manifest["adapter"]}
    if weights:
        (folder / FILE).parent.mkdir()
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, folder / FILE)
