"""A run's best checkpoint: which file it is, and how a module goes back to it."""

from pathlib import Path
from typing import Any

from lit_rl.models.deferred import load_deferred
from lit_rl.runs.checkpoint import KEY, read_checkpoint
from lit_rl.runs.folder import BEST, LAST
from lit_rl.runs.owner import Occupant, state_as_trained

STATE_KEY = "SafeCheckpoint"


def record_in(path: Path) -> dict[str, Any]:
    """The `monitor` of a checkpoint's run, and the `best` value that it had seen by then. Empty if it has none."""
    return read_checkpoint(path).get("callbacks", {}).get(STATE_KEY, {}) if path.is_file() else {}


def best_of(run: Path) -> Path | None:
    """The best checkpoint in a run folder, unless the run has since dropped or changed its `monitor`."""
    best = record_in(run / BEST)
    return run / BEST if best and best["monitor"] == (record_in(run / LAST) or best)["monitor"] else None


def go_back(module: Occupant, path: Path) -> None:
    """Give a module whose fit has ended the weights, state and settings of one of its checkpoints.

    Unlike a new module, this one already has whatever a checkpoint does not store, such as a subclass's own arguments.
    """
    checkpoint, trainer = read_checkpoint(path), module.trainer
    module.trainer = None  # type: ignore[assignment]  # Or it would prepare to resume, and keep the fit's framing.
    try:
        module.on_load_checkpoint(checkpoint)
    finally:
        module.trainer = trainer
    load_deferred(module, checkpoint["state_dict"])
    state_as_trained(module, [checkpoint[KEY]["arguments"], checkpoint[KEY]["settings"]])
