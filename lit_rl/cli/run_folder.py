import math
import os
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.runs.best import go_back
from lit_rl.runs.folder import BEST, CONFIG, EXPORT, replacing, writing
from lit_rl.runs.manifest import FORMAT_VERSION
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import on_first_rank

HEADER = f"# lit_rl config, format {FORMAT_VERSION}\n"


class ConfigAndExport(Callback):
    """What the command line adds to a run folder: its config, and an export of its best or last step at the end."""

    def __init__(self, config: str) -> None:
        self.config = config

    def setup(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        folder = RunFolder.of(trainer)
        folder.claim(trainer, *[CONFIG] * _is_ours(folder.path / CONFIG))

    def on_fit_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        folder = RunFolder.of(trainer)
        if folder.resumed_at is None:
            on_first_rank(trainer, lambda: self._write_config(folder.path / CONFIG))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        folder = RunFolder.of(trainer)
        if folder.resumed_at == trainer.global_step - 1:  # Only now are a resumed run's new settings true of it.
            on_first_rank(trainer, lambda: self._write_config(folder.path / CONFIG))
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # This, unlike max_steps, makes Lightning validate before it ends.

    def on_fit_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        folder, which = RunFolder.of(trainer).path, ""
        keeper = next((c for c in trainer.checkpoint_callbacks if isinstance(c, SafeCheckpoint) and c.metric), None)
        if keeper and keeper.best > -math.inf:
            if trainer.is_global_zero:  # The others write nothing, and may not see the folder.
                go_back(pl_module, folder / BEST)
            which = f": step {pl_module.finished_steps}, the best by {keeper.metric}"
        elif keeper:
            which = f": the last step, since no checkpoint has a value of {keeper.metric}"
        pl_module.export(folder / EXPORT)
        rank_zero_info(f"Exported to {folder / EXPORT}{which}")

    def _write_config(self, path: Path) -> None:
        if path.exists() and not _is_ours(path):
            with writing(path):  # It is the user's own, with their comments.
                path.replace(path.with_name("config.original.yaml"))
        with replacing(path) as file:
            file.write((HEADER + self.config).encode())


def of_this_trial(root: Path) -> Path:
    """In a W&B sweep every trial has the same command, so each gets a folder inside `root`, named by its run's id."""
    trial = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    return root / trial if trial and trial not in root.parts else root


def _is_ours(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(b"# lit_rl config")
